"""Index COCO JSON datasets."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddb.core.errors import UserError, format_truncated_list
from ddb.data.prepared_dataset import SplitName
from ddb.ingestion.annotations.coco import CocoAnnotations
from ddb.ingestion.annotations.coco_schema import (
    MAX_COCO_BYTES,
    CocoDocument,
    CocoImage,
    read_coco_document,
)
from ddb.ingestion.annotations.regions import build_region_table, get_class_index, read_upright_size
from ddb.ingestion.dataset_index import (
    MASKS_WITHOUT_IMAGE,
    DatasetIndex,
    IndexEntry,
)
from ddb.ingestion.layouts.definitions import TRAIN_PATTERN, VAL_PATTERN
from ddb.ingestion.layouts.file_discovery import find_paths, normalize_name, walk_input_images
from ddb.ingestion.layouts.image_lookup import EMPTY_NOTE, TEST_SPLIT_NOTE
from ddb.ingestion.layouts.unread_annotations import read_excerpt

ANNOTATION_PATTERNS = (
    r"annotations/.*\.json",
    rf"{TRAIN_PATTERN}|{VAL_PATTERN}/.*\.json",
    r".*\.json",
)
# COCO and CVAT put the files of these tasks beside `instances_*.json`.
OTHER_TASKS = re.compile(r"(person_keypoints|captions|panoptic|stuff|image_info|labels)_")


def find_coco_files(root: Path) -> list[Path]:
    paths = [path for pattern in ANNOTATION_PATTERNS for _, path in find_paths(root, pattern)]
    paths = [path for path in paths if path.is_file()]
    if any(path.name.startswith("instances") for path in paths):
        paths = [path for path in paths if not OTHER_TASKS.match(path.name)]
    return [path for path in paths if _is_coco(path)]


def _is_coco(path: Path) -> bool:
    if re.match(r"instances|_annotations\.coco", path.name):
        return True
    if path.stat().st_size > MAX_COCO_BYTES:
        return '"images"' in read_excerpt(path)  # then its size is reported
    missing, tail = {b'"categories"', b'"file_name"', b'"images"'}, b""
    with path.open("rb") as file:
        while missing and (chunk := file.read(2**24)):
            content = tail + chunk.replace(b"\0", b"")  # also finds the keys in UTF-16
            missing, tail = {key for key in missing if key not in content}, content[-16:]
    return not missing


def index_coco_dataset(root: Path) -> DatasetIndex:
    dataset = DatasetIndex("coco", annotation_files=find_coco_files(root))
    documents = {}
    for path in dataset.annotation_files:
        is_train_or_val = _path_has_word(path, root, f"{TRAIN_PATTERN}|{VAL_PATTERN}")
        if _path_has_word(path, root, "test") and not is_train_or_val:
            dataset.notes[TEST_SPLIT_NOTE].append(str(path))
        else:
            documents[path] = read_coco_document(path)
    names = [name for document in documents.values() for name in _get_categories(document).values()]
    dataset.table = build_region_table(names, next(iter(documents), root))

    by_name = defaultdict(list)
    for name, path in walk_input_images(root):
        by_name[normalize_name(path.name)].append((name, path))
    listed_in = defaultdict(list)
    for path, document in documents.items():
        split: SplitName = "val" if _path_has_word(path, root, VAL_PATTERN) else "train"
        entries = _build_entries(document, path, split, by_name, dataset)
        dataset.splits[split] += entries
        for entry in entries:
            listed_in[entry.name].append(path)
    _report_repeated_images(listed_in, dataset)
    return dataset


def _get_categories(document: CocoDocument) -> dict[str, str]:
    """Category id -> name, sorted by id, without Roboflow's unannotated root category."""
    categories = sorted(
        document["categories"],
        key=lambda category: (isinstance(category["id"], str), category["id"]),
    )
    annotated = {str(annotation["category_id"]) for annotation in document.get("annotations") or []}
    parents = [(category.get("supercategory"), category["id"]) for category in categories]
    return {
        str(category["id"]): category["name"]
        for category in categories
        if str(category["id"]) in annotated
        or category.get("supercategory") == category["name"]  # as COCO's `person`
        or not any(name == category["name"] and id_ != category["id"] for name, id_ in parents)
    }


def _report_repeated_images(listed_in: dict[str, list[Path]], dataset: DatasetIndex) -> None:
    """A backup of an annotation file would train on each image twice, once with old labels."""
    repeated = defaultdict(list)
    for name, paths in listed_in.items():
        if len(paths) > 1:
            repeated[tuple(dict.fromkeys(paths))].append(name)
    for files, names in repeated.items():
        examples = format_truncated_list(names, 3)
        dataset.problems.append(
            f"{format_truncated_list(files)} list the same images ({examples}); keep one file for "
            "each image, and move backups out of the dataset"
            if len(files) > 1
            else f"{files[0]} lists {examples} more than once; keep one entry for each"
        )


def _path_has_word(path: Path, root: Path, pattern: str) -> bool:
    name = path.relative_to(root).as_posix().lower()
    return bool(re.search(rf"(?<![a-z])({pattern})(?![a-z])", name))


def _build_entries(
    document: CocoDocument,
    path: Path,
    split: SplitName,
    by_name: dict[str, list[tuple[str, Path]]],
    dataset: DatasetIndex,
) -> list[IndexEntry]:
    regions = _collect_regions(document, path, dataset)
    # CVAT keeps the images of annotations/instances_NAME.json in images/NAME.
    subset = path.parent.parent / "images" / path.stem.removeprefix("instances_")
    is_subset = path.parent.name == "annotations" and subset.is_dir()
    info = document.get("info")
    is_from_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    entries = []
    for image in document["images"]:
        file_name = image["file_name"].replace("\\", "/")
        candidates = by_name[normalize_name(file_name.rpartition("/")[2])]
        if is_subset:
            candidates = [file for file in candidates if file[1].is_relative_to(subset)]
        candidates = _disambiguate_paths(file_name, candidates, path, split, subset.name)
        if len(candidates) > 1:
            dataset.problems.append(
                f"{path} names {file_name}, which could be "
                f"{format_truncated_list([name for name, _ in candidates])}; "
                "include its directory in file_name"
            )
        elif not candidates:
            dataset.unpaired[MASKS_WITHOUT_IMAGE].append(f"{file_name} in {path}")
        elif not document.get("annotations"):  # such a file only lists images
            entries.append(IndexEntry(*candidates[0]))
        else:
            try:
                size = _get_size(image, candidates[0][1])
            except UserError as error:
                dataset.problems.append(str(error))
                continue
            annotations = CocoAnnotations(size, regions[str(image["id"])], is_from_label_studio)
            if not annotations.regions:
                dataset.notes[EMPTY_NOTE].append(str(candidates[0][1]))
            entries.append(IndexEntry(*candidates[0], annotations))
    return entries


def _collect_regions(
    document: CocoDocument, path: Path, dataset: DatasetIndex
) -> dict[str, list[tuple[int, Any]]]:
    """Each image id's (class index, segmentation) pairs."""
    assert dataset.table
    categories = _get_categories(document)
    index_of = {id_: get_class_index(dataset.table, name) for id_, name in categories.items()}
    regions: dict[str, list[Any]] = {str(image["id"]): [] for image in document["images"]}
    for position, annotation in enumerate(document.get("annotations") or []):
        category, image_id = str(annotation["category_id"]), str(annotation["image_id"])
        segmentation = annotation.get("segmentation")
        if image_id not in regions:
            problem = f"is for image {image_id}, which is not listed; add it"
        elif category not in index_of:
            problem = f"has category {category}, which is not listed; add it"
        elif not any(segmentation or []):
            problem = "is a box without a segmentation; export segmentations"
        else:
            regions[image_id].append((index_of[category], segmentation))
            continue
        dataset.problems.append(f"{path}: annotations[{position}] {problem}")
    return regions


def _get_size(image: CocoImage, path: Path) -> tuple[int, int]:
    """Label Studio writes null for the size, mostly of images without annotations."""
    height, width = image.get("height"), image.get("width")
    return (height, width) if height and width else read_upright_size(path)


def _disambiguate_paths(
    file_name: str,
    candidates: list[tuple[str, Path]],
    json_path: Path,
    split: SplitName,
    subset: str,
) -> list[tuple[str, Path]]:
    """Filter the files that share a base name, by successively weaker criteria."""
    if len(candidates) < 2:
        return candidates
    split_pattern = TRAIN_PATTERN if split == "train" else VAL_PATTERN
    key = normalize_name(file_name)
    criteria: list[Callable[[str, Path], object]] = [
        lambda name, _: f"/{name}".endswith(f"/{key}"),
        lambda name, _: f"/{name}".endswith(f"/{normalize_name(subset)}/{key}"),
        lambda _, path: path == json_path.parent / file_name,
        lambda name, _: re.search(rf"(^|/)({split_pattern})\d*/", name),
        lambda name, _: name == f"images/{key}",
    ]
    for criterion in criteria:
        matches = [file for file in candidates if criterion(normalize_name(file[0]), file[1])]
        candidates = matches or candidates
    return candidates
