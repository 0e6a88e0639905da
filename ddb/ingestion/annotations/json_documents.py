"""Read the JSON files of annotation tools, and validate them against a schema."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import translate_errors

MAX_COORDINATE = 1_000_000
MAX_JSON_BYTES = 256 * 2**20

Length = Annotated[int, Field(ge=0, le=MAX_COORDINATE)]
Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE, allow_inf_nan=False)]


@contextmanager
def translate_format_errors(origin: object, format_name: str) -> Iterator[None]:
    """Turn a ValueError into a UserError that names the file and the invalid entry."""
    try:
        yield
    except ValueError as error:
        reason = _describe_error(error) if isinstance(error, ValidationError) else error
        raise UserError(
            f"{origin} is not valid {format_name} ({reason}); correct it, or export it again"
        ) from None


def parse_json_file[T](path: Path, adapter: TypeAdapter[T], max_bytes: int = MAX_JSON_BYTES) -> T:
    """Raises ValueError for invalid content."""
    with translate_errors(path):
        if path.stat().st_size > max_bytes:
            raise UserError(
                f"{path} is larger than {max_bytes // 2**20} MiB; export it as smaller files"
            )
    try:
        # pydantic's own parser needs several times the memory, and aborts if it runs out.
        return adapter.validate_python(json.loads(path.read_bytes()))
    except RecursionError:
        raise ValueError("its lists or mappings are nested too deeply") from None


def _describe_error(error: ValidationError) -> str:
    """A union has an error for each member. The one that matched furthest is the cause."""
    details = max(
        error.errors(), key=lambda details: (details["type"] == "value_error", len(details["loc"]))
    )
    location = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for part in details["loc"]
        if isinstance(part, int) or _is_json_key(part)
    ).lstrip(".")
    if not isinstance(details["input"], dict | list | bytes):
        location += f" = {details['input']!r:.40}"
    message = details["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


def _is_json_key(part: str) -> bool:
    """A location also names the member of each union, as `int` or `list[...]`."""
    return part.isidentifier() and part[0].islower() and part not in ("int", "str")
