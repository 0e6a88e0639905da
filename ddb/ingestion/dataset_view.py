"""A dataset as training decodes it, for inspection in a notebook or a script."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

import numpy as np

from ddb.core.base_config import validate_config
from ddb.data.prepared_dataset import SplitName
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import UNREAD_ANNOTATIONS, DatasetIndex, IndexEntry
from ddb.ingestion.diagnostics import DatasetDiagnostics, describe_unpaired, raise_for_problems
from ddb.ingestion.image_source import get_file_path
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.sample_reader import SampleReader


@dataclass(frozen=True, eq=False)
class Sample:
    name: str  # unique within its split
    image: np.ndarray  # (H, W, C) uint8 or, if the files are not 8-bit, uint16; before resizing
    mask: np.ndarray | None  # (H, W) uint8 indices into `classes`, with 255 as ignore
    split: SplitName
    path: Path  # of the image file
    valid_mask: np.ndarray | None = None  # (H, W) bool, False at nodata, where `mask` is unused

    def __repr__(self) -> str:
        mask = None if self.mask is None else f"uint8{self.mask.shape}"
        return (
            f"Sample(name={self.name!r}, split={self.split!r}, "
            f"image={self.image.dtype}{self.image.shape}, mask={mask})"
        )


class DatasetView(Sequence[Sample]):
    """The train samples, then the val samples. Each access decodes the sample's files."""

    def __init__(self, path: Path, dataset: DatasetIndex) -> None:
        self.path, self.layout = path, dataset.layout
        self.classes = list(dataset.table.classes.names) if dataset.table else []
        self.bands = dataset.intensity.bands  # of each channel; None for RGB and grayscale
        self.notes = {**dataset.notes, **dataset.unpaired}  # reason -> the files that it concerns
        self.dataset_index = dataset
        self._reader = replace(SampleReader.from_index(dataset), masks_nodata=False)
        self._entries = [
            (split, entry) for split, entries in dataset.splits.items() for entry in entries
        ]

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        diagnostics = DatasetDiagnostics(self.dataset_index)
        if isinstance(index, slice):
            return [self._read_sample(*entry, diagnostics) for entry in self._entries[index]]
        return self._read_sample(*self._entries[index], diagnostics)

    def __iter__(self) -> Iterator[Sample]:
        """Also raises UserError for problems that only a comparison across files reveals."""
        diagnostics = DatasetDiagnostics(self.dataset_index)
        for entry in self._entries:
            yield self._read_sample(*entry, diagnostics)
        raise_for_problems(diagnostics.finalize_problems(), self.path)

    def __repr__(self) -> str:
        notes = "".join(f"\n  {note} ({len(files)})" for note, files in self.notes.items())
        return f"<DatasetView of {self.path}: {self.dataset_index.format_summary()}{notes}>"

    def _read_sample(
        self, split: SplitName, entry: IndexEntry, diagnostics: DatasetDiagnostics
    ) -> Sample:
        decoded = self._reader(entry)
        diagnostics.add_sample(entry, decoded.diagnostics)
        raise_for_problems(diagnostics.problems, self.path)
        assert decoded.image is not None
        path = get_file_path(entry.image)
        return Sample(entry.name, decoded.image, decoded.mask, split, path, decoded.valid_mask)


def load_dataset(
    path: str | os.PathLike[str],
    *,
    layout: str = "auto",
    subset: str | None = None,
    mask_suffix: str | None = None,
    classes: Mapping[int, str] | Mapping[str, str] | None = None,
    bands: str | Sequence[int | str] = "auto",
    intensity_window: tuple[float, float] | None = None,
    frame_step: int | None = None,
    group_pattern: str | None = None,
    class_property: str | None = None,
) -> DatasetView:
    """List the dataset at `path`. The options are those of a dataset in params.yaml.

    The result has `classes` and `bands`, and is a sequence of samples as training decodes them.
    Raises UserError for a problem in the layout, and on access for a problem in a sample's files.
    """
    values = {
        "path": os.path.expanduser(path),
        "layout": layout,
        "subset": subset,
        "mask_suffix": mask_suffix,
        "classes": classes,
        "bands": bands,
        "intensity_window": intensity_window,
        "frame_step": frame_step,
        "group_pattern": group_pattern,
        "class_property": class_property,
    }
    config = validate_config(DatasetConfig, values, "the call to load_dataset")
    dataset = scan_dataset(config)
    # With the layout `images`, the caller has asked for no labels.
    unread = [] if config.layout == "images" else describe_unpaired(dataset, UNREAD_ANNOTATIONS)
    raise_for_problems(dataset.problems + unread, config.path)
    return DatasetView(Path(config.path), dataset)
