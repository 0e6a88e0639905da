"""Compute one teacher's class prototypes, in one pass over the target images."""

import torch
from safetensors.torch import save
from torch import Tensor

from ddb.core.classes import Classes
from ddb.core.console import log_info, track_progress
from ddb.core.filesystem import write_atomically
from ddb.core.inference_pool import compute_stage_concurrency
from ddb.core.model_names import TARGET_FEATURES
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.data.feature_store import EncodedCrops
from ddb.data.prepared_dataset import UnlabeledSplit
from ddb.engine.config import RuntimeConfig
from ddb.engine.launcher import join_process_group
from ddb.engine.runtime import disable_malloc_trim
from ddb.evaluation.records import StageRecord
from ddb.methods.input_space import select_input_space
from ddb.methods.prototypes import (
    PrototypeConfig,
    Prototypes,
    compute_prototypes,
    get_prototypes_path,
    save_prototypes,
)
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.models.serialization import load_model
from ddb.tracking.run import RunLogger, start_run
from ddb.training.device import select_runtime


def write_prototypes(
    config: StageConfig, paths: ProjectPaths, round_name: str, teacher_path: str
) -> None:
    disable_malloc_trim()
    min_pixels = config.read("prototypes", PrototypeConfig).min_pixels
    runtime_config = config.read("runtime", RuntimeConfig)
    uses_features = config.read("features.enabled", bool)
    teacher = f"{round_name}/{teacher_path}"
    name, output_path = f"{teacher}_prototypes", get_prototypes_path(paths.outputs / teacher)
    if not config.read("ckd.adaptive", bool):
        write_atomically(output_path, save({}))  # DVC expects the file
        StageRecord().save(paths, name)
        return
    process_group = join_process_group(runtime_config)
    runtime, catalog = select_runtime(runtime_config, 0, process_group), read_catalog(paths)
    network = runtime.prepare_for_inference(load_model(paths.outputs / teacher).network)
    samples: EncodedCrops | UnlabeledSplit
    if uses_features:
        network, samples = (
            DecoderOnlySegmenter(network),
            EncodedCrops(paths.outputs / TARGET_FEATURES),
        )
    else:
        samples = UnlabeledSplit(catalog.open_datasets(paths, "targets"))
    indices, space = process_group.select_shard(range(len(samples))), select_input_space(network)

    def load_batch(index: int) -> tuple[Tensor, Tensor | None]:
        inputs = space.load_inputs(torch.tensor(samples[index], device=runtime.device)[None])
        if (valid_mask := samples.get_valid_mask(index)) is None:
            return inputs, None
        return inputs, torch.tensor(valid_mask, device=runtime.device)[None]

    batches = map(load_batch, track_progress(indices, name, len(indices)))
    images = (samples[index] for index in indices)
    worker_count = 1 if uses_features else compute_stage_concurrency(runtime.device, images)
    prototypes = compute_prototypes(network, batches, min_pixels, process_group, worker_count)
    if not process_group.is_main_process:
        return
    inputs = [teacher, *catalog.list_record_names("targets")]
    with start_run(paths, name, "prototypes", config.used_values, inputs, round_name) as run:
        save_prototypes(prototypes, output_path)
        log_prototype_support(run, teacher, catalog.classes, prototypes)
        run.log_file(output_path)
    StageRecord(run=run.key).save(paths, name)


def log_prototype_support(
    run: RunLogger, model: str, classes: Classes, prototypes: Prototypes
) -> None:
    image_counts = dict(zip(classes.names, prototypes.support.tolist(), strict=True))
    run.log_class_metrics("prototype_images", list(image_counts), image_counts.values())
    if missing := [name for name, count in image_counts.items() if not count]:
        log_info(f"{model} predicts no {', '.join(missing)}, so these have no prototype.")
