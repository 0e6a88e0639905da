"""Create, configure and upgrade a project directory."""
