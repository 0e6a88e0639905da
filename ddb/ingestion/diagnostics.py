"""Collect the diagnostics of a dataset's samples, and find problems across files."""

from collections import defaultdict

import numpy as np

from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.ingestion.dataset_index import UNREAD_ANNOTATIONS, DatasetIndex, FileNotes, IndexEntry
from ddb.ingestion.image_source import MaskSource
from ddb.ingestion.sample_reader import SampleDiagnostics

MAX_REPORTED_PROBLEMS = 20


def raise_for_problems(problems: list[str], path: object) -> None:
    if problems := list(dict.fromkeys(problems)):
        lines = [f"{path} has {len(problems)} problem(s):", *problems[:MAX_REPORTED_PROBLEMS]]
        if len(problems) > MAX_REPORTED_PROBLEMS:
            lines.append("... `ddb check` lists them all")
        raise UserError("\n  ".join(lines))


def describe_unpaired(dataset: DatasetIndex, kind: str) -> list[str]:
    """A problem for each entry of `dataset.unpaired[kind]`."""
    remedy = "complete it, or move it out of the dataset"
    if kind == UNREAD_ANNOTATIONS:
        remedy = (
            "export them as PNG masks, COCO JSON or YOLO segmentation, or move them out of the "
            "dataset"
        )
    return [f"{kind}: {file}; {remedy}" for file in dataset.unpaired.get(kind, [])]


class DatasetDiagnostics:
    def __init__(self, dataset: DatasetIndex) -> None:
        self.table = dataset.table
        self.min_class_count = 1 if dataset.ignores_unannotated else 2
        self.problems = list(dataset.problems)
        self.notes: FileNotes = defaultdict(list, {k: list(v) for k, v in dataset.notes.items()})
        self.class_by_color: dict[int, tuple[int, MaskSource]] = {}  # (class index, first mask)
        self.conflicting_colors: set[int] = set()
        self.pixel_counts = np.zeros(256, np.int64)

    def add_sample(self, entry: IndexEntry, diagnostics: SampleDiagnostics) -> None:
        self.problems += diagnostics.problems
        self.pixel_counts += diagnostics.pixel_counts
        self.pixel_counts[IGNORE_INDEX] -= diagnostics.nodata_count  # not the class table's doing
        for note in diagnostics.notes:
            self.notes[note].append(str(entry.image))
        for color, index in diagnostics.class_by_color.items():
            assert self.table and entry.mask is not None
            first_index, first_path = self.class_by_color.setdefault(color, (index, entry.mask))
            if first_index != index and color not in self.conflicting_colors:
                self.conflicting_colors.add(color)
                self.problems.append(
                    f"the color #{color:06x} reads as one class in {first_path} and as another in "
                    f"{entry.mask}; let {self.table.origin} name the classes by color alone "
                    "(`name,color`), or save the masks as grayscale values"
                )

    def finalize_problems(self) -> list[str]:
        """Return all problems; call it after every sample has been added."""
        table, present_classes = self.table, np.flatnonzero(self.pixel_counts[:IGNORE_INDEX])
        if (
            table
            and self.pixel_counts[IGNORE_INDEX]
            and len(present_classes) < min(self.min_class_count, len(table.classes.names))
        ):
            content = (
                f"only {table.classes.names[present_classes[0]]!r} and `ignore`"
                if len(present_classes)
                else "only `ignore`"
            )
            self.problems.append(
                f"the masks hold {content}; check what {table.origin} calls `ignore` "
                "(in 0/255 masks, 255 is a class)"
            )
        self.problems[:] = dict.fromkeys(self.problems)  # all frames of a file share its problem
        return self.problems
