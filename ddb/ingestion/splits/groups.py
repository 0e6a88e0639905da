"""List the groups of a dataset's entries: its patients, clips and scenes."""

from collections import defaultdict
from collections.abc import Sequence

from ddb.ingestion.dataset_index import IndexEntry, shuffle_by_name
from ddb.ingestion.frames.frame import Frame
from ddb.ingestion.image_source import ImagePart


def is_single_scene(entries: Sequence[IndexEntry]) -> bool:
    """Whether the entries are disjoint windows of one scene, which can be in different splits."""
    return len({entry.group for entry in entries}) == 1 and all(
        isinstance(entry.image, ImagePart) and not isinstance(entry.image, Frame)
        for entry in entries
    )


def list_groups(entries: Sequence[IndexEntry]) -> list[list[IndexEntry]]:
    """The entries that have a group, by group."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.group is not None:
            groups[entry.group].append(entry)
    return list(groups.values())


def shuffle_groups(groups: Sequence[list[IndexEntry]]) -> list[list[IndexEntry]]:
    """In a pseudo-random order that depends only on their names."""
    by_first = {g[0]._replace(name=g[0].group or g[0].name, mask=None): g for g in groups}
    return [by_first[entry] for entry in shuffle_by_name(by_first)]


def number_groups(entries: Sequence[IndexEntry]) -> list[int | None]:
    """An ordinal for the patient or clip of each entry; empty if there is none."""
    groups = [group for group in list_groups(entries) if not is_single_scene(group)]
    numbers = {group[0].group: number for number, group in enumerate(groups)}
    return [numbers.get(entry.group) for entry in entries] if numbers else []
