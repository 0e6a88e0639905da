"""Index datasets that have one binary mask for each class or object."""

import re
from collections import Counter, defaultdict
from itertools import chain, pairwise
from pathlib import Path

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME, normalize_class_name
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.subsampling import select_evenly_spaced
from ddb.ingestion.annotations.binary_masks import BinaryMasks, read_binary_mask
from ddb.ingestion.annotations.regions import BACKGROUND_NAME, build_region_table, get_class_index
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import MASKS_WITHOUT_IMAGE, DatasetIndex, IndexEntry
from ddb.ingestion.layouts.binary_mask_names import (
    MaskPairs,
    extract_class_name,
    pair_binary_masks,
)
from ddb.ingestion.layouts.class_table_lookup import load_user_table
from ddb.ingestion.layouts.file_discovery import walk_input_images
from ddb.ingestion.layouts.image_lookup import add_entries, get_directory_split
from ddb.ingestion.layouts.pairing import AUXILIARY_MASK_NOTE

DEFAULT_CLASS_NAME = "object"
# These mark another version of the same labels, as in `_2ndHO`, `masks_old` or `1 (1).png`.
VERSION_WORD = re.compile(
    r"(?<![a-z])(manual|annotator|expert|rater|grader|reader|observer|consensus|\d(st|nd|rd|th)"
    r"(ho)?|v\d+|version|old|new|backup|bak|copy|final|fixed|corrected|pred|predicted|predictions?"
    r"|fov|edges?|boundar(y|ies))(?![a-z])|\(\d+\)"
)
SAMPLE_SIZE = 8  # images
MAX_OBJECT_IOU = 0.5  # two files that overlap more show the same object


def _name_directories(directories: list[list[str]]) -> list[str]:
    """The class of each directory of each image's masks, flattened.

    Objects are numbered by file. So a directory keeps its number if it has no other name, or if
    the number alone distinguishes two directories of one image, as in grade1/ and grade2/.
    """
    names = {text: extract_class_name(text) for text in set(chain(*directories))}
    numbered_names = set()
    for group in directories:
        counts = Counter(names[text] for text in set(group))
        numbered_names |= {name for name, count in counts.items() if name and count > 1}
    for text, name in names.items():
        if text.isdecimal():
            names[text] = text
        elif name in numbered_names:
            names[text] = extract_class_name(text, keep_numbers=True)
    return [names[text] for text in chain(*directories)]


def _extract_class_names(pairs: MaskPairs) -> dict[Path, str]:
    """From the part of the paths that distinguishes the most classes. It may be empty."""
    groups = pairs.masks.values()
    masks = list(chain(*groups))
    columns = [
        _name_directories([[mask.directory for mask in group] for group in groups]),
        [extract_class_name(mask.suffix) for mask in masks],
        _name_directories([[mask.mask_directory for mask in group] for group in groups]),
    ]
    names = max(columns, key=lambda column: len(set(map(normalize_class_name, column)) - {""}))
    return {mask.path: name for mask, name in zip(masks, names, strict=True)}


def _find_listed_names(pairs: MaskPairs, table: ClassTable) -> dict[Path, str]:
    """For each mask whose path names a class of `table`, that class."""
    listed = {normalize_class_name(name): name for name in [*table.classes.names, IGNORE_NAME]}
    found = {}
    for image_name, masks in pairs.masks.items():
        for mask in masks:
            parts = [*mask[1:], *reversed(image_name.split("/")[:-1])]
            candidates = (text for part in parts for text in (part, extract_class_name(part)))
            keys = [key for key in map(normalize_class_name, candidates) if key in listed]
            if keys and keys[0] != DEFAULT_CLASS_NAME:
                found[mask.path] = listed[keys[0]]
    return found


def _get_zero_class(table: ClassTable) -> int | None:
    return table.values.get(0, table.colors.get(0))


def _assign_classes(
    root: Path, config: DatasetConfig, pairs: MaskPairs
) -> tuple[ClassTable, int, dict[Path, int]]:
    """(table, background index, the class of each mask whose path rather than value gives it)."""
    names = _extract_class_names(pairs)
    has_one_name = len(set(map(normalize_class_name, names.values()))) == 1
    table = load_user_table(root, config)
    if table is None:
        if not has_one_name and (unnamed := [path for path in names if not names[path]]):
            raise UserError(
                f"{format_truncated_list(unnamed, 3)} name no class, unlike the other masks; "
                "add it to their names, or move them out of the dataset"
            )
        names = {path: name or DEFAULT_CLASS_NAME for path, name in names.items()}
        table = build_region_table(sorted(set(names.values()), key=str.lower), "the masks' names")
        return table, 0, _look_up_classes(names, table)
    listed, background = _find_listed_names(pairs, table), _get_zero_class(table)
    if len(listed) == len(names):
        if background in (None, *_look_up_classes(listed, table).values()):
            if get_class_index(table, BACKGROUND_NAME) == IGNORE_INDEX:
                table = build_region_table(table.classes.names, table.origin)
            background = get_class_index(table, BACKGROUND_NAME)
        assert background is not None
        return table, background, _look_up_classes(listed, table)
    if not has_one_name:
        path = next(path for path in names if path not in listed)
        raise UserError(
            f"{path} is a mask of the class {names[path]!r}, which {table.origin} does not list; "
            "add a row for it"
        )
    if background is None:
        raise UserError(f"{table.origin} does not list the value 0; add a row for the background")
    return table, background, {}


def _look_up_classes(names: dict[Path, str], table: ClassTable) -> dict[Path, int]:
    indices = {name: get_class_index(table, name) for name in set(names.values())}
    return {path: indices[name] for path, name in names.items()}


def index_binary_masks(root: Path, config: DatasetConfig) -> DatasetIndex:
    return _build_index(root, config, pair_binary_masks(list(walk_input_images(root))))


def _build_index(root: Path, config: DatasetConfig, pairs: MaskPairs) -> DatasetIndex:
    if not pairs.masks:
        raise UserError(
            f"no mask in {root} is named like an image; name them masks/CLASS/IMAGE.png or "
            "masks/IMAGE_CLASS.png, or set the layout to auto"
        )
    table, background, classes = _assign_classes(root, config, pairs)
    dataset = DatasetIndex("binary-masks", table)
    entries = []
    for name, path in pairs.images:
        files = [(classes.get(mask.path), mask.path) for mask in pairs.masks.get(name, [])]
        dataset.annotation_files += [mask_path for _, mask_path in files]
        entries.append(
            IndexEntry(name, path, BinaryMasks(files, table, background) if files else None)
        )
    add_entries(dataset, entries, get_directory_split)
    if pairs.unpaired:
        dataset.unpaired[MASKS_WITHOUT_IMAGE] += map(str, pairs.unpaired)
    if pairs.auxiliary:
        dataset.notes[AUXILIARY_MASK_NOTE] += map(str, pairs.auxiliary)
    return dataset


def detect_binary_masks(root: Path, config: DatasetConfig) -> DatasetIndex | None:
    """None unless the names and a sample of the files leave no other reading."""
    pairs = pair_binary_masks(list(walk_input_images(root)))
    masks = [mask for image_masks in pairs.masks.values() for mask in image_masks]
    distinct_parts = {(name, *m[1:3]) for name, group in pairs.masks.items() for m in group}
    if len(masks) <= len(pairs.unpaired):
        return None
    class_count = len(set(_extract_class_names(pairs).values()))
    has_several = len(masks) > len(pairs.masks) or class_count > 1
    if (
        not (has_several or any(mask.directory for mask in masks))
        or any(VERSION_WORD.search("/".join(mask[1:]).lower()) for mask in masks)
        or (len(distinct_parts) < len(masks) and class_count == 1)
    ):
        return None
    try:
        dataset = _build_index(root, config, pairs)
        merged = [e.mask for e in dataset.list_entries() if isinstance(e.mask, BinaryMasks)]
        merged = [mask for mask in merged if len(mask.files) > 1] or merged
        sample = [merged[index] for index in select_evenly_spaced(len(merged), SAMPLE_SIZE)]
        verdicts = [_has_distinct_binary_objects(mask) for mask in sample]
    except UserError:
        return None
    # One corrupt file is reported when it is read.
    return dataset if 2 * sum(verdicts) > len(verdicts) else None


def _has_distinct_binary_objects(masks: BinaryMasks) -> bool:
    by_class = defaultdict(list)
    try:
        for class_index, path in masks.files[:SAMPLE_SIZE]:
            by_class[class_index].append(read_binary_mask(path))
    except UserError:
        return False
    return not any(
        first.shape == second.shape
        and (first & second).sum() > MAX_OBJECT_IOU * (first | second).sum()
        for objects in by_class.values()
        for first, second in pairwise(objects)
    )
