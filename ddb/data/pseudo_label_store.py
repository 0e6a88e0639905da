"""Offline pseudo-labels of all target images, stored as shards."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from ddb.core.filesystem import fsync_path
from ddb.data.shards import ShardReader, ShardWriter

FILE_STEM = "labels"


class HasPseudoLabels(Protocol):
    @property
    def labels(self) -> np.ndarray:
        """(H, W) or (H, W, C) uint8."""


def write_pseudo_labels[G: HasPseudoLabels](
    predictions: Iterable[G], directory: Path
) -> Iterator[G]:
    """Yield each prediction after appending its labels to the shards in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with ShardWriter(directory / FILE_STEM) as writer:
        for prediction in predictions:
            writer.append(prediction.labels)
            yield prediction
    for path in (*directory.iterdir(), directory):
        fsync_path(path)


def read_pseudo_labels(directory: Path) -> ShardReader:
    return ShardReader(directory / FILE_STEM)
