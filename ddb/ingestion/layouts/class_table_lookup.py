"""Find and load a dataset's class table."""

import re
from dataclasses import replace
from pathlib import Path

from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.text import read_text
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.class_tables.table_files import build_inline_table, read_class_csv
from ddb.ingestion.class_tables.training_configs import (
    build_mmsegmentation_table,
    read_mmsegmentation_config,
)
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.decoding.mask_decoder import list_mask_codes
from ddb.ingestion.frames.sequences import sample_frames
from ddb.ingestion.generated_files import is_legend
from ddb.ingestion.image_source import ImageSource
from ddb.ingestion.layouts.definitions import (
    CLASSES_CSV,
    LEGEND_CSV,
    MMSEGMENTATION_MASKS,
    TRAIN_PATTERN,
    VAL_PATTERN,
    Layout,
)
from ddb.ingestion.layouts.file_discovery import find_paths
from ddb.ingestion.scenes.splitting import list_mask_parts

MMSEGMENTATION_HINT = (
    ". MMSegmentation ignores 255, and with reduce_zero_label also 0: name those `ignore`, or copy "
    "the config with its `classes` and `reduce_zero_label` into the dataset"
)


def find_table_files(root: Path, name: str) -> list[Path]:
    """Search `root`, then its splits or, if it is itself a split, its parent."""
    found = find_paths(root, name) or find_paths(root, f"{TRAIN_PATTERN}|{VAL_PATTERN}/{name}")
    if not found and re.fullmatch(
        f"{TRAIN_PATTERN}|{VAL_PATTERN}|test", root.resolve().name.lower()
    ):
        found = find_paths(root.resolve().parent, name)
    return [path for _, path in found if path.is_file()]


def load_user_table(root: Path, config: DatasetConfig) -> ClassTable | None:
    """The dataset's `classes` key, or else its classes.csv."""
    if config.classes:
        return build_inline_table(config.classes, "params.yaml")
    return _select_table([read_class_csv(path) for path in find_table_files(root, CLASSES_CSV)])


def _select_table(tables: list[ClassTable]) -> ClassTable | None:
    for other in tables[1:]:
        if (other.classes, other.values) != (tables[0].classes, tables[0].values):
            raise UserError(f"{tables[0].origin} and {other.origin} differ; export the data again")
    return next(iter(tables), None)


def _read_mmsegmentation_tables(root: Path) -> list[ClassTable]:
    """From a config, or else from a list of names, which are numbered from 0."""
    configs = map(read_mmsegmentation_config, find_table_files(root, r".*\.py"))
    return [table for table in configs if table] or [
        build_mmsegmentation_table(read_text(path).strip().splitlines(), path)
        for path in find_table_files(root, r"classes\.txt|class_names\.txt")
    ]


def _validate_legends(root: Path, table: ClassTable) -> None:
    """Masks that were predicted into one split hold the model's indices, not the dataset's."""
    for path in find_table_files(root, LEGEND_CSV):
        if find_paths(path.parent, CLASSES_CSV) or not is_legend(path):
            continue
        legend = read_class_csv(path)
        indices = table.classes.build_lookup_table(legend.classes.names)
        for value, index in legend.values.items():
            if index != IGNORE_INDEX and table.values.get(value, indices[index]) != indices[index]:
                raise UserError(
                    f"{path} and {table.origin} give the value {value} to different classes; "
                    "convert the predicted masks and delete the legend, or move both out"
                )


def _sample_mask_parts(path: Path) -> list[ImageSource]:
    """Frames of a volume, or the windows of a scene."""
    frames = sample_frames(path, 32)
    return list(list_mask_parts(path)) if frames == [path] else frames


def load_class_table(
    root: Path, layout: Layout, config: DatasetConfig, masks: list[Path]
) -> ClassTable:
    """A table from the user takes precedence over the layout's built-in one."""
    is_mmsegmentation = layout.name == "folder" and bool(find_paths(root, MMSEGMENTATION_MASKS))
    is_built_in = isinstance(layout.table, ClassTable)
    table = None
    if config.classes or is_built_in or layout.name in ("folder", "nnunet"):
        table = load_user_table(root, config)
    if not table and layout.name == "folder":
        legends = [read_class_csv(path) for path in find_table_files(root, LEGEND_CSV)]
        table = _select_table(legends)
    if table and not config.classes:
        _validate_legends(root, table)
    if isinstance(layout.table, ClassTable):
        return replace(table, red_only=layout.table.red_only) if table else layout.table
    if not table and is_mmsegmentation:
        table = _select_table(_read_mmsegmentation_tables(root))
    if not table:
        paths = find_paths(root, layout.class_file or "")
        table = _select_table([layout.table(path) for _, path in paths])
    if table:
        return table
    name = (layout.class_file or "").rpartition("/")[2].partition("|")[0].replace("\\", "")
    parts = (part for path in masks[:: len(masks) // 8 + 1] for part in _sample_mask_parts(path))
    codes = {code for part in parts for code in list_mask_codes(part)}
    raise UserError(
        f"{root} has masks but no {name}; write a classes.csv of `name,value` or `name,color` "
        "rows, or name a benchmark's layout. The masks hold "
        f"{format_truncated_list(sorted(codes, key=lambda code: (len(code), code)), 24)}"
        + MMSEGMENTATION_HINT
        * is_mmsegmentation
    )
