"""The index of a dataset's files, which is built before any image is decoded."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ddb.core.intensity import IntensityFields
from ddb.data.prepared_dataset import SplitName
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.image_source import ImageSource, MaskSource

FileNotes = dict[str, list[str]]  # repair or reason for skipping -> the affected files
# Keys of `DatasetIndex.unpaired`
IMAGES_WITHOUT_MASK, MASKS_WITHOUT_IMAGE = "images without a mask", "masks without an image"
UNREAD_ANNOTATIONS = "annotation files that ddb does not read"


class IndexEntry(NamedTuple):
    name: str
    image: ImageSource
    mask: MaskSource | None = None
    group: str | None = None  # the patient, clip or scene, whose entries stay in one split


def shuffle_by_name(entries: Iterable[IndexEntry]) -> list[IndexEntry]:
    """Sort by a hash of the name: a pseudo-random order that depends on nothing else."""
    return sorted(entries, key=lambda entry: hashlib.sha256(entry.name.encode()).digest())


@dataclass(frozen=True)
class RepairPolicy:
    """How to handle the known defects of a layout."""

    shape_mismatch: Literal["error", "stretch", "skip"] = "error"  # of mask and image
    skip_blank_images: bool = False
    allow_unpaired_files: bool = False


@dataclass
class DatasetIndex:
    layout: str
    table: ClassTable | None = None
    repairs: RepairPolicy = field(default_factory=RepairPolicy)
    mask_suffix: str = ""
    intensity: IntensityFields = field(default_factory=IntensityFields)  # bands and their ranges
    splits: dict[SplitName, list[IndexEntry]] = field(
        default_factory=lambda: {"train": [], "val": []}
    )
    held_out: bool = False
    ignores_unannotated: bool = False  # so its masks may hold a single class beside `ignore`
    notes: FileNotes = field(default_factory=lambda: defaultdict(list))
    unpaired: FileNotes = field(default_factory=lambda: defaultdict(list))
    problems: list[str] = field(default_factory=list)
    annotation_files: list[Path] = field(default_factory=list)  # those that the layout reads

    def list_entries(self) -> list[IndexEntry]:
        return [entry for entries in self.splits.values() for entry in entries]

    def list_labeled(self, split: SplitName) -> list[IndexEntry]:
        return [entry for entry in self.splits[split] if entry.mask is not None]

    def format_summary(self) -> str:
        parts = [f"layout {self.layout}"]
        for split, entries in self.splits.items():
            if entries:
                parts.append(
                    f"{len(entries)} {split} images ({len(self.list_labeled(split))} with masks)"
                )
        if self.table:
            parts.append(
                f"{len(self.table.classes.names)} classes from {Path(self.table.origin).name}"
            )
        if UNREAD_ANNOTATIONS in self.unpaired:
            parts.append(UNREAD_ANNOTATIONS)
        if self.mask_suffix:
            parts.append(f"mask names end in {self.mask_suffix!r}")
        return ", ".join(parts + self.intensity.list_summary_parts())
