"""The functions that a training stage is composed of."""
