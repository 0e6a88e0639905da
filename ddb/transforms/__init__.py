"""Batch augmentation, cross-domain mixing and style transfer."""
