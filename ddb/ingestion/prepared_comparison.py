"""Compare a dataset that another release prepared with this release's decoding of its files."""

from pathlib import Path

import numpy as np

from ddb.core.subsampling import select_evenly_spaced
from ddb.data.prepared_dataset import PreparedDataset
from ddb.ingestion.config import DataConfig, DatasetConfig
from ddb.ingestion.prepare import DatasetWriter

SAMPLE_IMAGE_COUNT = 16
MAX_MEAN_DIFFERENCE = 1 / 255  # above the rounding from 16 to 8 bits


def find_changed_image(
    config: DatasetConfig, data_config: DataConfig, directory: Path
) -> str | None:
    """The name of a sampled train image in `directory` that `prepare` would now store otherwise."""
    prepared, writer = PreparedDataset(directory), DatasetWriter(config, data_config)
    entries = {entry.name: entry for entry in writer.dataset_index.splits["train"]}
    names, stored_images = prepared.manifest.names["train"], prepared.open_images("train")
    positions = [position for position, name in enumerate(names) if name in entries]
    for index in select_evenly_spaced(len(positions), SAMPLE_IMAGE_COUNT):
        name, stored = names[positions[index]], stored_images[positions[index]]
        sample, _ = writer.readers["train"](entries[name]._replace(mask=None))
        if sample.image is not None and not _is_similar(sample.image, stored):
            return name
    return None


def _is_similar(first: np.ndarray, second: np.ndarray) -> bool:
    """For two (H, W, C) images, each uint8 or uint16."""
    first, second = (image / np.float32(np.iinfo(image.dtype).max) for image in (first, second))
    return first.shape == second.shape and bool(abs(first - second).mean() <= MAX_MEAN_DIFFERENCE)
