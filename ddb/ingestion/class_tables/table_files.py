"""Parse class tables from CSV files and from the files of annotation tools."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME, MAX_CLASSES, normalize_class_name
from ddb.core.errors import UserError
from ddb.core.text import escape_spreadsheet_formula, read_text
from ddb.ingestion.class_tables.class_table import (
    MAX_VALUE,
    MIN_VALUE,
    ClassRow,
    ClassTable,
    build_class_table,
)

LEGEND_VALUE_COLUMN = "predictedvalue"  # in the legend.csv of `ddb predict`
COLUMNS = {
    "name": ("name", "classname", "class", "label"),
    "value": ("value", "pixelvalue", "id", "index", "classid", LEGEND_VALUE_COLUMN),
    "color": ("color", "colour", "rgb"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}
VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


def parse_value(text: str, location: str) -> int:
    # Spreadsheets may add decimals to integers.
    match = re.fullmatch(r"([+-]?\d{1,5})([.,]00?)?", text.replace("\N{MINUS SIGN}", "-"))
    if not match or not MIN_VALUE <= int(match[1]) <= MAX_VALUE:
        raise UserError(
            f"{location}: {text!r} is not a mask value; "
            f"expected an integer from {MIN_VALUE} to {MAX_VALUE}"
        )
    return int(match[1])


def parse_color(text: str, location: str) -> int:
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        return int(text[-6:], 16)
    parts = re.split(r"[\s,;]+", text.lower().removeprefix("rgb").strip("()[] "))
    if len(parts) != 3 or not all(part.isdecimal() and int(part) < 256 for part in parts):
        raise UserError(
            f"{location}: {text!r} is not a color; write #rrggbb, or R G B from 0 to 255"
        )
    return int.from_bytes(bytes(int(part) for part in parts))


def _parse_inline_row(name: str, code: str, location: str) -> ClassRow:
    if code.removeprefix("-").isdecimal():
        return ClassRow(name, value=parse_value(code, location))
    return ClassRow(name, color=parse_color(code, location))


def build_inline_table(classes: Mapping[str, str], origin: str) -> ClassTable:
    """Build a table from a mapping of mask values or colors to class names."""
    return build_class_table(
        (_parse_inline_row(name, code, origin) for code, name in classes.items()), origin
    )


def read_class_csv(path: Path) -> ClassTable:
    """Parse a header with `name` and `value` or `color`, then one row per mask code."""
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise UserError(f"{path} is not a CSV table ({error}); save it as CSV") from None
        lines = [(line_number, cells) for line_number, cells in lines if any(cells)]
        for position, (_, header) in enumerate(lines):
            if columns := _find_columns(header, path):
                column_count = max(index for index, cell in enumerate(header) if cell) + 1
                body = [line for line in lines[position + 1 :] if line[1] != header]
                rows = _parse_csv_rows(body, columns, column_count, path)
                if LEGEND_VALUE_COLUMN in map(normalize_class_name, header):
                    rows = [row._replace(name=_unescape_name(row.name)) for row in rows]
                    rows.append(ClassRow(IGNORE_NAME, IGNORE_INDEX))  # predicted at nodata
                return build_class_table(rows, path)
    raise UserError(
        f"{path} has no header with both columns; make its first line `name,value` or `name,color`"
    )


def _unescape_name(name: str) -> str:
    """The inverse of `escape_spreadsheet_formula`."""
    return name[1:] if escape_spreadsheet_formula(name[1:]) == name else name


def _find_columns(header: list[str], path: Path) -> dict[str, int]:
    keys = [normalize_class_name(cell) for cell in header]
    columns = {}
    for column, aliases in COLUMNS.items():
        if found := next((alias for alias in aliases if alias in keys), None):
            if keys.count(found) > 1:
                raise UserError(f"{path} has two columns named {found!r}; keep one")
            columns[column] = keys.index(found)
    has_code = {"value", "color"} & columns.keys() or {"red", "green", "blue"} <= columns.keys()
    return columns if has_code and "name" in columns else {}


def _parse_csv_rows(
    lines: list[tuple[int, list[str]]], columns: dict[str, int], column_count: int, path: Path
) -> list[ClassRow]:
    rows, problems = [], []
    for line_number, cells in lines:
        try:
            rows.append(_parse_csv_row(cells, columns, column_count, f"{path}, line {line_number}"))
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n  ".join(problems[:MAX_CLASSES]))
    return rows


def _parse_csv_row(
    cells: list[str], columns: dict[str, int], column_count: int, location: str
) -> ClassRow:
    cells = cells + [""] * column_count
    fields = {column: cells[index] for column, index in columns.items()}
    if columns.get("color") == column_count - 1:
        fields["color"] = " ".join(cells[column_count - 1 :])  # R,G,B without quotes
    elif any(cells[column_count:]):
        raise UserError(
            f"{location} has more cells than the header; put a name with commas in quotes"
        )
    channels = " ".join(fields.get(channel, "") for channel in ("red", "green", "blue"))
    value, color = fields.get("value"), fields.get("color", channels).strip()
    if not fields["name"] or not (value or color):
        raise UserError(f"{location} needs both a name and a value or color")
    return ClassRow(
        fields["name"],
        parse_value(value, location) if value else None,
        parse_color(color, location) if color else None,
    )


def read_labelmap(path: Path) -> ClassTable:
    """Parse CVAT's `name:R,G,B:parts:actions` lines. Grayscale masks hold the line index."""
    rows: list[ClassRow] = []
    for line_number, line in enumerate(map(str.strip, read_text(path).splitlines()), start=1):
        if not line or line.startswith("#"):
            continue
        name, color = [*line.rsplit(":", 3), ""][:2]
        location = f"{path}, line {line_number}"
        code = (
            parse_color(color.strip(), location) if color.strip() else _compute_voc_color(len(rows))
        )
        rows.append(ClassRow(name, len(rows), code))
    return build_class_table(rows, path)


def read_class_names(path: Path) -> ClassTable:
    """Parse labelme's class list. A line's index is its mask value, not counting `__ignore__`."""
    names = [line.strip() for line in read_text(path).strip().splitlines()]
    names = ["background" if name == "_background_" else name for name in names]
    return _build_voc_table([name for name in names if name != "__ignore__"], path)


def build_pascal_table() -> ClassTable:
    return _build_voc_table(VOC_NAMES.split(), "Pascal VOC's class list")


def _build_voc_table(names: list[str], origin: object) -> ClassTable:
    numbered = [*enumerate(names), (IGNORE_INDEX, IGNORE_NAME)]
    return build_class_table(
        (ClassRow(name, value, _compute_voc_color(value)) for value, name in numbered), origin
    )


def _compute_voc_color(value: int) -> int:
    """VOC distributes the bits of `value` over red, green and blue, most significant first."""
    return sum((value >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))
