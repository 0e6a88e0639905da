"""Read the text files that users write, and escape their text for output."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddb.core.errors import UserError

MAX_TEXT_BYTES = 16 * 2**20
MAX_NESTING_DEPTH = 64


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(
            f"{path} is larger than {MAX_TEXT_BYTES // 2**20} MiB; is it the right file?"
        )
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(
            f"{path} is not UTF-8 text; save it with the encoding UTF-8 (in Excel, as 'CSV UTF-8')"
        ) from None


def parse_with_depth_limit[T](parse: Callable[[T], Any], content: T, origin: object) -> Any:
    """`parse(content)` for a JSON or YAML parser, if no code that walks the result can overflow.

    A YAML alias that contains itself counts as infinitely deep.
    """
    error = UserError(
        f"{origin} nests lists or mappings more than {MAX_NESTING_DEPTH} levels deep; "
        "check that it is the right file"
    )
    try:
        level = [document := parse(content)]
    except RecursionError:
        raise error from None
    for _ in range(MAX_NESTING_DEPTH + 1):
        # By identity, since YAML aliases repeat a node exponentially often.
        nodes = {id(node): node for node in level if isinstance(node, dict | list | tuple)}.values()
        if not nodes:
            return document
        level = [
            child for node in nodes for child in (node.values() if isinstance(node, dict) else node)
        ]
    raise error


def escape_spreadsheet_formula(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def make_printable(text: str) -> str:
    """Read a file name as UTF-8 whatever the locale, and escape the bytes that are not valid."""
    text = re.sub(
        "[\udc80-\udcff]+",
        lambda match: match[0].encode(errors="surrogateescape").decode(errors="surrogateescape"),
        text,
    )
    return text.encode(errors="backslashreplace").decode()
