"""Index YOLO segmentation datasets."""

import posixpath
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from ddb.core.classes import IGNORE_NAME
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.params_file import parse_yaml
from ddb.core.text import read_text
from ddb.ingestion.annotations.regions import build_region_table, get_class_index
from ddb.ingestion.annotations.yolo import YoloAnnotations, parse_class_names, read_yolo_labels
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.dataset_index import (
    IMAGES_WITHOUT_MASK,
    MASKS_WITHOUT_IMAGE,
    DatasetIndex,
    IndexEntry,
)
from ddb.ingestion.layouts.class_table_lookup import find_table_files, load_user_table
from ddb.ingestion.layouts.file_discovery import (
    find_paths,
    normalize_name,
    normalize_stem,
    walk_files,
    walk_input_images,
)
from ddb.ingestion.layouts.image_lookup import (
    EMPTY_NOTE,
    SPLIT_DIRECTORY,
    NamedPath,
    add_entries,
    get_directory_split,
    note_files_without_regions,
)
from ddb.ingestion.layouts.unread_annotations import has_signature, read_excerpt
from ddb.ingestion.layouts.yolo_splits import read_yolo_splits

NAMES_FILES = r"classes\.txt|.*\.names"
_ROW = r"(?mi)^[ \t]*\d+(\.0*)?([ \t]+[-+\d.,einaf]+){}[ \t]*\r?$"
POLYGON_ROW, BOX_ROW = _ROW.format("{6,}"), _ROW.format("{4,5}")
RUN_DIRECTORY = re.compile(r"runs/(segment|detect)/")  # Ultralytics saves its plots there
MAX_SETTINGS_BYTES = 2**18  # the YAML parser reads about 100 kB a second


def _find_settings_files(root: Path) -> list[Path]:
    """The YAML files that have a `names` or `nc` key. Of several, data.yaml is preferred."""
    paths = [
        path
        for path in find_table_files(root, r".*\.ya?ml")
        if re.search(r"""(?m)(^|[{,\r])[ \t]*["']?(names|nc)["']?\s*:""", read_excerpt(path))
    ]
    return [path for path in paths if path.stem.lower() == "data"] or paths


def _read_settings(path: Path) -> dict[Any, Any]:
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise UserError(
            f"{path} is larger than {MAX_SETTINGS_BYTES // 2**10} KiB; is it the right file?"
        )
    settings = parse_yaml(read_text(path), path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `key: value` lines, among them `names`")
    return settings


def _pair_label_files(root: Path) -> tuple[dict[NamedPath, Path | None], list[NamedPath]]:
    """Each image's label file, and the text files that belong to no image."""
    files = {normalize_stem(file[0]): file for file in walk_files(root, frozenset([".txt"]))}
    pairs: dict[NamedPath, Path | None] = {}
    for name, path in walk_input_images(root):
        if RUN_DIRECTORY.match(name):
            continue
        stem = normalize_stem(name)
        # As in Ultralytics, the last `images` directory becomes `labels`.
        mirrored = "/labels/".join(f"/{stem}".rsplit("/images/", 1))[1:]
        keys = (mirrored, stem, f"labels/{stem}", "{}/labels/{}".format(*posixpath.split(stem)))
        pairs[name, path] = next((files[key][1] for key in keys if key in files), None)
    paired = set(pairs.values())
    return pairs, [file for file in files.values() if file[1] not in paired]


def is_yolo_dataset(root: Path) -> bool:
    """A dataset of boxes or keypoints is not one."""
    settings_files = _find_settings_files(root)
    has_names = settings_files or find_table_files(root, NAMES_FILES)
    if not (has_names or find_paths(root, "labels") or find_paths(root, ".*/labels")):
        return False
    if any("kpt_shape" in read_excerpt(path) for path in settings_files):
        return False
    label_files = [path for path in _pair_label_files(root)[0].values() if path]
    if has_signature(label_files, POLYGON_ROW):
        return True
    # Empty or corrupt label files have no signature.
    has_label_directory = any("labels" in path.parts[-3:] for path in label_files)
    return bool(settings_files) and has_label_directory and not has_signature(label_files, BOX_ROW)


def _load_class_names(
    root: Path, config: DatasetConfig, settings: dict[Any, Any], settings_path: Path | None
) -> tuple[dict[int, str], object]:
    """Class id -> name, and where the names come from."""
    if (config.classes or not settings_path) and (table := load_user_table(root, config)):
        names = dict(enumerate(table.classes.names))
        values = sorted(table.values.items())
        return {value: names.get(index, IGNORE_NAME) for value, index in values}, table.origin
    if settings_path:
        return parse_class_names(settings, settings_path), settings_path
    paths = find_table_files(root, NAMES_FILES) or [
        path for name, path in walk_files(root, frozenset([".txt"])) if name.endswith("classes.txt")
    ]
    name_lists = {tuple(map(str.strip, read_text(path).strip().splitlines())) for path in paths}
    if len(name_lists) > 1:
        raise UserError(f"{format_truncated_list(paths)} list different classes; keep one")
    if not any(name_lists):
        raise UserError(
            f"{root} has YOLO label files but no class names; add a data.yaml with `names`, or a "
            "classes.txt with one name on each line"
        )
    return dict(enumerate(name_lists.pop())), paths[0]


def index_yolo_dataset(root: Path, config: DatasetConfig) -> DatasetIndex:
    dataset = DatasetIndex("yolo")
    settings_path, *others = [*_find_settings_files(root), None]
    settings = _read_settings(settings_path) if settings_path else {}
    if other := next((path for path in others if path and _read_settings(path) != settings), None):
        raise UserError(f"{settings_path} and {other} differ; name the one to use data.yaml")
    if "kpt_shape" in settings:
        raise UserError(f"{settings_path} describes keypoints; export YOLO segmentation")
    pairs, unpaired = _pair_label_files(root)
    split_by_name = None
    if settings_path and settings_path.parent == root:
        split_by_name = read_yolo_splits(settings, settings_path, list(pairs), unpaired, dataset)
    entries = [IndexEntry(*file) for file in pairs if not split_by_name or file[0] in split_by_name]
    add_entries(dataset, entries, split_by_name.get if split_by_name else get_directory_split)

    dataset.annotation_files = [path for path in pairs.values() if path]
    for name, path in unpaired:
        if "/labels/" in normalize_name(f"/{name}") and not _is_list_file(path):
            dataset.unpaired[MASKS_WITHOUT_IMAGE].append(str(path))
            dataset.annotation_files.append(path)
    if dataset.annotation_files and all(map(_is_empty_file, dataset.annotation_files)):
        note_files_without_regions(dataset.annotation_files, dataset)
    elif dataset.annotation_files:
        names, origin = _load_class_names(root, config, settings, settings_path)
        dataset.table = build_region_table(names.values(), origin)
        label_files = {name: path for (name, _), path in pairs.items()}
        _attach_labels(dataset, label_files, names, isinstance(config, TargetConfig))
    return dataset


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


def _is_list_file(path: Path) -> bool:
    return bool(re.fullmatch("classes|readme", path.stem.lower())) or bool(
        SPLIT_DIRECTORY.fullmatch(path.stem.lower())
    )


def _find_labeled_directories(
    entries: list[IndexEntry], label_files: dict[str, Path | None]
) -> set[str]:
    """Those in which at least half of the images have a label file."""
    balance: Counter[str] = Counter()
    for entry in entries:
        balance[posixpath.dirname(entry.name)] += 1 if label_files[entry.name] else -1
    return {directory for directory, count in balance.items() if count >= 0}


def _attach_labels(
    dataset: DatasetIndex,
    label_files: dict[str, Path | None],
    names: dict[int, str],
    is_target: bool,
) -> None:
    """A missing label file means no objects in the format, but also occurs before labeling.

    It means no objects only in a mostly labeled directory, and never in a target's train split,
    which may be partly labeled and is scored if there is no val split. Nor does it beside a label
    file without an image, which may be misnamed.
    """
    table = dataset.table
    assert table
    index_by_id = {class_id: get_class_index(table, name) for class_id, name in names.items()}
    images_by_file = defaultdict(list)
    for split, entries in dataset.splits.items():
        if not any(label_files[entry.name] for entry in entries):
            continue
        may_be_partial = (is_target and split == "train") or MASKS_WITHOUT_IMAGE in dataset.unpaired
        directories = set() if may_be_partial else _find_labeled_directories(entries, label_files)
        for position, entry in enumerate(entries):
            if not (label_files[entry.name] or posixpath.dirname(entry.name) in directories):
                dataset.unpaired[IMAGES_WITHOUT_MASK].append(str(entry.image))
                continue
            annotations = YoloAnnotations(None, [])
            try:
                if path := label_files[entry.name]:
                    images_by_file[path].append(entry.image)
                    annotations = read_yolo_labels(path, index_by_id)
            except UserError as error:
                dataset.problems.append(str(error))
                continue
            if not annotations.polygons:
                note = EMPTY_NOTE if path else "all background: no label file"
                dataset.notes[note].append(str(entry.image))
            entries[position] = entry._replace(mask=annotations)
    dataset.problems += [
        f"{path} could label each of {format_truncated_list(images)}; remove the extra ones"
        for path, images in images_by_file.items()
        if len(set(images)) > 1
    ]
