"""Read class tables from the configuration files of MMSegmentation and nnU-Net."""

import ast
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME
from ddb.core.errors import UserError
from ddb.core.text import parse_with_depth_limit, read_text
from ddb.ingestion.class_tables.class_table import (
    ClassRow,
    ClassTable,
    build_class_table,
)
from ddb.ingestion.class_tables.table_files import parse_value

MAX_CONFIG_BYTES = 2**20
USE_CLASSES_CSV = "write a classes.csv of `name,value` rows"


def build_mmsegmentation_table(
    names: Sequence[str], origin: object, reduce_zero_label: bool = False
) -> ClassTable:
    """255 is ignored. With `reduce_zero_label` so is 0, and the classes start at 1."""
    rows = [ClassRow(name, value) for value, name in enumerate(names, start=reduce_zero_label)]
    ignored = [0, IGNORE_INDEX] if reduce_zero_label else [IGNORE_INDEX]
    return build_class_table(rows + [ClassRow(IGNORE_NAME, value) for value in ignored], origin)


def _collect_literals(path: Path) -> dict[str, list[Any]]:
    """Name -> the values assigned or passed under it. The file is parsed, and never executed."""
    expressions = defaultdict(list)
    for node in ast.walk(ast.parse(read_text(path))):
        match node:
            case ast.keyword(str(name), value) | ast.Assign([ast.Name(name)], value):
                expressions[name.lower()].append(value)
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    expressions[str(getattr(key, "value", "")).lower()].append(value)
    literals = defaultdict(list)
    for name in ("classes", "reduce_zero_label"):
        for value in expressions[name]:
            variable = expressions.get(value.id.lower(), []) if isinstance(value, ast.Name) else []
            for expression in variable or [value]:
                with suppress(ValueError, TypeError):
                    literals[name].append(ast.literal_eval(expression))
    return literals


def read_mmsegmentation_config(path: Path) -> ClassTable | None:
    """None if the Python file does not list `classes`."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        return None
    try:
        literals = _collect_literals(path)
    except (SyntaxError, UserError, ValueError, RecursionError, MemoryError):
        return None
    name_lists = {
        tuple(names)
        for names in literals["classes"]
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    }
    if not name_lists:
        return None
    flags = {flag for flag in literals["reduce_zero_label"] if isinstance(flag, bool)}
    if len(name_lists) > 1 or len(flags) != 1:
        raise UserError(
            f"{path} must state one list of `classes`, and `reduce_zero_label` as either True "
            f"(the mask value 0 is ignored) or False (it is the first class); or {USE_CLASSES_CSV}"
        )
    return build_mmsegmentation_table(name_lists.pop(), path, flags.pop())


def read_nnunet_labels(path: Path) -> ClassTable:
    """`labels` maps values to names in the Medical Decathlon, and names to values in nnU-Net 2."""
    try:
        document = parse_with_depth_limit(json.loads, read_text(path), path)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); correct it") from None
    labels = document.get("labels") if isinstance(document, dict) else None
    if not isinstance(labels, dict):
        raise UserError(f"{path} has no `labels` mapping; add it, or {USE_CLASSES_CSV}")
    is_keyed_by_value = all(
        key.isdecimal() and isinstance(name, str) for key, name in labels.items()
    )
    rows = []
    for key, item in labels.items():
        name, value = (item, key) if is_keyed_by_value else (key, item)
        if isinstance(value, list) and len(value) != 1:
            raise UserError(
                f"{path} gives {name!r} several values, so its regions overlap; {USE_CLASSES_CSV}"
            )
        value = value[0] if isinstance(value, list) else value
        rows.append(ClassRow(name, parse_value(str(value), str(path))))
    return build_class_table(sorted(rows, key=lambda row: row.value or 0), path)
