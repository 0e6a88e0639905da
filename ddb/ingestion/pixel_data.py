"""What every image reader returns."""

from typing import NamedTuple

import numpy as np


class PixelData(NamedTuple):
    """A decoded image, with its EXIF orientation applied."""

    values: np.ndarray  # (H, W) or (H, W, C), in the file's own dtype; all bands but `alpha`
    palette: np.ndarray | None  # (256 or more, 3), when `values` are palette indices
    alpha: np.ndarray | None  # (H, W); the file's last band
    orientation: int  # the EXIF orientation that was applied
    nodata: float | None = None  # the value that the file declares as missing data
    notes: tuple[str, ...] = ()  # messages for the user, such as the bands in use
    is_lossy: bool = False  # JPEG or lossy WebP, so `values` are not exact
    is_depth_unknown: bool = False  # a PIL image without a file, which may have lost bits
    band_names: tuple[str | None, ...] = ()  # GDAL's description of each band
    band_colors: tuple[str | None, ...] = ()  # GDAL's color interpretation of each band
    valid_mask: np.ndarray | None = None  # (H, W) bool; False at nodata
    is_alpha_ambiguous: bool = False  # in a TIFF, `alpha` is either a nodata mask or a measurement
    is_plain_tiff: bool = False  # it has no GeoTIFF tags, so `alpha` marks no nodata, as in a PNG
