"""Decode image and mask files to arrays."""
