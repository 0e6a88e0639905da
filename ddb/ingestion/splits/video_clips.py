"""Find the video clips among a dataset's images, from the order of their names and their content.

Numbered names are no evidence by themselves, because still images are numbered too.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePath

import numpy as np

# A frame's distance to the next one is ranked among its distances to the frames at these offsets.
REFERENCE_OFFSETS = np.r_[-24:-2, 4:26]
# The rank is uniform in [0, 1] for still images, and near 1 in a video.
WINDOW_SIZE, MIN_WINDOW_SIZE, MIN_RANK = 9, 6, 0.8
MAX_BURST_RATIO = 0.4  # to the nearest reference; below it, a single pair of frames is a clip
MIN_SERIES_SIZE = 3
MAX_REORDERED_RATIO = 0.8  # of the mean distance between successive frames, to that in name order
HASH_IN_NAME = re.compile(r"\b(?=[0-9]*[a-f])[0-9a-f]{8,}\b")  # added by annotation tools


def _tokenize_name(name: str) -> list[str]:
    """Text at even indices, and numbers, padded so that they sort by value, at odd indices."""
    tokens = re.split(r"([0-9]+)", HASH_IN_NAME.sub("", str(PurePath(name).with_suffix(""))))
    tokens[1::2] = [number.zfill(24) for number in tokens[1::2]]
    return tokens


def sort_frames(names: Sequence[str], features: np.ndarray) -> list[int]:
    """Indices in playback order, for N images with (N, D) `features`.

    Names that differ only in numbers are a series; the longest comes first.
    """
    tokens = [_tokenize_name(name) for name in names]
    sizes = Counter(tuple(parts[::2]) for parts in tokens)

    def get_sort_key(index: int) -> tuple[object, ...]:
        pattern = tuple(tokens[index][::2])
        series = (-sizes[pattern], pattern) if sizes[pattern] >= MIN_SERIES_SIZE else (0, ())
        return series, tokens[index], names[index]

    grouped = groupby(sorted(range(len(names)), key=get_sort_key), lambda i: tokens[i][::2])
    return [i for _, series in grouped for i in _deinterleave(list(series), tokens, features)]


def _deinterleave(series: list[int], tokens: list[list[str]], features: np.ndarray) -> list[int]:
    """Sort by a later number first, such as a camera's, if successive frames then match better."""
    if len(series) <= MIN_WINDOW_SIZE:
        return series

    def compute_mean_distance(order: list[int]) -> float:
        return float(np.linalg.norm(np.diff(features[order], axis=0), axis=1).mean())

    columns = list(zip(*(tokens[index] for index in series), strict=True))
    orders = [[series[i] for i in np.argsort(column, kind="stable")] for column in columns[3::2]]
    best = min(orders, key=compute_mean_distance, default=series)
    is_better = compute_mean_distance(best) < MAX_REORDERED_RATIO * compute_mean_distance(series)
    return best if is_better else series


def find_clips(names: Sequence[str], features: np.ndarray) -> list[np.ndarray]:
    """Split N images in playback order, with (N, D) `features`, into the indices of each clip.

    A still image is a clip of one frame.
    """
    link_count = len(names) - 1
    ranks, is_linked = np.zeros(link_count), np.zeros(link_count, bool)
    for index in range(link_count):
        others = index + REFERENCE_OFFSETS
        others = np.r_[index + 1, others[(others >= 0) & (others <= link_count)]]
        distances = np.linalg.norm(features[others] - features[index], axis=1)
        if len(distances) > 1:
            ranks[index] = (distances[0] < distances[1:]).mean()
            is_linked[index] = distances[0] < MAX_BURST_RATIO * distances[1:].min()
    if (size := min(WINDOW_SIZE, link_count)) >= MIN_WINDOW_SIZE:
        is_video = np.convolve(ranks, np.ones(size) / size, "valid") >= MIN_RANK
        is_linked |= np.convolve(is_video, np.ones(size)) > 0

    tokens = [_tokenize_name(name) for name in names]
    is_successor = np.array(list(map(_is_successor, tokens, tokens[1:])), bool)
    # Fast motion hides some links, so a numbered run that is mostly video is one clip.
    for run in np.split(np.arange(len(names)), np.flatnonzero(~is_successor) + 1):
        if len(run) > MIN_WINDOW_SIZE and is_linked[run[:-1]].mean() >= 0.5:
            is_linked[run[:-1]] = True
    is_linked &= is_successor | (ranks >= MIN_RANK)
    return np.split(np.arange(len(names)), np.flatnonzero(~is_linked) + 1)


def _is_successor(first: list[str], second: list[str]) -> bool:
    """Whether two tokenized names differ in at most one number."""
    return (
        first[::2] == second[::2]
        and sum(a != b for a, b in zip(first[1::2], second[1::2], strict=True)) <= 1
    )
