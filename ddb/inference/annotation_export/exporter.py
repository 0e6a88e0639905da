"""Predict images, and write them with their pre-annotations into a new directory."""

import re
import shutil
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddb.core.console import track_progress
from ddb.core.errors import UserError, return_error_message
from ddb.core.inference_pool import map_with_replicas
from ddb.inference.annotation_export.base import AnnotationWriter, ExportLabels
from ddb.inference.annotation_export.formats import WRITERS
from ddb.inference.annotation_export.images import EncodedImage, encode_image
from ddb.inference.annotation_export.regions import remove_small_regions
from ddb.inference.predictor import Predictor, compute_max_concurrency
from ddb.ingestion.dataset_index import FileNotes
from ddb.ingestion.decoding.image_decoder import read_pixels
from ddb.ingestion.export_record import ExportRecord, insert_export_record
from ddb.ingestion.exported_images import compute_label_digest
from ddb.ingestion.frames.file_types import remove_extension
from ddb.ingestion.image_source import ImageSource
from ddb.ingestion.layouts.file_discovery import list_children

MAX_STEM_BYTES = 200


class PredictedImage(NamedTuple):
    image: EncodedImage
    mask: np.ndarray  # (H, W) uint8 class indices
    notes: Sequence[str]


@dataclass
class ExportResult:
    image_count: int = 0
    notes: FileNotes = field(default_factory=lambda: defaultdict(list))
    problems: list[str] = field(default_factory=list)  # of the images that were not exported


@dataclass(frozen=True)
class AnnotationExporter:
    output_directory: Path
    format_name: str
    tolerance: float = 0  # in pixels; 0 keeps every pixel

    def validate_directory(self, input_directories: Iterable[Path] = ()) -> None:
        """Any file in the directory could be a correction, so nothing is ever replaced."""
        directory = self.output_directory
        if directory.is_file():
            raise UserError(f"--out {directory} is a file; name a new directory")
        if children := list_children(directory):
            raise UserError(
                f"--out {directory} is not empty (it has {children[0].name}), and an export "
                "replaces nothing; name a new directory"
            )
        for parent in input_directories:
            if directory.resolve().is_relative_to(parent.resolve()):
                raise UserError(f"--out {directory} is inside {parent}; name a directory beside it")

    def export_images(
        self, groups: Sequence[tuple[Predictor, Sequence[tuple[str, ImageSource]]]]
    ) -> ExportResult:
        """Each group has (name, image) pairs, and a predictor. All predictors share one model."""
        result, labels = ExportResult(), ExportLabels(groups[0][0].metadata.classes)
        images = [image for _, group in groups for image in group]
        predictions = (result for group in groups for result in _predict_images(*group))
        used_stems: set[str] = set()
        with self._open_staging_directory() as directory, ExitStack() as open_files:
            writer = WRITERS[self.format_name](directory, labels, self.tolerance, open_files)
            progress = track_progress(predictions, "exporting", len(images))
            for (name, source), prediction in zip(images, progress, strict=True):
                if isinstance(prediction, str):
                    result.problems.append(prediction)
                    continue
                _write_image(writer, _reserve_stem(name, used_stems), prediction)
                result.image_count += 1
                for note in prediction.notes:
                    result.notes[note].append(str(source))
            if not result.image_count:
                raise UserError("\n  ".join(["no image was exported:", *result.problems[:20]]))
            writer.finish()
        return result

    @contextmanager
    def _open_staging_directory(self) -> Iterator[Path]:
        """Its files move to the output directory last, so a failure leaves no partial export."""
        self.validate_directory()
        self.output_directory.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(".draft", ".", self.output_directory))
        try:
            yield staging
            self.validate_directory()  # another process may have written to it since
            for path in staging.iterdir():
                path.rename(self.output_directory / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        gitignore = self.output_directory / ".gitignore"
        if not gitignore.exists() and not (self.output_directory / ".git").exists():
            gitignore.write_text("*\n")


def _predict_images(
    predictor: Predictor, images: Sequence[tuple[str, ImageSource]]
) -> Iterator[PredictedImage | str]:
    """A message takes the position of an image that cannot be read."""

    @return_error_message
    def predict_image(replica: Predictor, source: ImageSource) -> PredictedImage:
        decoded = replica.preprocessor.decode_image(source)
        intensity = replica.preprocessor.intensity
        image = encode_image(source, read_pixels(source), decoded.image, intensity)
        return PredictedImage(image, replica.segment_decoded(decoded).mask, decoded.notes)

    sources = [source for _, source in images]
    return map_with_replicas(predict_image, predictor, sources, compute_max_concurrency(sources))


def _write_image(writer: AnnotationWriter, stem: str, prediction: PredictedImage) -> None:
    labels, (content, suffix, record_fields) = writer.labels, prediction.image
    mask = remove_small_regions(labels.lookup_table[prediction.mask], writer.tolerance)
    written_mask = writer.add_annotations(stem + suffix, mask)
    record = ExportRecord.model_validate(
        {
            "has_background": labels.has_background,
            "label_digest": compute_label_digest(written_mask, labels.names),
            **record_fields,
        }
    )
    path = writer.directory / writer.image_directory / (stem + suffix)
    path.write_bytes(insert_export_record(content, record))


def _reserve_stem(name: str, used_stems: set[str]) -> str:
    """A file name without a suffix that every tool and file system accepts, and that is unique."""
    stem = remove_extension(unicodedata.normalize("NFC", name))
    stem = re.sub(r"[^\w.\-]+", "_", stem).encode()[-MAX_STEM_BYTES:].decode(errors="ignore")
    candidate = stem = stem.strip(".") or "image"
    number = 1
    while candidate.casefold() in used_stems:
        candidate = f"{stem}_{(number := number + 1)}"
    used_stems.add(candidate.casefold())
    return candidate
