"""Index directories of labelme's JSON files."""

import posixpath
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ddb.core.classes import normalize_class_name
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.text import read_text
from ddb.ingestion.annotations.labelme import (
    LINE_WIDTH,
    RESERVED_LABELS,
    THIN_SHAPE_TYPES,
    EmbeddedImage,
    LabelmeAnnotations,
    Shape,
    read_labelme_document,
)
from ddb.ingestion.annotations.regions import Size, build_region_table, get_class_index
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import MASKS_WITHOUT_IMAGE, DatasetIndex, IndexEntry
from ddb.ingestion.layouts.class_table_lookup import find_table_files
from ddb.ingestion.layouts.definitions import IMAGES_PATTERN, MASKS_PATTERN
from ddb.ingestion.layouts.file_discovery import (
    normalize_name,
    normalize_stem,
    walk_input_images,
)
from ddb.ingestion.layouts.image_lookup import (
    EMPTY_NOTE,
    RECTANGLES_NOTE,
    NamedPath,
    PathLookup,
    add_entries,
    get_directory_split,
    list_json_files,
    note_files_without_regions,
)
from ddb.ingestion.layouts.unread_annotations import has_signature

SIGNATURE = r'(?s)\A(?=.*"shapes"\s*:)(?=.*"(imagePath|imageData|imageHeight|points)"\s*:)'
ROLE_DIRECTORY = re.compile(f"{IMAGES_PATTERN}|{MASKS_PATTERN}|jsons?|labelme")
FILE_SIGNATURE = r'"shapes"\s*:|"imagePath"\s*:'
EXPORTED_NAMES = ("img.png", "label.png", "label_viz.png")


class _LabelFile(NamedTuple):
    path: Path
    size: Size | None
    shapes: list[Shape]


def is_labelme_dataset(root: Path) -> bool:
    return has_signature([path for _, path in list_json_files(root)], SIGNATURE)


def _get_mirror_key(name: str) -> str:
    """Equal for site/images/1.jpg and annotations/site/1.json."""
    *directories, stem = normalize_stem(name).split("/")
    return "/".join([*(part for part in directories if not ROLE_DIRECTORY.fullmatch(part)), stem])


class _ImageFinder:
    def __init__(self, images: list[NamedPath]) -> None:
        self.lookup = PathLookup(images)
        self.directories = {posixpath.dirname(name) for name, _ in images}
        self.by_name = {normalize_name(file[0]): file for file in images}
        self.by_stem: dict[str, list[NamedPath]] = defaultdict(list)
        self.by_mirror_key: dict[str, list[NamedPath]] = defaultdict(list)
        for file in images:
            self.by_stem[normalize_stem(file[0])].append(file)
            self.by_mirror_key[_get_mirror_key(file[0])].append(file)

    def find_images(self, json_name: str, image_path: str) -> list[NamedPath]:
        """Renaming a pair of files leaves `imagePath` stale, so the file's own name comes first."""
        image_path, directory = image_path.replace("\\", "/"), posixpath.dirname(json_name)
        relative = posixpath.normpath(posixpath.join(directory, image_path))
        named = self.by_name.get(normalize_name(relative))
        namesakes = self.by_stem.get(normalize_stem(json_name)) or self.by_mirror_key.get(
            _get_mirror_key(json_name), []
        )
        if named and (named in namesakes or not namesakes):
            return [named]
        if namesakes or directory in self.directories:
            return namesakes
        split = get_directory_split(json_name)
        return [
            file
            for file in self.lookup.find_closest(image_path)
            if not split or get_directory_split(file[0]) in (split, None)
        ]


def index_labelme_dataset(root: Path, config: DatasetConfig) -> DatasetIndex:
    dataset = DatasetIndex("labelme-json")
    # labelme_export_json writes a copy, a mask and an overlay of an image beside label_names.txt.
    images = [
        (name, path)
        for name, path in walk_input_images(root)
        if not (path.name in EXPORTED_NAMES and path.with_name("label_names.txt").is_file())
    ]
    finder = _ImageFinder(images)
    entries = [IndexEntry(*file) for file in images]
    label_files: dict[str, _LabelFile] = {}  # by the name of the image
    for name, path in list_json_files(root):
        is_sidecar = normalize_stem(name) in finder.by_stem
        if not (is_sidecar or has_signature([path], FILE_SIGNATURE)):
            continue
        dataset.annotation_files.append(path)
        try:
            document = read_labelme_document(path)
        except UserError as error:
            dataset.problems.append(str(error))
            continue
        matches = finder.find_images(name, document.get("imagePath") or "")
        if not matches and document.get("imageData"):
            entries.append(IndexEntry(name, EmbeddedImage(path)))
            matches = [(name, path)]
        if not matches:
            dataset.unpaired[MASKS_WITHOUT_IMAGE].append(str(path))
        elif len(matches) > 1:
            dataset.problems.append(
                f"{path} could label {format_truncated_list([image for _, image in matches])}; "
                "correct its imagePath"
            )
        elif other := label_files.get(matches[0][0]):
            dataset.problems.append(
                f"{other.path} and {path} both label {matches[0][1]}; keep one, and move backups "
                "out of the dataset"
            )
        else:
            height, width = document.get("imageHeight"), document.get("imageWidth")
            size = (height, width) if height and width else None
            label_files[matches[0][0]] = _LabelFile(path, size, document["shapes"])
    add_entries(dataset, _attach_labels(root, entries, label_files, dataset), get_directory_split)
    return dataset


def _get_class_name(label: str) -> str:
    return RESERVED_LABELS.get(label.strip(), label)


def _attach_labels(
    root: Path, entries: list[IndexEntry], label_files: dict[str, _LabelFile], dataset: DatasetIndex
) -> list[IndexEntry]:
    """The classes are those of labelme's `--labels` file, and then the others by name."""
    lists = find_table_files(root, r"labels\.txt")[:1]
    listed = [line for path in lists for line in read_text(path).splitlines() if line.strip()]
    used = {shape["label"] for file in label_files.values() for shape in file.shapes}
    if not label_files:
        return entries
    if not (used or listed):  # labelme also classifies whole images
        note_files_without_regions([file.path for file in label_files.values()], dataset)
        return entries
    labels = listed + sorted(used, key=lambda label: (normalize_class_name(label), label))
    origin = lists[0] if lists else root / "*.json"
    table = dataset.table = build_region_table(map(_get_class_name, labels), origin)
    indices = {label: get_class_index(table, _get_class_name(label)) for label in used}
    shape_types = {
        shape.get("shape_type") for file in label_files.values() for shape in file.shapes
    }
    if shape_types == {"rectangle"}:
        dataset.notes[RECTANGLES_NOTE].append(str(root))
    for position, entry in enumerate(entries):
        if file := label_files.get(entry.name):
            shapes = [(indices[shape["label"]], shape) for shape in file.shapes]
            mask = LabelmeAnnotations(file.path, file.size, shapes)
            entries[position] = entry._replace(mask=mask)
            if not shapes:
                dataset.notes[EMPTY_NOTE].append(str(entry.image))
            if any(shape.get("shape_type") in THIN_SHAPE_TYPES for shape in file.shapes):
                note = f"lines and points are drawn {LINE_WIDTH} pixels wide, as in labelme"
                dataset.notes[note].append(str(file.path))
    return entries
