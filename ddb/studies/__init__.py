"""Ablation studies, run as DVC experiments."""
