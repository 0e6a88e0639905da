"""Choose the intensity range of values that are not 8-bit, apply it, and measure what it loses."""

from statistics import median_low

import cv2
import numpy as np
from numpy.typing import DTypeLike

from ddb.core.intensity import IntensityRange
from ddb.ingestion.decoding.value_statistics import (
    ValueStatistics,
    compute_value_statistics,
    find_valid_values,
    sample_valid_values,
)
from ddb.ingestion.pixel_data import PixelData

NOMINAL_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
# The fraction of a nominal range that a dataset must span for that range to be used unchanged.
MIN_NOMINAL_COVERAGE, MIN_NOMINAL_COVERAGE_WITH_8_BIT = 0.8, 0.25
HEADROOM = 0.1  # of the span, past each percentile: small bright objects stay distinct
CLIPPING_TOLERANCE = 0.05  # of the span
MIN_GRAY_LEVELS = 16
MAX_FLAT_SPAN = 2  # gray levels


def combine_statistics(images: list[ValueStatistics], min_coverage: float) -> IntensityRange:
    images = [image for image in images if image.low < image.high] or images
    minimum, maximum = min(i.minimum for i in images), max(i.maximum for i in images)
    # The range covers the middle half of every image. A tail, such as a fire in one thermal frame,
    # extends it by no more than the span of a typical image.
    typical_images = [image for image in images if image.has_structure] or images
    span = median_low(image.high - image.low for image in typical_images)
    low = max(min(i.low for i in images), min(i.lower_quartile for i in images) - span)
    high = min(max(i.high for i in images), max(i.upper_quartile for i in images) + span)
    if low == high:
        low, high = minimum, maximum
    white = next((level for level in NOMINAL_WHITE_LEVELS if high <= level), None)
    if white and low >= 0 and (low == high or high - low >= min_coverage * white):
        return IntensityRange(0, white)
    if low == high:
        return IntensityRange(min(low, 0), max(high, 0))
    headroom = HEADROOM * (high - low)
    return IntensityRange(max(minimum, low - headroom), min(maximum, high + headroom))


def estimate_white_level(values: np.ndarray) -> int:
    """The smallest standard maximum that covers `values`, apart from a few hot pixels.

    Many cameras write 12 bits into a 16-bit file, which would otherwise appear black.
    """
    levels = (255, 1023, 4095, 16383) if values.dtype.kind in "iu" else (1, 255, 4095)
    return next((level for level in levels if (values > level).mean() < 0.001), 65535)


def estimate_image_range(pixels: PixelData) -> IntensityRange:
    """For an image without a dataset's range: its bit depth, if that preserves its contrast."""
    statistics = compute_value_statistics(pixels)
    if statistics is None:
        return IntensityRange(0, 1)
    nominal_range = IntensityRange(
        0, estimate_white_level(pixels.values[find_valid_values(pixels)])
    )
    is_in_range = statistics.minimum >= 0 and statistics.maximum <= 65535
    if is_in_range and not is_low_contrast(pixels, nominal_range):
        return nominal_range
    return combine_statistics([statistics], MIN_NOMINAL_COVERAGE_WITH_8_BIT)


def is_8_bit(pixels: PixelData) -> bool:
    return pixels.palette is not None or pixels.values.dtype in (np.uint8, bool)


def scale_values(
    values: np.ndarray, intensity_range: IntensityRange, dtype: DTypeLike = np.uint8
) -> np.ndarray:
    """Map `intensity_range` to the range of the unsigned `dtype`, with clipping. NaN becomes 0."""
    (black, white), maximum = intensity_range, np.iinfo(np.dtype(dtype).name).max
    with np.errstate(over="ignore"):  # nodata is often the largest float
        scaled = np.subtract(values, black, dtype=np.result_type(values, np.float32))
        scaled = scaled.astype(np.float32, copy=False)
        scaled *= maximum / (white - black)
    np.fmax(scaled, 0, out=scaled).clip(max=maximum, out=scaled)
    return scaled.round(out=scaled).astype(dtype)


def compute_clipped_fraction(pixels: PixelData, intensity_range: IntensityRange | None) -> float:
    """The fraction of valid values that the range clips by more than CLIPPING_TOLERANCE.

    It is 0 for 8-bit images and without a range. Nodata and a constant border do not count.
    """
    if intensity_range is None or is_8_bit(pixels):
        return 0.0
    black, white = intensity_range
    tolerance = CLIPPING_TOLERANCE * (white - black)
    values = sample_valid_values(pixels).values
    is_clipped = (values < black - tolerance) | (values > white + tolerance)
    return float(is_clipped.mean()) if values.size else 0.0


def is_low_contrast(pixels: PixelData, intensity_range: IntensityRange | None) -> bool:
    """Whether the range merges the image's values into fewer than MIN_GRAY_LEVELS of 255.

    It is False for 8-bit images, without a range, for a constant image, and for a small object
    on a flat background. It is True for an empty frame that holds only sensor noise.
    """
    if intensity_range is None or is_8_bit(pixels):
        return False
    values, fill_values = sample_valid_values(pixels)
    if not values.size:
        return False
    levels = scale_values(values, intensity_range)
    if np.ptp(np.percentile(levels, [1, 99])) >= MIN_GRAY_LEVELS:
        return False
    if np.unique(values).size == np.unique(levels).size:
        return False
    # The median filter removes hot pixels and keeps small objects.
    image = np.ascontiguousarray(scale_values(pixels.values, intensity_range))
    is_content = find_valid_values(pixels)
    is_content &= ~(np.isin(pixels.values, fill_values) & np.isin(image, (0, 255)))
    image[~is_content] = np.median(levels)
    return bool(np.ptp(cv2.medianBlur(image, 3)) < MIN_GRAY_LEVELS)


def is_flattened(pixels: PixelData, window: IntensityRange, has_bands: bool) -> bool | None:
    """Whether `window` leaves at most MAX_FLAT_SPAN levels. None for a constant image.

    A photograph has 8-bit levels. Bands have 16-bit ones, since they are standardized afterwards.
    """
    values = pixels.values[find_valid_values(pixels)]
    if not values.size or (minimum := values.min()) == (maximum := values.max()):
        return None
    dtype = np.uint16 if has_bands else np.uint8
    return bool(np.ptp(scale_values(np.array([minimum, maximum]), window, dtype)) <= MAX_FLAT_SPAN)
