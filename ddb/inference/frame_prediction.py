"""Predict the frames of a volume, stack or video, and restore the layout of its file."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ddb.core.errors import format_truncated_list
from ddb.core.inference_pool import HasDevice, map_with_replicas
from ddb.inference.prediction import Prediction
from ddb.inference.preprocessing import DecodedImage, Preprocessor
from ddb.ingestion.decoding.image_decoder import PixelData
from ddb.ingestion.frames.frame import Frame, FrameSequence
from ddb.ingestion.frames.geometry import PlaneTransform
from ddb.ingestion.frames.sequences import STRAY_VIDEO_NOTE, scan_sequences, select_frames

MAX_PIXELS_IN_FLIGHT = 16_000_000
SAMPLE_FRAME_COUNT, SAMPLE_PIXEL_COUNT = 9, 2**18  # the second is of each frame


class FramePredictor(HasDevice, Protocol):
    preprocessor: Preprocessor

    def segment_decoded(
        self, decoded: DecodedImage, confidence: bool = False, *, probabilities: bool = False
    ) -> Prediction: ...


def predict_frames(
    predictor: FramePredictor,
    sequence: FrameSequence,
    add_note: Callable[[str], object],
    confidence: bool = False,
    probabilities: bool = False,
) -> Iterator[tuple[int, Prediction]]:
    """Each frame's number and `Prediction`, in the order in which the frames are stored.

    All frames share one intensity mapping, so an empty slice is not stretched to full contrast.
    """
    preprocessor, size = predictor.preprocessor, sequence.frames[0].read_size()
    convert_pixels, notes = preprocessor.build_converter(_read_sample(sequence), sequence)
    factor, scale_notes = preprocessor.select_factor(sequence.frames[0], size)
    for note in (*notes, *scale_notes):
        add_note(note)

    def predict_frame(replica: FramePredictor, frame: Frame) -> Prediction:
        image, valid_mask = convert_pixels(frame.read_pixels())
        decoded = DecodedImage(image, (), valid_mask, factor)
        return replica.segment_decoded(decoded, confidence, probabilities=probabilities)

    direction = sequence.grid.frame_direction if sequence.grid else 1
    max_workers = min(len(sequence.frames), MAX_PIXELS_IN_FLIGHT // math.prod(size))
    results = map_with_replicas(predict_frame, predictor, sequence.frames[::direction], max_workers)
    return zip(range(len(sequence.frames))[::direction], results, strict=True)


def _read_sample(sequence: FrameSequence) -> PixelData:
    """Some frames, subsampled and joined into one tall image."""
    first = sequence.frames[0]
    stride = math.ceil(math.sqrt(math.prod(first.read_size()) / SAMPLE_PIXEL_COUNT))
    values, valid_masks = [], []
    for frame in select_frames(sequence, SAMPLE_FRAME_COUNT if first.has_high_bit_depth() else 1):
        pixels = frame.read_pixels()
        values.append(pixels.values[::stride, ::stride].copy())
        if pixels.valid_mask is None:
            valid_masks.append(np.ones(values[-1].shape[:2], bool))
        else:
            valid_masks.append(pixels.valid_mask[::stride, ::stride])
    alpha = None if pixels.alpha is None else pixels.alpha[::stride, ::stride]
    return pixels._replace(
        values=np.concatenate(values),
        alpha=None if alpha is None else np.concatenate([alpha] * len(values)),
        valid_mask=np.concatenate(valid_masks),
    )


def find_sequences(
    directory: Path, paths: Sequence[Path]
) -> tuple[list[FrameSequence], list[Path]]:
    """The sequences among `paths`, and the still images. Warns of the files that are not read."""
    scan = scan_sequences([(path.relative_to(directory).as_posix(), path) for path in paths])
    for problem in dict.fromkeys(scan.problems.values()):
        warnings.warn(problem, stacklevel=3)
    if videos := [path for path, note in scan.skipped.items() if note == STRAY_VIDEO_NOTE]:
        warnings.warn(f"{format_truncated_list(videos, 3)}: {STRAY_VIDEO_NOTE}", stacklevel=3)
    files = scan.list_files()
    return scan.sequences, [path for path in paths if path not in files]


def build_note_warner(sequence: FrameSequence) -> Callable[[str], None]:
    return lambda note: warnings.warn(f"{sequence}: {note}", stacklevel=4)


def restore_orientation(sequence: FrameSequence, values: np.ndarray) -> np.ndarray:
    """From a frame's (H, W, ...) to its stored slice. A video's frames stay upright."""
    transform = sequence.grid.plane_transform if sequence.grid else PlaneTransform()
    return transform.undo(values)


def predict_array(
    predictor: FramePredictor, sequence: FrameSequence, probabilities: bool
) -> np.ndarray:
    """The class indices of all frames or, with a leading axis K, their `probabilities`.

    It is (i, j, k) for NIfTI, as in nibabel. Otherwise it is (..., H, W), with a stack's own
    leading axes, one for the frames, or none for a single image.
    """
    volume = None  # (N, H, W) or (N, H, W, K)
    results = predict_frames(predictor, sequence, build_note_warner(sequence), False, probabilities)
    for index, (_, prediction) in enumerate(results):
        result = prediction.mask if prediction.probabilities is None else prediction.probabilities
        plane = restore_orientation(sequence, np.moveaxis(result, (-2, -1), (0, 1)))
        if volume is None:
            volume = np.empty((len(sequence.frames), *plane.shape), plane.dtype)
        volume[index] = plane
    assert volume is not None
    if sequence.kind == "nifti" and sequence.grid:
        volume = np.moveaxis(volume.swapaxes(1, 2), 0, sequence.grid.axes[2])
    elif sequence.kind == "stack":
        volume = volume.reshape(*(length for _, length in sequence.page_axes), *volume.shape[1:])
    elif sequence.is_single_image:
        volume = volume[0]
    return np.moveaxis(volume, -1, 0) if probabilities else volume
