"""nnU-Net's channel files: `case_0000.nii.gz` and `case_0001.nii.gz` are bands of one volume."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddb.core.errors import UserError
from ddb.core.text import read_text
from ddb.ingestion.decoding.image_decoder import PixelData
from ddb.ingestion.frames.file_types import is_nifti, remove_extension
from ddb.ingestion.frames.frame import Frame, FrameSequence, FrameSource, build_band_pixels
from ddb.ingestion.frames.nifti import open_nifti

CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")


class ChannelFiles(NamedTuple):
    name: str  # relative, without the channel number
    paths: list[Path]
    channel_names: tuple[str, ...]


@dataclass(frozen=True)
class ChannelFrame(FrameSource):
    channels: tuple[Frame, ...]
    channel_names: tuple[str, ...]

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        values = np.dstack([channel.read_pixels().values for channel in self.channels])
        return build_band_pixels(values, self.channel_names)


def find_channel_files(files: Iterable[tuple[str, Path]]) -> list[ChannelFiles]:
    """Only a dataset.json tells channel numbers from case numbers, as in `amos_0001.nii.gz`."""
    by_directory = defaultdict(list)
    for name, path in files:
        if is_nifti(path):
            by_directory[path.parent].append(
                (CHANNEL_SUFFIX.fullmatch(remove_extension(name)), path)
            )
    cases = []
    for directory, matches in by_directory.items():
        channel_names = _read_channel_names(directory)
        paths = defaultdict(list)
        for match, path in matches:
            if match and int(match[2]) < len(channel_names):
                paths[match[1]].append(path)
        if sum(map(len, paths.values())) == len(matches):
            cases += [ChannelFiles(name, sorted(paths[name]), channel_names) for name in paths]
    return cases


def _read_channel_names(directory: Path) -> tuple[str, ...]:
    for path in (directory / "dataset.json", directory.resolve().parent / "dataset.json"):
        # Another tool's file is not an error, and the layout reports a damaged one.
        with suppress(OSError, UserError, ValueError, AttributeError, KeyError, TypeError):
            description = json.loads(read_text(path))
            names = description.get("channel_names") or description["modality"]
            return tuple(str(names[str(index)]) for index in range(len(names)))
    return ()


def open_channel_files(case: ChannelFiles) -> FrameSequence:
    if len(case.paths) != len(case.channel_names):
        raise UserError(
            f"the case of {case.paths[0]} has {len(case.paths)} channel file(s), and dataset.json "
            f"lists {len(case.channel_names)}; add the missing files, or remove the case"
        )
    first = open_nifti(case.paths[0], case.name)
    if len(case.paths) == 1:
        return first
    assert first.grid
    volumes, directions = [first], first.grid.view_affine[:3, :3]
    for channel, path in enumerate(case.paths[1:], start=1):
        volumes.append(open_nifti(path, case.name, directions, channel))
    for volume in volumes[1:]:
        if not volume.grid or not first.grid.has_same_view(volume.grid):
            raise UserError(f"{volume} is on another voxel grid than {first}; resample it")
    is_8_bit = all(volume.frames[0].source.is_8_bit for volume in volumes)
    frames = []
    for channels in zip(*(volume.frames for volume in volumes), strict=True):
        size = channels[0].read_size()
        source = ChannelFrame(first.path, size, is_8_bit, channels, case.channel_names)
        frames.append(Frame(first.path, source, 0, number=channels[0].number))
    return replace(first, frames=frames, files=case.paths)
