"""Predict masks from images with a saved model."""

import copy
import math
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import validate_config
from ddb.core.batch import to_image_batch
from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError, return_error_message
from ddb.core.image_scale import Scale, ScaleFactors
from ddb.core.inference_pool import map_with_replicas
from ddb.engine.config import RuntimeConfig
from ddb.engine.runtime import build_runtime
from ddb.inference.frame_prediction import (
    build_note_warner,
    find_sequences,
    predict_array,
    predict_frames,
)
from ddb.inference.image_input import describe_origin
from ddb.inference.precision import Precision, prepare_network, select_precision
from ddb.inference.prediction import (
    Prediction,
    ScenePreview,
    merge_predictions,
)
from ddb.inference.preprocessing import DecodedImage, ImageInput, PreprocessingOptions, Preprocessor
from ddb.inference.scene_reader import SceneReader, is_scene_file
from ddb.inference.tiling import WINDOW, Region, Tile
from ddb.ingestion.decoding.image_decoder import MAX_PIXELS, read_size
from ddb.ingestion.frames.file_types import is_sequence_file
from ddb.ingestion.frames.frame import format_frame_name
from ddb.ingestion.frames.sequences import open_sequence
from ddb.ingestion.image_source import ImageSource
from ddb.ingestion.layouts.file_discovery import list_image_files
from ddb.ingestion.scenes.scene_header import compute_pixel_bytes, read_scene_page
from ddb.models.segmenter import ViewOutput, compute_labels, compute_labels_and_confidence
from ddb.models.serialization import load_model

MAX_PIXELS_IN_FLIGHT = 16_000_000  # in each of decoding, inference and writing
MAX_RESULT_BYTES = 16 * 2**30  # of a scene's prediction in memory


class PredictorOptions(PreprocessingOptions):
    device: str = "auto"
    precision: Precision = "auto"
    window: int = Field(WINDOW, ge=64)
    scale: Scale | None = None  # by default, the training scale
    zooms: ScaleFactors | None = None  # by default, the model's own
    flip: bool = False


class Predictor:
    def __init__(self, model_directory: Path, **options: Any) -> None:
        self.options = validate_config(PredictorOptions, options, "the options")
        runtime = build_runtime(
            validate_config(RuntimeConfig, {"device": self.options.device}, "the device")
        )
        with torch.random.fork_rng(devices=[]):  # building a network samples initial weights
            model = load_model(model_directory.expanduser())
            self.precision = select_precision(self.options.precision, runtime, model.metadata.model)
            self.network = prepare_network(model, runtime, self.precision)
        self.metadata, self.device = model.metadata, runtime.device
        self._default_scale_factors = self.network.scale_factors
        self._apply_options()

    def copy_with_options(self, **changes: Any) -> Self:
        """A predictor with other options of `ddb.load`, on the same device and weights."""
        predictor = copy.copy(self)
        predictor.options = validate_config(
            PredictorOptions, dict(self.options) | changes, "the options"
        )
        predictor.network = copy.copy(self.network)
        predictor._apply_options()
        return predictor

    def _apply_options(self) -> None:
        network = self.network
        network.scale_factors = self.options.zooms or self._default_scale_factors
        network.use_flip = self.options.flip
        self.preprocessor = Preprocessor(
            self.options.scale or self.metadata.scale,
            self.metadata,
            network.scale_factors,
            self.options,
            self.metadata.original_size,
        )

    @property
    def classes(self) -> list[str]:
        """Class names, in the order of the values in a mask."""
        return self.metadata.classes.names

    @overload
    def __call__(
        self, image: Image.Image | np.ndarray | Tensor, *, probabilities: bool = False
    ) -> np.ndarray: ...
    @overload
    def __call__(self, image: str | os.PathLike[str], *, probabilities: bool = False) -> Any: ...
    @overload
    def __call__(
        self, image: Sequence[ImageInput | Tensor], *, probabilities: bool = False
    ) -> Any: ...
    def __call__(self, image: Any, *, probabilities: bool = False) -> Any:
        """The (H, W) uint8 class indices of an image, or its (K, H, W) float32 `probabilities`.

        An image is a file, a PIL image, an (H, W, C) array or a (C, H, W) tensor. A batch of
        arrays or tensors gives one array with a leading B. A list gives a list, and a directory
        a dict by relative name.
        """

        def select_output(prediction: Prediction) -> np.ndarray:
            return prediction.mask if prediction.probabilities is None else prediction.probabilities

        if isinstance(image, list | tuple):
            return [self(item, probabilities=probabilities) for item in image]
        if isinstance(image, str | os.PathLike) and Path(image).is_dir():
            sequences, paths = find_sequences(Path(image), list_image_files(Path(image)))
            predictions = self._predict_files(Path(image), paths, False, probabilities)
            outputs = {name: select_output(prediction) for name, prediction in predictions}
            for sequence in sequences:
                with _warn_of_user_error():
                    outputs[sequence.name] = predict_array(self, sequence, probabilities)
            return outputs
        if isinstance(image, str | os.PathLike) and is_sequence_file(Path(image)):
            return predict_array(self, open_sequence(Path(image)), probabilities)
        if isinstance(image, np.ndarray | Tensor) and image.ndim == 4:
            if not len(image):
                raise UserError(f"the batch has shape {tuple(image.shape)}, and so no images")
            return np.stack([self(item, probabilities=probabilities) for item in image])
        return select_output(self.predict(image, probabilities=probabilities))

    def predict(
        self, image: ImageInput | Tensor, confidence: bool = False, *, probabilities: bool = False
    ) -> Prediction:
        """The prediction for one image."""
        if isinstance(image, np.ndarray | Tensor) and image.ndim == 4:
            raise UserError(
                f"predict takes one image, not a batch of shape {tuple(image.shape)}; "
                "call the model itself: model(batch)"
            )
        if isinstance(image, Tensor):
            image = _convert_to_array(image, max(self.metadata.file_band_count or 0, 4))
        source: ImageInput = image
        if isinstance(image, str | os.PathLike) and is_sequence_file(Path(image)):
            source, *others = open_sequence(Path(image)).frames
            if others:
                raise UserError(
                    f"{image} has {1 + len(others)} frames, and predict takes one image; "
                    "call the model itself: model(path)"
                )
        prediction, notes = self._predict_source(source, confidence, probabilities)
        for note in notes:
            warnings.warn(f"{describe_origin(image)}: {note}", stacklevel=2)
        return prediction

    def _predict_source(
        self, source: ImageInput, confidence: bool, probabilities: bool
    ) -> tuple[Prediction, tuple[str, ...]]:
        """Also returns the notes for the user."""
        if not isinstance(source, str | os.PathLike) or not is_scene_file(Path(source)):
            decoded = self.preprocessor.decode_image(source)
            prediction = self.segment_decoded(decoded, confidence, probabilities=probabilities)
            return prediction, decoded.notes
        scene = SceneReader.from_file(Path(source), self.preprocessor)
        pixel_bytes = 1 + 4 * confidence + 4 * probabilities * len(self.classes)
        if (byte_count := pixel_bytes * math.prod(scene.size)) > MAX_RESULT_BYTES:
            raise UserError(
                f"the result for {source} needs {byte_count / 2**30:,.0f} GiB of memory, and the "
                f"limit is {MAX_RESULT_BYTES // 2**30} GiB; write it to a file with `ddb predict`"
            )
        preview = ScenePreview(scene.size, MAX_PIXELS)

        def iterate_parts() -> Iterator[tuple[Region, Prediction]]:
            for region, part in self.segment_scene(scene, confidence, probabilities=probabilities):
                preview.add_region(region, part.image)
                yield region, part

        prediction = merge_predictions(preview.image, scene.size, iterate_parts())
        return replace(prediction, image_stride=preview.stride), scene.notes

    def predict_folder(
        self,
        folder: str | os.PathLike[str],
        confidence: bool = False,
        *,
        probabilities: bool = False,
    ) -> Iterator[tuple[str, Prediction]]:
        """Yield each image's relative name and prediction. Warn of unreadable images."""
        sequences, paths = find_sequences(Path(folder), list_image_files(Path(folder)))
        yield from self._predict_files(Path(folder), paths, confidence, probabilities)
        for sequence in sequences:
            with _warn_of_user_error():
                add_note = build_note_warner(sequence)
                frames = predict_frames(self, sequence, add_note, confidence, probabilities)
                for number, prediction in frames:
                    yield format_frame_name(sequence.name, number), prediction

    def _predict_files(
        self, directory: Path, paths: list[Path], confidence: bool, probabilities: bool
    ) -> Iterator[tuple[str, Prediction]]:
        @return_error_message
        def predict_file(replica: Predictor, path: Path) -> tuple[Prediction, tuple[str, ...]]:
            return replica._predict_source(path, confidence, probabilities)

        results = map_with_replicas(predict_file, self, paths, compute_max_concurrency(paths))
        for path, result in zip(paths, results, strict=True):
            # Only the caller's thread warns: the `warnings` module is not thread-safe.
            if isinstance(result, str):
                warnings.warn(result, stacklevel=3)
                continue
            prediction, notes = result
            for note in notes:
                warnings.warn(f"{path}: {note}", stacklevel=3)
            yield path.relative_to(directory).as_posix(), prediction

    def segment_decoded(
        self, decoded: DecodedImage, confidence: bool = False, *, probabilities: bool = False
    ) -> Prediction:
        """Windows are resized one by one, to bound memory."""
        parts = (
            (tile.output_region, self._segment_tile(decoded, tile, confidence, probabilities))
            for tile in self.preprocessor.list_tiles(decoded.image, decoded.resize_factor)
        )
        height, width = decoded.image.shape[:2]
        return merge_predictions(decoded.image, (height, width), parts)

    def segment_scene(
        self, scene: SceneReader, confidence: bool = False, *, probabilities: bool = False
    ) -> Iterator[tuple[Region, Prediction]]:
        """Yield the regions that partition `scene`, each with its prediction."""
        for tile, decoded in scene.iterate_windows():
            own_tile = tile._replace(window=np.s_[:, :])
            yield (
                tile.output_region,
                self._segment_tile(decoded, own_tile, confidence, probabilities),
            )

    def _segment_tile(
        self, decoded: DecodedImage, tile: Tile, confidence: bool, probabilities: bool
    ) -> Prediction:
        """The prediction for the output region of `tile`."""
        window, region = decoded.image[tile.window], tile.region_in_window
        size, classes = window.shape[:2], self.metadata.classes
        valid_mask = None if decoded.valid_mask is None else decoded.valid_mask[tile.window][region]
        mask = np.full(window[region].shape[:2], IGNORE_INDEX, np.uint8)
        confidence_map = np.zeros(mask.shape, np.float32) if confidence else None
        shape = (len(classes.names), *mask.shape)
        class_probabilities = np.zeros(shape, np.float32) if probabilities else None

        def copy_valid(output: np.ndarray, batch: Tensor) -> None:
            values = batch[0].cpu().numpy()[..., *region]
            np.copyto(output, values, "unsafe", True if valid_mask is None else valid_mask)

        if valid_mask is None or valid_mask.any():
            resized = self.preprocessor.resize_tile(
                decoded.image, tile, decoded.valid_mask, decoded.resize_factor
            )
            views = self.network.forward_views(to_image_batch(resized, self.device))
            if confidence_map is None:
                labels = compute_labels(views, size)
            else:
                labels, window_confidence = compute_labels_and_confidence(views, size)
                copy_valid(confidence_map, window_confidence)
            copy_valid(mask, labels)
            if class_probabilities is not None:
                copy_valid(class_probabilities, _compute_probabilities(views, labels))
        return Prediction(window[region], mask, confidence_map, classes, class_probabilities)


@contextmanager
def _warn_of_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        warnings.warn(str(error), stacklevel=4)


def _convert_to_array(image: Tensor, max_channels: int) -> np.ndarray:
    """(C, H, W) on any device to (H, W, C). An (H, W) tensor keeps its shape."""
    has_excess_channels = image.ndim == 3 and len(image) > max_channels
    if image.ndim not in (2, 3) or has_excess_channels or not image.numel():
        raise UserError(
            f"the tensor has shape {tuple(image.shape)}; expected (C, H, W) or (B, C, H, W) "
            f"with 1 to {max_channels} channels"
        )
    array = (image.float() if image.is_floating_point() else image).numpy(force=True)
    return array.transpose(1, 2, 0) if array.ndim == 3 else array


def _compute_probabilities(views: Sequence[ViewOutput], labels: Tensor) -> Tensor:
    """(B, K, H, W) float32: the softmax whose argmax is the (B, H, W) `labels` of `views`."""
    logits = reduce(torch.maximum, (view.resize_logits(labels.shape[1:]) for view in views))
    probabilities, indices = logits.float().softmax(1), labels[:, None].long()
    maximum, argmax = probabilities.max(1, keepdim=True)
    # Rounding can tie two classes whose logits differ.
    maximum = torch.where(argmax == indices, maximum, maximum.nextafter(torch.ones_like(maximum)))
    return probabilities.scatter_(1, indices, maximum)


def compute_max_concurrency(sources: Collection[ImageSource]) -> int:
    """How many of these images may be processed concurrently, within MAX_PIXELS_IN_FLIGHT."""
    max_pixel_count = 1
    for source in sources:
        with suppress(UserError):  # reported when it is read
            if page := read_scene_page(source) if isinstance(source, Path) else None:
                # In pixels of 8-bit RGB.
                pixel_count = math.prod(page.size) * max(compute_pixel_bytes(page), 3) // 3
            else:
                pixel_count = math.prod(read_size(source))
            max_pixel_count = max(max_pixel_count, pixel_count)
    return min(len(sources), MAX_PIXELS_IN_FLIGHT // max_pixel_count)
