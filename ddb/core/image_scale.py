"""The size at which a network sees images."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from ddb.core.base_config import BaseConfig

# Multipliers of the input size that `Scale` gives.
ScaleFactors = Annotated[
    list[Annotated[float, Field(ge=0.1, le=4)]], Field(min_length=1, max_length=8)
]
# Each rule, by the key that selects it, with all of its keys.
RULE_KEYS = {"short": ("short", "long"), "factor": ("factor",), "gsd": ("gsd", "image_gsd")}
MIN_SIDE, MAX_FACTOR = 16, 16
# A projection's scale error is no reason to resample: 0.5 m in UTM are 0.5002 m on the ground.
GSD_TOLERANCE = 0.01  # relative


class Scale(BaseConfig):
    """One of three rules.

    `short`: resize the short side to this many pixels, unless the long side would exceed `long`.
    `factor`: multiply both sides by it.
    `gsd`: resample to this ground sample distance, in meters per pixel. `image_gsd` is that of the
    images without georeferencing.
    """

    short: int | None = Field(None, ge=MIN_SIDE, le=8192)
    long: int | None = Field(None, ge=MIN_SIDE, le=32768)
    factor: float | None = Field(None, gt=0, le=MAX_FACTOR)
    gsd: float | None = Field(None, gt=0)
    image_gsd: float | None = Field(None, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _keep_last_rule(cls, values: Any) -> Any:
        """An override such as `-S data.scale.factor=1` sets a rule without removing the old one."""
        if not isinstance(values, Mapping):
            return values
        rules = [key for key, value in values.items() if key in RULE_KEYS and value is not None]
        replaced_keys = {key for rule in rules[:-1] for key in RULE_KEYS[rule]}
        return {key: value for key, value in values.items() if key not in replaced_keys}

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if not (self.short or self.factor or self.gsd):
            raise ValueError("set one of short, factor and gsd")
        for rule, keys in RULE_KEYS.items():
            if rule != self.rule and getattr(self, keys[-1]):
                raise ValueError(f"{keys[-1]} applies only with {rule}, not with {self.rule}")
        return self

    @model_serializer(mode="wrap")
    def _serialize_rule(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = serialize(self)
        return {
            key: value
            for key, value in values.items()
            if value is not None or (key == "long" and self.short)
        }

    @property
    def rule(self) -> str:
        return next(rule for rule in RULE_KEYS if getattr(self, rule))

    def compute_factor(self, height: int, width: int, image_gsd: float | None = None) -> float:
        """`image_gsd` is the image's own ground sample distance, which only the rule `gsd` uses."""
        if self.short:
            factor = self.short / min(height, width)
            return factor if self.long is None else min(factor, self.long / max(height, width))
        if self.factor:
            return self.factor
        if not self.gsd or not (image_gsd := image_gsd or self.image_gsd):
            raise ValueError(f"image_gsd is required for the scale gsd = {self.gsd}")
        return 1.0 if abs(image_gsd / self.gsd - 1) <= GSD_TOLERANCE else image_gsd / self.gsd

    def compute_size(
        self, height: int, width: int, image_gsd: float | None = None
    ) -> tuple[int, int]:
        return compute_scaled_size(height, width, self.compute_factor(height, width, image_gsd))

    def multiply_sides(self, multiplier: float) -> "Scale":
        """The rule that gives sides `multiplier` times as long."""
        if self.short:
            return Scale(
                short=max(MIN_SIDE, round(multiplier * self.short)),
                long=self.long and max(MIN_SIDE, round(multiplier * self.long)),
            )
        if self.gsd:
            return Scale(gsd=self.gsd / multiplier, image_gsd=self.image_gsd)
        return Scale(factor=multiplier * self.compute_factor(1, 1))

    def dump_params(self) -> dict[str, Any]:
        """For params.yaml. DVC's `-S` sets only existing keys, so other rules follow as null."""
        values = self.model_dump()
        return values | {rule: None for rule in RULE_KEYS if rule not in values}

    def describe_rule(self) -> str:
        """The complement of "resized to"."""
        if self.short:
            limit = f" (a long side of at most {self.long})" if self.long else ""
            return f"a short side of {self.short}{limit}"
        if self.gsd:
            return f"a ground sample distance of {self.gsd:g} m"
        return f"{self.factor:g} times their size"


def compute_scaled_size(height: int, width: int, factor: float) -> tuple[int, int]:
    return max(1, math.floor(height * factor + 0.5)), max(1, math.floor(width * factor + 0.5))
