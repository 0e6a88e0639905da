"""The base class of every config, and validation errors that name the key and allowed values."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ddb.core.errors import UserError

UnitInterval = Annotated[float, Field(ge=0, le=1)]


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        unknown = {key: value for key, value in values.items() if key not in cls.model_fields}
        if unknown:
            context = {"unknown": unknown, "allowed": list(cls.model_fields)}
            raise PydanticCustomError("unknown_keys", "unknown keys", context)
        return values

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_yaml_value(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float):
            raise ValueError("Input should be a number")
        # A key with nothing under it, as after its last line was commented out.
        return {} if value is None and get_origin(annotation) is dict else value


def validate_config[S: BaseConfig](schema: type[S], values: Any, origin: object) -> S:
    """Build `schema`, or raise one error that lists what is wrong in the file `origin`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines = [line for details in error.errors() for line in _format_validation_error(details)]
        raise UserError("\n  ".join([f"{origin} is not valid:", *lines])) from None


def _format_validation_error(details: Mapping[str, Any]) -> list[str]:
    path = [str(part) for part in details["loc"] if part != "[key]"]
    key, message = ".".join(path), details["msg"].removeprefix("Value error, ")
    if details["type"] == "unknown_keys":
        allowed = details["ctx"]["allowed"]
        return [
            f"{'.'.join([*path, str(name)])} = {value!r}: unknown key; "
            + "".join(
                f"did you mean {closest}? " for closest in _find_closest_key(str(name), allowed)
            )
            + f"allowed: {', '.join(allowed)}"
            for name, value in details["ctx"]["unknown"].items()
        ]
    if details["type"] == "missing":
        return [f"{key}: missing; it is required"]
    if details["type"] == "model_type":
        message = "should be a section of `key: value` lines"
    if not key:
        return message.splitlines()
    return [f"{key} = {details['input']!r}: {message}"]


def _find_closest_key(name: str, allowed: list[str]) -> list[str]:
    return get_close_matches(name.lower(), allowed, n=1)
