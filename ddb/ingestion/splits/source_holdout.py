"""Select the source images that no model trains on, so that accuracy can be estimated."""

import math
from pathlib import Path
from statistics import median_high

import numpy as np

from ddb.data.prepared_dataset import PreparedDataset
from ddb.ingestion.dataset_index import IndexEntry, shuffle_by_name
from ddb.ingestion.splits.groups import list_groups
from ddb.ingestion.splits.holdout import group_into_clips

MAX_IMAGES = 24  # per source; the estimate reads no more than this
MIN_BLOCKS = 4  # a video is held out in at least this many blocks of successive frames
# Each class keeps this fraction of its pixels for training, and this many images if it has them.
MIN_KEPT_FRACTION, MIN_KEPT_IMAGES = 0.7, 4


def select_source_holdout(source: PreparedDataset, fraction: float) -> list[int]:
    """The train indices of up to `fraction` of the labeled images; twice that for one patient."""
    pixel_counts = source.load_pixel_counts("train")
    max_count = round(fraction * pixel_counts.any(1).sum())
    if not (image_count := min(max_count, MAX_IMAGES)):
        return []
    blocks = _list_blocks(source, math.ceil(image_count / MIN_BLOCKS))
    if source.manifest.groups:  # a patient or clip is held out whole, or not at all
        typical_size = median_high(map(len, blocks))
        image_count = min(max_count, max(image_count, MIN_BLOCKS * typical_size))
        if (min_size := min(map(len, blocks))) <= 2 * max_count:
            image_count = max(image_count, min_size)
    return select_blocks(blocks, pixel_counts, image_count)


def _list_blocks(source: PreparedDataset, frame_count: int) -> list[list[int]]:
    """Labeled train indices, by group, still image or `frame_count` successive frames."""
    names = source.manifest.names["train"]
    numbers = source.manifest.groups or [None] * len(names)
    entries = [
        IndexEntry(name, Path(str(index)), group=None if number is None else str(number))
        for index, (name, number) in enumerate(zip(names, numbers, strict=True))
    ]
    clips = [[group] for group in list_groups(entries)]
    indices = [index for index, number in enumerate(numbers) if number is None]
    ungrouped = [entries[index] for index in indices]
    if (signatures := source.load_signatures("train")) is None or not indices:
        clips += [[[entry]] for entry in ungrouped]
    else:
        clips += [frames for frames, _ in group_into_clips(ungrouped, signatures[indices])]
    labeled = set(source.list_labeled_indices("train"))
    blocks = {}
    for frames in clips:
        for start in range(0, len(frames), frame_count):
            block = [entry for frame in frames[start : start + frame_count] for entry in frame]
            blocks[block[0]] = sorted(labeled & {int(str(entry.image)) for entry in block})
    return [blocks[entry] for entry in shuffle_by_name(blocks) if blocks[entry]]


def select_blocks(blocks: list[list[int]], pixel_counts: np.ndarray, image_count: int) -> list[int]:
    """Up to `image_count` rows of the (N, K) `pixel_counts`, in whole blocks.

    One block for each class comes first, from the rarest class; then the others, in their order.
    """
    class_images, class_pixels = np.count_nonzero(pixel_counts, axis=0), pixel_counts.sum(0)
    spare_images = np.maximum(class_images - MIN_KEPT_IMAGES, 0)
    spare_pixels = (1 - MIN_KEPT_FRACTION) * class_pixels
    selected: list[int] = []

    def can_hold_out(block: list[int]) -> bool:
        counts = pixel_counts[selected + block]
        return bool(
            block[0] not in selected
            and len(counts) <= image_count
            and (np.count_nonzero(counts, axis=0) <= spare_images).all()
            and (counts.sum(0) <= spare_pixels).all()
        )

    for column in pixel_counts.T[np.argsort(class_images, kind="stable")]:
        if not column[selected].any():
            selected += next((b for b in blocks if column[b].any() and can_hold_out(b)), [])
    for block in blocks:
        if can_hold_out(block):
            selected += block
    return sorted(selected)
