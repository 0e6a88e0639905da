"""Decide whether two bands, or the bands of a project's datasets, hold the same measurement."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations

from ddb.core.errors import UserError
from ddb.core.intensity import RGB_COLORS, BandIdentity, IntensityFields

COLORS_BY_NAME = {
    **{color: color for color in (*RGB_COLORS, "nir")},
    **{"r": "red", "g": "green", "b": "blue", "n": "nir", "nearinfrared": "nir", "nearir": "nir"},
}
PHOTOGRAPH_BANDS = [
    BandIdentity(index=index, color=color) for index, color in enumerate(RGB_COLORS, start=1)
]


def normalize_band_name(name: str) -> str:
    """Without case, spaces and underscores, and with one spelling of each color."""
    key = re.sub(r"[\s_]|(?<=[a-z])-(?=[a-z])", "", name.casefold())
    return COLORS_BY_NAME.get(key, key)


def find_band(
    candidates: Sequence[BandIdentity], name: str | None, color: str | None
) -> BandIdentity | None:
    """The candidate with that name, or else with that color."""
    key = name and normalize_band_name(name)
    matches = [band for band in candidates if band.name and normalize_band_name(band.name) == key]
    matches += [band for band in candidates if color and band.color == color]
    return matches[0] if matches else None


def has_conflicting_label(first: BandIdentity, second: BandIdentity) -> bool:
    """Whether both have a color or both have a name, and these differ."""
    if first.color and second.color:
        return first.color != second.color
    return bool(first.name and second.name and not find_band([first], second.name, None))


def validate_matching_bands(datasets: Mapping[str, IntensityFields]) -> None:
    """Raise unless the datasets, by key in params.yaml, give the network the same channels."""
    for (first_key, first), (second_key, second) in combinations(datasets.items(), 2):
        if not _has_same_channels(first, second):
            raise UserError(
                f"the bands of {first_key} ({first.describe_bands()}) differ from those of "
                f"{second_key} ({second.describe_bands()}); list the same bands in the same order, "
                f"by number or name, in {first_key}.bands and {second_key}.bands, or set "
                "data.bands to rgb"
            )


def _has_same_channels(first: IntensityFields, second: IntensityFields) -> bool:
    if first.channel_count != second.channel_count:
        return False
    if not first.bands and not second.bands:
        return True
    # A list is the user's own alignment, as of red with near-infrared in a false-color image.
    is_listed = any(
        fields.bands and fields.band_selection in ("index", "name") for fields in (first, second)
    )
    first_bands, second_bands = first.bands or PHOTOGRAPH_BANDS, second.bands or PHOTOGRAPH_BANDS
    pairs = list(zip(first_bands, second_bands, strict=True))
    matches = [find_band(second_bands, band.name, band.color) for band, _ in pairs]
    misordered = [
        match and match != other for match, (_, other) in zip(matches, pairs, strict=True)
    ]
    if is_listed:
        return not (all(matches) and any(misordered) and len(set(first_bands)) > 1)
    return not any(misordered) and all(
        match or (band.index == other.index and not has_conflicting_label(band, other))
        for match, (band, other) in zip(matches, pairs, strict=True)
    )
