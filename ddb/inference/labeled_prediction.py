"""Pair the masks that `ddb predict` would write with a dataset's ground truth."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from ddb.core.classes import IGNORE_INDEX
from ddb.core.console import track_progress
from ddb.core.errors import UserError
from ddb.core.inference_pool import map_with_replicas
from ddb.core.parallel import get_cpu_count, threaded_map
from ddb.inference.predictor import Predictor, compute_max_concurrency
from ddb.inference.preprocessing import DecodedImage
from ddb.inference.scene_input import SceneInput
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.decoding.image_decoder import read_orientation
from ddb.ingestion.diagnostics import DatasetDiagnostics
from ddb.ingestion.image_source import get_file_path
from ddb.ingestion.sample_reader import SampleDiagnostics, SampleReader
from ddb.ingestion.scenes.windows import SceneWindow

MaskPair = tuple[np.ndarray, np.ndarray]  # (predicted, ground truth), both (H, W) uint8
Sample = tuple[DecodedImage, np.ndarray]  # with the ground truth


def predict_pairs(
    predictor: Predictor,
    reader: SampleReader,
    entries: list[IndexEntry],
    diagnostics: DatasetDiagnostics,
) -> Iterator[MaskPair]:
    """At nodata, the ground truth is IGNORE_INDEX and the prediction is 0."""
    images: list[IndexEntry] = []
    scenes: dict[Path, list[IndexEntry]] = defaultdict(list)
    for entry in entries:
        is_window = isinstance(entry.image, SceneWindow)
        (scenes[get_file_path(entry.image)] if is_window else images).append(entry)
    sources = [
        _predict_images(predictor, reader, images, diagnostics),
        *(_predict_scene(predictor, reader, *scene, diagnostics) for scene in scenes.items()),
    ]
    for mask, ground_truth in chain(*sources):
        mask[mask == IGNORE_INDEX] = 0
        yield mask, ground_truth


def _predict_images(
    predictor: Predictor,
    reader: SampleReader,
    entries: list[IndexEntry],
    diagnostics: DatasetDiagnostics,
) -> Iterator[MaskPair]:
    max_in_flight = compute_max_concurrency([entry.image for entry in entries])

    def read_sample(entry: IndexEntry) -> tuple[Sample | None, SampleDiagnostics]:
        try:
            decoded = predictor.preprocessor.decode_image(entry.image)
            orientation = read_orientation(entry.image)
        except UserError as error:
            return None, SampleDiagnostics(problems=[str(error)])
        findings = SampleDiagnostics(notes=list(decoded.notes))
        mask = reader.read_labels(entry, decoded.image, orientation, decoded.valid_mask, findings)
        return None if mask is None else (decoded, mask), findings

    def iterate_samples() -> Iterator[Sample]:
        results = threaded_map(read_sample, entries, min(3 * get_cpu_count(), max_in_flight))
        for entry, (sample, findings) in zip(
            entries, track_progress(results, "scoring", len(entries)), strict=True
        ):
            diagnostics.add_sample(entry, findings)
            if sample and not diagnostics.problems:
                yield sample

    def predict_pair(replica: Predictor, sample: Sample) -> MaskPair:
        return replica.segment_decoded(sample[0]).mask, sample[1]

    if entries:
        yield from map_with_replicas(predict_pair, predictor, iterate_samples(), max_in_flight)


def _predict_scene(
    predictor: Predictor,
    reader: SampleReader,
    path: Path,
    entries: list[IndexEntry],
    diagnostics: DatasetDiagnostics,
) -> Iterator[MaskPair]:
    """The scene's mask goes through a file, as its sliding windows are not those of `entries`."""
    if diagnostics.problems:
        return
    with tempfile.TemporaryDirectory() as directory:
        mask_path = Path(directory, "mask.tif")
        try:
            notes = SceneInput(path).write_results(predictor, {"masks": mask_path})
        except UserError as error:
            diagnostics.problems.append(str(error))
            return
        for note in notes:
            diagnostics.notes[note].append(str(path))
        for entry in entries:
            assert isinstance(entry.image, SceneWindow)
            mask = replace(entry.image, path=mask_path).read_pixels(is_mask=True).values
            valid_mask = mask != IGNORE_INDEX if IGNORE_INDEX in mask else None
            findings = SampleDiagnostics()
            ground_truth = reader.read_labels(entry, mask[..., None], 1, valid_mask, findings)
            diagnostics.add_sample(entry, findings)
            if ground_truth is not None:
                yield mask, ground_truth
