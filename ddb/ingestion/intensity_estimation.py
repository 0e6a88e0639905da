"""Choose a dataset's bands, and estimate their ranges and moments from a sample of its images."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from ddb.core.band_matching import PHOTOGRAPH_BANDS
from ddb.core.errors import UserError
from ddb.core.intensity import Band, BandIdentity, IntensityFields, IntensityRange
from ddb.core.subsampling import select_evenly_spaced
from ddb.ingestion.decoding.band_selection import (
    count_bands,
    is_alpha_measurement,
    is_photograph,
    list_file_bands,
    order_all_bands,
    resolve_band_list,
)
from ddb.ingestion.decoding.image_conversion import select_bands, split_bands
from ddb.ingestion.decoding.image_decoder import (
    PixelData,
    has_high_bit_depth,
    read_pixels,
    read_tiff_band_count,
)
from ddb.ingestion.decoding.intensity_range import (
    MIN_GRAY_LEVELS,
    MIN_NOMINAL_COVERAGE,
    MIN_NOMINAL_COVERAGE_WITH_8_BIT,
    combine_statistics,
    is_8_bit,
    is_flattened,
    scale_values,
)
from ddb.ingestion.decoding.value_statistics import (
    ValueStatistics,
    compute_value_statistics,
    sample_valid_values,
)
from ddb.ingestion.export_record import find_recorded_intensity
from ddb.ingestion.image_source import ImagePart, ImageSource, get_file_path

SAMPLE_IMAGE_COUNT = 64
MAX_SAMPLED_PLANES, MIN_SAMPLE_IMAGE_COUNT = 1024, 8  # fewer images for hyperspectral data
ALPHA_SAMPLE_COUNT = 8  # images that decide whether the alpha band is a measurement
MOMENT_SAMPLE_COUNT = 4096  # values of each image and band
MIN_STD = 0.01  # keeps the normalization of a constant band finite
UNKNOWN_BAND_COUNT = 0
EIGHT_BIT_RANGE = IntensityRange(0, 255)
BandsOption = Literal["auto", "rgb"] | Sequence[int | str]


class _BandSample(NamedTuple):
    """The sampled values of one band, or of all three channels of a photograph."""

    statistics: dict[ImageSource, ValueStatistics]  # of the images that are not 8-bit
    values: list[tuple[np.ndarray, bool]]  # (N,) valid values, and whether they are 8-bit


def estimate_intensity(
    images: Sequence[ImageSource],
    bands: BandsOption | None = None,
    window: tuple[float, float] | None = None,
) -> IntensityFields:
    """The mapping of a dataset with these train images and the keys `bands`, `intensity_window`.

    An unreadable file, or one with other bands, is skipped: it is reported when all are read.
    """
    intensity = _choose_bands(_select_sample(images, SAMPLE_IMAGE_COUNT), bands or "auto")
    if recorded := find_recorded_intensity(images, intensity, window):
        return recorded
    image_count = max(MIN_SAMPLE_IMAGE_COUNT, MAX_SAMPLED_PLANES // intensity.channel_count)
    samples = [_BandSample({}, []) for _ in range(len(intensity.bands or ()) or 1)]
    has_8_bit = has_other_depth = False
    flattened: dict[ImageSource, bool | None] = {}  # by `window`
    for source in _select_sample(images, min(SAMPLE_IMAGE_COUNT, image_count)):
        with suppress(UserError):
            if not intensity.bands and not has_high_bit_depth(source):
                has_8_bit = True
                continue
            pixels = select_bands(read_pixels(source), intensity, source)
            has_8_bit |= is_8_bit(pixels)
            has_other_depth |= not is_8_bit(pixels)
            if window and not is_8_bit(pixels):
                flattened[source] = is_flattened(
                    pixels, IntensityRange(*window), bool(intensity.bands)
                )
            parts = split_bands(pixels) if intensity.bands else [pixels]
            for sample, part in zip(samples, parts, strict=True):
                needs_range = not is_8_bit(part) and not window
                if needs_range and (statistics := compute_value_statistics(part)):
                    sample.statistics[source] = statistics
                if intensity.bands:
                    sample.values.append((_sample_values(part), is_8_bit(part)))

    if window and any(flattened.values()) and False not in flattened.values():
        raise _create_window_error(next(filter(flattened.get, flattened)), intensity, window)
    coverage = MIN_NOMINAL_COVERAGE_WITH_8_BIT if has_8_bit else MIN_NOMINAL_COVERAGE
    ranges = [
        combine_statistics(list(sample.statistics.values()), coverage)
        if sample.statistics
        else window and IntensityRange(*window)
        for sample in samples
    ]
    # A single band, such as elevation, may well differ between images.
    conflicts = list(map(_describe_scale_conflict, samples, ranges))
    if all(conflicts):
        raise UserError(conflicts[0])
    fields = {"bit_depth": 16 if has_other_depth else 8, "intensity_window": window}
    if ranges[0] and (window or not intensity.bands):
        fields |= ranges[0]._asdict()
    fitted = intensity.bands and list(map(_fit_band, intensity.bands, samples, ranges))
    return intensity.model_copy(update={**fields, "bands": fitted})


def _create_window_error(
    source: ImageSource, intensity: IntensityFields, window: tuple[float, float]
) -> UserError:
    statistics = compute_value_statistics(select_bands(read_pixels(source), intensity, source))
    assert statistics
    return UserError(
        f"intensity_window = [{window[0]:g}, {window[1]:g}] would make every sampled image blank: "
        f"{source} holds values from {statistics.minimum:g} to {statistics.maximum:g}. Set this "
        "dataset's intensity_window in the units of its files"
    )


def _select_sample(images: Sequence[ImageSource], count: int) -> list[ImageSource]:
    return [images[index] for index in select_evenly_spaced(len(images), count)]


def _read_readable(sources: Sequence[ImageSource]) -> Iterator[tuple[ImageSource, PixelData]]:
    for source in sources:
        try:
            pixels = read_pixels(source)
        except UserError:
            continue
        yield source, pixels


def _choose_bands(sample: Sequence[ImageSource], option: BandsOption) -> IntensityFields:
    """A mapping whose bands have placeholders for their ranges and moments."""
    if option == "rgb":
        return IntensityFields()
    if option == "auto":
        return _choose_all_bands(sample)
    selection: Literal["index", "name"]
    selection = "index" if all(isinstance(key, int) for key in option) else "name"
    for source, pixels in _read_readable(sample):
        bands, band_count = resolve_band_list(pixels, option, source), count_bands(pixels)
        if len(bands) == band_count and _is_photograph_order(bands):
            break
        band_count += is_alpha_measurement(pixels) or any(b.index > band_count for b in bands)
        return _create_unfitted_mapping(
            bands * (3 if len(bands) == 1 else 1), band_count, selection
        )
    return IntensityFields(band_selection=selection)


def _is_photograph_order(bands: list[BandIdentity]) -> bool:
    colors = [band.color for band in bands]
    return [band.index for band in bands] == [1] or colors == [b.color for b in PHOTOGRAPH_BANDS]


def _choose_all_bands(sample: Sequence[ImageSource]) -> IntensityFields:
    """The bands of the most common kind of file. Of PNG and JPEG, only the header is read."""
    sources_by_count: dict[int | None, list[ImageSource]] = {}
    for source in sample:
        with suppress(UserError):
            band_count = read_tiff_band_count(get_file_path(source))
            if isinstance(source, ImagePart) and band_count in (None, 1):
                band_count = UNKNOWN_BAND_COUNT  # a stack's channels may be separate pages
            sources_by_count.setdefault(band_count, []).append(source)
    band_count = max(sources_by_count, key=lambda key: len(sources_by_count[key]), default=None)
    photograph = IntensityFields(band_selection="auto")
    if band_count in (None, 1):
        return photograph
    file_bands: list[BandIdentity] = []
    votes = 0  # for reading the alpha band as a measurement
    for _, pixels in _read_readable(
        _select_sample(sources_by_count[band_count], ALPHA_SAMPLE_COUNT)
    ):
        file_bands = file_bands or list_file_bands(pixels, has_alpha=True)
        if pixels.alpha is None:
            break
        votes += 1 if is_alpha_measurement(pixels) else -bool(pixels.alpha.any())
    if file_bands and pixels.alpha is not None and votes <= 0:
        file_bands = file_bands[: count_bands(pixels)]
    if not file_bands or is_photograph(file_bands):
        return photograph
    return _create_unfitted_mapping(order_all_bands(file_bands), len(file_bands), "auto")


def _create_unfitted_mapping(
    bands: list[BandIdentity], file_band_count: int, selection: Literal["auto", "index", "name"]
) -> IntensityFields:
    return IntensityFields(
        bands=[Band(**band.model_dump(), black=0, white=255, mean=0.5, std=0.25) for band in bands],
        band_selection=selection,
        file_band_count=file_band_count,
    )


def _sample_values(pixels: PixelData) -> np.ndarray:
    """(N,) random valid values. A regular stride could alias with the image's width."""
    values = sample_valid_values(pixels).values
    if values.size <= MOMENT_SAMPLE_COUNT:
        return values
    return np.random.default_rng(0).choice(values, MOMENT_SAMPLE_COUNT)


def _fit_band(band: Band, sample: _BandSample, band_range: IntensityRange | None) -> Band:
    band_range = band_range or EIGHT_BIT_RANGE
    mapped = [
        scale_values(values, EIGHT_BIT_RANGE if is_byte else band_range, np.uint16) / 65535
        for values, is_byte in sample.values
        if values.size
    ]
    fields = {"black": float(band_range.black), "white": float(band_range.white)}
    if mapped:
        values = np.concatenate(mapped)
        # Rounded, so that the manifest does not depend on the order of summation.
        fields["mean"] = round(float(values.mean()), 6)
        fields["std"] = max(round(math.sqrt(values.var()), 6), MIN_STD)
    return band.model_copy(update=fields)


def _describe_scale_conflict(sample: _BandSample, band_range: IntensityRange | None) -> str:
    """A message if half of the images would lose their contrast to the values of the others."""
    if not sample.statistics or not band_range:
        return ""
    statistics, (black, white) = sample.statistics, band_range
    min_span = (white - black) * MIN_GRAY_LEVELS / 255
    narrow_paths = [
        path
        for path, image in statistics.items()
        if image.has_structure and image.high - image.low < min_span
    ]
    if 2 * len(narrow_paths) < len(statistics):
        return ""
    narrow = statistics[narrow_paths[0]]
    path, other = max(
        statistics.items(),
        key=lambda entry: max(entry[1].high - narrow.high, narrow.low - entry[1].low),
    )
    return (
        f"{narrow_paths[0]} holds values from {narrow.low:g} to {narrow.high:g} and {path} "
        f"from {other.low:g} to {other.high:g}, so one intensity range would leave "
        f"{len(narrow_paths)} of {len(statistics)} sampled images fewer than {MIN_GRAY_LEVELS} "
        "gray levels; store all images on one scale, split them into separate datasets, or set "
        "intensity_window"
    )
