"""Select among the band and intensity mappings of a model that has several targets."""

from contextlib import suppress

from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields, IntensityRange, ModelIntensity
from ddb.ingestion.decoding.band_selection import find_band_indices
from ddb.ingestion.decoding.image_conversion import has_intensity_range
from ddb.ingestion.decoding.intensity_range import CLIPPING_TOLERANCE, is_8_bit
from ddb.ingestion.pixel_data import PixelData


def _get_target_intensities(model: IntensityFields) -> dict[str, IntensityFields]:
    return model.target_intensities if isinstance(model, ModelIntensity) else {}


def select_target_intensity(model: IntensityFields, target: str | None) -> IntensityFields:
    """The mapping of `target`; for None, the model's own, which is that of its first target."""
    if target is None:
        return model
    if target not in (intensities := _get_target_intensities(model)):
        reason = "the model maps all of its targets alike; omit the option"
        if intensities:
            reason = f"the model's targets are {', '.join(intensities)}"
        raise UserError(f"target = {target!r}: {reason}")
    return intensities[target]


def validate_unambiguous_target(
    model: IntensityFields, pixels: PixelData, origin: object, has_bands: bool, has_range: bool
) -> None:
    """Raise if `pixels` could be of another target that maps them unlike the first one.

    With `has_bands` and `has_range`, the caller has set that part of the mapping.
    """
    needs_range = not has_range and not is_8_bit(pixels)

    def match_bands(intensity: IntensityFields) -> list[int] | None:
        with suppress(UserError):
            return [] if has_bands else find_band_indices(pixels, intensity, origin)
        return None

    for intensity in (intensities := _get_target_intensities(model)).values():
        indices = match_bands(intensity)
        if indices is None or (needs_range and not has_intensity_range(intensity)):
            continue
        if indices != match_bands(model) or (needs_range and not _has_ranges(model, intensity)):
            raise UserError(
                f"{origin} could belong to any of the model's targets, whose bands or intensity "
                f"ranges differ; set --target (in Python, target=) to {' or '.join(intensities)}"
            )


def _list_ranges(intensity: IntensityFields) -> list[IntensityRange | None]:
    if intensity.bands:
        return [band.intensity_range for band in intensity.bands]
    return [intensity.intensity_range] * intensity.channel_count


def _has_ranges(model: IntensityFields, expected: IntensityFields) -> bool:
    """Whether `model` has the ranges of `expected`, within CLIPPING_TOLERANCE of each span."""
    return all(
        first
        and second
        and max(abs(first.black - second.black), abs(first.white - second.white))
        <= CLIPPING_TOLERANCE * (second.white - second.black)
        for first, second in zip(_list_ranges(model), _list_ranges(expected), strict=True)
    )
