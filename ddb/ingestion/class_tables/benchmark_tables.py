"""The class tables of public benchmarks. Street scenes map to Cityscapes' 19 classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME
from ddb.ingestion.class_tables.class_table import (
    STREET_COLORS,
    ClassRow,
    ClassTable,
    build_class_table,
)

# class: Cityscapes label id, SYNTHIA ids, Mapillary v1.2 ids, Mapillary v2.0 ids
STREET_IDS: dict[str, tuple[Sequence[int], ...]] = {
    "road": ([7], [3], [7, 8, 10, 13, 14, 23, 24], [13, 14, 17, 18, 21, 23, *range(35, 59)]),
    "sidewalk": ([8], [4], [2, 9, 11, 15], [4, 15, 19, 24]),
    "building": ([11], [2], [17], [27]),
    "wall": ([12], [21], [6], [12]),
    "fence": ([13], [5], [3], [5]),
    "pole": ([17], [7], [44, 45, 47], [84, 85, 86, 88]),
    "traffic light": ([19], [15], [48], range(90, 96)),
    "traffic sign": ([20], [9], [46, 49, 50], [87, *range(96, 104)]),
    "vegetation": ([21], [6], [30], [64]),
    "terrain": ([22], [16], [29], [63]),
    "sky": ([23], [1], [27], [61]),
    "person": ([24], [10], [19], [30, 31]),
    "rider": ([25], [17], [20, 21, 22], [32, 33, 34]),
    "car": ([26], [8], [55], [108]),
    "truck": ([27], [18], [61], [114]),
    "bus": ([28], [19], [54], [107]),
    "train": ([31], [20], [58], [111]),
    "motorcycle": ([32], [12], [57], [110]),
    "bicycle": ([33], [11], [52], [105]),
}
# In the value order of the 11-class variant, with the colors of the 32-class variant.
CAMVID_COLORS = {
    "Sky": [0x808080],
    "Building": [0x800000, 0xC00080, 0x008040, 0x400040, 0x40C000],
    "Pole": [0xC0C080, 0x000040],
    "Road": [0x804080, 0x8000C0, 0xC00040],
    "Pavement": [0x0000C0, 0x40C080, 0x8080C0],
    "Tree": [0x808000, 0xC0C000],
    "SignSymbol": [0xC08080, 0x808040, 0x004040],
    "Fence": [0x404080],
    "Car": [0x400080, 0x804040, 0x4080C0, 0xC04080, 0xC080C0],
    "Pedestrian": [0x404000, 0x408040, 0x4000C0, 0xC08040],
    "Bicyclist": [0x0080C0, 0xC000C0],
    IGNORE_NAME: [0x000000],
}
LOVEDA_NAMES = "ignore background building road water barren forest agriculture"


def _build_value_table(
    origin: str, ids: Mapping[str, Sequence[int]], ignored: Iterable[int]
) -> ClassTable:
    """Values in `ignored` that `ids` does not assign to a class map to IGNORE_INDEX."""
    rows = [ClassRow(name, value) for name, values in ids.items() for value in values]
    unassigned = set(ignored) - {row.value for row in rows}
    rows += [ClassRow(IGNORE_NAME, value) for value in unassigned]
    return replace(build_class_table(rows, origin), is_benchmark=True)


def _build_street_table(origin: str, column: int, ignored: Iterable[int]) -> ClassTable:
    return _build_value_table(
        origin, {name: ids[column] for name, ids in STREET_IDS.items()}, ignored
    )


def _build_sequential_table(
    origin: str, names: Iterable[str], ignored: Iterable[int] = ()
) -> ClassTable:
    return _build_value_table(origin, {name: [value] for value, name in enumerate(names)}, ignored)


LABEL_IDS = _build_street_table("Cityscapes' label ids", 0, [*range(34), IGNORE_INDEX])
GTA5 = replace(_build_street_table("GTA5's label ids", 0, range(35)), ignore_unlisted=True)
SYNTHIA = replace(_build_street_table("SYNTHIA's ids", 1, range(23)), red_only=True)
MAPILLARY_1_2 = _build_street_table("Mapillary Vistas v1.2", 2, range(66))
MAPILLARY_2_0 = _build_street_table("Mapillary Vistas v2.0", 3, range(124))
TRAIN_IDS = _build_sequential_table("Cityscapes' train ids", STREET_COLORS, [IGNORE_INDEX])
LOVEDA = _build_sequential_table("LoveDA's classes", LOVEDA_NAMES.split())
CAMVID_11 = _build_sequential_table("CamVid's 11 classes", CAMVID_COLORS)
CAMVID_32 = replace(
    build_class_table(
        (ClassRow(name, color=color) for name, colors in CAMVID_COLORS.items() for color in colors),
        "CamVid's 32 colors",
    ),
    ignore_unlisted=True,
)
