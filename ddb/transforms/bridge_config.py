"""Configuration of a domain bridge: a mixing mask, a style transfer, or both."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from ddb.core.base_config import BaseConfig
from ddb.transforms.mixing import (
    ClassMix,
    CowMix,
    CutMix,
    FMix,
    MaskGenerator,
    Mixup,
    NoMask,
    OneOf,
)

MASK_GENERATORS: dict[str, Callable[..., MaskGenerator]] = {
    "cutmix": CutMix,
    "classmix": ClassMix,
    "cowmix": CowMix,
    "fmix": FMix,
    "mixup": Mixup,
    "none": lambda _=None: NoMask(),
}
MaskNames = Annotated[
    list[Literal["cutmix", "classmix", "cowmix", "fmix", "mixup", "none"]],
    Field(min_length=1),
    BeforeValidator(lambda names: names if isinstance(names, list) else [names]),
    PlainSerializer(lambda names: names[0] if len(names) == 1 else names),
]


class BridgeConfig(BaseConfig):
    mask: MaskNames  # given a list, each crop samples one
    source_share: float | None = Field(None, gt=0, lt=1)  # None: the mask's default
    style: Literal["none", "fda", "reinhard", "cyclegan"] = "none"
    restyle: Literal["source", "target"] = "source"
    fda_beta: float = Field(0.01, ge=0, le=0.5)
    self_training: bool = True

    @model_validator(mode="after")
    def _validate_style(self) -> Self:
        if self.style != "none" and self.restyle == "target" and not self.self_training:
            raise ValueError("restyle = 'target' has no effect unless self_training is true")
        return self

    def build_mask_generator(self) -> MaskGenerator:
        arguments = [] if self.source_share is None else [self.source_share]
        generators = [MASK_GENERATORS[name](*arguments) for name in self.mask]
        return generators[0] if len(generators) == 1 else OneOf(generators)
