"""Name a file's bands, choose those of a dataset, and extract them with their nodata mask."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ddb.core.band_matching import (
    COLORS_BY_NAME,
    PHOTOGRAPH_BANDS,
    find_band,
    has_conflicting_label,
    normalize_band_name,
)
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.intensity import MAX_LISTED_BANDS, RGB_COLORS, BandIdentity, IntensityFields
from ddb.ingestion.pixel_data import PixelData

PLACEHOLDER_NAME = re.compile(r"(band|layer|channel)\d*|")  # normalized; GIS tools write these


def count_bands(pixels: PixelData) -> int:
    """Without the alpha band."""
    return 3 if pixels.palette is not None else np.atleast_3d(pixels.values).shape[2]


def list_file_bands(pixels: PixelData, has_alpha: bool = False) -> list[BandIdentity]:
    """The bands of `pixels.values`, followed by its alpha band if `has_alpha`."""
    count = count_bands(pixels) + (has_alpha and pixels.alpha is not None)
    keys = [normalize_band_name(name or "") for name in pixels.band_names[:count]]
    key_counts = Counter(keys)
    names = {
        index: pixels.band_names[index]
        for index, key in enumerate(keys)
        if key_counts[key] == 1 and not PLACEHOLDER_NAME.fullmatch(key)
    }
    # GDAL declares the first three 8-bit bands red, green and blue by default, so names prevail.
    colors = {index: COLORS_BY_NAME.get(keys[index]) for index in names}
    if not set(colors.values()) & set(RGB_COLORS):
        declared: dict[int, str | None] = {
            i: color for i, color in enumerate(pixels.band_colors) if color in COLORS_BY_NAME
        }
        colors = declared | {index: color for index, color in colors.items() if color}
    return [
        BandIdentity(index=index + 1, name=names.get(index), color=colors.get(index))
        for index in range(count)
    ]


def describe_file_bands(bands: Sequence[BandIdentity]) -> str:
    is_labeled = any(band.name or band.color for band in bands)
    labels = f": {format_truncated_list(bands, MAX_LISTED_BANDS)}" if is_labeled else ""
    return f"{len(bands)} band(s){labels}"


def is_alpha_measurement(pixels: PixelData) -> bool:
    """GDAL declares any fourth 8-bit band as alpha by default, near-infrared included."""
    return pixels.is_alpha_ambiguous and is_mostly_translucent(pixels.alpha)


def is_mostly_translucent(alpha: np.ndarray | None) -> bool:
    """Whether `alpha` varies, and has more partial than fully opaque values."""
    if alpha is None or alpha.min() == alpha.max():
        return False
    opaque = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else max(1, alpha.max())
    opaque_count = np.count_nonzero((alpha == opaque) | (alpha == 255))
    return bool(np.count_nonzero(alpha) > 2 * opaque_count)


def _is_alpha_nodata(pixels: PixelData) -> bool:
    """Whether an alpha of 0 marks nodata, unless the band is a measurement."""
    return pixels.is_alpha_ambiguous and not pixels.is_plain_tiff


def may_alpha_hold_data(pixels: PixelData) -> bool:
    """Whether dropping the alpha band could lose a measurement, as opposed to transparency."""
    if (alpha := pixels.alpha) is None or alpha.min() == alpha.max():
        return False
    marks_nodata = _is_alpha_nodata(pixels) and not alpha.all()
    return is_mostly_translucent(alpha) or (pixels.is_alpha_ambiguous and not marks_nodata)


def _find_rgb_bands(file_bands: Sequence[BandIdentity]) -> list[BandIdentity] | None:
    bands = [band for color in RGB_COLORS if (band := find_band(file_bands, None, color))]
    return bands if len(bands) == len(RGB_COLORS) else None


def is_photograph(file_bands: Sequence[BandIdentity]) -> bool:
    """Whether these are one band, or three that are RGB or have no names."""
    if len(file_bands) != len(RGB_COLORS):
        return len(file_bands) == 1
    return bool(_find_rgb_bands(file_bands)) or not any(b.name or b.color for b in file_bands)


def _assume_rgb(file_bands: list[BandIdentity]) -> list[BandIdentity]:
    """Three bands without any label are red, green and blue."""
    is_unlabeled = len(file_bands) == 3 and not any(b.name or b.color for b in file_bands)
    return PHOTOGRAPH_BANDS if is_unlabeled else file_bands


def order_all_bands(file_bands: Sequence[BandIdentity]) -> list[BandIdentity]:
    """Red, green and blue first, where pretrained encoders expect them."""
    rgb_bands = _find_rgb_bands(file_bands) or []
    return rgb_bands + [band for band in file_bands if band not in rgb_bands]


def resolve_band_list(
    pixels: PixelData, band_list: Sequence[int | str], origin: object
) -> list[BandIdentity]:
    """The bands that the key `bands` lists by number or name."""
    file_bands = _assume_rgb(list_file_bands(pixels))
    file_bands = file_bands + list_file_bands(pixels, has_alpha=True)[len(file_bands) :]
    bands = []
    for key in band_list:
        if isinstance(key, int):
            band = file_bands[key - 1] if key <= len(file_bands) else None
        else:
            band = find_band(file_bands, key, normalize_band_name(key))
        if band is None or band in bands:
            problem = "has no band" if band is None else "would repeat its band"
            raise UserError(
                f"bands = {list(band_list)}: {origin} {problem} {key!r}. It has "
                f"{describe_file_bands(file_bands)}; list each at most once, by number or name"
            )
        bands.append(band)
    return bands


def _match_photograph(pixels: PixelData, intensity: IntensityFields) -> list[int] | None:
    if not pixels.band_names and count_bands(pixels) in (1, 3):
        return list(range(1, count_bands(pixels) + 1))
    file_bands = list_file_bands(pixels)
    if rgb_bands := _find_rgb_bands(file_bands):
        return [band.index for band in rgb_bands]
    if intensity.band_selection != "rgb" and not is_photograph(file_bands):
        return None
    return [1, 2, 3] if len(file_bands) >= 3 else [1]


def _match_bands(pixels: PixelData, intensity: IntensityFields) -> list[int] | None:
    """Each band is found by its name or color, or else by index in a file of the same layout."""
    assert intensity.bands
    has_alpha = count_bands(pixels) != intensity.file_band_count
    if has_alpha and pixels.alpha is not None and intensity.band_selection == "auto":
        # The opaque alpha band of an orthomosaic or photograph does not stand in for infrared.
        is_opaque = pixels.alpha.any() and np.isin(pixels.alpha, (0, 255, 65535)).all()
        has_alpha = pixels.is_alpha_ambiguous and not (is_opaque and pixels.values.min() < 255)
    file_bands = list_file_bands(pixels, has_alpha)
    has_same_layout = len(file_bands) == intensity.file_band_count
    named_bands = file_bands if has_same_layout else _assume_rgb(file_bands)
    indices = []
    for band in intensity.bands:
        match = find_band(named_bands, band.name, band.color)
        if match is None and has_same_layout and band.index <= len(file_bands):
            match = file_bands[band.index - 1]
            if intensity.band_selection != "index" and has_conflicting_label(band, match):
                return None
        if match is None:
            return None
        indices.append(match.index)
    is_distinct = len(set(indices)) == len({band.index for band in intensity.bands})
    return indices if is_distinct else None


def find_band_indices(
    pixels: PixelData, intensity: IntensityFields, origin: object, owner: str = "model"
) -> list[int]:
    """The file's band, from 1, for each channel; one for a gray photograph.

    `owner` names whose mapping `intensity` is, in the error for a file with other bands.
    """
    indices = (_match_bands if intensity.bands else _match_photograph)(pixels, intensity)
    if indices is None:
        raise create_band_error(pixels, intensity, origin, owner)
    return indices


def find_listed_indices(
    pixels: PixelData, band_list: Sequence[int | str], intensity: IntensityFields, origin: object
) -> list[int]:
    """`find_band_indices` for a file whose bands the caller assigns to the model's channels."""
    indices = [band.index for band in resolve_band_list(pixels, band_list, origin)]
    is_gray = len(indices) == 1 and len({band.index for band in intensity.bands or []}) <= 1
    if not is_gray and len(indices) != intensity.channel_count:
        raise UserError(
            f"bands = {list(band_list)}: the model has {intensity.channel_count} channels "
            f"({intensity.describe_bands()}); list one band for each, in that order"
        )
    return indices * intensity.channel_count if is_gray else indices


def create_band_error(
    pixels: PixelData, intensity: IntensityFields, origin: object, owner: str
) -> UserError:
    file_bands = list_file_bands(pixels, is_alpha_measurement(pixels))
    expected = f"{intensity.describe_bands()} images"
    if intensity.bands:
        expected = f"the bands {intensity.describe_bands()} of {intensity.file_band_count}"
    remedy = "give it such images, or list their matching bands with --bands (in Python, bands=)"
    if owner == "dataset":
        remedy = (
            "move the file to a dataset of its own, or set `bands` to rgb or to a list of band "
            "names that all files have"
        )
    return UserError(
        f"{origin} has {describe_file_bands(file_bands)}, but the {owner} uses {expected}; {remedy}"
    )


def extract_bands(pixels: PixelData, indices: Sequence[int], has_alpha_band: bool) -> PixelData:
    """The bands `indices`, from 1, with all kinds of nodata merged into `valid_mask`.

    With `has_alpha_band`, the alpha band is a measurement and marks no nodata. The result has no
    palette, and (H, W) values for one index.
    """
    values, alpha, notes = pixels.values, pixels.alpha, pixels.notes
    if pixels.palette is not None:
        values = pixels.palette[values]
    band_count = count_bands(pixels)
    if max(indices) > band_count:
        assert alpha is not None
        values = np.dstack([values, alpha])
    if values.ndim == 3 and list(indices) != list(range(1, values.shape[2] + 1)):
        values = values[..., np.subtract(indices, 1)]
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if len(set(indices)) < (file_band_count := band_count + has_alpha_band):
        used = format_truncated_list(list(dict.fromkeys(indices)), MAX_LISTED_BANDS)
        notes = (*notes, f"bands in use: {used} of {file_band_count}")
    valid_mask = _compute_valid_mask(pixels, values, has_alpha_band)
    return PixelData(
        values,
        None,
        None if has_alpha_band else alpha,
        pixels.orientation,
        notes=notes,
        is_lossy=pixels.is_lossy,
        is_depth_unknown=pixels.is_depth_unknown,
        valid_mask=valid_mask,
    )


def _compute_valid_mask(
    pixels: PixelData, selected: np.ndarray, has_alpha_band: bool
) -> np.ndarray | None:
    """(H, W) bool, or None if no pixel of the `selected` values is nodata."""
    masks = [] if pixels.valid_mask is None else [pixels.valid_mask]
    if pixels.alpha is not None and _is_alpha_nodata(pixels) and not has_alpha_band:
        masks.append(pixels.alpha != 0)
    if selected.dtype.kind == "f":
        masks.append(np.isfinite(np.atleast_3d(selected)).all(2))
    if pixels.nodata is not None:
        if pixels.nodata == 0 or pixels.values.dtype == np.uint8:
            # Such a value also occurs in single bands of valid pixels, as in pure red.
            has_data = (np.atleast_3d(pixels.values) != pixels.nodata).any(2)
            masks.append(has_data | (pixels.alpha != pixels.nodata) if has_alpha_band else has_data)
        else:
            masks.append((np.atleast_3d(selected) != pixels.nodata).all(2))
    if not masks or (valid_mask := np.logical_and.reduce(masks)).all():
        return None
    return np.asarray(valid_mask)
