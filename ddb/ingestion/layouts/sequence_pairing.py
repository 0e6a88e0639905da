"""Pair the masks that are not named like exactly one image file.

These are the volume mask of a DICOM directory or of nnU-Net's channel files, and the masks of
single frames. `expand_frames` later assigns them to frames.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ddb.ingestion.frames.channel_files import find_channel_files
from ddb.ingestion.frames.file_types import is_dicom, is_nifti, is_sequence_file, is_tiff_stack
from ddb.ingestion.layouts.file_discovery import normalize_name, normalize_stem

FRAME_NUMBER = re.compile(r"\D*(\d+)\D*")


def list_name_prefixes(key: str) -> list[str]:
    """`key`, then its parts before each separator, from the longest."""
    return [key, *(key[: match.start()] for match in reversed([*re.finditer(r"[_\-. /]", key)]))]


def pair_sequence_masks(
    images: Sequence[tuple[str, Path]], masks: Sequence[tuple[str, Path]]
) -> dict[Path, list[Path]]:
    """The image files of each such mask."""
    files = {normalize_stem(name): path for name, path in images}
    cases = {normalize_name(case.name): case.paths for case in find_channel_files(images)}
    below: dict[str, list[Path]] = defaultdict(list)  # the DICOM files, by each parent directory
    inside: dict[str, list[Path]] = defaultdict(list)
    for name, path in images:
        if is_dicom(path):
            parents = [str(parent) for parent in PurePosixPath(normalize_name(name)).parents]
            inside[parents[0]].append(path)
            for parent in parents:
                below[parent].append(path)
    pairs = {}
    for name, mask in masks:
        prefixes = list_name_prefixes(key := normalize_stem(name))
        if case := next((prefix for prefix in prefixes if prefix in cases), None):
            pairs[mask] = cases[case]
        elif stem := next((prefix for prefix in prefixes if prefix in files), None):
            is_numbered = FRAME_NUMBER.fullmatch(key[len(stem) :])
            if is_numbered and is_sequence_file(files[stem]) and not is_sequence_file(mask):
                pairs[mask] = [files[stem]]
        elif below and (is_nifti(mask) or is_tiff_stack(mask)):
            # `p1.nii.gz` and `p1_seg.nii.gz` belong to all of p1/, `p1/seg.nii.gz` to its files.
            directory = str(PurePosixPath(key).parent)
            named = (below.get(p) for p in prefixes if p.count("/") == key.count("/"))
            if paths := next(filter(None, named), None) or inside.get(directory):
                pairs[mask] = paths
    return pairs


def parse_frame_number(mask: Path, image: Path) -> int | None:
    """From `clip/0005.png`, `clip/frame_5.png` or `clip_0005.png`."""
    stem, image_stem = normalize_stem(mask.name), normalize_stem(image.name)
    if normalize_name(mask.parent.name) != image_stem:
        stem = stem.removeprefix(image_stem)
    return int(match[1]) if (match := FRAME_NUMBER.fullmatch(stem)) else None
