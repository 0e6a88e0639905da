"""Threshold two-class JPEG or lossy WebP masks. With more classes, noise can imitate a class."""

from pathlib import Path

import cv2
import numpy as np

from ddb.core.errors import UserError
from ddb.ingestion.class_tables.class_table import ClassTable

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
MIN_LUMA_DIFFERENCE = 32
MAX_FLAT_ERROR = 12  # of a channel, over a whole square of FLAT_SIDE pixels
FLAT_SIDE = 7
RINGING_SIDE = 17  # the square around an edge pixel that covers its 8x8 block


def threshold_lossy_mask(values: np.ndarray, table: ClassTable, path: Path) -> np.ndarray:
    """(H, W) uint8 class indices from the (H, W) or (H, W, 3) values of the file."""
    grays = {value * 0x010101: index for value, index in table.values.items() if 0 <= value < 256}
    channels = np.atleast_3d(values).astype(np.int16)
    cause = (
        f"so {table.origin} must list exactly two values or colors, at least "
        f"{MIN_LUMA_DIFFERENCE} apart in brightness (such as 0 and 255)"
    )
    for mapping in (table.colors, grays):
        colors = np.array([list(code.to_bytes(3)) for code in mapping], np.int16)
        if len(mapping) != 2 or np.ptp(colors @ LUMA_WEIGHTS) < MIN_LUMA_DIFFERENCE:
            continue
        # JPEG stores brightness at full resolution, and color often at half.
        first, second = colors @ LUMA_WEIGHTS
        luma = channels @ LUMA_WEIGHTS if values.ndim == 3 else values
        is_second = (abs(luma - second) < abs(luma - first)).astype(np.uint8)
        if _is_compression_noise(channels, colors, is_second):
            return np.array(list(mapping.values()), np.uint8)[is_second]
        cause = (
            f"and holds values from {values.min()} to {values.max()} that noise on the two "
            f"in {table.origin} does not explain"
        )
    raise UserError(
        f"{path} has lossy compression, {cause}; export the masks as PNG, without smoothing"
    )


def _is_compression_noise(channels: np.ndarray, colors: np.ndarray, is_second: np.ndarray) -> bool:
    """Whether `channels` (H, W, C) differ from `colors` (2, 3) only by ringing along edges."""
    error = abs(channels - colors[is_second]).max(axis=2).astype(np.uint8)
    if is_second.min() == is_second.max():  # without an edge there is no ringing
        return bool(error.max() <= MAX_FLAT_ERROR and (channels == channels[0, 0]).all())
    flat_error = cv2.erode(error, np.ones((FLAT_SIDE, FLAT_SIDE), np.uint8), borderValue=0)
    is_near_edge = cv2.morphologyEx(
        is_second, cv2.MORPH_GRADIENT, np.ones((RINGING_SIDE, RINGING_SIDE), np.uint8)
    )
    is_ambiguous = error > abs(colors[0] - colors[1]).max() / 4
    return not ((flat_error > MAX_FLAT_ERROR) | (is_ambiguous & (is_near_edge == 0))).any()
