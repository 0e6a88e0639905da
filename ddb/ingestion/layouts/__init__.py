"""Detect a dataset's directory layout, and index its images and annotations."""
