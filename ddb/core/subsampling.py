"""Deterministic subsampling."""

import numpy as np


def select_evenly_spaced(count: int, max_count: int) -> list[int]:
    """Up to `max_count` evenly spaced indices in [0, count)."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int).tolist()
