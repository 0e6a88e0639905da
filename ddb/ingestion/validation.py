"""Decode a whole dataset, and report its problems and statistics before training."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from ddb.core.subsampling import select_evenly_spaced
from ddb.core.visualization import make_thumbnail, overlay_mask
from ddb.ingestion.dataset_index import (
    IMAGES_WITHOUT_MASK,
    MASKS_WITHOUT_IMAGE,
    DatasetIndex,
    FileNotes,
    IndexEntry,
)
from ddb.ingestion.diagnostics import DatasetDiagnostics, describe_unpaired
from ddb.ingestion.sample_reader import (
    ALL_NODATA_NOTE,
    SampleDiagnostics,
    SampleReader,
    map_entries,
)
from ddb.ingestion.splits.duplicates import compute_image_digest

THUMBNAILS_PER_SPLIT = 8


class SampleSummary(NamedTuple):
    diagnostics: SampleDiagnostics
    size: tuple[int, int] | None = None  # (width, height)
    digest: str = ""
    thumbnail: Image.Image | None = None


@dataclass
class ValidationReport:
    problems: list[str]
    notes: FileNotes
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    pixel_counts: dict[str, np.ndarray] = field(default_factory=dict)  # split -> (256,)
    thumbnails: list[Image.Image] = field(default_factory=list)


def _summarize_sample(reader: SampleReader, job: tuple[IndexEntry, bool]) -> SampleSummary:
    entry, has_thumbnail = job
    image, mask, diagnostics, _ = reader(entry)
    if image is None:
        return SampleSummary(diagnostics)
    summary = SampleSummary(
        diagnostics, (image.shape[1], image.shape[0]), compute_image_digest(image, entry)
    )
    if has_thumbnail and reader.table and mask is not None:
        image = overlay_mask(image, mask, reader.table.classes)
    return summary._replace(thumbnail=make_thumbnail(image)) if has_thumbnail else summary


def validate_dataset(
    dataset: DatasetIndex,
    on_progress: Callable[[], None] = lambda: None,
    use_processes: bool = True,
) -> ValidationReport:
    diagnostics = DatasetDiagnostics(dataset)
    report = ValidationReport(diagnostics.problems, diagnostics.notes)
    for kind in dataset.unpaired:
        # A target may be partly labeled, but an unpaired mask as well indicates a misnamed file.
        if kind == IMAGES_WITHOUT_MASK and MASKS_WITHOUT_IMAGE not in dataset.unpaired:
            report.notes[kind] = dataset.unpaired[kind]
        else:
            report.problems += describe_unpaired(dataset, kind)
    train_by_digest: dict[str, IndexEntry] = {}
    summarize = partial(_summarize_sample, SampleReader.from_index(dataset))
    for split, entries in dataset.splits.items():
        thumbnail_indices = set(select_evenly_spaced(len(entries), THUMBNAILS_PER_SPLIT))
        jobs = [(entry, index in thumbnail_indices) for index, entry in enumerate(entries)]
        summaries = map_entries(summarize, jobs, entries, use_processes)
        for entry, summary in zip(entries, summaries, strict=True):
            on_progress()
            diagnostics.add_sample(entry, summary.diagnostics)
            if summary.size is None:
                continue
            report.sizes[summary.size] += 1
            report.pixel_counts[split] = (
                report.pixel_counts.get(split, 0) + summary.diagnostics.pixel_counts
            )
            report.thumbnails += [summary.thumbnail] if summary.thumbnail else []
            if ALL_NODATA_NOTE in summary.diagnostics.notes:
                continue
            if split == "train":
                train_by_digest[summary.digest] = entry
            elif duplicate := train_by_digest.get(summary.digest):
                report.problems.append(
                    f"in both train and val: {duplicate.image} and {entry.image}; remove one"
                )
    diagnostics.finalize_problems()
    return report
