"""Decode what a caller passes to a model: a path, a part of a file, a PIL image or an array."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from ddb.core.errors import UserError
from ddb.core.intensity import MAX_BANDS, IntensityFields
from ddb.ingestion.decoding.image_decoder import PixelData, decode_pillow_image, read_pixels
from ddb.ingestion.image_source import ImagePart

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | ImagePart | PixelData


def describe_origin(source: ImageInput) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, ImagePart):
        return str(source)
    return "the array" if isinstance(source, np.ndarray) else "the image"


def decode_input(
    source: ImageInput, intensity: IntensityFields, has_band_list: bool
) -> tuple[PixelData, IntensityFields]:
    """The pixels of `source`, and the mapping whose band indices refer to them."""
    if isinstance(source, PixelData):
        return source, intensity
    if isinstance(source, Image.Image):
        return decode_pillow_image(source), intensity
    if isinstance(source, str | os.PathLike | ImagePart):
        return read_pixels(source if isinstance(source, ImagePart) else Path(source)), intensity
    if not isinstance(source, np.ndarray):
        raise UserError(
            f"a {type(source).__name__} is not an image; pass a path, a PIL image or a NumPy array"
        )
    if has_band_list and source.ndim == 3 and source.size and source.shape[2] <= MAX_BANDS:
        return _wrap_array(source), intensity
    array, intensity = _match_array_bands(source, intensity)
    return _wrap_array(array), intensity


def _match_array_bands(
    array: np.ndarray, intensity: IntensityFields
) -> tuple[np.ndarray, IntensityFields]:
    """An array has all bands of the training files in their order, or else the model's in its."""
    channel_count = array.shape[2] if array.ndim == 3 else 1
    model_indices = list(dict.fromkeys(band.index for band in intensity.bands or []))
    counts = {len(model_indices), intensity.file_band_count} if model_indices else {1, 2, 3, 4}
    if array.ndim not in (2, 3) or not array.size or channel_count not in counts:
        expected = "(H, W) or (H, W, 3)"
        if model_indices:
            shapes = " or ".join(f"(H, W, {count})" for count in sorted(filter(None, counts)))
            expected = f"{shapes}, for the model's bands {intensity.describe_bands()}"
        raise UserError(f"the array has shape {array.shape}; give {expected}")
    if not intensity.bands:
        if array.ndim == 3:  # a second or fourth channel is alpha
            array = array[..., 0] if channel_count < 3 else array[..., :3]
    elif channel_count != intensity.file_band_count:
        bands = [
            band.model_copy(update={"index": model_indices.index(band.index) + 1})
            for band in intensity.bands
        ]
        intensity = intensity.model_copy(update={"bands": bands, "file_band_count": channel_count})
    return array, intensity


def _wrap_array(array: np.ndarray) -> PixelData:
    valid_mask = None
    if isinstance(array, np.ma.MaskedArray):  # as rasterio's `read(masked=True)` returns
        is_masked = np.atleast_3d(np.ma.getmaskarray(array))
        is_zero_nodata = array.fill_value == 0 or array.dtype == np.uint8
        valid_mask, array = ~(is_masked.all(2) if is_zero_nodata else is_masked.any(2)), array.data
    return PixelData(array, None, None, 1, valid_mask=valid_mask)
