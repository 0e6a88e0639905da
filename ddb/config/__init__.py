"""The schema of params.yaml, and the registry of stages."""
