"""Perceptual signatures, which match an image with its re-encoded, resized or converted copies.

Hashes select candidates. Thumbnails confirm them, because images of one scene from a fixed
camera have equal hashes although they differ in a small region.
"""

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 64
SIGNATURE_DTYPE = np.dtype(
    [
        ("coarse_hash", "<u8"),  # 64-bit pHash
        ("fine_hash", "<u8", 4),  # 256-bit pHash
        ("short_side", "<u8"),  # of the image, in pixels
        ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),  # grayscale
    ]
)
MAX_COARSE_DISTANCE, MAX_CANDIDATES, MIN_CORRELATION = 20, 8, 0.85
# Hamming distance of the fine hashes -> largest difference of two thumbnails, in gray levels.
# The fine hash of an image without texture is unstable, so its thumbnails must be nearly equal.
TOLERANCES = {16: 24, 32: 14, 64: 7, 100: 3.5}
# Thumbnails are compared in cells of at least this many image pixels, to average out resampling.
MIN_CELL_SIDE, MIN_COMPARED_SIDE = 6, 12
# Re-encoding spreads its error over an image. Between images of one size, a cell is an object if
# it differs by this factor more than the quantile of all cells, plus the largest error of JPEG.
OUTLIER_FACTOR, OUTLIER_QUANTILE = 3, 0.98
MIN_JPEG_ERROR, JPEG_ERROR_PER_PIXEL = 2, 40  # gray levels; the second is divided by a cell's side


class SignatureIndex:
    def __init__(self, signatures: np.ndarray) -> None:
        """`signatures`: (N,) of dtype SIGNATURE."""
        self.signatures = signatures
        self.coarse_hashes = np.array(signatures["coarse_hash"])
        self.fine_hashes = np.array(signatures["fine_hash"])

    def find_copy(self, query: np.ndarray, allowed: np.ndarray | bool = True) -> int | None:
        """The index of a copy of the image `query`, among those that the (N,) mask allows."""
        coarse = np.bitwise_count(self.coarse_hashes ^ query["coarse_hash"]).astype(int)
        indices = np.flatnonzero((coarse <= MAX_COARSE_DISTANCE) & allowed)
        fine = np.bitwise_count(self.fine_hashes[indices] ^ query["fine_hash"]).sum(1, int)
        for rank in np.argsort(fine + 4 * coarse[indices], kind="stable")[:MAX_CANDIDATES]:
            tolerance = np.interp(fine[rank], list(TOLERANCES), list(TOLERANCES.values()))
            if _compute_difference(query, self.signatures[indices[rank]]) <= tolerance:
                return int(indices[rank])
        return None


def resize_thumbnail(signature: np.ndarray, side: int) -> np.ndarray:
    """(side * side,) float32 gray levels, with a mean of zero."""
    thumbnail = Image.fromarray(signature["thumbnail"].astype(np.float32))
    values = np.asarray(thumbnail.resize((side, side), Image.Resampling.BILINEAR)).ravel()
    return values - values.mean()


def _compute_difference(first: np.ndarray, second: np.ndarray) -> float:
    """The largest local difference in gray levels, after matching brightness and contrast.

    Infinite for images that cannot be copies.
    """
    cell_count = min(first["short_side"], second["short_side"]) // MIN_CELL_SIDE
    side = int(np.clip(cell_count, MIN_COMPARED_SIDE, THUMBNAIL_SIDE))
    a, b = resize_thumbnail(first, side), resize_thumbnail(second, side)
    a_std, b_std = a.std(), b.std()
    if min(a_std, b_std) < 0.01 or (a * b).mean() < MIN_CORRELATION * a_std * b_std:
        return np.inf  # blank images are equal by chance
    differences = np.abs(a / a_std - b / b_std) * max(a_std, b_std)
    if first["short_side"] == second["short_side"]:
        jpeg_error = max(MIN_JPEG_ERROR, JPEG_ERROR_PER_PIXEL * side / first["short_side"])
        outlier_threshold = OUTLIER_FACTOR * np.quantile(differences, OUTLIER_QUANTILE)
        if differences.max() > outlier_threshold + jpeg_error:
            return np.inf
    return float(differences.max())
