"""Detect a dataset's layout, and build the index of its files."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ddb.core.errors import UserError, format_truncated_list
from ddb.data.prepared_dataset import SplitName
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import IMAGES_WITHOUT_MASK, DatasetIndex, IndexEntry
from ddb.ingestion.exported_images import restore_exported_images
from ddb.ingestion.generated_files import has_stamp
from ddb.ingestion.intensity_estimation import estimate_intensity
from ddb.ingestion.layouts.annotation_layouts import ANNOTATION_LAYOUTS
from ddb.ingestion.layouts.binary_masks import detect_binary_masks
from ddb.ingestion.layouts.class_table_lookup import load_class_table
from ddb.ingestion.layouts.coco import index_coco_dataset
from ddb.ingestion.layouts.definitions import (
    MMSEGMENTATION_MASKS,
    Layout,
)
from ddb.ingestion.layouts.file_discovery import (
    UNSUPPORTED_EXTENSIONS,
    describe_missing_images,
    find_paths,
    normalize_name,
    normalize_stem,
    walk_files,
    walk_input_images,
)
from ddb.ingestion.layouts.frame_expansion import expand_frames
from ddb.ingestion.layouts.layout_detection import locate_dataset
from ddb.ingestion.layouts.pairing import (
    NamedPaths,
    SplitFiles,
    find_suffixes,
    pair_images_with_masks,
)
from ddb.ingestion.layouts.sequence_pairing import pair_sequence_masks
from ddb.ingestion.layouts.split_lists import apply_split_lists
from ddb.ingestion.layouts.unlabeled_images import exclude_held_out, validate_no_masks
from ddb.ingestion.layouts.unread_annotations import note_unread_annotations
from ddb.ingestion.provenance import is_unmodified
from ddb.ingestion.scenes.splitting import split_scenes

GENERIC_LAYOUTS = ("images", "folder")
# Images in these directories of a generic dataset are skipped without an error.
TEST_DIRECTORY = re.compile(r"(^|/)(test|testing)(/|$)")


def scan_dataset(config: DatasetConfig, estimate_range: bool = True) -> DatasetIndex:
    """Pass `estimate_range=False` if a model supplies the intensity range."""
    dataset = _index_files(config)
    restore_exported_images(dataset)
    expand_frames(dataset, config)
    split_scenes(dataset, config.scale)
    if estimate_range:
        images = [entry.image for entry in dataset.splits["train"] or dataset.list_entries()]
        dataset.intensity = estimate_intensity(images, config.bands, config.intensity_window)
    return dataset


def _index_files(config: DatasetConfig) -> DatasetIndex:
    """A dataset with several masks for an image fails in its detected layout."""
    try:
        dataset = _index_detected_layout(config)
    except UserError:
        if binary_masks := _try_binary_masks(config):
            return binary_masks
        raise
    has_unread_files = dataset.problems or dataset.unpaired.keys() - {IMAGES_WITHOUT_MASK}
    if has_unread_files and dataset.layout in GENERIC_LAYOUTS:
        return _try_binary_masks(config) or dataset
    return dataset


def _try_binary_masks(config: DatasetConfig) -> DatasetIndex | None:
    root = Path(config.path)
    if config.layout != "auto" or config.mask_suffix is not None or config.subset:
        return None
    with suppress(UserError):
        root, detected = locate_dataset(root, "auto")
        if getattr(detected, "name", detected) not in GENERIC_LAYOUTS:
            return None
    if dataset := root.is_dir() and detect_binary_masks(root, config):
        validate_no_masks(root, dataset, is_certain=True)
        _note_unread_images(Path(config.path), dataset)
    return dataset or None


def _index_detected_layout(config: DatasetConfig) -> DatasetIndex:
    configured_path = Path(config.path)
    root, detected = locate_dataset(configured_path, config.layout)
    if isinstance(detected, Layout):
        dataset = _index_layout(root, detected, config)
    elif detected in ANNOTATION_LAYOUTS:
        dataset = ANNOTATION_LAYOUTS[detected].build_index(root, config)
    else:
        dataset = index_coco_dataset(root) if detected == "coco" else _index_unlabeled_images(root)
    if config.subset and not (isinstance(detected, Layout) and "/(" in detected.images):
        raise UserError(f"{root} is in the layout {dataset.layout}, which has no subsets to choose")
    is_generic = dataset.layout in GENERIC_LAYOUTS
    validate_no_masks(root, dataset, is_certain=config.layout != "auto" or not is_generic)
    if is_generic and not (isinstance(detected, Layout) and "{}" in detected.images):
        exclude_held_out(dataset)
    if not dataset.list_entries() and not dataset.problems:
        subset = f" of the subset {config.subset!r}" if config.subset else ""
        raise UserError(
            f"{root} holds {describe_missing_images(root)}{subset} (layout {dataset.layout}); "
            "check the path"
        )
    _note_unread_images(configured_path, dataset)
    if is_generic or not isinstance(detected, Layout):  # the others define all of their files
        is_overridden = config.layout in GENERIC_LAYOUTS and _has_annotation_layout(configured_path)
        note_unread_annotations(configured_path, dataset, is_overridden)
    return dataset


def _has_annotation_layout(root: Path) -> bool:
    with suppress(UserError):
        detected = locate_dataset(root, "auto")[1]
        return isinstance(detected, str) and detected != "images"
    return False


def _note_unread_images(root: Path, dataset: DatasetIndex) -> None:
    """Count, by directory, the images that are outside the layout."""
    paths = [path for entry in dataset.list_entries() for path in (entry.image, entry.mask)]
    known = {str(path) for path in paths if isinstance(path, Path)}
    known.update(map(str, dataset.annotation_files))
    known.update(*dataset.notes.values(), *dataset.unpaired.values())
    problems = "\n".join(dataset.problems)
    unread = Counter(
        "/".join(name.split("/")[:-1][:3])
        for name, path in walk_input_images(root)
        if str(path) not in known and str(path) not in problems
    )
    for directory, count in unread.items():
        is_expected = (
            dataset.layout != "folder" or not directory or TEST_DIRECTORY.search(directory.lower())
        )
        notes = dataset.notes if is_expected else dataset.unpaired
        notes[f"not read: outside the layout {dataset.layout}"].append(
            f"{root / directory} ({count} images)"
        )


def _index_layout(root: Path, layout: Layout, config: DatasetConfig) -> DatasetIndex:
    dataset = DatasetIndex(layout.name, repairs=layout.repairs)
    names: list[SplitName] = ["train", "val"] if "{}" in layout.images else ["train"]
    splits = [
        _collect_split_files(root, layout, split, config.subset, dataset)
        for split in layout.splits[: len(names)]
    ]
    image_suffix = layout.image_suffix
    mask_suffix = layout.mask_suffix if config.mask_suffix is None else config.mask_suffix
    is_explicit_suffix = mask_suffix is not None
    if mask_suffix is None or layout.mask_suffix is None:
        image_suffix, mask_suffix = find_suffixes(splits, mask_suffix, root)
        dataset.mask_suffix = mask_suffix
    for name, files in zip(names, splits, strict=True):
        dataset.splits[name] = pair_images_with_masks(
            files, image_suffix, mask_suffix, dataset, is_explicit_suffix=is_explicit_suffix
        )
    if layout.split_lists:
        apply_split_lists(root, layout.split_lists, dataset)
    elif names == ["train"] and find_paths(root, MMSEGMENTATION_MASKS):
        apply_split_lists(root, "splits", dataset)

    masks = [path for files in splits for _, path in files.masks]
    if masks and (dataset.list_labeled("train") or dataset.list_labeled("val") or dataset.problems):
        try:
            dataset.table = load_class_table(root, layout, config, masks)
        except UserError as error:
            dataset.problems.append(str(error))
    elif masks and any(dataset.splits.values()):
        image = dataset.list_entries()[0].image
        raise UserError(
            f"no mask in {root} is named like an image (compare {masks[0]} with {image}); "
            "a mask's name must start with its image's, so rename them or correct mask_suffix"
        )
    return dataset


def _collect_split_files(
    root: Path, layout: Layout, split: str, subset: str | None, dataset: DatasetIndex
) -> SplitFiles:
    def collect_files(
        pattern: str, walk: Callable[[Path], Iterable[tuple[str, Path]]]
    ) -> NamedPaths:
        matches = layout.find_paths(root, pattern.format(split), subset)
        directories = [(prefix, path) for prefix, path in matches if path.is_dir()]
        if not layout.archives and len({prefix for prefix, _ in directories}) < len(directories):
            paths = format_truncated_list([directory for _, directory in directories])
            raise UserError(f"cannot tell which of {paths} to read; rename the others")
        for _, directory in directories:
            _note_unsupported(directory, dataset)
        return [
            (prefix + name, path) for prefix, parent in directories for name, path in walk(parent)
        ]

    images = collect_files(layout.images, walk_input_images)
    if layout.masks != layout.images:
        masks = collect_files(layout.masks, walk_files)
        return SplitFiles(images, _select_masks(masks, images, dataset))
    mask_ending = f"{layout.mask_suffix}.png"
    return SplitFiles(
        [file for file in images if not normalize_name(file[0]).endswith(mask_ending)],
        [file for file in images if normalize_name(file[0]).endswith(mask_ending)],
    )


def _select_masks(masks: NamedPaths, images: NamedPaths, dataset: DatasetIndex) -> NamedPaths:
    """Keep a predicted mask only if its image is in the dataset."""
    predicted = {path for _, path in masks if has_stamp(path)}
    stems = {normalize_stem(name) for name, _ in images}
    unpaired = {path for name, path in masks if normalize_stem(name) not in stems} & predicted
    if unpaired:
        unpaired.difference_update(pair_sequence_masks(images, masks))
    masks = [file for file in masks if file[1] not in unpaired]
    if unchanged := [str(path) for _, path in masks if path in predicted and is_unmodified(path)]:
        dataset.notes["masks as `ddb predict` wrote them, not corrected"] += unchanged
    return masks


def _note_unsupported(directory: Path, dataset: DatasetIndex) -> None:
    dataset.problems += [
        f"{path} is of a type that ddb does not read; convert it to PNG or JPEG"
        for _, path in walk_files(directory, UNSUPPORTED_EXTENSIONS)
    ]


def _index_unlabeled_images(root: Path) -> DatasetIndex:
    dataset = DatasetIndex("images")
    _note_unsupported(root, dataset)
    dataset.splits["train"] = [IndexEntry(name, path) for name, path in walk_input_images(root)]
    return dataset
