"""Georeferenced images, and scenes that are too large to process whole."""
