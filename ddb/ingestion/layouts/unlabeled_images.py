"""Checks for images without masks, whose role only their names and content indicate."""

import re
from itertools import product
from pathlib import Path, PurePosixPath

from ddb.core.errors import UserError
from ddb.ingestion.dataset_index import IMAGES_WITHOUT_MASK, DatasetIndex, IndexEntry
from ddb.ingestion.layouts.definitions import MASKS_PATTERN, TRAIN_PATTERN, VAL_PATTERN
from ddb.ingestion.layouts.file_discovery import normalize_name, normalize_stem
from ddb.ingestion.layouts.mask_detection import find_named_masks, find_unnamed_masks

# As in val2017, test_images or `Test set`, but not test_track.
_SPLIT_DIRECTORY = r"(^|/)(images?[_\- ])?({})([_\- ]?(\d{{4}}|set|split|data|dev|images?|imgs?))?/"
TRAIN_DIRECTORY = re.compile(_SPLIT_DIRECTORY.format(TRAIN_PATTERN))
HELD_OUT = f"{VAL_PATTERN}|test|testing|eval|evaluation|holdout|hold_out"
HELD_OUT_DIRECTORY = re.compile(_SPLIT_DIRECTORY.format(HELD_OUT))


def exclude_held_out(dataset: DatasetIndex) -> None:
    """Drop the unlabeled train images in val and test directories, unless there are no others."""
    entries = dataset.splits["train"]
    directories = {
        parent for entry in entries for parent in PurePosixPath(normalize_name(entry.name)).parents
    }
    # As testA beside trainA, or night_val beside night_train.
    train_siblings = tuple(
        f"{directory}/"
        for directory in directories
        for split, train in product(HELD_OUT.split("|"), TRAIN_PATTERN.split("|"))
        if split in directory.name
        and directory.with_name(directory.name.replace(split, train)) in directories
    )

    def is_held_out(entry: IndexEntry) -> bool:
        # The outermost split directory decides, and `train` can also be a vehicle.
        match = HELD_OUT_DIRECTORY.search(name := normalize_name(entry.name))
        is_named = bool(match and not TRAIN_DIRECTORY.search(name[: match.start() + 1]))
        return is_named or name.startswith(train_siblings)

    held_out = {str(entry.image) for entry in entries if entry.mask is None and is_held_out(entry)}
    if 0 < len(held_out) < len(entries):
        dataset.splits["train"] = [entry for entry in entries if str(entry.image) not in held_out]
        dataset.notes["skipped: a val or test split without masks"] += sorted(held_out)
        unlabeled = dataset.unpaired.pop(IMAGES_WITHOUT_MASK, [])
        if unlabeled := [path for path in unlabeled if path not in held_out]:
            dataset.unpaired[IMAGES_WITHOUT_MASK] = unlabeled


def validate_no_masks(root: Path, dataset: DatasetIndex, *, is_certain: bool) -> None:
    """Raise if masks are among the images. With `is_certain`, only by both name and content."""
    entries = dataset.list_entries()
    files = [
        (entry.name, entry.image)
        for entry in entries
        if isinstance(entry.image, Path) and not isinstance(entry.mask, Path)
    ]
    is_images_layout = dataset.layout == "images"
    masks = find_named_masks(files, root if is_images_layout else None)
    remedy = "arrange it as images/, masks/ and classes.csv, or give the path of the images alone"
    if not masks and not is_certain:
        masks = _find_suspicious_names(files) if is_images_layout else []
        masks = masks or find_unnamed_masks(files, by_content=is_images_layout)
        remedy += f"; if it is an image, choose the layout `{dataset.layout}`"
    if masks:
        raise UserError(
            f"{root} would be read in the layout {dataset.layout}, with {masks[0]} as an image, "
            f"but that looks like a mask; {remedy}"
        )


def _find_suspicious_names(files: list[tuple[str, Path]]) -> list[Path]:
    """Files with a typical mask name, and PNGs that share their stem with a photo."""
    photos = {normalize_stem(name) for name, path in files if path.suffix.lower() != ".png"}
    return [
        path
        for name, path in files
        if re.search(rf"(^|[/_])({MASKS_PATTERN}|ground_?truth)(/|\.\w+$)", normalize_name(name))
        or (path.suffix.lower() == ".png" and normalize_stem(name) in photos)
    ]
