"""Read NIfTI-1 and NIfTI-2 volumes. nibabel parses the header, and the voxels are streamed."""

import gzip
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import PixelData, translate_errors
from ddb.ingestion.frames.file_types import import_extra
from ddb.ingestion.frames.frame import (
    FrameSequence,
    FrameSource,
    build_band_pixels,
    list_frames,
    validate_frame_size,
    validate_volume_bytes,
)
from ddb.ingestion.frames.geometry import VoxelGrid, is_valid_affine
from ddb.ingestion.frames.reader_cache import cache_reader
from ddb.ingestion.frames.rescaling import rescale_values
from ddb.ingestion.frames.spool import SliceSpool

MAX_BAND_COUNT = 8  # a longer fourth axis is time or diffusion, not a set of modalities
MAX_HEADER_BYTES = 2**26  # with its extensions
MAX_DEFLATE_RATIO = 1032
MAX_OPEN_VOLUMES = 3  # of masks, and of each channel


@dataclass(frozen=True)
class NiftiSource(FrameSource):
    shape: tuple[int, ...]  # (i, j, k)
    band_count: int
    dtype: np.dtype
    data_offset: int
    scaling: tuple[float, float]  # (slope, intercept)
    slice_axis: int
    channel: int  # the number of an nnU-Net channel file, otherwise 0

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        spools = _get_spool_cache(self.channel, is_mask)(self)
        bands = [spool.read_slice(index) for spool in spools]
        if self.dtype.names:  # RGB or RGBA
            return PixelData(np.dstack([bands[0][color] for color in "RGB"]), None, None, 1)
        values = rescale_values(np.dstack(bands) if len(bands) > 1 else bands[0], *self.scaling)
        if is_mask and values.dtype.kind == "f" and self.scaling != (1, 0):
            # A writer that scales labels to the range of int16 stores 2 as 1.99998.
            values = np.where(abs(values - values.round()) < 0.02, values.round(), values)
        if len(bands) == 1:
            return PixelData(values, None, None, 1)
        return build_band_pixels(values, (None,) * len(bands))


def _open_stream(path: Path) -> BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@cache
def _get_spool_cache(channel: int, is_mask: bool) -> Callable[[NiftiSource], list[SliceSpool]]:
    """The files of one case are read alternately, so they must not evict each other."""
    return cache_reader(MAX_OPEN_VOLUMES)(_spool_bands)


def _spool_bands(source: NiftiSource) -> list[SliceSpool]:
    width, height, depth = source.shape
    plane_bytes = width * height * source.dtype.itemsize

    def iterate_planes(stream: BufferedIOBase) -> Iterator[np.ndarray]:
        for _ in range(depth):
            if len(content := stream.read(plane_bytes)) < plane_bytes:
                raise ValueError("it holds fewer voxels than its header declares")
            yield np.frombuffer(content, source.dtype).reshape(height, width)

    with translate_errors(source.path), _open_stream(source.path) as stream:
        stream.seek(source.data_offset)
        spools = [
            SliceSpool(iterate_planes(stream), depth, 2 - source.slice_axis)
            for _ in range(source.band_count)
        ]
        stream.read(1)  # gzip verifies its checksum at the end
    return spools


def read_nifti_header(path: Path) -> Any:
    """A nibabel header, without the extensions, which may be of any size and hold DICOM fields."""
    nibabel = import_extra("nibabel", "NIfTI")
    with translate_errors(path), _open_stream(path) as stream:
        content = stream.read(nibabel.Nifti2Header.sizeof_hdr)
        for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
            if header_class.may_contain_header(content):
                header = header_class(content[: header_class.sizeof_hdr], check=False)
                if header["magic"] == header_class.single_magic and 2 <= header["dim"][0] <= 7:
                    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # often left at 0
                    return header
        raise ValueError("it has no valid NIfTI header")


def open_nifti(
    path: Path, name: str, directions: np.ndarray | None = None, channel: int = 0
) -> FrameSequence:
    """In the canonical orientation, or in the one closest to the (3, 3) `directions`."""
    header = read_nifti_header(path)
    with translate_errors(path):
        full_shape, dtype = (*map(int, header.get_data_shape()), 1), header.get_data_dtype()
        shape, band_count = full_shape[:3], math.prod(full_shape[3:])
        validate_frame_size(path, shape[1::-1], min(full_shape[2:]))
        _validate_voxel_data(path, header, band_count, math.prod(full_shape) * dtype.itemsize)
        if not is_valid_affine(affine := header.get_best_affine()):
            raise ValueError("its affine is singular or not finite")
        slope, intercept = header.get_slope_inter()
    grid = VoxelGrid(shape, affine)
    grid = grid.orient_canonically() if directions is None else grid.orient_to(directions)
    width, height = (shape[axis] for axis in sorted(grid.axes[:2]))
    validate_frame_size(path, (height, width), grid.view_shape[2])
    scaling = (1.0, 0.0) if slope is None else (float(slope), float(intercept))
    is_8_bit = bool(dtype.names) or (dtype == np.uint8 and scaling == (1, 0))
    offset = max(header.get_data_offset(), header.single_vox_offset)
    source = NiftiSource(
        path,
        (height, width),
        is_8_bit,
        shape,
        band_count,
        dtype,
        offset,
        scaling,
        grid.axes[2],
        channel,
    )
    notes = [f"read as {grid.plane_name} slices"]
    if band_count > 1:
        notes.append(f"the fourth axis is read as {band_count} bands")
    if not header["sform_code"] and not header["qform_code"]:
        notes.append("the header has no orientation, so the axes are assumed to be LAS")
    frames = list_frames(source, grid.view_shape[2], grid)
    return FrameSequence("nifti", name, frames, [path], grid, notes=tuple(notes))


def _validate_voxel_data(path: Path, header: Any, band_count: int, byte_count: int) -> None:
    dtype = header.get_data_dtype()
    if not dtype.names and dtype.kind not in "uif":
        raise UserError(f"{path} holds {dtype} voxels; save real numbers, such as their magnitude")
    if band_count > (1 if dtype.names else MAX_BAND_COUNT):
        raise UserError(
            f"{path} holds {band_count} volumes, and up to {MAX_BAND_COUNT} are read as bands; "
            "save each time point as a file of its own, as nibabel.four_to_three does"
        )
    validate_volume_bytes(path, byte_count)
    max_bytes = path.stat().st_size * (MAX_DEFLATE_RATIO if path.suffix.lower() == ".gz" else 1)
    if not 0 <= header.get_data_offset() <= min(MAX_HEADER_BYTES, max_bytes - byte_count):
        raise ValueError("it holds fewer voxels than its header declares")
