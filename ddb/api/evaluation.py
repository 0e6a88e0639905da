"""`ddb.evaluate_model`: score a model's masks against a labeled dataset."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ddb.core.base_config import validate_config
from ddb.core.classes import ClassConfig, Classes, validate_class_names
from ddb.core.errors import UserError
from ddb.core.text import make_printable
from ddb.evaluation.evaluator import score_predictions
from ddb.evaluation.metrics import Scores
from ddb.inference.labeled_prediction import predict_pairs
from ddb.inference.predictor import Predictor
from ddb.ingestion.config import TargetConfig
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.dataset_view import DatasetView
from ddb.ingestion.decoding.image_conversion import resize_mask
from ddb.ingestion.diagnostics import DatasetDiagnostics, raise_for_problems
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.sample_reader import SampleReader


class EvaluationResult(Scores):
    """`miou` is the mean of `iou` over the scored classes that are not in `without`."""

    without: list[str]
    split: Literal["train", "val"]  # "train" if the dataset has no val split
    notes: dict[str, list[str]]  # repair or omission -> files

    @property
    def mean_dice(self) -> float | None:
        return self.compute_mean_dice_without(self.without)


def evaluate_model(
    model: Predictor | str | os.PathLike[str],
    dataset: DatasetView | str | os.PathLike[str],
    *,
    without: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    short: int | None = None,
    resize: float | None = None,
    zooms: Sequence[float] | None = None,
    flip: bool | None = None,
    window: int | None = None,
    intensity_range: tuple[float, float] | None = None,
    bands: str | Sequence[int | str] | None = None,
    target: str | None = None,
    mask_scale: float = 1,
    layout: str = "auto",
    subset: str | None = None,
    mask_suffix: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> EvaluationResult:
    """Score `model` on the val split of `dataset`, or on all of a dataset that has none.

    The options are those of `ddb evaluate`. Where one is None, a loaded model keeps the value
    that `ddb.load` was given; the model itself is never modified. Scores are in percent.
    """
    values = {
        "path": os.path.expanduser(dataset.path if isinstance(dataset, DatasetView) else dataset),
        "layout": layout,
        "subset": subset,
        "mask_suffix": mask_suffix,
        "val_scale": None if short is None else {"short": short},
        "val_mask_scale": mask_scale,
    }
    config = validate_config(TargetConfig, values, "the options")
    if short and resize:
        raise UserError("the options short and resize both set the input's size; give only one")
    index = _list_dataset(dataset, config)
    split: Literal["train", "val"] = "val" if index.splits["val"] else "train"
    entries = index.list_labeled(split)
    if not entries or not index.table:
        raise UserError(f"{config.path} has no masks to score against ({index.format_summary()})")

    if not isinstance(model, Predictor):
        model = Predictor(Path(model), device=device, precision=precision)
    elif device not in ("auto", model.device.type, str(model.device)):
        raise UserError(f"device = {device!r}, but model is on {model.device}; pass it to ddb.load")
    elif precision not in ("auto", model.precision):
        raise UserError(
            f"precision = {precision!r}, but model runs in {model.precision}; pass it to ddb.load"
        )
    options = {
        "zooms": zooms,
        "flip": flip,
        "window": window,
        "intensity_range": intensity_range,
        "bands": bands,
        "target": target,
    }
    changes: dict[str, object] = {key: value for key, value in options.items() if value is not None}
    if short is not None or resize is not None:
        changes |= {"scale": config.val_scale, "resize": resize}
    predictor = model.copy_with_options(**changes)

    model_classes = predictor.metadata.classes
    dataset_classes = _rename_classes(index.table.classes, rename or {})
    without = [without] if isinstance(without, str) else list(without)
    validate_class_names(
        "the option without", without, model_classes.merge_classes([dataset_classes]).names
    )
    diagnostics = DatasetDiagnostics(index)
    pairs = predict_pairs(predictor, SampleReader.from_index(index), entries, diagnostics)
    if (factor := config.val_mask_scale) < 1:
        pairs = ((_shrink_mask(mask, factor), _shrink_mask(label, factor)) for mask, label in pairs)
    scores = score_predictions(model_classes, dataset_classes, pairs)
    raise_for_problems(diagnostics.finalize_problems(), config.path)
    notes = {**diagnostics.notes, **index.unpaired}
    return EvaluationResult(
        **scores.model_dump() | {"miou": scores.compute_miou_without(without)},
        without=without,
        split=split,
        notes={
            make_printable(note): [make_printable(file) for file in notes[note]] for note in notes
        },
    )


def _list_dataset(dataset: object, config: TargetConfig) -> DatasetIndex:
    if not isinstance(dataset, DatasetView):
        index = scan_dataset(config, estimate_range=False)
        raise_for_problems(index.problems, config.path)
        return index
    if config.layout != "auto" or config.subset or config.mask_suffix:
        raise UserError(
            "dataset is already open; pass layout, subset and mask_suffix to ddb.load_dataset"
        )
    return dataset.dataset_index


def _rename_classes(classes: Classes, rename: Mapping[str, str]) -> Classes:
    """The same indices under other names, of which some may now be equal."""
    table = Classes(
        rename=validate_config(
            ClassConfig, {"rename": rename}, "the option rename (OLD=NEW)"
        ).rename
    )
    validate_class_names("the option rename", list(rename), classes.names)
    return classes.model_copy(
        update={"names": [table.apply_rename(name) for name in classes.names]}
    )


def _shrink_mask(mask: np.ndarray, factor: float) -> np.ndarray:
    return resize_mask(mask, (math.ceil(mask.shape[0] * factor), math.ceil(mask.shape[1] * factor)))
