"""Find the images that annotation files refer to, and give each the split of its directory."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ddb.core.errors import format_truncated_list
from ddb.data.prepared_dataset import SplitName
from ddb.ingestion.dataset_index import (
    IMAGES_WITHOUT_MASK,
    UNREAD_ANNOTATIONS,
    DatasetIndex,
    IndexEntry,
)
from ddb.ingestion.layouts.definitions import TRAIN_PATTERN, VAL_PATTERN
from ddb.ingestion.layouts.file_discovery import normalize_name, walk_files

NamedPath = tuple[str, Path]  # (name relative to the dataset, path)
# As in val2017, stage1_train or `a. Training Set`, but not test_track.
SPLIT_DIRECTORY = re.compile(
    rf"(?:.*[^a-z])?(?:(?P<train>{TRAIN_PATTERN})|(?P<val>{VAL_PATTERN})|(?P<test>test|testing))"
    r"(?:[_\- ]?(?:\d+|set|split|data|dev|images?|imgs?|masks?|labels?|annotations?))?"
)
TEST_SPLIT_NOTE, EMPTY_NOTE = "skipped: a test split", "all background: no annotations"
RECTANGLES_NOTE = "every region is a rectangle, and is filled; bounding boxes are not masks"


def list_json_files(root: Path) -> list[NamedPath]:
    return list(walk_files(root, frozenset([".json"])))


def split_reference(reference: str) -> list[str]:
    """The components of a POSIX or Windows path, without `.` and `..`."""
    parts = re.split(r"[/\\]", normalize_name(reference.strip()))
    return [part for part in parts if part not in ("", ".", "..")]


class PathLookup:
    """Resolves paths from another machine among a dataset's files, so never to a file outside."""

    def __init__(self, files: Iterable[NamedPath], normalize: Callable[[str], str] = str) -> None:
        self.normalize = normalize
        self.by_ending: dict[tuple[str, ...], list[NamedPath]] = defaultdict(list)
        self.parent_names: set[str] = set()
        for file in files:
            parts = self._split_path(file[0])
            self.parent_names.update(parts[-2:-1])
            for start in range(len(parts)):
                self.by_ending[parts[start:]].append(file)

    def _split_path(self, reference: str) -> tuple[str, ...]:
        return tuple(map(self.normalize, split_reference(reference)))

    def find_closest(self, reference: str) -> list[NamedPath]:
        """The files that share the most trailing components with `reference`.

        If it names a directory that holds some of the files, no file of another one matches.
        """
        parts, matches = self._split_path(reference), []
        if len(parts) > 1 and parts[-2] in self.parent_names and parts[-2:] not in self.by_ending:
            return []
        for start in reversed(range(len(parts))):
            if parts[start:] not in self.by_ending:
                break
            matches = self.by_ending[parts[start:]]
            if len(matches) == 1:
                return matches
        if len(matches) > 1:  # a whole name is closer than one that continues in another directory
            whole = [file for file in matches if is_ending_of(file[0], reference)]
            return whole or matches
        return matches


def is_ending_of(path: str, other: str) -> bool:
    """Whether the components of `path` are the last ones of `other`."""
    parts = split_reference(path)
    return split_reference(other)[-len(parts) :] == parts


def get_directory_split(name: str) -> str | None:
    """`train`, `val` or `test`, by the outermost directory in `name` that is named like one."""
    matches = map(SPLIT_DIRECTORY.fullmatch, normalize_name(name).split("/")[:-1])
    return next((match.lastgroup for match in matches if match), None)


def note_files_without_regions(paths: list[Path], dataset: DatasetIndex) -> None:
    """Their images stay unlabeled, since labels of only background would be scored."""
    files = format_truncated_list(paths, 3)
    dataset.unpaired[UNREAD_ANNOTATIONS].append(f"{files} (no submitted region with an area)")


def add_entries(
    dataset: DatasetIndex, entries: list[IndexEntry], get_split: Callable[[str], str | None]
) -> None:
    """Distribute `entries` by `get_split(name)`. A test split is read only if there is no other."""
    splits = [get_split(entry.name) for entry in entries]
    is_test_only = set(splits) == {"test"}
    for entry, split in zip(entries, splits, strict=True):
        if split == "test" and not is_test_only:
            dataset.notes[TEST_SPLIT_NOTE].append(str(entry.image))
        else:
            split_name: SplitName = "val" if split == "val" else "train"
            dataset.splits[split_name].append(entry)
    for name, split_entries in dataset.splits.items():
        unlabeled = [str(entry.image) for entry in split_entries if entry.mask is None]
        if unlabeled and dataset.list_labeled(name):
            dataset.unpaired[IMAGES_WITHOUT_MASK] += unlabeled
