"""`ddb.check_dataset`: read a whole dataset, and report its contents and problems."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ddb.core.base_config import validate_config
from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.core.intensity import Band
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.dvcignore import find_dvcignore_problems
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.validation import validate_dataset


@dataclass(frozen=True)
class DatasetReport:
    """Fractions are of all mask pixels in a split, so with the ignored ones they sum to 1."""

    problems: list[str]  # each names the file and the remedy
    notes: dict[str, list[str]] = field(default_factory=dict)  # repair or omission -> files
    layout: str | None = None  # None if the dataset cannot be listed
    classes: list[str] = field(default_factory=list)
    bands: list[Band] | None = None  # of each channel; None for RGB and grayscale
    image_counts: dict[str, int] = field(default_factory=dict)  # by split
    sizes: dict[tuple[int, int], int] = field(default_factory=dict)  # (width, height) -> count
    class_fractions: dict[str, dict[str, float]] = field(default_factory=dict)  # by split, class
    ignored_fractions: dict[str, float] = field(default_factory=dict)  # by split
    previews: list[Image.Image] = field(default_factory=list, repr=False, compare=False)


def check_dataset(
    path: str | os.PathLike[str],
    *,
    layout: str = "auto",
    subset: str | None = None,
    mask_suffix: str | None = None,
    bands: str | Sequence[int | str] = "auto",
    intensity_window: tuple[float, float] | None = None,
    frame_step: int | None = None,
    group_pattern: str | None = None,
    class_property: str | None = None,
) -> DatasetReport:
    """Return what `ddb check` finds, without printing or writing a file.

    A problem of the dataset is listed in `problems`. Only an invalid option raises UserError.
    """
    values = {
        "path": os.path.expanduser(path),
        "layout": layout,
        "subset": subset,
        "mask_suffix": mask_suffix,
        "bands": bands,
        "intensity_window": intensity_window,
        "frame_step": frame_step,
        "group_pattern": group_pattern,
        "class_property": class_property,
    }
    dataset = validate_config(DatasetConfig, values, "the call to check_dataset")
    try:
        index = scan_dataset(dataset)
    except UserError as error:
        return DatasetReport(problems=[str(error)])
    # A spawned worker would import the caller's script again, which may have no main guard.
    return build_dataset_report(Path(dataset.path), index, use_processes=False)


def build_dataset_report(
    path: Path,
    index: DatasetIndex,
    advance_progress: Callable[[], None] = lambda: None,
    use_processes: bool = True,
) -> DatasetReport:
    """Decode every file of `index`, calling `advance_progress` after each image."""
    result = validate_dataset(index, advance_progress, use_processes)
    classes = list(index.table.classes.names) if index.table else []
    fractions = {
        split: (counts / max(counts.sum(), 1)).tolist()
        for split, counts in result.pixel_counts.items()
        if classes
    }
    return DatasetReport(
        problems=result.problems + find_dvcignore_problems(path, Path()),
        notes=dict(result.notes),
        layout=index.layout,
        classes=classes,
        bands=index.intensity.bands,
        image_counts={split: len(items) for split, items in index.splits.items()},
        sizes=dict(result.sizes.most_common()),
        class_fractions={
            split: dict(zip(classes, values, strict=False)) for split, values in fractions.items()
        },
        ignored_fractions={split: values[IGNORE_INDEX] for split, values in fractions.items()},
        previews=result.thumbnails,
    )
