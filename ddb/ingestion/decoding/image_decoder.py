"""Decode image files to their stored pixel values."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ddb.core.errors import UserError
from ddb.ingestion.decoding.tiff_header import (
    SIGNED_INTEGER,
    Tag,
    TiffPage,
    is_tiff,
    read_tiff_pages,
)
from ddb.ingestion.image_source import ImagePart, ImageSource
from ddb.ingestion.pixel_data import PixelData as PixelData

MAX_PIXELS = 170_000_000  # just below Pillow's decompression bomb limit
TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} megapixels; cut it into tiles"
SEVERAL_FRAMES = "holds several frames; save each as a file of its own"
REDUCED_BY_PILLOW = (
    "was reduced to 8 bits by Pillow; pass the file's path, or its values as a NumPy array"
)
# EXIF orientation -> (transpose, then flip the rows, then flip the columns)
EXIF_TRANSFORMS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    transpose, flip_rows, flip_columns = EXIF_TRANSFORMS.get(orientation, (False, False, False))
    values = values.swapaxes(0, 1) if transpose else values
    return values[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]


@contextmanager
def translate_errors(origin: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UserError(f"{origin} {TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{origin} cannot be read (it is empty, damaged or not an image); replace or remove it"
        ) from None
    except (UserError, MemoryError):
        raise
    except Exception as error:  # decoders raise any exception type on corrupt files
        raise UserError(f"{origin} cannot be read ({error}); replace or remove it") from None


def _read_header(file: IO[bytes], origin: object) -> TiffPage | Image.Image:
    header = next(read_tiff_pages(file)) if is_tiff(file) else Image.open(file)
    if math.prod(header.size) > MAX_PIXELS:
        raise UserError(f"{origin} {TOO_LARGE}")
    return header


def read_size(path: ImageSource) -> tuple[int, int]:
    """(height, width) as stored, from the header alone."""
    if isinstance(path, ImagePart):
        return path.read_size()
    with translate_errors(path), path.open("rb") as file:
        width, height = _read_header(file, path).size
        return height, width


def read_orientation(path: ImageSource) -> int:
    """The EXIF or TIFF orientation that `read_pixels` applies."""
    if isinstance(path, ImagePart):
        return 1
    with translate_errors(path), path.open("rb") as file:
        return _get_orientation(_read_header(file, path))


def read_tiff_band_count(path: Path) -> int | None:
    """The number of samples per pixel; None if the file is not a TIFF."""
    with translate_errors(path), path.open("rb") as file:
        return next(read_tiff_pages(file)).band_count if is_tiff(file) else None


def has_high_bit_depth(path: ImageSource) -> bool:
    """Whether the header declares a value range other than 0-255."""
    if isinstance(path, ImagePart):
        return path.has_high_bit_depth()
    with translate_errors(path), path.open("rb") as file:
        header = _read_header(file, path)
        if isinstance(header, TiffPage):
            return header.bit_depth > 8 or header.tags.get(Tag.SAMPLE_FORMAT) == SIGNED_INTEGER
        return header.mode[0] in "IF" or _pillow_would_rescale(header)


def read_pixels(path: ImageSource, is_mask: bool = False) -> PixelData:
    """The format is recognized by content. With `is_mask`, no value is converted for display."""
    if isinstance(path, ImagePart):
        return path.read_pixels(is_mask)
    with translate_errors(path), path.open("rb") as file:
        return _decode_file(file, path, is_mask)


def _decode_file(file: IO[bytes], origin: object, is_mask: bool = False) -> PixelData:
    header = _read_header(file, origin)
    if isinstance(header, TiffPage):
        return _decode_tiff(file, header, origin, is_mask)
    _validate_single_frame(header, origin)
    if not _pillow_would_rescale(header):
        return _convert_pillow_image(header)._replace(is_lossy=_is_lossy(header, file))
    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its pixel data is damaged")
    orientation = _get_orientation(header)
    values = apply_orientation(values, orientation)
    alpha = values[..., 3] if values.shape[2:] == (4,) else None
    return PixelData(values[..., 2::-1] if values.ndim == 3 else values, None, alpha, orientation)


def _is_lossy(image: Image.Image, file: IO[bytes]) -> bool:
    file.seek(0)
    # VP8L is the chunk of lossless WebP.
    return image.format in ("JPEG", "MPO") or (
        image.format == "WEBP" and b"VP8L" not in file.read()
    )


def _decode_tiff(file: IO[bytes], page: TiffPage, origin: object, is_mask: bool) -> PixelData:
    from ddb.ingestion.decoding.tiff import decode_tiff

    if page.is_auxiliary:
        raise UserError(
            f"{origin} starts with a preview, as camera raw files do; export it as a plain TIFF"
        )
    other_pages = islice(read_tiff_pages(file), 1, None)
    if any(other.size == page.size and not other.is_auxiliary for other in other_pages):
        raise UserError(f"{origin} {SEVERAL_FRAMES}")
    pixels, orientation = decode_tiff(file, page, origin, is_mask), _get_orientation(page)
    alpha, valid_mask = (
        None if plane is None else apply_orientation(plane, orientation)
        for plane in (pixels.alpha, pixels.valid_mask)
    )
    values = apply_orientation(pixels.values, orientation)
    return pixels._replace(
        values=values, alpha=alpha, valid_mask=valid_mask, orientation=orientation
    )


def decode_pillow_image(image: Image.Image) -> PixelData:
    """Convert a PIL image, and decode its file again if Pillow has dropped bits or bands."""
    origin = getattr(image, "filename", "") or "the image"
    with translate_errors(origin):
        if getattr(image, "tile", None):  # not loaded yet, so not edited either
            needs_file = image.format == "TIFF" or _pillow_would_rescale(image)
            if needs_file and (file := getattr(image, "fp", None)) and _is_still(image):
                return _decode_file(file, origin)
            return _convert_pillow_image(image)
        if image.format in ("TIFF", "PNG", "PPM") and os.path.isfile(origin):
            with Image.open(origin) as original:
                if not _pillow_would_rescale(original):
                    return _convert_pillow_image(image)
                if original.tobytes() == image.tobytes():
                    return read_pixels(Path(origin))
            raise UserError(f"{origin} {REDUCED_BY_PILLOW}")
        if image.format == "TIFF" and _pillow_would_rescale(image):
            raise UserError(f"{origin} {REDUCED_BY_PILLOW}")
        return _convert_pillow_image(image)._replace(is_depth_unknown=True)


def _is_still(image: Image.Image) -> bool:
    """False for a page of a stack that Pillow decodes without loss."""
    return not getattr(image, "is_animated", False) or _pillow_would_rescale(image)


def _convert_pillow_image(image: Image.Image) -> PixelData:
    orientation = _get_orientation(image)
    image.load()
    pending_orientation = _get_orientation(image)  # loading rotates a TIFF and removes its tag
    palette = alpha = None
    if image.mode in ("P", "PA"):
        palette = np.zeros((256, 3), np.uint8)
        colors = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        palette[: len(colors)] = colors
    elif image.mode not in ("1", "L", "LA", "RGB", "RGBA", "F") and image.mode[0] != "I":
        image = image.convert("RGB")
    values = apply_orientation(np.asarray(image), pending_orientation)
    if image.mode in ("LA", "PA", "RGBA"):
        alpha = values[..., -1]
        values = values[..., :3] if image.mode == "RGBA" else values[..., 0]
    return PixelData(values, palette, alpha, orientation)


def _get_orientation(header: TiffPage | Image.Image) -> int:
    tags = header.tags if isinstance(header, TiffPage) else header.getexif()
    orientation = tags.get(Tag.ORIENTATION)
    return orientation if orientation in EXIF_TRANSFORMS else 1


def _pillow_would_rescale(image: Image.Image) -> bool:
    """Pillow cuts 16-bit color to 8 bits, drops TIFF bands, and stretches a PPM to 0-255."""
    if tags := getattr(image, "tag_v2", None):
        has_more_bands = tags.get(ExifTags.Base.SamplesPerPixel, 1) > len(image.getbands())
        is_8_bit = image.mode[0] not in "IF"
        is_signed = tags.get(Tag.SAMPLE_FORMAT, [1])[0] == SIGNED_INTEGER
        is_deeper = tags.get(Tag.BITS_PER_SAMPLE, [1])[0] > 8
        return has_more_bands or (is_8_bit and (is_signed or is_deeper))
    tiles = getattr(image, "tile", [])
    return any(
        tile.codec_name == "ppm"
        or (image.format != "BMP" and image.mode[:3] == "RGB" and ";16" in str(tile.args))
        for tile in tiles[:1]
    )


def _validate_single_frame(image: Image.Image, origin: object) -> None:
    # Additional frames of a JPEG, or of another size, are previews.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        size = image.size
        image.seek(1)
        if image.size == size:
            raise UserError(f"{origin} {SEVERAL_FRAMES}")
        image.seek(0)
