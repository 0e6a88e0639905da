"""Select a subset of the train images, by `train_list` or `train_share`."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

from ddb.core.errors import UserError, format_truncated_list
from ddb.core.text import read_text
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.frames.file_types import is_dicom, remove_extension
from ddb.ingestion.frames.frame import get_sequence_name
from ddb.ingestion.image_source import ImageSource, get_file_path
from ddb.ingestion.splits.groups import list_groups, shuffle_groups


def select_train_subset(
    entries: Sequence[IndexEntry], config: DatasetConfig, excluded: Container[ImageSource] = ()
) -> set[ImageSource]:
    """The images to keep, none in `excluded`. A smaller `train_share` is a subset of a larger.

    It is rounded up to whole patients, clips and scenes, if there are several.
    """
    if config.train_list:
        entries = _apply_train_list(entries, Path(config.path), config.train_list)
    count = math.ceil(config.train_share * len(entries) - 1e-9)
    groups = list_groups(entries)
    if len(groups) == 1:
        groups = [[entry._replace(group=None)] for entry in groups[0]]
    groups += [[entry] for entry in entries if entry.group is None]
    images: set[ImageSource] = set()
    # From the end, since a target's held-out val split is taken from the start of this order.
    for group in reversed(shuffle_groups(groups)):
        if len(images) < count:
            images.update(entry.image for entry in group if entry.image not in excluded)
    return images


def _apply_train_list(entries: Sequence[IndexEntry], root: Path, name: str) -> list[IndexEntry]:
    path = root / name
    # DVC tracks the dataset's directory, and would miss an edit to a list outside it.
    if ".." in Path(name).parts or not path.is_relative_to(root) or not path.is_file():
        raise UserError(f"train_list = {name!r}: put that file into {root}, and name it from there")
    # The end of a path -> each file or DICOM series that it names -> its entries
    by_suffix: dict[str, dict[str, list[IndexEntry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        file_name = get_file_path(entry.image).relative_to(root).as_posix()
        full_names = {file_name: file_name, remove_extension(file_name): file_name}
        if is_dicom(get_file_path(entry.image)) and (series_name := get_sequence_name(entry.name)):
            full_names.setdefault(series_name, series_name)
        for full_name, owner in full_names.items():
            parts = full_name.split("/")
            for start in range(len(parts)):
                by_suffix["/".join(parts[start:])][owner].append(entry)
    lines = (
        line.strip().replace("\\", "/").removeprefix("./") for line in read_text(path).splitlines()
    )
    requested = list(dict.fromkeys(filter(None, lines)))
    if not requested:
        raise UserError(f"{path} is empty; write one image name per line")
    if unresolved := [line for line in requested if len(by_suffix[line]) != 1]:
        raise UserError(
            f"{path}: no train image, or more than one, is called "
            f"{format_truncated_list(unresolved)}; write one "
            "image name per line, with enough of its directory to make it unique"
        )
    listed = (entry for line in requested for named in by_suffix[line].values() for entry in named)
    return list({entry.image: entry for entry in listed}.values())
