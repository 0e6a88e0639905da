"""Read a dataset whose images `ddb suggest` or `ddb predict` exported to an annotation tool."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ddb.core.classes import IGNORE_INDEX, normalize_class_name
from ddb.core.errors import UserError
from ddb.core.parallel import threaded_map
from ddb.ingestion.annotations.regions import BACKGROUND_NAME
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry
from ddb.ingestion.decoding.mask_decoder import read_mask
from ddb.ingestion.export_record import ExportedImage, ExportRecord, read_export_record
from ddb.ingestion.image_source import Annotations, ImageSource, get_file_path

UNCORRECTED_NOTE = "pre-annotations as ddb exported them, not corrected"


@dataclass(frozen=True)
class RemappedAnnotations(Annotations):
    annotations: Annotations
    lookup_table: bytes  # the new class index of each of 256

    def rasterize(self, image: ImageSource) -> np.ndarray:
        return np.frombuffer(self.lookup_table, np.uint8)[self.annotations.rasterize(image)]


def compute_label_digest(mask: np.ndarray, class_names: Sequence[str]) -> str:
    """A hash of an (H, W) mask by class name, in which background and ignored pixels are equal."""
    keys = [normalize_class_name(name) for name in class_names]
    present = np.flatnonzero(np.bincount(mask.ravel())[: len(keys)])
    drawn = sorted((keys[i], i) for i in present if keys[i] != BACKGROUND_NAME)
    ranks = np.zeros(256, np.uint8)
    ranks[[index for _, index in drawn]] = np.arange(1, len(drawn) + 1)
    header = ascii((mask.shape, [key for key, _ in drawn])).encode()
    return hashlib.sha256(header + ranks[mask].tobytes()).hexdigest()[:32]


def restore_exported_images(dataset: DatasetIndex) -> None:
    """Apply the records of the dataset's exported images, if it has any."""
    if dataset.table is None or dataset.table.is_benchmark:
        return
    records: dict[ImageSource, ExportRecord] = {
        entry.image: record
        for entry in dataset.list_entries()
        if isinstance(entry.image, Path) and (record := read_export_record(entry.image))
    }
    if not records:
        return
    exported = [entry for entry in dataset.list_entries() if entry.image in records]
    digests = threaded_map(partial(_read_label_digest, dataset.table), exported)
    for entry, digest in zip(exported, digests, strict=True):
        if digest == records[entry.image].label_digest:
            dataset.notes[UNCORRECTED_NOTE].append(str(entry.image))
    if not any(record.has_background for record in records.values()):
        _ignore_background(dataset, dataset.table)
    for entries in dataset.splits.values():
        for index, entry in enumerate(entries):
            record = records.get(entry.image)
            if record and (record.pixels or record.scene_size or record.gsd):
                image = ExportedImage(get_file_path(entry.image), record)
                entries[index] = entry._replace(image=image)


def _read_label_digest(table: ClassTable, entry: IndexEntry) -> str | None:
    with suppress(UserError):  # reported when the sample is read
        if isinstance(entry.mask, Annotations):
            return compute_label_digest(entry.mask.rasterize(entry.image), table.classes.names)
        if entry.mask is not None:
            return compute_label_digest(read_mask(entry.mask, table).labels, table.classes.names)
    return None


def _ignore_background(dataset: DatasetIndex, table: ClassTable) -> None:
    """Tools call unannotated pixels background, which must not become a new class of the model."""
    classes, dataset.ignores_unannotated = table.classes, True
    kept = [i for i, n in enumerate(classes.names) if normalize_class_name(n) != BACKGROUND_NAME]
    lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
    lookup_table[kept] = np.arange(len(kept))
    lookup = lookup_table.tobytes()
    dataset.table = replace(
        table,
        classes=classes.model_copy(
            update={
                "names": [classes.names[index] for index in kept],
                "colors": [classes.colors[index] for index in kept],
            }
        ),
        values={value: lookup[index] for value, index in table.values.items()},
        colors={color: lookup[index] for color, index in table.colors.items()},
    )
    for entries in dataset.splits.values():
        for index, entry in enumerate(entries):
            if isinstance(entry.mask, Annotations):
                entries[index] = entry._replace(mask=RemappedAnnotations(entry.mask, lookup))
