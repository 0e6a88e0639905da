"""The class table, which maps mask values and colors to class indices."""

import colorsys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME, MAX_CLASSES, Classes, normalize_class_name
from ddb.core.errors import UserError

MIN_VALUE, MAX_VALUE = -32768, 65535  # of a mask: int16 and uint16
# Cityscapes' classes in train id order, with their standard colors.
STREET_COLORS = {
    "road": 0x804080,
    "sidewalk": 0xF423E8,
    "building": 0x464646,
    "wall": 0x66669C,
    "fence": 0xBE9999,
    "pole": 0x999999,
    "traffic light": 0xFAAA1E,
    "traffic sign": 0xDCDC00,
    "vegetation": 0x6B8E23,
    "terrain": 0x98FB98,
    "sky": 0x4682B4,
    "person": 0xDC143C,
    "rider": 0xFF0000,
    "car": 0x00008E,
    "truck": 0x000046,
    "bus": 0x003C64,
    "train": 0x005064,
    "motorcycle": 0x0000E6,
    "bicycle": 0x770B20,
}


class ClassRow(NamedTuple):
    name: str
    value: int | None = None
    color: int | None = None  # 0xRRGGBB


@dataclass(frozen=True)
class ClassTable:
    origin: str
    classes: Classes
    values: dict[int, int]  # mask value -> class index, or IGNORE
    colors: dict[int, int]
    ignore_unlisted: bool = False
    is_benchmark: bool = False  # its masks are known to hold values, not colors
    red_only: bool = False  # the value is in the first of three channels


def build_class_table(rows: Iterable[ClassRow], origin: object) -> ClassTable:
    """Rows that share a name are merged, and the name `ignore` maps to IGNORE_INDEX."""
    indices = {IGNORE_NAME: IGNORE_INDEX}
    names: list[str] = []
    display_colors: list[str] = []
    values: dict[int, int] = {}
    colors: dict[int, int] = {}
    for row in rows:
        name = " ".join(unicodedata.normalize("NFC", row.name).split())
        if not name:
            raise UserError(f"{origin} has a class without a name; give it one")
        if normalize_class_name(name) not in indices:
            if len(names) == MAX_CLASSES:
                raise UserError(f"{origin} has more than {MAX_CLASSES} classes; merge some")
            indices[normalize_class_name(name)] = len(names)
            color = _choose_display_color(name, len(names)) if row.color is None else row.color
            names.append(name)
            display_colors.append(f"#{color:06x}")
        index = indices[normalize_class_name(name)]
        for mapping, code, spec in ((values, row.value, "{}"), (colors, row.color, "#{:06x}")):
            if code is not None and mapping.setdefault(code, index) != index:
                other = IGNORE_NAME if mapping[code] == IGNORE_INDEX else names[mapping[code]]
                raise UserError(
                    f"{origin} gives {spec.format(code)} to both {other!r} and {name!r}; keep one"
                )
    if not names:
        raise UserError(f"{origin} lists no classes; add a row for each")
    return ClassTable(str(origin), Classes(names=names, colors=display_colors), values, colors)


def _choose_display_color(name: str, index: int) -> int:
    channels = colorsys.hsv_to_rgb(0.08 + index * 0.618, 0.8, 1 - 0.2 * (index % 3))
    generated = int.from_bytes(bytes(round(255 * channel) for channel in channels))
    return STREET_COLORS.get(name.lower(), generated)
