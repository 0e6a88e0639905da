"""A frame, the source that decodes it, and the sequence that it belongs to."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import PixelData, read_pixels
from ddb.ingestion.frames.geometry import PlaneTransform, VoxelGrid
from ddb.ingestion.image_source import ImagePart, ImageSource

MAX_FRAME_PIXELS, MAX_FRAME_COUNT, MAX_VOLUME_BYTES = 64_000_000, 1_000_000, 2**32


def validate_frame_size(path: Path, size: tuple[int, ...], frame_count: int) -> None:
    """Check what a header declares, before any memory is allocated for it."""
    if min(*size, frame_count) < 1:
        raise UserError(f"{path} declares no pixels; replace or remove it")
    if math.prod(size) > MAX_FRAME_PIXELS:
        raise UserError(
            f"{path} declares frames of {size[1]}x{size[0]} pixels, and the limit is "
            f"{MAX_FRAME_PIXELS // 10**6} megapixels; crop or downsample it"
        )
    if frame_count > MAX_FRAME_COUNT:
        raise UserError(f"{path} has more than {MAX_FRAME_COUNT} frames; split it into parts")


def validate_volume_bytes(path: Path, byte_count: int) -> None:
    if byte_count > MAX_VOLUME_BYTES:
        raise UserError(
            f"{path} declares {byte_count / 2**30:.1f} GiB of voxels, and the limit is "
            f"{MAX_VOLUME_BYTES // 2**30} GiB; crop it, or split it into parts"
        )


def format_frame_name(sequence_name: str, number: int) -> str:
    return f"{sequence_name}/{number:06d}"


def get_sequence_name(entry_name: str) -> str | None:
    """The inverse of `format_frame_name`; None for the name of a file."""
    match = re.fullmatch(r"(.+)/\d{6}", entry_name)
    return match[1] if match else None


def build_band_pixels(values: np.ndarray, names: tuple[str | None, ...]) -> PixelData:
    """(H, W, C) `values` whose bands are measurements and not colors."""
    colors = ("undefined",) * len(names)
    return PixelData(values, None, None, 1, band_names=names, band_colors=colors)


@dataclass(frozen=True)
class FrameSource(ABC):
    """What is needed to decode a frame. It is small, since each frame is pickled with it."""

    path: Path
    size: tuple[int, int]  # (height, width) of the result of `read_frame`
    is_8_bit: bool

    @abstractmethod
    def read_frame(self, index: int, is_mask: bool) -> PixelData: ...


@dataclass(frozen=True)
class StillImage(FrameSource):
    """An image file, for a mask that is transformed like its slice."""

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        return read_pixels(self.path, is_mask)


@dataclass(frozen=True)
class Frame(ImagePart):
    source: FrameSource
    index: int  # in the source
    transform: PlaneTransform = field(default_factory=PlaneTransform)
    number: int | None = None  # in the sequence; None if the file holds no other frame

    def __str__(self) -> str:
        return str(self.path) if self.number is None else f"{self.path} (frame {self.number})"

    def read_size(self) -> tuple[int, int]:
        height, width = self.source.size
        return (width, height) if self.transform.transpose else (height, width)

    def has_high_bit_depth(self) -> bool:
        return not self.source.is_8_bit

    def read_pixels(self, is_mask: bool = False) -> PixelData:
        pixels = self.source.read_frame(self.index, is_mask)
        planes = {"values": pixels.values, "alpha": pixels.alpha, "valid_mask": pixels.valid_mask}
        values, alpha, valid_mask = (
            None if plane is None else np.ascontiguousarray(self.transform.apply(plane))
            for plane in planes.values()
        )
        assert values is not None
        return pixels._replace(values=values, alpha=alpha, valid_mask=valid_mask)


@dataclass(frozen=True, eq=False)
class FrameSequence:
    """A volume, stack or video. Its frames are in the order and orientation that is shown."""

    kind: Literal["dicom", "nifti", "stack", "video"]
    name: str  # relative, without an extension
    frames: list[Frame]
    files: list[Path]
    grid: VoxelGrid | None = None  # if the file has a position in the patient
    patient_key: str | None = field(default=None, repr=False)  # is never stored or printed
    notes: tuple[str, ...] = ()
    has_certain_order: bool = True  # False if other tools may order the slices differently
    page_axes: tuple[tuple[str, int], ...] = ()  # of a stack: the name and length of each axis

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def is_single_image(self) -> bool:
        """Such as a radiograph, or a TIFF whose pages are all channels."""
        return len(self.frames) == 1 and self.kind in ("dicom", "stack")

    def __str__(self) -> str:
        is_series = self.kind == "dicom" and len(self.files) > 1
        return f"the series of {self.path}" if is_series else str(self.path)


def has_multi_frame_files(images: Iterable[ImageSource]) -> bool:
    """Threads share the decoder of such a file, whereas each process would decode all of it."""
    return any(isinstance(image, Frame) and image.number is not None for image in images)


def list_frames(source: FrameSource, count: int, grid: VoxelGrid | None = None) -> list[Frame]:
    """The frames of one file, in the orientation and order of `grid`."""
    indices = range(count)[:: grid.frame_direction if grid else 1]
    transform = grid.plane_transform if grid else PlaneTransform()
    return [
        Frame(source.path, source, index, transform, number if count > 1 else None)
        for number, index in enumerate(indices)
    ]
