"""Map decoded pixels to the image that a network receives, and resize it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields, IntensityRange
from ddb.ingestion.decoding.band_selection import (
    count_bands,
    extract_bands,
    find_band_indices,
    find_listed_indices,
    is_alpha_measurement,
)
from ddb.ingestion.decoding.image_decoder import REDUCED_BY_PILLOW, PixelData
from ddb.ingestion.decoding.intensity_range import (
    compute_clipped_fraction,
    estimate_image_range,
    is_8_bit,
    is_low_contrast,
    scale_values,
)

MAX_RESIZE_CHANNELS = 4  # the limit of OpenCV's area interpolation


class RangeFit(NamedTuple):
    """How an image's values fit the intensity ranges of a dataset or model."""

    clipped_fraction: float  # over all bands
    is_low_contrast: bool  # in every band
    # The band that is clipped most, or the whole photograph, and its range.
    pixels: PixelData
    intensity_range: IntensityRange
    label: str  # of that range, for messages


@dataclass(frozen=True)
class BandSelector:
    """The bands of one file that a dataset or model uses. It serves all windows of that file."""

    indices: list[int]  # from 1
    has_alpha_band: bool  # whether the band declared as alpha is a measurement

    @classmethod
    def from_pixels(
        cls,
        pixels: PixelData,
        intensity: IntensityFields,
        origin: object,
        owner: str = "model",
        band_list: Sequence[int | str] | None = None,
    ) -> "BandSelector":
        """`origin` and `owner` name the image and the holder of `intensity` in errors.

        `band_list` replaces the search for the bands of `intensity`.
        """
        if (dtype := pixels.values.dtype).kind not in "buif":
            raise UserError(f"{origin} holds {dtype} values; convert them to real numbers")
        if band_list:
            indices = find_listed_indices(pixels, band_list, intensity, origin)
        else:
            indices = find_band_indices(pixels, intensity, origin, owner)
        return cls(indices, max(indices) > count_bands(pixels) or is_alpha_measurement(pixels))

    def __call__(self, pixels: PixelData) -> PixelData:
        return extract_bands(pixels, self.indices, self.has_alpha_band)


def select_bands(pixels: PixelData, intensity: IntensityFields, origin: object) -> PixelData:
    """The bands that `intensity` uses, in its order, with their nodata in `valid_mask`."""
    return BandSelector.from_pixels(pixels, intensity, origin)(pixels)


def split_bands(pixels: PixelData) -> list[PixelData]:
    """One (H, W) image for each band of the selected `pixels`."""
    planes = np.moveaxis(np.atleast_3d(pixels.values), 2, 0)
    return [pixels._replace(values=plane) for plane in planes]


def complete_ranges(pixels: PixelData, intensity: IntensityFields) -> IntensityFields:
    """`intensity`, with ranges from the selected `pixels` if they need some and it has none."""
    if is_8_bit(pixels) or has_intensity_range(intensity):
        return intensity
    return intensity.override_range(*estimate_image_range(pixels))


def map_intensity(pixels: PixelData, intensity: IntensityFields, origin: object) -> np.ndarray:
    """(H, W, C) of `intensity.image_dtype`, from the result of `select_bands`."""
    intensity = complete_ranges(pixels, intensity)
    values, dtype = pixels.values, intensity.image_dtype
    first_range = (intensity.bands[0] if intensity.bands else intensity).intensity_range
    if pixels.is_depth_unknown and first_range and _is_reduced(values, first_range):
        raise UserError(f"{origin} has the values of a 16-bit image that {REDUCED_BY_PILLOW}")
    if is_8_bit(pixels):
        values = values * np.uint8(255) if values.dtype == bool else values
        values = values if dtype == np.uint8 else values * np.uint16(257)
    elif intensity.bands:
        values = np.empty(np.atleast_3d(values).shape, dtype)
        for channel, (part, band) in enumerate(
            zip(split_bands(pixels), intensity.bands, strict=True)
        ):
            values[..., channel] = scale_values(part.values, band.intensity_range, dtype)
    else:
        assert intensity.intensity_range
        values = scale_values(values, intensity.intensity_range, dtype)
    image = (
        np.dstack([values] * intensity.channel_count)
        if values.ndim == 2
        else np.ascontiguousarray(values)
    )
    if pixels.valid_mask is None:
        return image
    return np.where(pixels.valid_mask[..., None], image, intensity.compute_fill_color())


def has_intensity_range(intensity: IntensityFields) -> bool:
    """False if the mapping comes from 8-bit files alone, and so says nothing about others."""
    return intensity.white is not None or bool(intensity.bands and intensity.bit_depth == 16)


def measure_range_fit(pixels: PixelData, intensity: IntensityFields) -> RangeFit | None:
    """For the result of `select_bands`. None if no range is applied to it, or a window is."""
    if is_8_bit(pixels) or intensity.intensity_window or not has_intensity_range(intensity):
        return None
    if intensity.bands:
        bands = zip(split_bands(pixels), intensity.bands, strict=True)
        parts = [(part, band.intensity_range, f" of band {band}") for part, band in bands]
    else:
        assert intensity.intensity_range
        parts = [(pixels, intensity.intensity_range, "")]
    fractions = [compute_clipped_fraction(part, levels) for part, levels, _ in parts]
    is_flat = all(is_low_contrast(part, levels) for part, levels, _ in parts)
    part, levels, suffix = parts[np.argmax(fractions)]
    label = f"intensity range {levels.black:g} to {levels.white:g}{suffix}"
    return RangeFit(float(np.mean(fractions)), is_flat, part, levels, label)


def _is_reduced(values: np.ndarray, intensity_range: IntensityRange) -> bool:
    """Whether 8-bit `values` are what Pillow's `convert` leaves of an image in the range.

    Of color it keeps the high byte, and it clips gray at 255.
    """
    low, high = intensity_range.black // 256, intensity_range.white // 256 + 1
    if values.dtype != np.uint8 or intensity_range.white <= 255 or not values.any():
        return False
    is_high_byte = high - low <= 64 and ((low <= values) & (values <= high)).mean() > 0.9
    return bool(is_high_byte or (values == 255).mean() > 0.9)


def is_blank(image: np.ndarray) -> bool:
    return bool((image[0] == image[0, 0]).all() and (image == image[0]).all())


def resize_image(
    image: np.ndarray, size: tuple[int, int], valid_mask: np.ndarray | None = None
) -> np.ndarray:
    """(H, W, C) to (*size, C): by area when shrinking, bilinear when enlarging.

    Pixels that are False in the (H, W) `valid_mask` do not contribute to valid ones.
    """
    if valid_mask is None or valid_mask.all() or image.shape[:2] == size:
        return _resize_channels(image, size)
    weights = valid_mask.astype(np.float32)[..., None]
    total_weights = _resize_channels(weights, size).clip(min=1e-12)
    resized = np.empty((*size, image.shape[2]), image.dtype)
    for channel in range(image.shape[2]):
        mean = _resize_channels(image[..., channel, None] * weights, size) / total_weights
        resized[..., channel] = mean[..., 0].round().clip(0, np.iinfo(image.dtype).max)
    fill_color = image[np.unravel_index(valid_mask.argmin(), valid_mask.shape)]
    resized[~resize_mask(valid_mask, size)] = fill_color
    return resized


def _resize_channels(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    is_reduction = size[0] < image.shape[0] and size[1] <= image.shape[1]
    method = cv2.INTER_AREA if is_reduction else cv2.INTER_LINEAR
    groups = [
        cv2.resize(image[..., start : start + MAX_RESIZE_CHANNELS], size[::-1], None, 0, 0, method)
        for start in range(0, image.shape[2], MAX_RESIZE_CHANNELS)
    ]
    return np.atleast_3d(groups[0]) if len(groups) == 1 else np.dstack(groups)


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(H, W) uint8 or bool to `size`, by nearest-neighbor sampling at pixel centers."""
    resized = cv2.resize(mask.view(np.uint8), size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return resized.view(mask.dtype)
