"""Class lists, and the matching of classes across datasets by name."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field, field_validator

from ddb.core.base_config import BaseConfig
from ddb.core.errors import UserError, format_truncated_list

IGNORE_INDEX = 255
IGNORE_NAME = "ignore"
MAX_CLASSES = 255


def normalize_class_name(name: str) -> str:
    """The comparison key of a class name: 'Traffic_Light' and 'traffic light' are equal."""
    return re.sub(r"[\s_\-]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def validate_class_names(key: str, names: Sequence[str], known_names: Sequence[str]) -> None:
    keys = {normalize_class_name(name) for name in known_names}
    if unknown := [name for name in names if normalize_class_name(name) not in keys]:
        allowed = format_truncated_list(list(dict.fromkeys(known_names)), 60)
        raise UserError(f"{key} names {unknown}, which no dataset has; allowed: {allowed}")


def _validate_rename(rename: dict[str, str]) -> dict[str, str]:
    targets: dict[str, str] = {}
    for old, new in rename.items():
        if normalize_class_name(
            targets.setdefault(normalize_class_name(old), new)
        ) != normalize_class_name(new):
            raise ValueError(f"{old!r} is renamed twice; keep one line for it")
    for old, new in rename.items():
        if normalize_class_name(
            final_name := targets.get(normalize_class_name(new), new)
        ) != normalize_class_name(new):
            raise ValueError(f"{new!r} is itself renamed; write `{old}: {final_name}`")
    return rename


RenameMap = Annotated[
    dict[str, Annotated[str, Field(min_length=1)]], AfterValidator(_validate_rename)
]


class ClassConfig(BaseConfig):
    rename: RenameMap = {}


class Classes(BaseConfig):
    """The classes of a dataset or model, in index order."""

    names: list[str] = Field([], max_length=MAX_CLASSES)
    colors: list[Annotated[str, Field(pattern=r"^#[0-9a-f]{6}$")]] = []
    unseen: list[str] = []  # listed, but without any training pixel
    rename: RenameMap = {}

    @field_validator("names")
    @classmethod
    def _validate_unique(cls, names: list[str]) -> list[str]:
        if len({normalize_class_name(name) for name in names}) < len(names):
            raise ValueError("each class must be named once")
        return names

    def apply_rename(self, name: str) -> str:
        return next(
            (
                new
                for old, new in self.rename.items()
                if normalize_class_name(old) == normalize_class_name(name)
            ),
            name,
        )

    def build_lookup_table(self, dataset_names: Sequence[str]) -> np.ndarray:
        """(256,) uint8 map from indices into `dataset_names` to class indices, or IGNORE_INDEX."""
        index_by_name = {normalize_class_name(name): index for index, name in enumerate(self.names)}
        table = np.full(256, IGNORE_INDEX, np.uint8)
        table[: len(dataset_names)] = [
            index_by_name.get(normalize_class_name(self.apply_rename(name)), IGNORE_INDEX)
            for name in dataset_names
        ]
        return table

    def merge_classes(self, others: Iterable["Classes"]) -> "Classes":
        """These classes, followed by those of `others` that are new after renaming."""
        merged = {
            normalize_class_name(n): (n, color)
            for n, color in zip(self.names, self.colors, strict=True)
        }
        for other in others:
            for name, color in zip(map(self.apply_rename, other.names), other.colors, strict=True):
                if normalize_class_name(name) != IGNORE_NAME:
                    merged.setdefault(normalize_class_name(name), (name, color))
        if len(merged) > MAX_CLASSES:
            raise UserError(
                f"the datasets have {len(merged)} classes between them, and the limit is "
                f"{MAX_CLASSES}; merge some with classes.rename"
            )
        names = [name for name, _ in merged.values()]
        colors = [color for _, color in merged.values()]
        return self.model_copy(update={"names": names, "colors": colors})

    def build_palette(self) -> np.ndarray:
        """(256, 3) uint8 RGB by class index; black for IGNORE_INDEX."""
        palette = np.zeros((256, 3), np.uint8)
        for index, color in enumerate(self.colors):
            palette[index] = list(bytes.fromhex(color[1:]))
        return palette

    def find_unscored_classes(self, dataset: "Classes") -> dict[str, str]:
        """Class name -> why a model with these classes cannot be scored on it on `dataset`."""
        union = self.merge_classes([dataset])
        labeled = set(union.build_lookup_table(dataset.names).tolist())
        reasons = {}
        for index, name in enumerate(union.names):
            if index >= len(self.names) or name in self.unseen:
                reasons[name] = "no source has it"
            elif index not in labeled:
                reasons[name] = "this dataset does not label it"
        return reasons
