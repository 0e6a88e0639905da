"""The `model` config section."""

import json
import re
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, JsonValue, field_validator

from ddb.core.base_config import BaseConfig
from ddb.core.image_scale import ScaleFactors

Architecture = Literal[
    "paper",
    "diga",
    "light",
    "frozen",
    "ocr",
    "daformer",
    "hrda",
    "deeplabv3",
    "deeplabv3plus",
    "dpt",
    "fpn",
    "linknet",
    "manet",
    "pan",
    "pspnet",
    "segformer",
    "unet",
    "unetplusplus",
    "upernet",
]
ENCODER_STRIDE = 32  # of the deepest map that ocr, daformer and hrda use
RESERVED_OPTIONS = {
    "activation",
    "aux_params",
    "checkpoint_path",
    "classes",
    "encoder_name",
    "encoder_weights",
    "in_channels",
    "pretrained_cfg_overlay",
    "upsampling",
}


def _parse_number(value: JsonValue) -> JsonValue:
    """Parse a quoted number, as every other config section does."""
    is_number = isinstance(value, str) and re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value)
    return json.loads(str(value)) if is_number else value


class ModelConfig(BaseConfig):
    architecture: Architecture = "paper"
    encoder: str = Field("tu-resnet101c", pattern=r"^[\w.\-]+$")
    pretrained: bool = True
    options: dict[str, JsonValue] = {}
    test_zooms: ScaleFactors = [1]  # test-time scale factors; each class takes its maximum logit

    @field_validator("architecture", mode="before")
    @classmethod
    def _normalize_architecture(cls, name: object) -> object:
        return name.lower() if isinstance(name, str) else name

    @field_validator("options")
    @classmethod
    def _validate_options(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := sorted(RESERVED_OPTIONS & options.keys()):
            raise ValueError(f"ddb sets {', '.join(reserved)} itself; remove it")
        return {key: _parse_number(value) for key, value in options.items()}

    def fit_to_crop(self, crop_size: Sequence[int]) -> Self:
        """Fill in the options whose default depends on the (height, width) of a training crop."""
        if self.architecture != "hrda":
            return self
        cell_count = max(min(crop_size) // 2 // ENCODER_STRIDE, 1)
        options: dict[str, JsonValue] = {"detail_size": cell_count * ENCODER_STRIDE}
        return self.model_copy(update={"options": options | self.options})


class LearningRates(BaseConfig):
    """Overrides of the learning rates in `train`."""

    encoder_lr: float = Field(gt=0, le=1)
    layer_decay: float = Field(gt=0, le=1)
    head_lr: float = Field(gt=0, le=1)


class LargeModelConfig(BaseConfig):
    """A second architecture, for the teachers of a round that starts from it."""

    model: ModelConfig
    rates: LearningRates


class Normalization(BaseConfig):
    """Mean and std of each band in [0, 1]. The default is ImageNet's, for RGB."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    # Of the channels: a photograph's, or bands that do or do not start with red, green and blue.
    layout: Literal["photograph", "rgb_first", "no_rgb"] = Field(
        "photograph", exclude_if=lambda layout: layout == "photograph"
    )
