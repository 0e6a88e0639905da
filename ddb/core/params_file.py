"""Reading params.yaml the way DVC does, a section at a time."""

import copy
import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import create_model
from ruamel.yaml import YAML, AliasEvent, YAMLError

from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.errors import UserError
from ddb.core.text import parse_with_depth_limit, read_text

PARAMS_PATH = Path("params.yaml")
OPTIONAL_KEY_PREFIXES = ("sources.", "targets.", "data.scale.")


@lru_cache(maxsize=16)  # a stage reads the same text several times, at 50 ms each
def _load_yaml(text: str) -> Any:
    return YAML(typ="safe", pure=True).load(text)


def parse_yaml(text: str, origin: object) -> Any:
    try:
        return copy.deepcopy(parse_with_depth_limit(_load_yaml, text, origin))
    except (YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML; correct this line: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no {path} here; go to a project's directory, or run `ddb init`")
    values = parse_yaml(read_text(path), path)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold sections of `key: value` lines")
    return values


def validate_no_aliases(path: Path) -> None:
    """DVC's `-S` silently loses an override of a value that a YAML alias repeats."""
    events = YAML(typ="safe", pure=True).parse(read_text(path))
    if alias := next((event for event in events if isinstance(event, AliasEvent)), None):
        raise UserError(
            f"line {alias.start_mark.line + 1} of {path} has the YAML alias *{alias.anchor}, "
            "through which `dvc exp run -S` loses changes; write its value out"
        )


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{'a': {'b': 1}} to {'a.b': 1}."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flatten_dict(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def validate_no_missing_keys(section: BaseConfig, origin: object) -> None:
    """An omitted key would silently take its schema's default, which is the paper's value."""
    if missing := list(_describe_missing_keys(section)):
        raise UserError("\n  ".join([f"{origin} is not valid:", *missing]))


def _describe_missing_keys(value: object, prefix: str = "") -> Iterator[str]:
    if not isinstance(value, BaseConfig | dict) or prefix.startswith(OPTIONAL_KEY_PREFIXES):
        return
    for name, child in dict(value).items():
        if isinstance(value, BaseConfig) and name not in value.model_fields_set:
            default = json.dumps(value.model_dump(mode="json")[name])
            yield f"{prefix}{name}: missing; add it (the paper's value is {default})"
        else:
            yield from _describe_missing_keys(child, f"{prefix}{name}.")


class StageConfig:
    """A stage's view of params.yaml. It validates each section, and records which were read."""

    def __init__(
        self, values: dict[str, Any], origin: object = PARAMS_PATH, fingerprint: str = ""
    ) -> None:
        """`origin` names `values` in messages. `fingerprint` is that of the stage's code."""
        self.values, self.origin, self.fingerprint = values, origin, fingerprint
        self.used_keys: list[str] = []
        self.used_values: dict[str, Any] = {}

    def read[T](self, key: str, schema: type[T]) -> T:
        """The value at the dotted `key`."""
        value: Any = self.values
        for part in key.split("."):
            if not isinstance(value, dict) or part not in value:
                raise UserError(f"{self.origin} has no {key}; add it")
            value = value[part]
        fields: dict[str, Any] = {key: (schema, ...)}
        section = validate_config(
            create_model("One", __base__=BaseConfig, **fields), {key: value}, self.origin
        )
        validate_no_missing_keys(section, self.origin)
        self.used_keys.append(key)
        self.used_values |= flatten_dict(section.model_dump(mode="json"))
        return getattr(section, key)

    @property
    def result_values(self) -> dict[str, Any]:
        """The values read so far that a result depends on. Weight files count by their content."""
        excluded = ("runtime.", "weights")
        return {key: v for key, v in self.used_values.items() if not key.startswith(excluded)}

    def find_edited_keys(self, current_values: dict[str, Any], all_keys: bool) -> list[str]:
        """The keys that differ in `current_values`: of all, or else of those that were read."""
        before, after = flatten_dict(self.values), flatten_dict(current_values)
        prefixes = tuple(f"{key}." for key in self.used_keys if key != "runtime")
        return [
            key
            for key in before | after
            if before.get(key, ...) != after.get(key, ...)
            and (all_keys or f"{key}.".startswith(prefixes))
        ]
