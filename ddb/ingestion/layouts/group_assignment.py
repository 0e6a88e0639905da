"""Group the images of one patient, clip or scene, which must stay in one split.

A group is named after its first file. Nothing that derives from a patient field is stored.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ddb.core.errors import UserError
from ddb.data.prepared_dataset import SplitName
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry
from ddb.ingestion.frames.frame import FrameSequence
from ddb.ingestion.image_source import get_file_path

# As in BIDS's `sub-01_T1w` and in `patient001_frame12`.
PATIENT_IN_NAME = re.compile(r"(?<![a-z])(sub-[a-z0-9]+|(?:subject|patient)[_\- ]?\d+)", re.I)
# The part before a modality or phase, as in `p01/t2`, `BraTS_001_flair` and `case07_ED`.
CASE_IN_NAME = re.compile(r".*\d\d(?=[_\-. /]+[a-z])(?!.*\d\d)", re.I)


class GroupAssigner:
    """Joins the files that share a patient ID or a part of their names."""

    def __init__(self, group_pattern: str | None) -> None:
        try:
            self._pattern = re.compile(group_pattern) if group_pattern else None
        except re.error as error:
            raise UserError(
                f"group_pattern = {group_pattern!r} is not a regular expression ({error})"
            ) from None
        self._parents: dict[str, str] = {}  # a disjoint-set forest
        self._first_groups: dict[Hashable, str] = {}
        self._unmatched_names: list[str] = []

    def add_image(self, split: SplitName, entry: IndexEntry) -> str | None:
        if not self._pattern:
            return entry.group
        return self._add_group(f"{split}/{entry.name}", [self._match_pattern(entry.name)])

    def add_sequence(self, split: SplitName, sequence: FrameSequence) -> str:
        keys: list[Hashable]
        if self._pattern:
            keys = [self._match_pattern(sequence.name)]
        else:
            match = PATIENT_IN_NAME.search(sequence.name)
            keys = [sequence.patient_key, match[0].lower() if match else None]
            if sequence.grid and (case := CASE_IN_NAME.match(sequence.name)):
                keys.append((split, case[0].lower()))  # each split may number its own cases
        return self._add_group(f"{split}/{sequence.name}", [*keys, sequence.path])

    def _match_pattern(self, name: str) -> str | None:
        assert self._pattern
        if match := self._pattern.search(name):
            return match[1] if self._pattern.groups else match[0]
        self._unmatched_names.append(name)
        return None

    def _add_group(self, group: str, keys: Sequence[Hashable]) -> str:
        self._parents.setdefault(group, group)
        for key in filter(None, keys):
            other = self._first_groups.setdefault(key, group)
            first, second = sorted([self._find_root(group), self._find_root(other)])
            self._parents[second] = first
        return group

    def _find_root(self, group: str) -> str:
        while self._parents.get(group, group) != group:
            group = self._parents[group]
        return group

    def merge_groups(self, dataset: DatasetIndex) -> None:
        """Give the entries their final groups. A group in both splits is a problem."""
        if self._pattern and self._unmatched_names:
            dataset.problems.append(
                f"group_pattern = {self._pattern.pattern!r} is not found in "
                f"{len(self._unmatched_names)} name(s), such as {self._unmatched_names[0]}; "
                "correct it"
            )
        first_entries: dict[str, dict[SplitName, IndexEntry]] = defaultdict(dict)
        for split, entries in dataset.splits.items():
            for index, entry in enumerate(entries):
                if entry.group in self._parents:
                    entries[index] = entry._replace(group=(group := self._find_root(entry.group)))
                    first_entries[group].setdefault(split, entry)
        for by_split in first_entries.values():
            if len(by_split) > 1:
                train, val = (get_file_path(entry.image) for entry in by_split.values())
                dataset.problems.append(
                    f"one patient or clip is in both train and val: {train} and {val}; move one "
                    "of them or, if they are of different patients, set group_pattern"
                )
