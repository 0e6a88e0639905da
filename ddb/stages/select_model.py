"""Select the final model on the targets' train images. No score on target labels is read."""

import shutil
from collections.abc import Sequence
from functools import partial

from ddb.config.registry import list_candidates
from ddb.core.batch import to_image_batch
from ddb.core.console import log_info, track_progress
from ddb.core.filesystem import write_atomically
from ddb.core.inference_pool import compute_stage_concurrency, map_with_replicas
from ddb.core.model_names import FINAL
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.core.stage_configs import FinalConfig
from ddb.data.catalog import read_catalog
from ddb.data.prepared_dataset import LabeledSplit, UnlabeledSplit
from ddb.data.samplers import SamplingConfig
from ddb.engine.config import RuntimeConfig
from ddb.engine.runtime import Runtime, disable_malloc_trim
from ddb.evaluation.accuracy_estimate import (
    compute_target_statistics,
    estimate_accuracy,
    fit_class_temperatures,
)
from ddb.evaluation.model_selection import (
    PredictionStatistics,
    SelectionResult,
    average_prediction_statistics,
    compute_prediction_statistics,
    predict_native_probabilities,
    select_by_estimate,
    select_by_infomax,
)
from ddb.evaluation.records import has_run
from ddb.evaluation.selection_crops import (
    predict_crop_logits,
    sample_source_crops,
    sample_target_crops,
)
from ddb.models.segmenter import Segmenter
from ddb.training.device import select_runtime
from ddb.training.evaluate_model import load_network

MAX_IMAGES = 64


def select_final_model(config: StageConfig, paths: ProjectPaths) -> None:
    candidates = list_candidates(config.read("rounds", dict), partial(has_run, paths))
    final_config, sampling = (
        config.read("final", FinalConfig),
        config.read("sampling", SamplingConfig),
    )
    is_generalization = read_is_generalization(config)
    compares = final_config.compares_candidates(is_generalization) and len(candidates) > 1
    uses_crops = final_config.holdout_share > 0 or final_config.choose == "estimate"
    selection = SelectionResult(model=candidates[-1])
    if compares or (read_catalog(paths).holdout and not is_generalization):
        disable_malloc_trim()
        runtime = select_runtime(config.read("runtime", RuntimeConfig))
        measured = (
            _compare_on_crops(paths, candidates, runtime, sampling)
            if uses_crops
            else _compare_on_images(paths, candidates, runtime)
        )
        if not compares:
            selection = selection.model_copy(update={"estimates": measured.estimates})
        elif final_config.choose == "estimate" and measured.estimates:
            selection = select_by_estimate(measured)
        else:
            selection = measured
    source, destination = paths.outputs / selection.model, paths.outputs / FINAL
    log_info(f"{destination} is a copy of {source}.")
    # Files of an earlier run may be hard links into DVC's cache, so none is overwritten.
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    write_atomically(paths.selection, selection.model_dump_json(indent=1).encode())


def read_is_generalization(config: StageConfig) -> bool:
    """Whether the project only runs DiGA's generalisation mode, which may read no target image."""
    is_enabled, mode = config.read("diga.enabled", bool), config.read("diga.mode", str)
    return not config.read("rounds", dict) and is_enabled and mode == "generalisation"


def _compare_on_images(
    paths: ProjectPaths, models: Sequence[str], runtime: Runtime
) -> SelectionResult:
    split = UnlabeledSplit(read_catalog(paths).open_datasets(paths, "targets"), MAX_IMAGES)
    indices = range(len(split))
    worker_count = compute_stage_concurrency(runtime.device, (split[index] for index in indices))

    def compute_image_statistics(network: Segmenter, index: int) -> PredictionStatistics:
        image = to_image_batch(split[index], runtime.device)
        return compute_prediction_statistics(
            predict_native_probabilities(network, image, split.get_valid_mask(index))
        )

    def compute_statistics(model: str) -> PredictionStatistics:
        network = load_network(paths, model, runtime)
        return average_prediction_statistics(
            list(map_with_replicas(compute_image_statistics, network, indices, worker_count))
        )

    progress = track_progress(models, "comparing models", len(models))
    return select_by_infomax({model: compute_statistics(model) for model in progress}, len(split))


def _compare_on_crops(
    paths: ProjectPaths, models: Sequence[str], runtime: Runtime, sampling: SamplingConfig
) -> SelectionResult:
    """InfoMax and, if source images are held out, the estimates. All models get the same crops."""
    catalog = read_catalog(paths)
    sources = catalog.open_datasets(paths, "sources")
    target_split = UnlabeledSplit(catalog.open_datasets(paths, "targets"))
    target_crops = sample_target_crops(target_split, sampling)
    holdout = LabeledSplit(sources, catalog.classes, holdout=True)
    source_crops, labels = sample_source_crops(holdout, sampling)
    prediction_statistics, target_statistics = {}, {}
    for model in track_progress(models, "comparing models", len(models)):
        network = load_network(paths, model, runtime)
        target_logits = predict_crop_logits(network, target_crops)
        prediction_statistics[model] = compute_prediction_statistics(target_logits.softmax(0))
        if len(labels):
            temperatures = fit_class_temperatures(
                predict_crop_logits(network, source_crops), labels
            )
            target_statistics[model] = compute_target_statistics(target_logits, temperatures)
    selection = select_by_infomax(prediction_statistics, min(len(target_crops), len(target_split)))
    if not target_statistics:
        return selection
    pixel_counts = LabeledSplit(sources, catalog.classes).pixel_counts.sum(0)
    source_fractions = (pixel_counts / pixel_counts.sum()).tolist()
    estimates = estimate_accuracy(target_statistics, source_fractions, catalog.classes)
    return selection.model_copy(update={"estimates": estimates})
