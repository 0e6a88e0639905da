"""Preprocess an image into a network input, for all inference paths. It does not import torch."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import Field, field_validator

from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale, ScaleFactors, compute_scaled_size
from ddb.core.intensity import RGB_COLORS, IntensityFields, ModelIntensity
from ddb.inference.image_input import ImageInput as ImageInput
from ddb.inference.image_input import decode_input, describe_origin
from ddb.inference.target_selection import select_target_intensity, validate_unambiguous_target
from ddb.inference.tiling import Tile, generate_tiles
from ddb.ingestion.config import Bands
from ddb.ingestion.decoding.image_conversion import (
    BandSelector,
    complete_ranges,
    has_intensity_range,
    map_intensity,
    measure_range_fit,
    resize_image,
)
from ddb.ingestion.decoding.image_decoder import (
    MAX_PIXELS,
    PixelData,
)
from ddb.ingestion.decoding.intensity_range import (
    MAX_FLAT_SPAN,
    MIN_GRAY_LEVELS,
    is_8_bit,
    is_flattened,
    scale_values,
)
from ddb.ingestion.decoding.value_statistics import compute_value_statistics, find_valid_values
from ddb.ingestion.image_source import ImagePart
from ddb.ingestion.scenes.resolution import Size, select_inference_factor

# Fractions of an image's values outside the intensity range that cause a note, and an error.
NOTED_CLIPPED_FRACTION, MAX_CLIPPED_FRACTION = 0.01, 0.25
PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"  # a warning points at the caller of ddb
RANGE_OPTION = "--intensity-range BLACK WHITE (in Python, intensity_range=(black, white))"


class PreprocessingOptions(BaseConfig):
    resize: float | None = Field(None, gt=0, le=16)  # a factor; overrides the training scale
    window: int = Field(ge=64)  # the side of the largest square that the network sees
    intensity_range: tuple[float, float] | None = None  # overrides the model's
    bands: Bands | None = None  # the input's band for each channel, if it differs from training
    target: str | None = None  # whose bands and ranges apply, if those of the targets differ

    @field_validator("intensity_range")
    @classmethod
    def _validate_order(cls, levels: tuple[float, float] | None) -> tuple[float, float] | None:
        if levels and levels[0] >= levels[1]:
            raise ValueError("black must be less than white")
        return levels


class OnnxMetadata(ModelIntensity):
    """Earlier exports have neither `black` nor `test_zooms`."""

    scale: Scale
    original_size: Size | None = None
    test_zooms: ScaleFactors = [1]


class DecodedImage(NamedTuple):
    image: np.ndarray  # (H, W, C) uint8 or uint16, upright, at its own size
    notes: tuple[str, ...]  # messages for the user, such as the bands in use
    valid_mask: np.ndarray | None = None  # (H, W) bool, False at nodata; None without nodata
    resize_factor: float | None = None  # to the network's scale


@dataclass(frozen=True)
class PixelConverter:
    """Maps every window or frame of one file by the same bands and ranges. It checks nothing."""

    select_bands: BandSelector
    intensity: IntensityFields
    origin: object

    def __call__(self, pixels: PixelData) -> tuple[np.ndarray, np.ndarray | None]:
        """The `image` and `valid_mask` of a DecodedImage."""
        return self.map_selected(self.select_bands(pixels))

    def map_selected(self, selected: PixelData) -> tuple[np.ndarray, np.ndarray | None]:
        return map_intensity(selected, self.intensity, self.origin), selected.valid_mask


@dataclass(frozen=True)
class Preprocessor:
    scale: Scale
    model_intensity: IntensityFields
    scale_factors: Sequence[float]
    options: PreprocessingOptions
    original_size: Size | None = None  # of the largest training image

    def __post_init__(self) -> None:
        select_target_intensity(self.model_intensity, self.options.target)  # validates the name

    @classmethod
    def from_onnx_metadata(cls, metadata: Mapping[str, str], **options: object) -> "Preprocessor":
        origin = "the metadata of the ONNX file"
        try:
            values = {
                k: json.loads(metadata[k]) for k in OnnxMetadata.model_fields if k in metadata
            }
        except (TypeError, ValueError) as error:
            raise UserError(f"{origin} is not a mapping to JSON strings ({error})") from None
        model = validate_config(OnnxMetadata, values, origin)
        checked_options = validate_config(PreprocessingOptions, options, "the options")
        return cls(model.scale, model, model.test_zooms, checked_options, model.original_size)

    @property
    def intensity(self) -> IntensityFields:
        """The model's mapping, for the options `target`, `intensity_range` and `bands`."""
        intensity = select_target_intensity(self.model_intensity, self.options.target)
        if self.options.bands == "rgb" and not intensity.bands:
            intensity = intensity.model_copy(update={"band_selection": "rgb"})
        requested = self.options.intensity_range
        return intensity.override_range(*requested) if requested else intensity

    @property
    def _band_list(self) -> list[int | str] | None:
        if (bands := self.options.bands) == "rgb" and self.intensity.bands:
            return list(RGB_COLORS)
        return bands if isinstance(bands, list) else None

    def decode_image(self, source: ImageInput) -> DecodedImage:
        """Raises UserError if `source` is unreadable, has other bands, or is far out of range.

        For a window or frame, the last is only a note.
        """
        pixels, intensity = decode_input(source, self.intensity, bool(self._band_list))
        origin, (height, width) = describe_origin(source), pixels.values.shape[:2]
        factor, scale_notes = self.select_factor(source, (height, width))
        if height * width * factor**2 > 2 * MAX_PIXELS:
            raise UserError(
                f"{origin} would be too large once resized; give a smaller resize factor"
            )
        is_strict = not isinstance(source, ImagePart)
        converter, selected, notes = self._fit_converter(pixels, intensity, origin, is_strict)
        image, valid_mask = converter.map_selected(selected)
        return DecodedImage(image, (*notes, *scale_notes), valid_mask, factor)

    def build_converter(
        self, sample: PixelData, origin: object
    ) -> tuple[PixelConverter, tuple[str, ...]]:
        """The converter of a scene or volume, fitted to and checked on `sample`, and its notes."""
        converter, _, notes = self._fit_converter(sample, self.intensity, origin, True)
        return converter, notes

    def _fit_converter(
        self, pixels: PixelData, intensity: IntensityFields, origin: object, is_strict: bool
    ) -> tuple[PixelConverter, PixelData, tuple[str, ...]]:
        """Also returns the selected bands of `pixels`, and the notes."""
        if self.options.target is None:
            # `decode_input` changes the count for an array that has only the model's bands.
            has_model_bands = intensity.file_band_count != self.intensity.file_band_count
            overrides = has_model_bands or bool(self._band_list), bool(self.options.intensity_range)
            validate_unambiguous_target(self.model_intensity, pixels, origin, *overrides)
        selector = BandSelector.from_pixels(pixels, intensity, origin, band_list=self._band_list)
        selected = selector(pixels)
        is_strict &= not self.options.intensity_range
        notes = (*selected.notes, *_check_intensity(selected, intensity, origin, is_strict))
        converter = PixelConverter(selector, complete_ranges(selected, intensity), origin)
        return converter, selected, notes

    def decode_with_warnings(self, source: ImageInput) -> DecodedImage:
        """`decode_image`, with each of its notes as a warning."""
        decoded = self.decode_image(source)
        for note in decoded.notes:
            warnings.warn(
                f"{describe_origin(source)}: {note}", skip_file_prefixes=(PACKAGE_PREFIX,)
            )
        return decoded

    def read_image(self, source: ImageInput) -> np.ndarray:
        """The image of `decode_with_warnings`."""
        return self.decode_with_warnings(source).image

    def select_factor(self, source: ImageInput | None, size: Size) -> tuple[float, tuple[str, ...]]:
        """The resize factor of an input of `size`, and notes for the user."""
        if self.options.resize:
            return self.options.resize, ()
        file = Path(source) if isinstance(source, str | os.PathLike) else source
        known_source = file if isinstance(file, Path | ImagePart) else None
        return select_inference_factor(self.scale, self.original_size, known_source, size)

    def _compute_factor(self, image: np.ndarray) -> float:
        return self.select_factor(None, (image.shape[0], image.shape[1]))[0]

    def list_tiles(self, image: np.ndarray, factor: float | None = None) -> list[Tile]:
        """The sliding windows over an (H, W, C) image: one, unless it is large."""
        factor = (factor or self._compute_factor(image)) * max(self.scale_factors)
        return list(
            generate_tiles(image.shape[0], image.shape[1], int(self.options.window / factor))
        )

    def resize_tile(
        self,
        image: np.ndarray,
        tile: Tile,
        valid_mask: np.ndarray | None = None,
        factor: float | None = None,
    ) -> np.ndarray:
        """The window of `tile` in an (H, W, C) image, as (h, w, C) at the network's scale."""
        window, factor = image[tile.window], factor or self._compute_factor(image)
        size = compute_scaled_size(window.shape[0], window.shape[1], factor)
        return resize_image(window, size, None if valid_mask is None else valid_mask[tile.window])

    def predict_mask(
        self, source: ImageInput, compute_logits: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """The (H, W) uint8 class indices of `source`, with 255 at nodata, from an exported network.

        `compute_logits` maps (1, C, h, w) float32 in [0, 1] to (1, K, h, w) logits.
        """
        image, _, valid_mask, factor = self.decode_with_warnings(source)
        mask = np.empty(image.shape[:2], np.uint8)
        for tile in self.list_tiles(image, factor):
            batch = self.resize_tile(image, tile, valid_mask, factor).transpose(2, 0, 1)[None]
            batch = np.ascontiguousarray(batch, np.float32) / np.iinfo(image.dtype).max
            labels = _compute_argmax(compute_logits(batch)[0], image[tile.window].shape[:2])
            mask[tile.output_region] = labels[tile.region_in_window]
        if valid_mask is not None:
            mask[~valid_mask] = IGNORE_INDEX
        return mask


def _check_intensity(
    pixels: PixelData, intensity: IntensityFields, origin: object, is_strict: bool
) -> list[str]:
    """Notes on what the mapping loses of `pixels`. With `is_strict`, a large loss is an error."""
    if not is_8_bit(pixels) and not has_intensity_range(intensity):
        statistics = compute_value_statistics(pixels)
        if statistics is None or (statistics.minimum >= 0 and statistics.maximum <= 1):
            return []
        return [
            "scaled to 8 bits by its own values, as the model was trained on 8-bit images; "
            f"to scale all images alike, set {RANGE_OPTION}"
        ]
    window = intensity.intensity_window and intensity.intensity_range
    if window and not is_8_bit(pixels) and is_flattened(pixels, window, bool(intensity.bands)):
        return [
            f"blank in the intensity window {window.black:g} to {window.white:g}; for values in "
            f"other units, set {RANGE_OPTION}"
        ]
    fit = measure_range_fit(pixels, intensity)
    if not fit or not (fit.is_low_contrast or fit.clipped_fraction > NOTED_CLIPPED_FRACTION):
        return []
    statistics = compute_value_statistics(fit.pixels)
    assert statistics
    if (fraction := fit.clipped_fraction) > NOTED_CLIPPED_FRACTION:
        note = f"over {NOTED_CLIPPED_FRACTION:.0%} of the values were clipped to the {fit.label}"
        problem = f"clip {fraction:.0%} of them" if fraction >= MAX_CLIPPED_FRACTION else None
    else:
        note = f"fewer than {MIN_GRAY_LEVELS} gray levels remain in the {fit.label}"
        levels = scale_values(fit.pixels.values[find_valid_values(fit.pixels)], fit.intensity_range)
        span = np.ptp(np.percentile(levels, [1, 99]))
        # An empty frame holds only sensor noise, and is meant to be flat.
        is_flat = span <= MAX_FLAT_SPAN if statistics.has_structure else np.ptp(levels) == 0
        problem = f"flatten them to {span + 1:.0f} gray level(s)" if is_flat else None
    if problem and is_strict:
        raise UserError(
            f"{origin} holds values from {statistics.low:g} to {statistics.high:g}, and the "
            f"model's {fit.label} would {problem}; set the range of these images with "
            f"{RANGE_OPTION}, or convert them to 8 bits"
        )
    return [f"{note}; to use another, set {RANGE_OPTION}"]


def _compute_argmax(logits: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """`size` uint8 indices from (K, h, w) logits, resized bilinearly one class at a time."""
    planes: Iterator[np.ndarray] = (
        cv2.resize(np.asarray(plane, np.float32), size[::-1]) for plane in logits
    )
    highest, indices = next(planes), np.zeros(size, np.uint8)
    for index, plane in enumerate(planes, start=1):
        indices[plane > highest] = index
        np.maximum(highest, plane, out=highest)
    return indices
