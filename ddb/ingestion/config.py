"""The configuration of a dataset: its path, and how to read it."""

import os
import sys
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
)

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.image_scale import Scale
from ddb.core.intensity import MAX_BANDS
from ddb.core.text import make_printable

LayoutName = Literal[
    "auto",
    "folder",
    "images",
    "cvat",
    "labelme",
    "voc",
    "roboflow",
    "coco",
    "cityscapes",
    "gta5",
    "synthia",
    "synscapes",
    "mapillary-1.2",
    "mapillary-2.0",
    "acdc",
    "dark-zurich",
    "bdd100k",
    "camvid-11",
    "camvid-32",
    "loveda",
    "yolo",
    "labelme-json",
    "label-studio",
    "binary-masks",
    "nnunet",
    "geojson",
]
# Names are used as directory names, stage names and command arguments.
DatasetName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]


def _parse_bands(value: object) -> object:
    """One message, where pydantic would give one for each member of the union."""
    if isinstance(value, str) and value.strip().lower() in ("auto", "rgb"):
        return value.strip().lower()
    items = value.split(",") if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple) else [items]
    keys = [item.strip() if isinstance(item, str) else item for item in items]
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in keys]
    is_valid = [
        (isinstance(key, str) and key) or (type(key) is int and 1 <= key <= MAX_BANDS)
        for key in keys
    ]
    if not keys or not all(is_valid):
        raise ValueError(
            f"should be auto, rgb, or a list of band numbers (from 1 to {MAX_BANDS}) and names"
        )
    if len(set(keys)) < len(keys):
        raise ValueError("should list each band once")
    return keys


def _validate_window(window: tuple[float, float]) -> tuple[float, float]:
    if window[0] >= window[1]:
        raise ValueError("should be [low, high] with low < high, not a center and a width")
    return window


Bands = Annotated[Literal["auto", "rgb"] | list[int | str], PlainValidator(_parse_bands)]
IntensityWindow = Annotated[tuple[float, float], AfterValidator(_validate_window)]


class DataConfig(BaseConfig):
    """The defaults of the dataset keys of the same names."""

    scale: Scale
    bands: Bands = "rgb"
    intensity_window: IntensityWindow | None = None


class DatasetConfig(BaseConfig):
    path: str = Field(min_length=1)
    layout: LayoutName = "auto"
    subset: str | None = None
    mask_suffix: str | None = None
    classes: dict[str, str] | None = None  # mask value or color -> name
    scale: Scale | None = None
    bands: Bands | None = None  # outside a project, None is `auto`
    intensity_window: IntensityWindow | None = None
    frame_step: int | None = Field(None, ge=1)  # read every n-th frame of volumes and videos
    group_pattern: str | None = None  # a regular expression for the patient or clip in a name
    class_property: str | None = None  # the GeoJSON property that holds the class
    train_list: str | None = None  # a text file in the dataset that lists the train images to use
    train_share: float = Field(1, gt=0, le=1)

    def apply_defaults(self, data_config: DataConfig) -> Self:
        """A copy in which the section `data` supplies the keys that this dataset does not set."""
        defaults = {key: value for key, value in data_config if getattr(self, key) is None}
        return self.model_copy(update=defaults)

    @field_validator("path", mode="wrap")
    @classmethod
    def _encode_for_file_system(cls, path: object, validate: ValidatorFunctionWrapHandler) -> str:
        """Under an ASCII locale, Python opens an accented name only in its surrogate form."""
        if isinstance(path, str) and not path.isascii():
            if sys.getfilesystemencoding() == "ascii":
                return os.fsdecode(path.encode(errors="surrogateescape"))
            return path  # pydantic rejects the surrogates of a name that is not UTF-8
        return str(validate(path))

    @field_serializer("path")
    def _serialize_path(self, path: str) -> str:
        return make_printable(path)

    @field_validator("layout", mode="before")
    @classmethod
    def _normalize_layout(cls, name: object) -> object:
        return name.strip().lower() if isinstance(name, str) else name


class TargetConfig(DatasetConfig):
    val_share: UnitInterval = Field(0.2, lt=1)  # of the labeled images, where there is no val split
    val_scale: Scale | None = None
    val_mask_scale: float = Field(1, gt=0, le=1)
