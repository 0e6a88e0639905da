"""A bounded sample of a directory's images, as network inputs."""

from pathlib import Path

import numpy as np

from ddb.core.subsampling import select_evenly_spaced
from ddb.inference.preprocessing import DecodedImage, Preprocessor
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.image_source import ImageSource
from ddb.ingestion.layouts.scanner import scan_dataset


def list_sample_images(directory: Path, max_count: int) -> list[ImageSource]:
    """Up to `max_count` evenly spaced images, frames or scene windows of `directory`."""
    # The scan separates masks from images.
    dataset_index = scan_dataset(DatasetConfig(path=str(directory)), estimate_range=False)
    raise_for_problems(dataset_index.problems, directory)
    sources = [entry.image for entries in dataset_index.splits.values() for entry in entries]
    return [sources[index] for index in select_evenly_spaced(len(sources), max_count)]


def extract_center_window(
    preprocessor: Preprocessor, decoded: DecodedImage
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The resized (h, w, C) middle window and its (H, W) valid mask; None if it is all nodata."""
    image, valid_mask, factor = decoded.image, decoded.valid_mask, decoded.resize_factor
    tiles = preprocessor.list_tiles(image, factor)
    tile = tiles[len(tiles) // 2]
    window_mask = None if valid_mask is None else valid_mask[tile.window]
    if window_mask is not None and not window_mask.any():
        return None
    return preprocessor.resize_tile(image, tile, valid_mask, factor), window_mask
