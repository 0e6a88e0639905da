"""The record that an exported image carries through an annotation tool and back.

Tools return the image files unchanged, but none returns other files. So the record is a PNG text
chunk or a JPEG comment, and pixels that a tool cannot display are private PNG chunks.
"""

import io
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image, PngImagePlugin
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields
from ddb.ingestion.decoding.image_decoder import PixelData, read_pixels, read_size, translate_errors
from ddb.ingestion.image_source import ImagePart, ImageSource

RECORD_PREFIX = b"ddb export "
PREFIX_SEARCH_BYTES, MAX_RECORD_BYTES = 128, 2**20
PNG_SIGNATURE, JFIF_HEADER = b"\x89PNG", b"\xff\xd8\xff\xe0\x00\x10"
PNG_HEADER_BYTES, PNG_TRAILER_BYTES, JFIF_HEADER_BYTES = 33, 12, 20
# Ancillary and private. libpng refuses chunks of more than 8 MB.
PIXEL_CHUNK_TYPE, PIXEL_CHUNK_BYTES = b"ddPx", 2**20
MAX_EMBEDDED_BYTES = 2**31
ArrayName = Literal["values", "palette", "alpha", "valid_mask"]
ARRAY_NAMES: tuple[ArrayName, ...] = ("values", "palette", "alpha", "valid_mask")


class RecordModel(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class ArrayFormat(RecordModel):
    name: ArrayName
    dtype: Annotated[str, Field(pattern=r"^[<>|][buif][1248]$")]
    shape: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class PixelFormat(RecordModel):
    """The fields of the embedded PixelData."""

    arrays: Annotated[tuple[ArrayFormat, ...], Field(min_length=1)]  # `values` is the first
    nodata: float | None
    band_names: tuple[str | None, ...]
    band_colors: tuple[str | None, ...]
    is_alpha_ambiguous: bool
    is_plain_tiff: bool


class ExportRecord(RecordModel):
    has_background: bool  # whether the model has that class
    label_digest: str  # of the pre-annotations
    scene_size: tuple[PositiveInt, PositiveInt] | None = None  # of the scene of a window
    gsd: float | None = Field(None, gt=0)  # meters per pixel
    pixels: PixelFormat | None = None
    intensity: IntensityFields | None = None  # how the model saw `pixels`


@dataclass(frozen=True)
class ExportedImage(ImagePart):
    """The image that an exported file stands for, with all of its bands and its resolution."""

    record: ExportRecord = field(compare=False)  # it holds lists, which cannot be hashed

    def __str__(self) -> str:
        return str(self.path)

    def read_size(self) -> tuple[int, int]:
        return read_size(self.path)

    def has_high_bit_depth(self) -> bool:
        pixels = self.record.pixels
        return pixels is not None and pixels.arrays[0].dtype not in ("|u1", "|b1")

    def read_pixels(self, is_mask: bool = False) -> PixelData:
        if (pixels := self.record.pixels) is None:
            return read_pixels(self.path, is_mask)
        with translate_errors(self.path):
            arrays = self._read_arrays(pixels.arrays)
            return PixelData(
                arrays["values"],
                arrays.get("palette"),
                arrays.get("alpha"),
                orientation=1,
                valid_mask=arrays.get("valid_mask"),
                **pixels.model_dump(exclude={"arrays"}),
            )

    def _read_arrays(self, formats: tuple[ArrayFormat, ...]) -> dict[str, np.ndarray]:
        byte_count = sum(array.byte_count for array in formats)
        content = b""
        if byte_count <= MAX_EMBEDDED_BYTES and formats[0].shape[:2] == self.read_size():
            with Image.open(self.path, formats=["png"]) as image:
                image.load()
                chunks = getattr(image, "private_chunks", [])
            compressed = b"".join(chunk[1] for chunk in chunks if chunk[0] == PIXEL_CHUNK_TYPE)
            content = zlib.decompressobj().decompress(compressed, byte_count)
        if len(content) != byte_count:
            raise UserError(
                f"{self.path} was edited or damaged, and has lost the original pixels that ddb "
                "stored in it; replace it with the file of that name that ddb exported"
            )
        stream = io.BytesIO(content)
        return {
            array.name: np.frombuffer(stream.read(array.byte_count), array.dtype)
            .reshape(array.shape)
            .copy()
            for array in formats
        }


def read_export_record(path: Path) -> ExportRecord | None:
    """None for any other file. One that is unreadable is reported when it is decoded."""
    with suppress(OSError, ValidationError), path.open("rb") as file:
        if (offset := file.read(PREFIX_SEARCH_BYTES).find(RECORD_PREFIX)) >= 0:
            file.seek(offset + len(RECORD_PREFIX))
            return ExportRecord.model_validate_json(file.readline(MAX_RECORD_BYTES))
    return None


def find_recorded_intensity(
    images: Sequence[ImageSource], selection: IntensityFields, window: tuple[float, float] | None
) -> IntensityFields | None:
    """The mapping of the dataset that all `images` were exported from, if the settings are equal.

    A range that is estimated from a few of its images would give them another contrast.
    """
    recorded = [image.record.intensity for image in images if isinstance(image, ExportedImage)]
    if not recorded or len(recorded) < len(images) or not (intensity := recorded[0]):
        return None
    first, second = ([band.index for band in f.bands or ()] for f in (intensity, selection))
    has_equal_bands = (
        first == second or intensity.band_selection == selection.band_selection == "auto"
    )
    return intensity if has_equal_bands and intensity.intensity_window == window else None


def insert_export_record(content: bytes, record: ExportRecord) -> bytes:
    """The PNG or JPEG file `content` with `record`. Its pixels are not encoded again."""
    text = RECORD_PREFIX + record.model_dump_json().encode() + b"\n"
    if content.startswith(PNG_SIGNATURE):
        offset, segment = PNG_HEADER_BYTES, _encode_chunk(b"tEXt", b"Comment\0" + text)
    else:
        offset = JFIF_HEADER_BYTES if content.startswith(JFIF_HEADER) else 2
        segment = b"\xff\xfe" + (len(text) + 2).to_bytes(2) + text
    return content[:offset] + segment + content[offset:]


def embed_pixels(content: bytes, pixels: PixelData) -> tuple[bytes, PixelFormat]:
    """The PNG file `content` with `pixels` after its own, and the format for its record."""
    arrays = {name: array for name in ARRAY_NAMES if (array := getattr(pixels, name)) is not None}
    compressed = zlib.compress(b"".join(array.tobytes() for array in arrays.values()), 1)
    chunks = (
        _encode_chunk(PIXEL_CHUNK_TYPE, compressed[start : start + PIXEL_CHUNK_BYTES])
        for start in range(0, len(compressed), PIXEL_CHUNK_BYTES)
    )
    pixel_format = PixelFormat(
        arrays=tuple(
            ArrayFormat(name=name, dtype=array.dtype.str, shape=array.shape)
            for name, array in arrays.items()
        ),
        nodata=pixels.nodata,
        band_names=pixels.band_names,
        band_colors=pixels.band_colors,
        is_alpha_ambiguous=pixels.is_alpha_ambiguous,
        is_plain_tiff=pixels.is_plain_tiff,
    )
    parts = [content[:-PNG_TRAILER_BYTES], *chunks, content[-PNG_TRAILER_BYTES:]]
    return b"".join(parts), pixel_format


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    PngImagePlugin.putchunk(chunk := io.BytesIO(), chunk_type, data)
    return chunk.getvalue()
