"""Encode an image for an annotation tool, so that ddb can still train on it afterwards."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ddb.core.intensity import IntensityFields
from ddb.core.visualization import to_display_image
from ddb.ingestion.decoding.image_decoder import PixelData
from ddb.ingestion.export_record import PNG_SIGNATURE, embed_pixels
from ddb.ingestion.image_source import ImageSource
from ddb.ingestion.scenes.resolution import get_scene, read_gsd

SUFFIX_BY_SIGNATURE = {PNG_SIGNATURE: ".png", b"\xff\xd8\xff": ".jpg"}


class EncodedImage(NamedTuple):
    content: bytes
    suffix: str
    record_fields: dict[str, object]  # of its ExportRecord


def encode_image(
    source: ImageSource, pixels: PixelData, mapped_image: np.ndarray, intensity: IntensityFields
) -> EncodedImage:
    """An upright PNG or JPEG file of the size of `pixels`, without loss.

    `mapped_image` is (H, W, C): the result of `intensity` on `pixels`. It is what the tool shows
    of an image that is no 8-bit photograph.
    """
    size = mapped_image.shape[0], mapped_image.shape[1]
    scene_size = get_scene(source, size)[1]
    fields: dict[str, object] = {
        "scene_size": None if scene_size == size else scene_size,
        "gsd": read_gsd(source, size),
    }
    is_photograph = pixels.values.dtype == np.uint8 and pixels.values.shape[2:] in ((), (3,))
    if is_photograph and pixels.orientation == 1 and isinstance(source, Path):
        content = source.read_bytes()
        for signature, suffix in SUFFIX_BY_SIGNATURE.items():
            if content.startswith(signature):
                return EncodedImage(content, suffix, fields)
    extras = (pixels.palette, pixels.alpha, pixels.nodata, pixels.valid_mask)
    if is_photograph and not intensity.bands and all(extra is None for extra in extras):
        return EncodedImage(_encode_png(pixels.values), ".png", fields)
    content, pixel_format = embed_pixels(_encode_png(to_display_image(mapped_image)), pixels)
    fields |= {"pixels": pixel_format, "intensity": intensity.dump_intensity()}
    return EncodedImage(content, ".png", fields)


def _encode_png(values: np.ndarray) -> bytes:
    Image.fromarray(values).save(buffer := io.BytesIO(), "png", compress_level=1)
    return buffer.getvalue()
