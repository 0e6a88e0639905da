"""Volumes, stacks and videos, read as sequences of 2D frames."""
