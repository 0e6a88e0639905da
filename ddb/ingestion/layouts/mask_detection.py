"""Find masks among the files that a layout would read as images.

Neither a name nor flat content proves much alone: photos can show product labels, and renderings
can be flat. So files are grouped by directory and name suffix, and a sample of a group is decoded.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddb.core.errors import UserError
from ddb.core.subsampling import select_evenly_spaced
from ddb.ingestion.decoding.image_decoder import read_pixels
from ddb.ingestion.frames.file_types import get_extension, is_sequence_file, remove_extension
from ddb.ingestion.frames.sequences import sample_frames
from ddb.ingestion.scenes.splitting import list_mask_parts

# A whole word of a file's or directory's name, as in `train_masks`, `1-seg.png` or `gtFine`.
MASK_WORD = re.compile(
    r"(?<![a-z])(?:(?:mask|label|lbl|anno?|annot|annotation|seg|segm|segmentation|trimap)s?"
    r"|(?:seg|label|mask)maps?"
    r"|gt|gtfine|gtcoarse|ground[ _-]?truths?|semantic|label(?:train)?ids"
    r"|segmentation(?:class|object)|(?:train|val|test)(?:annot|masks?|labels?))(?![a-z])"
)
# In the name of a whole dataset, as in `road_segmentation`, these name its task.
TASK_WORD = re.compile(r"seg|segm|segmentation|semantic")
SAMPLE_SIZE = 8  # files of a group
SAMPLE_PARTS = 9  # frames of a file
MAX_UNNAMED_GROUPS = 32
MAX_CLASS_INDEX = 63
FEW_VALUES = 8  # no photo has so few
JPEG_NOISE = 32  # in 8-bit levels


class ContentTraits(NamedTuple):
    is_mask_like: bool = False  # few values, or flat regions
    is_index_map: bool = False  # flat regions of small integers, or of 0 and 255
    is_constant: bool = False


def _inspect_content(path: Path) -> ContentTraits:
    try:
        parts = (
            sample_frames(path, SAMPLE_PARTS) if is_sequence_file(path) else list_mask_parts(path)
        )
        # The outer slices of a volume are often empty, in its image and in its mask.
        values = max((read_pixels(part).values for part in parts), key=np.count_nonzero)
    except UserError:  # reported when all files are read
        return ContentTraits()
    rows = np.atleast_3d(values)[:: len(values) // 32 + 1]
    colors, counts = np.unique(rows.reshape(-1, rows.shape[2]), axis=0, return_counts=True)
    has_few_values = len(colors) <= FEW_VALUES
    equal = (rows[:, 1:] == rows[:, :-1]).all(axis=2)
    if equal.sum() < 0.7 * equal.size:
        return ContentTraits(is_mask_like=has_few_values)
    # A scan on a black background is flat too, but its foreground is not.
    distance = np.abs(rows[:, 1:].astype(float) - colors[counts.argmax()]).max(axis=2)
    is_document = (
        len(colors) == 2
        and counts[1] > counts[0]
        and (values.dtype == bool or (np.ptp(colors, axis=0) == 255).all())
    )  # black on white
    is_index_map = (
        not is_document
        and (colors == colors[:, :1]).all()
        and np.isin(colors, [*range(MAX_CLASS_INDEX + 1), 255]).all()
    )
    foreground = distance > (0 if len(colors) <= MAX_CLASS_INDEX else JPEG_NOISE)
    is_saturated = np.abs(distance[distance > JPEG_NOISE] - 255) < JPEG_NOISE
    is_mask_like = bool(
        has_few_values
        or equal[foreground].sum() > 0.6 * foreground.sum()
        or is_saturated.sum() > 0.9 * is_saturated.size
    )
    return ContentTraits(is_mask_like, is_mask_like and bool(is_index_map), len(colors) == 1)


def _contains_masks(paths: Sequence[Path], *, index_maps_only: bool = False) -> bool:
    """Inspect a sample of `paths`, up to the first photo. Constant images alone are not masks."""
    is_constant = True
    for index in select_evenly_spaced(len(paths), SAMPLE_SIZE):
        content = _inspect_content(paths[index])
        if not (content.is_index_map if index_maps_only else content.is_mask_like):
            return False
        is_constant &= content.is_constant
    return not is_constant


def _find_mask_words(name: str) -> list[str]:
    """Also within camel case, as in `PixelLabelData` and nnU-Net's `labelsTr`."""
    return MASK_WORD.findall(name.lower()) or MASK_WORD.findall(
        re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    )


def find_named_masks(files: Sequence[tuple[str, Path]], root: Path | None = None) -> list[Path]:
    """Of (relative name, path) pairs, those that have both the name and the content of a mask.

    The name of `root` counts too, as does its parent's in `masks/train`.
    """
    parts = root.resolve().parts[-2:] if root else ("",)
    is_split = re.fullmatch(r"(train|val|test)[a-z]*\d*", parts[-1].lower())
    root_words = [
        word
        for part in (parts if is_split else parts[-1:])
        for word in _find_mask_words(part)
        if word == part.lower() or not TASK_WORD.fullmatch(word)
    ]
    groups = defaultdict(list)
    for name, path in files:
        if words := root_words + _find_mask_words(name):
            groups[*words, get_extension(path.name)].append(path)
    return [path for paths in groups.values() if _contains_masks(paths) for path in paths]


def find_unnamed_masks(files: Sequence[tuple[str, Path]], *, by_content: bool) -> list[Path]:
    """One group of masks whose names extend or repeat those of photos, as `truth/1.png` does.

    With `by_content`, a directory of index maps needs no such photos.
    """
    by_stem = defaultdict(list)
    for _, path in files:
        by_stem[remove_extension(path.name).lower()].append(path)
    groups = defaultdict(list)
    for _, path in files:
        stem = re.sub(r"[_\-. ][^_\-. ]+$", "", remove_extension(path.name).lower())
        name_suffix = remove_extension(path.name)[len(stem) :] if stem in by_stem else ""
        groups[path.parent, name_suffix].append(path)

    entries = list(groups.items())
    for index in select_evenly_spaced(len(entries), MAX_UNNAMED_GROUPS):
        (directory, name_suffix), paths = entries[index]
        stem = remove_extension(paths[0].name).removesuffix(name_suffix).lower()
        others = [path for path in by_stem[stem] if name_suffix or path.parent != directory]
        if others and _contains_masks(paths) and not _inspect_content(others[0]).is_mask_like:
            return paths
        if by_content and _contains_masks(paths, index_maps_only=True):
            return paths
    return _find_prefixed_index_maps(files) if by_content else []


def _find_prefixed_index_maps(files: Sequence[tuple[str, Path]]) -> list[Path]:
    """A numbered series of index maps among other files, as `y_1.png` beside `x_1.png`."""
    groups = defaultdict(list)
    for _, path in files:
        groups[path.parent, re.sub(r"\d+", "0", path.name)].append(path)
    series = [paths for paths in groups.values() if 1 < len(paths) < len(files)]
    sample = (series[index] for index in select_evenly_spaced(len(series), MAX_UNNAMED_GROUPS))
    return next((paths for paths in sample if _contains_masks(paths, index_maps_only=True)), [])
