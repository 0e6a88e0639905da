"""Measure what outputs/edge keeps of outputs/final. New target labels rerun only this stage."""

import json
from collections.abc import Iterator

import numpy as np

from ddb.config.registry import EDGE_METRICS_FILE
from ddb.core.batch import to_image_batch
from ddb.core.classes import IGNORE_INDEX
from ddb.core.console import log_info, print_table, track_progress
from ddb.core.image_scale import compute_scaled_size
from ddb.core.model_names import EDGE, EDGE_SCORES, FINAL
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.core.subsampling import select_evenly_spaced
from ddb.data.catalog import read_catalog
from ddb.data.prepared_dataset import PreparedDataset, SplitName
from ddb.engine.config import RuntimeConfig
from ddb.evaluation.evaluator import evaluate_network
from ddb.evaluation.metrics import compute_mean_miou
from ddb.evaluation.records import StageRecord
from ddb.ingestion.decoding.image_conversion import resize_image
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_model
from ddb.tracking.run import start_run
from ddb.tracking.training_logging import log_scores
from ddb.training.device import select_runtime
from ddb.training.evaluate_model import evaluate_on_targets, load_network

MAX_AGREEMENT_IMAGES = 24  # per target
Samples = Iterator[tuple[np.ndarray, np.ndarray]]  # (H, W, C) images, with masks of any size


def score_edge_model(config: StageConfig, paths: ProjectPaths) -> None:
    scale_factor = config.read("edge.scale_factor", float)
    runtime, catalog = select_runtime(config.read("runtime", RuntimeConfig)), read_catalog(paths)
    final, edge = (load_network(paths, name, runtime) for name in (FINAL, EDGE))
    classes, targets = catalog.classes, catalog.open_datasets(paths, "targets")
    final_scores = evaluate_on_targets(FINAL, final, classes, targets)
    edge_scores, agreement = {}, {}
    for target in targets:
        if target.name in final_scores:
            samples = _resize_images(_iterate_ground_truth(target), scale_factor)
            edge_scores[target.name] = evaluate_network(
                edge, classes, target.manifest.classes, samples
            )
        samples = _resize_images(_iterate_predictions(final, target), scale_factor)
        agreement[target.name] = evaluate_network(edge, classes, classes, samples)

    values = {
        "final_miou": compute_mean_miou(final_scores),
        "edge_miou": compute_mean_miou(edge_scores),
        "agreement_miou": compute_mean_miou(agreement),
        **{f"{name}_parameters": _count_parameters(paths, name) for name in (FINAL, EDGE)},
    }
    metrics = {key: round(value, 2) for key, value in values.items() if value is not None}
    with start_run(paths, EDGE_SCORES, EDGE_SCORES, config.used_values) as run:
        log_scores(run, edge_scores, step=0)
        run.log_metrics(metrics)
    rows: list[list[object]] = [
        [name, f"{metrics[f'{name}_parameters']:,}", metrics.get(f"{name}_miou"), shared_miou]
        for name, shared_miou in ((FINAL, ""), (EDGE, metrics.get("agreement_miou")))
    ]
    print_table("The edge model", ["model", "parameters", "mIoU", "mIoU against final"], rows)
    contents = {
        paths.reports / EDGE_METRICS_FILE: json.dumps(metrics, indent=1),
        **{
            paths.outputs / EDGE_SCORES / name: StageRecord(
                run=run.key, scores=scores
            ).model_dump_json()
            for name, scores in (("labels.json", edge_scores), ("agreement.json", agreement))
        },
    }
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", "utf-8")


def _count_parameters(paths: ProjectPaths, name: str) -> int:
    return sum(tensor.numel() for tensor in load_model(paths.outputs / name).network.parameters())


def _iterate_ground_truth(target: PreparedDataset) -> Samples:
    images, masks = target.open_images("val"), target.open_masks("val")
    return ((images[index], masks[index]) for index in target.list_labeled_indices("val"))


def _iterate_predictions(network: Segmenter, target: PreparedDataset) -> Samples:
    split: SplitName = "val" if target.manifest.names["val"] else "train"
    if split == "train":
        log_info(f"{target.name} has no val images; agreement on its train images is optimistic.")
    images, valid_masks = target.open_images(split), target.open_valid_masks(split)
    indices = select_evenly_spaced(len(images), MAX_AGREEMENT_IMAGES)
    for index in track_progress(indices, f"agreement on {target.name}", len(indices)):
        labels = network.predict(to_image_batch(images[index], network.device))[0].cpu().numpy()
        if (valid_mask := valid_masks[index]) is not None:
            labels[~valid_mask] = IGNORE_INDEX
        yield images[index], labels


def _resize_images(samples: Samples, scale_factor: float) -> Samples:
    for image, mask in samples:
        size = compute_scaled_size(image.shape[0], image.shape[1], scale_factor)
        yield resize_image(image, size), mask  # as `ddb predict` does
