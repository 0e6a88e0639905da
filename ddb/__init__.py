"""Unsupervised domain adaptation of semantic segmentation."""

import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ddb.core.errors import UserError
from ddb.inference.tiling import WINDOW

# ONNX Runtime reads this at its import. By default, it stores a device ID and uploads events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from ddb.api.dataset_check import DatasetReport, check_dataset
    from ddb.api.evaluation import EvaluationResult, evaluate_model
    from ddb.api.training import train_model
    from ddb.inference.prediction import Prediction
    from ddb.inference.predictor import Predictor
    from ddb.inference.preprocessing import Preprocessor
    from ddb.ingestion.dataset_view import load_dataset
else:

    def __getattr__(name: str) -> object:
        """Import on first use, because torch takes seconds."""
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{_LAZY_EXPORTS[name]}:{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "DatasetReport",
    "EvaluationResult",
    "Prediction",
    "Predictor",
    "UserError",
    "check_dataset",
    "evaluate_model",
    "load",
    "load_dataset",
    "load_preprocessor",
    "train_model",
]
_LAZY_EXPORTS = {
    "DatasetReport": "ddb.api.dataset_check",
    "check_dataset": "ddb.api.dataset_check",
    "EvaluationResult": "ddb.api.evaluation",
    "evaluate_model": "ddb.api.evaluation",
    "load_dataset": "ddb.ingestion.dataset_view",
    "train_model": "ddb.api.training",
    "Prediction": "ddb.inference.prediction",
    "Predictor": "ddb.inference.predictor",
}

# Models that 4fcea71 registered in MLflow import this name on every prediction.
sys.modules["ddb.errors"] = sys.modules[UserError.__module__]


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    *,
    resize: float | None = None,
    zooms: Sequence[float] | None = None,
    flip: bool = False,
    window: int = WINDOW,
    intensity_range: tuple[float, float] | None = None,
    bands: str | Sequence[int | str] | None = None,
    target: str | None = None,
    precision: str = "auto",
) -> "Predictor":
    """Open a model directory. Call the result on an image to get its mask.

    Images are resized to the training scale, or by the factor `resize`. `zooms` and `flip` add
    views of each image. Above `window`² pixels at that scale, it is predicted in sliding windows.
    `intensity_range` is the (black, white) of images that are not 8-bit; by default, the model's.
    `bands` lists the input's band, by number or name, for each of the model's channels.
    `target` names the target whose bands and ranges apply, if those of the model's targets differ.
    `precision` is auto, int8, bf16, fp16 or fp32; the result's `precision` is the one in use.
    """
    from ddb.inference.predictor import Predictor

    return Predictor(
        Path(model),
        device=device,
        precision=precision,
        resize=resize,
        zooms=zooms,
        flip=flip,
        window=window,
        intensity_range=intensity_range,
        bands=bands,
        target=target,
    )


def load_preprocessor(
    metadata: Mapping[str, str],
    *,
    resize: float | None = None,
    window: int = WINDOW,
    intensity_range: tuple[float, float] | None = None,
    bands: str | Sequence[int | str] | None = None,
    target: str | None = None,
) -> "Preprocessor":
    """The preprocessing of `load`, from the `metadata` of an ONNX export and without torch."""
    from ddb.inference.preprocessing import Preprocessor

    return Preprocessor.from_onnx_metadata(
        metadata,
        resize=resize,
        window=window,
        intensity_range=intensity_range,
        bands=bands,
        target=target,
    )
