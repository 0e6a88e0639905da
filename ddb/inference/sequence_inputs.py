"""The volumes, stacks and videos among the inputs of `ddb predict`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddb.core.errors import UserError
from ddb.inference.frame_prediction import predict_frames, restore_orientation
from ddb.inference.prediction import quantize_confidence
from ddb.inference.predictor import Predictor
from ddb.inference.sequence_writers import write_nifti, write_tiff_stack, write_video
from ddb.inference.streamed_input import StreamedInput
from ddb.ingestion import provenance
from ddb.ingestion.frames.file_types import import_extra
from ddb.ingestion.frames.frame import FrameSequence
from ddb.ingestion.frames.mask_alignment import get_output_grid
from ddb.ingestion.frames.sequences import scan_sequences
from ddb.ingestion.frames.spool import SliceSpool

MASK_SUFFIXES = {"dicom": ".nii.gz", "nifti": ".nii.gz", "stack": ".tif", "video": ""}
IMAGE_SUFFIXES = {"masks": ".png", "overlays": ".jpg", "confidence": ".png"}


@dataclass(frozen=True)
class SkippedInput(StreamedInput):
    """A file without results: `reason` is an error if it is unreadable, and otherwise a note."""

    reason: str
    is_unreadable: bool

    def get_output_stem(self, relative_path: Path) -> Path:
        return relative_path

    def get_suffixes(self, overlays: bool, confidence: bool) -> dict[str, str]:
        return {}

    def write_results(self, predictor: Predictor, paths: Mapping[str, Path]) -> Sequence[str]:
        if self.is_unreadable:
            raise UserError(self.reason)
        return [self.reason]


@dataclass(frozen=True)
class SequenceInput(StreamedInput):
    volumes: tuple[FrameSequence, ...]  # several if an enhanced DICOM file repeats its positions

    def list_files(self) -> Sequence[Path]:
        return self.volumes[0].files

    def get_output_stem(self, relative_path: Path) -> Path:
        return Path(self.volumes[0].name)

    def get_suffixes(self, overlays: bool, confidence: bool) -> dict[str, str]:
        sequence = self.volumes[0]
        suffix, is_video = MASK_SUFFIXES[sequence.kind], sequence.kind == "video"
        suffixes = {"masks": suffix, "overlays": ".mp4" if is_video else "", "confidence": suffix}
        is_single_image = sequence.is_single_image and len(self.volumes) == 1
        is_requested = {"masks": True, "overlays": overlays or is_video, "confidence": confidence}
        return {
            kind: suffix
            for kind, suffix in (IMAGE_SUFFIXES if is_single_image else suffixes).items()
            if is_requested[kind]
        }

    def write_results(self, predictor: Predictor, paths: Mapping[str, Path]) -> Sequence[str]:
        first, grid = self.volumes[0], get_output_grid(self.volumes[0])
        if not all(grid.has_same_view(get_output_grid(volume)) for volume in self.volumes):
            raise UserError(f"{self.path} holds volumes on different grids; convert it to NIfTI")
        if paths["masks"].name.endswith(".nii.gz"):
            import_extra("nibabel", "NIfTI")
        notes = dict.fromkeys(first.notes)
        results = self._write_frames(predictor, paths, notes)
        if first.kind == "video":
            write_video(paths["overlays"], first, (result["overlays"] for result in results))
        elif paths["masks"].suffix == ".png":
            list(results)
        else:
            self._write_volumes(results, paths)
        return list(notes)

    def _write_frames(
        self, predictor: Predictor, paths: Mapping[str, Path], notes: dict[str, None]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Write the results that are images, and yield all results of each frame."""
        source = provenance.identify_source(self.path)
        suffixes = self.get_suffixes(overlays=True, confidence=True)
        for volume_index, sequence in enumerate(self.volumes):
            predictions = predict_frames(
                predictor, sequence, notes.setdefault, "confidence" in paths
            )
            for number, prediction in predictions:
                results = {"masks": restore_orientation(sequence, prediction.mask)}
                if prediction.confidence is not None:
                    confidence = quantize_confidence(prediction.confidence)
                    results["confidence"] = restore_orientation(sequence, confidence)
                if "overlays" in paths:
                    results["overlays"] = prediction.overlay()
                for kind, values in results.items():
                    path, suffix = paths[kind], IMAGE_SUFFIXES[kind]
                    if not suffixes[kind]:
                        path.mkdir(exist_ok=True)
                        path /= f"{volume_index * len(sequence.frames) + number:06d}{suffix}"
                    if path.suffix == suffix:
                        path.write_bytes(provenance.encode_output(values, suffix, source))
                yield results

    def _write_volumes(
        self, results: Iterator[dict[str, np.ndarray]], paths: Mapping[str, Path]
    ) -> None:
        kinds = [kind for kind in paths if kind != "overlays"]
        frame_count = sum(len(sequence.frames) for sequence in self.volumes)
        planes = (np.stack([result[kind] for kind in kinds]) for result in results)
        spool = SliceSpool(planes, frame_count)
        for index, kind in enumerate(kinds):
            slices = (stacked[index] for stacked in spool)
            if self.volumes[0].kind == "stack":
                write_tiff_stack(paths[kind], self.volumes[0], slices)
            else:
                write_nifti(paths[kind], self.volumes, slices)


def find_sequence_inputs(relative_paths: Mapping[Path, Path]) -> list[StreamedInput]:
    scan = scan_sequences([(name.as_posix(), path) for path, name in relative_paths.items()])
    by_path = defaultdict(list)
    for sequence in scan.sequences:
        by_path[sequence.path].append(sequence)
    return [
        *(SequenceInput(path, tuple(volumes)) for path, volumes in by_path.items()),
        *(SkippedInput(path, problem, True) for path, problem in scan.problems.items()),
        *(SkippedInput(path, note, False) for path, note in scan.skipped.items()),
    ]
