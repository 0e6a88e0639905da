"""A two-dimensional embedding of features."""

import numpy as np
from sklearn.manifold import TSNE

MIN_POINTS = 8


def compute_tsne(features: np.ndarray) -> np.ndarray | None:
    """Embed (P, C) features as (P, 2) points in [0, 1]. None if too few, constant or non-finite."""
    if (
        len(features) < MIN_POINTS
        or not np.isfinite(features).all()
        or not np.ptp(features, 0).any()
    ):
        return None
    # max_iter=500 with the default angle takes twice as long, for the same trustworthiness.
    tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=350, angle=0.8, random_state=0)
    points = tsne.fit_transform(features)
    return (points - points.min(0)) / np.ptp(points, 0).clip(1e-9)
