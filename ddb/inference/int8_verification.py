"""The images that calibrate an int8 export, and its comparison with float32 on others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddb.core.batch import to_image_batch
from ddb.core.console import print_notes, track_progress
from ddb.core.errors import UserError
from ddb.inference.onnx_export import generate_probe_batches, run_export_on_batches
from ddb.inference.preprocessing import Preprocessor
from ddb.inference.sample_images import extract_center_window, list_sample_images
from ddb.inference.tiling import generate_tiles
from ddb.ingestion.dataset_index import FileNotes
from ddb.models.serialization import ModelBundle

MAX_IMAGE_COUNT, VERIFICATION_STEP = 32, 8  # every eighth image verifies, and the others calibrate
CALIBRATION_TILE_SIZE = 384
MIN_AGREEMENT = 0.9
MAX_RELATIVE_LOGIT_ERROR = 0.2  # the root mean square error, over the logits' standard deviation
CPU = torch.device("cpu")


def read_sample_windows(
    preprocessor: Preprocessor, directory: Path
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The (h, w, C) calibration and verification inputs. A single image is in both."""
    windows = []
    notes: FileNotes = defaultdict(list)
    for source in list_sample_images(directory, MAX_IMAGE_COUNT):
        decoded = preprocessor.decode_image(source)
        for note in decoded.notes:
            notes[note].append(str(source))
        if center := extract_center_window(preprocessor, decoded):
            windows.append(center[0].copy())  # a view would retain the whole image
    print_notes(notes)
    if not windows:
        raise UserError(f"the images of {directory} are all nodata; give others with --int8")
    calibration = [window for index, window in enumerate(windows) if index % VERIFICATION_STEP]
    return calibration or windows, windows[::VERIFICATION_STEP]


def generate_calibration_batches(windows: Sequence[np.ndarray]) -> Iterator[Tensor]:
    """Yield (1, C, h, w) tiles of `windows`: calibration retains every activation of an input."""
    for window in track_progress(windows, "calibrating", len(windows)):
        for tile in generate_tiles(window.shape[0], window.shape[1], CALIBRATION_TILE_SIZE):
            yield to_image_batch(window[tile.window], CPU)


def measure_int8_agreement(
    model: ModelBundle, exported: Path | bytes, windows: Sequence[np.ndarray]
) -> float:
    """The fraction of the pixels of `windows` that get the float32 `model`'s class."""
    # Noise shows that the batch and image sizes are free, but says nothing about accuracy.
    list(run_export_on_batches(model, exported, islice(generate_probe_batches(model.network), 2)))
    equal_count = pixel_count = 0
    squared_error = variance = 0.0
    batches = (to_image_batch(window, CPU) for window in windows)
    for images, logits, mask in run_export_on_batches(model, exported, batches):
        expected = model.network.compute_logits(images, images.shape[2:]).numpy(force=True)
        equal_count += int((mask == expected.argmax(1)).sum())
        pixel_count += mask.size
        squared_error += float(np.square(logits - expected).mean())
        variance += float(expected.var())
    agreement = equal_count / pixel_count
    # Compare logits too: one class may cover most pixels, whatever the layers compute.
    if not (agreement >= MIN_AGREEMENT and squared_error <= MAX_RELATIVE_LOGIT_ERROR**2 * variance):
        raise UserError(
            f"the model is too inaccurate in int8: its masks equal those of float32 on "
            f"{agreement:.1%} of the pixels (minimum {MIN_AGREEMENT:.0%}), and its logits differ "
            f"by {(squared_error / max(variance, 1e-12)) ** 0.5:.0%} "
            f"(maximum {MAX_RELATIVE_LOGIT_ERROR:.0%}); give --int8 more images, or omit it"
        )
    return agreement
