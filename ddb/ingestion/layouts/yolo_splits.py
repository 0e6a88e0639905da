"""Resolve the `train`, `val` and `test` keys of a YOLO data.yaml to the dataset's images."""

import posixpath
from collections import defaultdict
from pathlib import Path
from typing import Any

from ddb.core.errors import UserError, format_truncated_list
from ddb.core.text import read_text
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.layouts.file_discovery import normalize_name
from ddb.ingestion.layouts.image_lookup import (
    SPLIT_DIRECTORY,
    NamedPath,
    PathLookup,
    is_ending_of,
    split_reference,
)
from ddb.ingestion.layouts.split_lists import LISTED_WITHOUT_IMAGE

MAX_PATH_DEPTH = 64


class _SplitResolver:
    """The paths are often those of another machine, so their longest ending that exists counts."""

    def __init__(
        self, images: list[NamedPath], list_files: list[NamedPath], dataset: DatasetIndex
    ) -> None:
        self.dataset, self.lookup = dataset, PathLookup(images)
        self.list_files = {normalize_name(file[0]): file for file in list_files}
        self.images_below: dict[str, list[str]] = defaultdict(list)
        for name, _ in images:
            parts = split_reference(name)
            for end in range(len(parts) + 1):
                self.images_below["/".join(parts[:end])].append(name)

    def list_images(self, base: str, reference: str) -> list[str]:
        parts = split_reference(f"{base}/{reference}")[-MAX_PATH_DEPTH:]
        # Only `.` itself may name the whole dataset.
        for start in range(len(parts) + (not split_reference(reference))):
            key = "/".join(parts[start:])
            if key in self.list_files:
                return self._read_list_file(*self.list_files[key])
            if key in self.images_below:
                return self.images_below[key]
        return []

    def _read_list_file(self, name: str, path: Path) -> list[str]:
        names = []
        for line in filter(None, (line.strip(' \t"') for line in read_text(path).splitlines())):
            matches = self._find_images(f"{posixpath.dirname(name)}/{line}")
            matches = matches or self._find_images(line)
            if len(matches) > 1:
                self.dataset.problems.append(
                    f"{path} names {line}, which could be {format_truncated_list(matches)}; "
                    "include its directory"
                )
            elif matches:
                names += matches
            else:
                self.dataset.unpaired[LISTED_WITHOUT_IMAGE].append(f"{line} in {path}")
        return names

    def _find_images(self, reference: str) -> list[str]:
        return [
            name
            for name, _ in self.lookup.find_closest(reference)
            if is_ending_of(name, reference) or is_ending_of(reference, name)
        ]


def read_yolo_splits(
    settings: dict[Any, Any],
    settings_path: Path,
    images: list[NamedPath],
    list_files: list[NamedPath],
    dataset: DatasetIndex,
) -> dict[str, str]:
    """Image name -> split. Empty if `settings` leads to no train or val image."""
    resolver = _SplitResolver(images, list_files, dataset)
    base = settings["path"] if isinstance(settings.get("path"), str) else ""
    names: dict[str | None, set[str]] = defaultdict(set)
    missing = defaultdict(list)
    for key, value in settings.items():
        match = SPLIT_DIRECTORY.fullmatch(str(key).lower())
        if not (match and value) or isinstance(value, int | float):
            continue
        references = value if isinstance(value, list) else [value]
        if not all(isinstance(reference, str) for reference in references):
            raise UserError(f"{settings_path}: `{key}` must be a path, or a list of paths")
        for reference in dict.fromkeys(references):
            names[match.lastgroup].update(found := resolver.list_images(base, reference))
            if not found:
                missing[match.lastgroup].append(f"`{key}: {reference}` in {settings_path}")
    train, val = names["train"], names["val"]
    if not (train or val):
        return {}
    # Roboflow lists all three splits, also those that it did not export.
    for notes, split in ((dataset.unpaired, "train"), (dataset.notes, "val")):
        if missing[split]:
            notes["paths without images in the dataset"] += missing[split]
    if val and val <= train:
        dataset.notes["no val split: its images are all in train"].append(str(settings_path))
        val = set()
    elif shared := sorted(train & val):
        dataset.notes["skipped in train: also in val"] += shared
    return (
        dict.fromkeys(names["test"], "test")
        | dict.fromkeys(train, "train")
        | dict.fromkeys(val, "val")
    )
