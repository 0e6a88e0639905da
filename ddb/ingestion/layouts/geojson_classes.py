"""Give GeoJSON polygons their classes, from a property or from the name of their file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME, normalize_class_name
from ddb.core.errors import UserError, format_truncated_list
from ddb.ingestion.annotations.regions import BACKGROUND_NAME, build_region_table
from ddb.ingestion.class_tables.class_table import ClassRow, ClassTable, build_class_table
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.layouts.class_table_lookup import load_user_table

if TYPE_CHECKING:
    from ddb.ingestion.scenes.geojson import Layer

# Normalized, by precedence. `DN` is the field that gdal_polygonize and QGIS write.
CLASS_PROPERTIES = ("classname", "class", "label", "category", "classid", "classvalue", "dn")
IDENTIFIER_PROPERTY = re.compile(r"(ogc|object|osm|f|g|uu)?f?id")
FILE_NAME_PROPERTY = "filename"  # the value of `class_property` that selects no property
GENERIC_NAME = "object"
GENERIC_STEM = re.compile(r"(labels?|annotations?|masks?|polygons?|gt|train|val|test|\d)*")
MAX_INFERRED_CLASSES = 32


@dataclass(frozen=True, eq=False)
class LabeledLayer:
    layer: "Layer"
    class_indices: list[int]  # of each polygon


def assign_classes(
    root: Path, config: DatasetConfig, dataset: DatasetIndex, layers: Sequence[tuple["Layer", str]]
) -> tuple[list[LabeledLayer], int]:
    """Set `dataset.table`. Also returns the index of the pixels outside all polygons.

    Each of `layers` comes with the class name that its file name gives.
    """
    labels = []
    for layer, file_label in layers:
        key = _find_class_property(layer, config.class_property)
        if key is None and GENERIC_STEM.fullmatch(normalize_class_name(file_label)):
            file_label = GENERIC_NAME
        labels.append(_read_labels(layer, key) if key else [file_label] * len(layer.polygons))
        if layer.polygons:
            origin = f"the property {key!r}" if key else "the file name"
            dataset.notes[f"GeoJSON classes are from {origin}"].append(str(layer.path))
    table = _read_user_table(root, config)
    if is_inferred := table is None:
        names = sorted({label for group in labels for label in group}, key=_get_sort_key)
        table = build_region_table(names, root / "*.geojson")
    assert table
    dataset.table = table
    labeled_layers = []
    for (layer, _), group in zip(layers, labels, strict=True):
        indices = {name: _find_index(table, name, is_inferred, layer.path) for name in set(group)}
        labeled_layers.append(LabeledLayer(layer, [indices[name] for name in group]))
    background = _find_name(table, BACKGROUND_NAME)
    if background is None:
        note = f"pixels outside all polygons are ignored, as no class is named {BACKGROUND_NAME}"
        dataset.notes[note].append(table.origin)
    return labeled_layers, IGNORE_INDEX if background is None else background


def _get_sort_key(label: str) -> tuple[int, str, str]:
    return len(label) * label.isdecimal(), normalize_class_name(label), label


def _find_class_property(layer: "Layer", requested: str | None) -> str | None:
    keys = list(dict.fromkeys(key for properties in layer.properties for key in properties))
    by_name = {normalize_class_name(key): key for key in keys}
    if requested:
        key = requested if requested in keys else by_name.get(normalize_class_name(requested))
        if key is None and layer.polygons and requested != FILE_NAME_PROPERTY:
            raise UserError(
                f"class_property = {requested!r}: {layer.path} has no such property; it has "
                f"{format_truncated_list(keys) or 'none'}"
            )
        return key
    if name := next((name for name in CLASS_PROPERTIES if name in by_name), None):
        return by_name[name]
    # Merging the classes of a property with another name would be a silent error.
    candidates = [
        key
        for name, key in by_name.items()
        if not IDENTIFIER_PROPERTY.fullmatch(name) and _could_hold_classes(layer, key)
    ]
    if candidates:
        raise UserError(
            f"{layer.path} has no property `class`, but {format_truncated_list(candidates)} could "
            "hold the classes; rename that property to `class`, or set the dataset's "
            f"class_property to it. For one class in each file, set it to {FILE_NAME_PROPERTY}"
        )
    return None


def _could_hold_classes(layer: "Layer", key: str) -> bool:
    values = [properties.get(key) for properties in layer.properties]
    is_categorical = all(isinstance(value, str | int | None) for value in values)
    return is_categorical and 1 < len(set(values) - {None}) <= MAX_INFERRED_CLASSES


def _read_labels(layer: "Layer", key: str) -> list[str]:
    labels = []
    for properties in layer.properties:
        value = properties.get(key)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, str | int) or not str(value).strip():
            raise UserError(
                f"{layer.path} has a polygon whose property {key!r} is {value!r:.40}; give each "
                f"polygon a class name or number, or `{IGNORE_NAME}`"
            )
        labels.append(str(value).strip())
    return labels


def _read_user_table(root: Path, config: DatasetConfig) -> ClassTable | None:
    if (table := load_user_table(root, config)) is None or len(table.classes.names) > 1:
        return table
    # One class needs a second to be told from.
    names = {0: table.classes.names[0], IGNORE_INDEX: IGNORE_NAME}
    rows = [ClassRow(names[index], value) for value, index in table.values.items()]
    return build_class_table([ClassRow(BACKGROUND_NAME), ClassRow(names[0]), *rows], table.origin)


def _find_name(table: ClassTable, name: str) -> int | None:
    names = [normalize_class_name(name) for name in table.classes.names]
    indices = {IGNORE_NAME: IGNORE_INDEX} | {key: index for index, key in enumerate(names)}
    return indices.get(normalize_class_name(name))


def _find_index(table: ClassTable, label: str, is_inferred: bool, path: Path) -> int:
    """A number is a value of the user's table."""
    is_value = not is_inferred and re.fullmatch(r"-?\d{1,9}", label) and int(label) in table.values
    index = table.values[int(label)] if is_value else _find_name(table, label)
    if index is None:
        raise UserError(
            f"{path} has the class {label!r}, which {table.origin} does not list; add a row for "
            "it, or correct the polygon"
        )
    return index
