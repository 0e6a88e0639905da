"""Evaluate a model on the prepared targets."""

from collections.abc import Sequence

from ddb.core.classes import Classes
from ddb.core.console import format_cell, log_info, track_progress
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.inference_pool import compute_stage_concurrency
from ddb.core.model_names import FINAL
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import Catalog, compute_dataset_digest
from ddb.data.prepared_dataset import PreparedDataset
from ddb.engine.runtime import Runtime
from ddb.evaluation.evaluator import evaluate_network
from ddb.evaluation.metrics import Scores
from ddb.evaluation.records import StageRecord, read_record
from ddb.models.ensemble import Ensemble
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_model
from ddb.training.encoding_cache import cache_encodings


def load_network(paths: ProjectPaths, name: str, runtime: Runtime) -> Segmenter:
    """Load the model `name` below outputs/, prepared for inference."""
    network = runtime.prepare_for_inference(load_model(paths.outputs / name).network)
    return cache_encodings(network, paths.root)


def evaluate_on_targets(
    name: str,
    network: Segmenter | Ensemble,
    classes: Classes,
    targets: list[PreparedDataset],
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, Scores]:
    """The scores by target, for those that have labeled val images."""
    scores = {}
    for target in targets:
        if labeled := target.list_labeled_indices("val"):
            indices, target_classes = process_group.select_shard(labeled), target.manifest.classes
            images, masks = target.open_images("val"), target.open_masks("val")
            progress = track_progress(indices, f"score on {target.name}", len(indices))
            samples = ((images[index], masks[index]) for index in progress)
            worker_count = compute_stage_concurrency(network.device, (images[i] for i in labeled))
            scores[target.name] = evaluate_network(
                network, classes, target_classes, samples, process_group, worker_count
            )
            log_info(f"{name}: {format_cell(scores[target.name].miou)} mIoU on {target.name}")
    return scores


def get_current_scores(
    paths: ProjectPaths, models: Sequence[str], catalog: Catalog, runtime: Runtime
) -> dict[str, Scores]:
    """The scores by target of one saved model, or of several as an ensemble."""
    record = StageRecord() if models[0] == FINAL else read_record(paths, models[0])
    targets = catalog.open_datasets(paths, "targets")
    # New target labels retrain nothing, so a model's recorded scores may be out of date.
    if len(models) == 1 and record.scored_on == compute_dataset_digest(targets):
        return record.scores
    networks = [load_network(paths, model, runtime) for model in models]
    network = networks[0] if len(networks) == 1 else Ensemble(networks)
    return evaluate_on_targets(" + ".join(models), network, catalog.classes, targets)
