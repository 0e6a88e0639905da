"""Hold out a val split for a target without one. Copies, clips and patients stay in one split."""

from collections.abc import Sequence

import numpy as np

from ddb.data.image_signatures import SignatureIndex, resize_thumbnail
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry
from ddb.ingestion.image_source import get_file_path
from ddb.ingestion.splits.groups import is_single_scene, list_groups, shuffle_groups
from ddb.ingestion.splits.video_clips import find_clips, sort_frames

NEAR_VAL_NOTE = "skipped: a copy or a neighboring video frame of a val image"
SINGLE_GROUP_NOTE = "no val split, and so no score: all images are of one patient or clip"
FEATURE_SIDE = 16
MIN_GAP = 3  # frames between the val block of a clip and its train frames; less in a short clip
Frame = list[IndexEntry]  # an image and its copies


def needs_val_split(dataset: DatasetIndex, val_fraction: float) -> bool:
    return bool(val_fraction and dataset.list_labeled("train") and not dataset.splits["val"])


def hold_out_val_split(
    dataset: DatasetIndex, val_fraction: float, signatures: np.ndarray | None = None
) -> None:
    """Move about `val_fraction` of the labeled train images to val, in an order set by name.

    `signatures` is (N,), for the train images. Without it, each image counts as independent.
    """
    entries, labeled = dataset.splits["train"], dataset.list_labeled("train")
    remaining = min(max(1, round(val_fraction * len(labeled))), len(entries) - 1)
    groups, clips = list_groups(entries), []
    indices = [index for index, entry in enumerate(entries) if entry.group is None]
    if signatures is None:
        groups += [[entries[index]] for index in indices]
    elif indices:
        clips = group_into_clips([entries[index] for index in indices], signatures[indices])
    held_out: list[IndexEntry] = []
    gap: list[IndexEntry] = []
    for frames, features in sorted(clips, key=lambda clip: -len(clip[0])):
        group = [entry for frame in frames for entry in frame]
        is_too_long = _count_labeled(group) > 2 * remaining or 2 * len(group) > len(entries)
        if is_too_long and len(frames) > 2 and remaining > 0 and _count_labeled(group):
            block, neighbors = _cut_val_block(frames, features, val_fraction)
            held_out += block
            remaining -= _count_labeled(block)
            gap += neighbors
        else:
            groups.append(group)
    held_out += _select_groups(groups, remaining, not held_out, len(entries))
    if not held_out and entries[0].group is not None:
        dataset.notes[SINGLE_GROUP_NOTE].append(str(get_file_path(entries[0].image)))
        return

    skipped = [entry for entry in held_out if entry.mask is None] + gap
    for entry in skipped:
        dataset.notes[NEAR_VAL_NOTE].append(str(entry.image))
    removed, selected = ({entry.image for entry in part} for part in (held_out + gap, held_out))
    dataset.held_out = True
    dataset.splits = {
        "train": [entry for entry in entries if entry.image not in removed],
        "val": [entry for entry in labeled if entry.image in selected],
    }


def _count_labeled(entries: Sequence[IndexEntry]) -> int:
    return sum(entry.mask is not None for entry in entries)


def group_into_clips(
    entries: Sequence[IndexEntry], signatures: np.ndarray
) -> list[tuple[list[Frame], np.ndarray]]:
    """The F frames of each clip, and their (F, D) features."""
    index, is_first_copy = SignatureIndex(signatures), np.zeros(len(entries), bool)
    copies: dict[int, Frame] = {}
    all_features = np.stack([resize_thumbnail(signature, FEATURE_SIDE) for signature in signatures])
    for position in sort_frames([entry.name for entry in entries], all_features):
        # Only first copies are matched, or a slow video would chain into a single frame.
        first = index.find_copy(signatures[position], is_first_copy)
        is_first_copy[position] = first is None
        copies.setdefault(position if first is None else first, []).append(entries[position])
    frames = list(copies.values())
    features = all_features[list(copies)]
    clips = find_clips([frame[0].name for frame in frames], features)
    return [([frames[i] for i in clip], features[clip]) for clip in clips]


def _cut_val_block(
    frames: Sequence[Frame], features: np.ndarray, val_fraction: float
) -> tuple[list[IndexEntry], list[IndexEntry]]:
    """The block that holds a clip's last labeled frames, and the gap on both sides of it."""
    labeled = [index for index, frame in enumerate(frames) for _ in range(_count_labeled(frame))]
    first, last = labeled[-max(1, round(val_fraction * len(labeled)))], labeled[-1]

    def compute_gap(edge: int, step: int) -> int:
        """It extends over the frames that still resemble `edge`, as at a high frame rate."""
        distances = np.linalg.norm(features - features[edge], axis=1)
        is_similar = distances[edge::step][1:] < np.median(distances) / 2
        gap_size = max(MIN_GAP, np.cumprod(is_similar).sum())
        return int(min(gap_size, max(1, len(frames) // 8)))

    start, stop = max(0, first - compute_gap(first, -1)), last + 1 + compute_gap(last, 1)
    gap = [*frames[start:first], *frames[last + 1 : stop]]
    return (
        [entry for frame in frames[first : last + 1] for entry in frame],
        [entry for frame in gap for entry in frame],
    )


def _select_groups(
    groups: list[list[IndexEntry]], labeled_count: int, is_required: bool, entry_count: int
) -> list[IndexEntry]:
    """Whole groups with about `labeled_count` labeled images; at least one if `is_required`.

    If every group is too large, the last windows of a scene are taken instead.
    """
    labeled_groups = shuffle_groups([group for group in groups if _count_labeled(group)])
    candidates = [group for group in labeled_groups if len(group) < entry_count]
    selected: list[IndexEntry] = []
    remaining = labeled_count
    for group in candidates:
        if _count_labeled(group) <= 2 * remaining and len(selected) + len(group) < entry_count:
            selected += group
            remaining -= _count_labeled(group)
    if is_required and labeled_count > 0 and not selected:
        if scene := max(filter(is_single_scene, labeled_groups), key=len, default=None):
            return [entry for entry in scene if entry.mask is not None][-labeled_count:]
        return min(candidates, key=len, default=[])
    return selected
