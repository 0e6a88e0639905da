"""Detect the layout of a dataset directory."""

from contextlib import suppress
from pathlib import Path

from ddb.core.errors import UserError, format_truncated_list
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.generated_files import is_prediction_directory
from ddb.ingestion.layouts.annotation_layouts import ANNOTATION_LAYOUTS
from ddb.ingestion.layouts.binary_masks import detect_binary_masks
from ddb.ingestion.layouts.coco import find_coco_files
from ddb.ingestion.layouts.definitions import LAYOUTS, Layout
from ddb.ingestion.layouts.file_discovery import (
    find_paths,
    list_children,
    walk_files,
    walk_input_images,
)

MAX_NESTING_DEPTH = 2  # archives extract to directories such as VOCdevkit/VOC2012
DetectedLayout = Layout | str  # a row of LAYOUTS, a key of ANNOTATION_LAYOUTS, "coco" or "images"


def detect_layout(root: Path) -> str:
    try:
        detected = locate_dataset(root, "auto")[1]
    except UserError:
        # One directory for each sample looks like several datasets.
        if root.is_dir() and (dataset := detect_binary_masks(root, DatasetConfig(path=str(root)))):
            return dataset.layout
        raise
    return detected.name if isinstance(detected, Layout) else detected


def locate_dataset(root: Path, name: str) -> tuple[Path, DetectedLayout]:
    """The dataset's directory, at or below `root`, and its layout."""
    if not root.is_dir():
        raise UserError(f"{root} is not a directory; check the path")
    if name in ANNOTATION_LAYOUTS:
        with suppress(UserError):
            if not ANNOTATION_LAYOUTS[name].matches_directory(root):
                return _search_directories(root, "auto")[0], name
        return root, name
    directory, detected = _search_directories(root, name)
    if name == "auto" and _lacks_mask_files(directory, detected):
        for layout_name, layout in ANNOTATION_LAYOUTS.items():
            for candidate in dict.fromkeys([root, directory]):
                if layout.matches_directory(candidate):
                    return candidate, layout_name
    return directory, detected


def _lacks_mask_files(root: Path, detected: DetectedLayout) -> bool:
    """Mask files take precedence over the annotations that they were converted from."""
    if not isinstance(detected, Layout):
        return detected == "images"
    return detected.name == "folder" and not any(
        any(walk_files(directory))
        for split in detected.splits
        for _, directory in detected.find_paths(root, detected.masks.format(split))
        if directory.is_dir()
    )


def _search_directories(root: Path, name: str) -> tuple[Path, DetectedLayout]:
    level = [root]
    for _ in range(MAX_NESTING_DEPTH + 1 if name != "images" else 0):
        matches = [(path, detected) for path in level if (detected := _match_layout(path, name))]
        if name == "auto":
            matches = [pair for pair in matches if not _is_false_match(*pair, root)]
        if len(matches) > 1:
            directories = format_truncated_list([directory for directory, _ in matches])
            raise UserError(f"{root} holds several datasets ({directories}); give the path of one")
        if matches:
            return matches[0]
        level = [child for parent in level for child in list_children(parent) if child.is_dir()]
        level = [directory for directory in level if not is_prediction_directory(directory)]
    if name not in ("auto", "images"):
        image_patterns = [row.images.format("<split>") for row in LAYOUTS if row.name == name]
        raise UserError(
            f"{root} is not in the layout {name}, which has "
            f"{' or '.join(dict.fromkeys(image_patterns)) or 'a JSON file of annotations'}; "
            "correct the path, or set the layout to auto"
        )
    return root, "images"


def _match_layout(root: Path, name: str) -> DetectedLayout | None:
    candidates = [
        layout
        for layout in LAYOUTS
        if name in ("auto", layout.name)
        and any(layout.find_paths(root, layout.images.format(split)) for split in layout.splits)
    ]
    with_marker = [layout for layout in candidates if layout.has_marker(root)]
    with_masks = [layout for layout in with_marker if _has_masks(layout, root)]
    detected = next(iter(with_masks or with_marker), None)
    if name not in ("auto", "coco"):
        return detected or (candidates[-1] if candidates else None)
    is_weak_match = detected is None or (
        detected.name == "folder" and not (with_masks and detected.marker)
    )
    if is_weak_match and find_coco_files(root):
        return "coco"
    if is_weak_match and find_paths(root, "SegmentationClass"):
        raise UserError(f"{root} has masks but no JPEGImages directory; export it with its images")
    return detected


def _has_masks(layout: Layout, root: Path) -> bool:
    return any(layout.find_paths(root, layout.masks.format(split)) for split in layout.splits)


def _is_false_match(directory: Path, detected: DetectedLayout, root: Path) -> bool:
    """Whether a directory is named `images` by coincidence, with other images outside it."""
    if not isinstance(detected, Layout) or detected.name != "folder" or "{}" in detected.images:
        return False
    image_directories = [path for _, path in detected.find_paths(directory, detected.images)]
    return not _has_masks(detected, directory) and any(
        not any(map(path.is_relative_to, image_directories)) for _, path in walk_input_images(root)
    )
