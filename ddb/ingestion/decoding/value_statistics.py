"""Robust statistics of one image's stored values, without nodata."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from ddb.ingestion.pixel_data import PixelData

SAMPLE_PIXEL_COUNT = 250_000
TAIL_PERCENT = 0.1
# Taken for undeclared nodata anywhere in an image; any other value only along its border.
COMMON_FILL_VALUES = (0, 65535, 32767, -32767, -32768, -999, -9999)
MIN_FILL_MAGNITUDE = 1e30  # GIS tools use the largest float, at various precisions
MIN_FILL_BORDER_FRACTION = 0.1
MIN_FILL_GAP = 0.25  # between a fill value and the other values, relative to their span


class ValueSample(NamedTuple):
    values: np.ndarray  # (N,) float64, without nodata and fill values
    fill_values: list[float]


class ValueStatistics(NamedTuple):
    minimum: float  # fill values included
    low: float  # the percentile TAIL_PERCENT
    lower_quartile: float
    upper_quartile: float
    high: float
    maximum: float
    has_structure: bool  # False for sensor noise


def find_valid_values(pixels: PixelData) -> np.ndarray:
    """Bool, shaped like `pixels.values`: finite, not declared nodata and not transparent."""
    is_valid = np.isfinite(pixels.values)
    if pixels.nodata is not None:
        is_valid &= pixels.values != pixels.nodata
    if pixels.alpha is not None and pixels.alpha.any():
        is_valid[pixels.alpha == 0] = False
    if pixels.valid_mask is not None:
        is_valid[~pixels.valid_mask] = False
    return is_valid


def sample_valid_values(pixels: PixelData) -> ValueSample:
    """Valid values on a regular grid, without the constant that pads a rotated or cut scene."""
    stored = pixels.values
    grid = _subsample_pixels(pixels)
    values = grid.values[find_valid_values(grid)].astype(np.float64)
    extremes = [float(values.min()), float(values.max())] if values.size else []
    border = np.concatenate([stored[0], stored[-1], stored[:, 0], stored[:, -1]])
    candidates = [
        value
        for value in extremes
        if value in COMMON_FILL_VALUES
        or abs(value) > MIN_FILL_MAGNITUDE
        or (border == value).mean() >= MIN_FILL_BORDER_FRACTION
    ]
    if not candidates or not (others := values[~np.isin(values, candidates)]).size:
        return ValueSample(values, [])
    low, high = np.percentile(others, [TAIL_PERCENT, 100 - TAIL_PERCENT], method="nearest")
    gap = MIN_FILL_GAP * (high - low)
    fill_values = [value for value in candidates if gap and not low - gap <= value <= high + gap]
    return ValueSample(values[~np.isin(values, fill_values)], fill_values)


def compute_value_statistics(pixels: PixelData) -> ValueStatistics | None:
    """None if the image has no valid value."""
    values, fill_values = sample_valid_values(pixels)
    if not values.size:
        return None
    percents = [TAIL_PERCENT, 25, 75, 100 - TAIL_PERCENT]
    low, lower, upper, high = np.percentile(values, percents, method="nearest").tolist()
    # From every pixel, since the grid can miss a small object.
    valid_values = pixels.values[find_valid_values(pixels)]
    minimum, maximum = float(valid_values.min()), float(valid_values.max())
    has_structure = _has_structure(_subsample_pixels(pixels), low, high, fill_values)
    if not has_structure:  # the percentiles hold only noise, and any object lies past them
        darkest, brightest = _compute_filtered_extremes(pixels, fill_values, lower)
        low, high = min(low, darkest), max(high, brightest)
    return ValueStatistics(minimum, low, lower, upper, high, maximum, has_structure)


def _compute_filtered_extremes(
    pixels: PixelData, fill_values: list[float], background: float
) -> tuple[float, float]:
    """The minimum and maximum after a 3x3 median filter, which removes hot pixels."""
    is_valid = find_valid_values(pixels) & ~np.isin(pixels.values, fill_values)
    values = np.where(is_valid, pixels.values, np.float32(background))
    # Without the border, where the filter repeats a hot pixel.
    filtered = cv2.medianBlur(np.ascontiguousarray(values, np.float32), 3)[1:-1, 1:-1]
    return float(filtered.min(initial=background)), float(filtered.max(initial=background))


def _subsample_pixels(pixels: PixelData) -> PixelData:
    stride = math.ceil(math.sqrt(math.prod(pixels.values.shape[:2]) / SAMPLE_PIXEL_COUNT))
    alpha, valid_mask = (
        None if plane is None else plane[::stride, ::stride]
        for plane in (pixels.alpha, pixels.valid_mask)
    )
    values = pixels.values[::stride, ::stride]
    return pixels._replace(values=values, alpha=alpha, valid_mask=valid_mask)


def _has_structure(pixels: PixelData, low: float, high: float, fill_values: list[float]) -> bool:
    """Whether horizontal neighbors in the first channel correlate by more than 0.5."""
    is_valid = np.atleast_3d(find_valid_values(pixels))[..., 0]
    channel = np.atleast_3d(pixels.values)[..., 0].astype(np.float64)
    is_valid &= ~np.isin(channel, fill_values)
    is_valid_pair = is_valid[:, 1:] & is_valid[:, :-1]
    channel = channel.clip(low, high)
    left, right = channel[:, :-1][is_valid_pair], channel[:, 1:][is_valid_pair]
    return bool(left.size and np.var(left - right) < np.var(left))
