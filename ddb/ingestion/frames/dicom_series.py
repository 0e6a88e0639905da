"""Assemble DICOM files into volumes, by the position of each slice."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ddb.ingestion.frames.dicom_header import DicomHeader, SliceHeader
from ddb.ingestion.frames.dicom_pixels import DicomFile, DicomSlice
from ddb.ingestion.frames.file_types import remove_extension
from ddb.ingestion.frames.frame import Frame, FrameSequence
from ddb.ingestion.frames.geometry import LPS_TO_RAS, VoxelGrid, is_valid_affine

ORIENTATION_TOLERANCE = 1e-3  # of a direction cosine
POSITION_TOLERANCE = 1e-3  # in millimeters
MAX_GAP_DEVIATION = 0.1  # from the mean distance between slices, relative to it


class Slice(NamedTuple):
    file: DicomHeader
    frame_index: int

    @property
    def header(self) -> SliceHeader:
        return self.file.slices[self.frame_index]


def assemble_series(
    headers: Sequence[DicomHeader], names: Mapping[Path, str]
) -> list[FrameSequence]:
    """A volume for each series in a directory. A file without a position is a sequence alone."""
    groups: dict[object, list[Slice]] = defaultdict(list)
    sequences = []
    for file in sorted(headers, key=lambda file: file.instance_number or 0):
        slices = [Slice(file, index) for index in range(len(file.slices))]
        if not all(map(_has_geometry, file.slices)):
            sequences.append(_build_sequence(slices, None, remove_extension(names[file.path])))
        elif len(slices) > 1:
            groups[file.path] = slices
        else:
            groups[file.path.parent, file.series_key, file.patient_key, file.size] += slices
    volumes = [volume for slices in groups.values() for volume in _split_volumes(slices)]
    volumes.sort(key=lambda slices: (slices[0].file.series_number or 0, slices[0].file.path))
    series_counts = Counter(slices[0].file.path.parent for slices in volumes if _is_series(slices))
    used_names = {sequence.name for sequence in sequences}
    for slices in volumes:
        file = slices[0].file
        name = remove_extension(names[file.path])
        if _is_series(slices):
            directory = PurePosixPath(names[file.path]).parent
            if series_counts[file.path.parent] > 1:
                name = str(directory / f"series-{file.series_number or 0}")
            else:
                name = str(directory) if directory.name else file.path.resolve().parent.name
        candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
        used_names.add(name := next(name for name in candidates if name not in used_names))
        sequences.append(_build_sequence(slices, _compute_grid(slices), name))
    return sequences


def _is_series(slices: list[Slice]) -> bool:
    return slices[0].file.path != slices[-1].file.path


def _has_geometry(header: SliceHeader) -> bool:
    if header.position is None or header.orientation is None:
        return False
    return bool(np.linalg.norm(_compute_normal(header)) > 0.5)


def _compute_normal(header: SliceHeader) -> np.ndarray:
    directions = np.reshape(header.orientation or (), (2, 3))
    return np.cross(*directions)


def _split_volumes(slices: list[Slice]) -> Iterator[list[Slice]]:
    """Parallel slices, sorted along their normal. A repeated position starts another volume."""
    orientations = np.array([item.header.orientation for item in slices])
    positions = np.array([item.header.position for item in slices])
    remaining = np.arange(len(slices))
    while remaining.size:
        deviations = abs(orientations[remaining] - orientations[remaining[0]]).max(1)
        is_parallel = deviations <= ORIENTATION_TOLERANCE
        indices, remaining = remaining[is_parallel], remaining[~is_parallel]
        distances = positions[indices] @ _compute_normal(slices[indices[0]].header)
        order = distances.argsort()
        starts = np.flatnonzero(np.diff(distances[order]) > POSITION_TOLERANCE) + 1
        volumes = defaultdict(list)
        for repetitions in np.split(indices[order], starts):  # time points or echoes
            for repetition, index in enumerate(sorted(repetitions)):
                volumes[repetition].append(slices[index])
        yield from volumes.values()


def _compute_grid(slices: list[Slice]) -> VoxelGrid | None:
    """Its third axis joins the first and last slice, so it is sheared for a tilted gantry."""
    first, affine = slices[0].header, np.eye(4)
    row_spacing, column_spacing, thickness = first.spacing
    affine[:3, :2] = np.reshape(first.orientation or (), (2, 3)).T * [column_spacing, row_spacing]
    affine[:3, 3] = first.position
    if len(slices) > 1:
        affine[:3, 2] = (np.array(slices[-1].header.position) - affine[:3, 3]) / (len(slices) - 1)
    else:
        affine[:3, 2] = _compute_normal(first) * thickness
    if not is_valid_affine(affine):
        return None
    height, width = slices[0].file.size
    return VoxelGrid((width, height, len(slices)), LPS_TO_RAS @ affine).orient_canonically(2)


def _build_sequence(slices: list[Slice], grid: VoxelGrid | None, name: str) -> FrameSequence:
    notes, has_certain_order = [], True
    if grid:
        slices = slices[:: grid.frame_direction]
        notes.append(f"read as {grid.plane_name} slices")
    if grid and len(slices) > 1:
        gaps = np.linalg.norm(np.diff([item.header.position for item in slices], axis=0), axis=1)
        if abs(gaps / gaps.mean() - 1).max() > MAX_GAP_DEVIATION:
            notes.append("the slices are unevenly spaced, so the affine has their mean spacing")
        numbers = [(item.file.instance_number or 0, item.frame_index) for item in slices]
        has_certain_order = not grid.flips[2] and numbers == sorted(numbers)
    frames = []
    for number, item in enumerate(slices):
        file = item.file
        properties = file.path, file.size, file.is_8_bit
        stored = DicomFile(*properties, len(file.slices), file.transfer_syntax)
        frame = Frame(
            file.path, DicomSlice(*properties, stored, item.header.scaling), item.frame_index
        )
        frame = replace(frame, number=number) if len(file.slices) > 1 else frame
        frames.append(replace(frame, transform=grid.plane_transform) if grid else frame)
    files = list(dict.fromkeys(frame.path for frame in frames))
    patient_key = slices[0].file.patient_key
    return FrameSequence(
        "dicom", name, frames, files, grid, patient_key, tuple(notes), has_certain_order
    )
