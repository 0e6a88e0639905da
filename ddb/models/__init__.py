"""Network architectures and their serialization."""
