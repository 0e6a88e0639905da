"""How a dataset or model maps a file's bands and stored values to the network's input."""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator

from ddb.core.base_config import BaseConfig
from ddb.core.errors import format_truncated_list

MAX_BANDS = 512  # hyperspectral sensors have up to about 430
MAX_LISTED_BANDS = 16  # in a message
RGB_COLORS = ("red", "green", "blue")
MEAN_COLOR = (124, 116, 104)  # ImageNet's mean in 8 bits, which normalizes to zero
# `index` and `name` are lists in the key `bands`; one with any name in it is `name`.
BandSelection = Literal["auto", "rgb", "index", "name"]


class IntensityRange(NamedTuple):
    """The stored values that map to 0 and 1."""

    black: float
    white: float


class BandIdentity(BaseConfig):
    index: int = Field(ge=1, le=MAX_BANDS)  # in the file
    name: str | None = None  # GDAL's description
    color: str | None = None  # one of RGB_COLORS, or `nir`

    def __str__(self) -> str:
        label = self.name or self.color
        return f"{self.index} ({label})" if label else str(self.index)


class Band(BandIdentity):
    """One input channel of a dataset or model whose images are not photographs."""

    black: float
    white: float
    mean: float  # of the mapped values
    std: float = Field(gt=0)

    @model_validator(mode="after")
    def _validate_order(self) -> "Band":
        if self.black >= self.white:
            raise ValueError("black must be less than white")
        return self

    @property
    def intensity_range(self) -> IntensityRange:
        return IntensityRange(self.black, self.white)


class IntensityFields(BaseConfig):
    """The mapping, as a manifest, model.json and ONNX metadata store it.

    A photograph (RGB or grayscale) has three channels with one range; `white` is None if the
    files are 8-bit. Other images have `bands`. 8-bit files are never rescaled.
    """

    black: int | float = 0
    white: int | float | None = None
    # In the network's channel order. A single band is repeated three times, like a gray image.
    bands: list[Band] | None = Field(None, min_length=1, max_length=MAX_BANDS)
    bit_depth: Literal[8, 16] = 8  # of the mapped image
    intensity_window: tuple[float, float] | None = None  # if the ranges were set, not estimated
    band_selection: BandSelection = "rgb"
    file_band_count: int | None = None  # of the files that the indices of `bands` refer to

    @property
    def intensity_range(self) -> IntensityRange | None:
        return None if self.white is None else IntensityRange(self.black, self.white)

    @property
    def channel_count(self) -> int:
        return len(self.bands) if self.bands else len(RGB_COLORS)

    @property
    def has_rgb(self) -> bool:
        """Whether the first three channels are red, green and blue."""
        return not self.bands or tuple(band.color for band in self.bands[:3]) == RGB_COLORS

    @property
    def image_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.bit_depth == 8 else np.uint16)

    def compute_fill_color(self) -> np.ndarray:
        """(C,) of `image_dtype`: the neutral value that the network receives at nodata."""
        means = [band.mean for band in self.bands] if self.bands else np.divide(MEAN_COLOR, 255)
        return np.multiply(means, np.iinfo(self.image_dtype).max).round().astype(self.image_dtype)

    def dump_intensity(self) -> dict[str, Any]:
        """These fields as JSON values, without those of a subclass."""
        return self.model_dump(mode="json", include=set(IntensityFields.model_fields))

    def override_range(self, black: float, white: float) -> "IntensityFields":
        """A copy that maps every band by the given range."""
        levels = {"black": black, "white": white}
        bands = self.bands and [band.model_copy(update=levels) for band in self.bands]
        return self.model_copy(update={**levels, "bands": bands})

    def describe_bands(self) -> str:
        if not self.bands:
            return "RGB or grayscale"
        return format_truncated_list(list(dict.fromkeys(map(str, self.bands))), MAX_LISTED_BANDS)

    def list_summary_parts(self) -> list[str]:
        """The bands in use and the intensity ranges; empty for 8-bit photographs."""
        parts = []
        if self.bands:
            parts.append(f"bands in use: {self.describe_bands()} of {self.file_band_count}")
        if self.intensity_window:
            low, high = self.intensity_window
            suffix = " (not applied to 8-bit files)" if self.bit_depth == 8 else ""
            parts.append(f"intensity window {low:g} to {high:g}{suffix}")
        elif self.bit_depth == 16 and self.bands:
            ranges = {band.index: f"{band.black:g} to {band.white:g}" for band in self.bands}
            listed = format_truncated_list(list(ranges.values()), MAX_LISTED_BANDS)
            parts.append(f"intensity ranges {listed}")
        elif self.white is not None:
            parts.append(f"intensity range {self.black:g} to {self.white:g}")
        return parts


class ModelIntensity(IntensityFields):
    """A model's mapping. The inherited fields are those of its first target, in name order."""

    target_intensities: dict[str, IntensityFields] = {}  # of every target, if any two differ
