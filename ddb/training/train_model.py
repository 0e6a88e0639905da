"""Build a stage's segmentation model, train it, then save and evaluate it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ddb.core.batch import to_float_images
from ddb.core.console import track_progress
from ddb.core.distributed import SINGLE_PROCESS
from ddb.core.model_names import PRETRAINED
from ddb.data.catalog import compute_dataset_digest
from ddb.data.pseudo_label_store import HasPseudoLabels, write_pseudo_labels
from ddb.data.unpadded_sampler import UnpaddedCropSampler
from ddb.engine.data_loader import Sampler, build_data_loader
from ddb.engine.runtime import set_cudnn_benchmark
from ddb.engine.trainer import TrainingMethod
from ddb.models.config import ModelConfig
from ddb.models.initial_model import find_initial_metadata, load_initial_weights
from ddb.models.pretrained import load_encoder
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import (
    METADATA_NAME,
    ModelBundle,
    ModelMetadata,
    load_weights,
    save_model,
)
from ddb.models.weight_init import SkipRandomInit
from ddb.tracking.training_logging import TrainingLogger
from ddb.training.context import TrainingContext, build_target_sampler
from ddb.training.encoding_cache import cache_encodings
from ddb.training.evaluate_model import evaluate_on_targets
from ddb.training.input_normalization import resolve_normalization
from ddb.training.resumable_run import Segment, run_training

STATISTICS_CROP_COUNT = 128


def build_model(
    context: TrainingContext,
    initial_weights: str = PRETRAINED,
    model_config: ModelConfig | None = None,
) -> ModelBundle:
    """`initial_weights` is a directory below outputs/.

    It holds the encoder of `model_config` if that is given. Otherwise the network is that of
    the section `model`, and it holds that network's encoder or a trained model.
    """
    encoder, outputs = initial_weights if model_config else PRETRAINED, context.paths.outputs
    model_config = model_config or context.config.read("model", ModelConfig)
    manifest = context.catalog.get_inference_manifest(context.paths)
    metadata = ModelMetadata(
        model=model_config.fit_to_crop(context.sampling.crop_size),
        classes=context.catalog.classes,
        normalisation=resolve_normalization(context.paths, outputs / encoder),
        scale=manifest.scale,
        original_size=manifest.original_size,
        target_intensities=context.catalog.collect_target_intensities(context.paths),
        **manifest.dump_intensity(),
    )
    network = metadata.build_network()
    network.frozen_statistics = context.train.should_freeze_statistics(metadata.model.pretrained)
    model = ModelBundle(network, metadata)
    if initial_weights != encoder:
        load_weights(network, outputs / initial_weights)
    elif find_initial_metadata(outputs / encoder):
        load_initial_weights(model, outputs / encoder)
    else:
        load_encoder(network, metadata.model, outputs / encoder)
    return model


def train_model(
    context: TrainingContext,
    model: ModelBundle,
    method: TrainingMethod,
    data: Sampler | Sequence[Segment],
    inputs: Sequence[str],
    target_statistics: bool = False,
    learning_rate_keys: str = "",
) -> None:
    """`run_training`, after which `model` is saved and evaluated."""
    with run_training(context, method, data, inputs, learning_rate_keys) as log:
        if target_statistics:
            estimate_target_statistics(context, model)
        save_and_evaluate_model(context, model, log)


def estimate_target_statistics(context: TrainingContext, model: ModelBundle) -> None:
    """Replace unfrozen batch-norm statistics by the target's. All processes see the same crops."""
    runtime = replace(context.runtime, process_group=SINGLE_PROCESS, worker_count=0)
    batch_size = context.train.micro_batch_size
    network = runtime.move_to_device(_copy_network(model)).eval().requires_grad_(False)
    for layer in network.list_unfrozen_batch_norms():
        layer.train().reset_running_stats()
        layer.momentum = None  # a cumulative mean
    steps = range(-(-STATISTICS_CROP_COUNT // batch_size))
    sampler = UnpaddedCropSampler(build_target_sampler(context).split, context.sampling)
    for crops in build_data_loader(sampler, context.seed, steps, batch_size, runtime):
        network(to_float_images(runtime.upload_tensors(crops).images))
    model.network.load_state_dict(network.state_dict())


def save_and_evaluate_model(
    context: TrainingContext, model: ModelBundle, log: TrainingLogger | None
) -> None:
    """Target labels are opened only after the weights are saved."""
    if log:
        model.network.eval()
        save_model(model, context.output_directory)
        log.run.log_file(context.output_directory / METADATA_NAME)

    set_cudnn_benchmark(False)
    network = cache_encodings(copy_for_inference(context, model), context.paths.root)
    classes, targets = context.catalog.classes, context.open_datasets("targets")
    scores = evaluate_on_targets(context.name, network, classes, targets, context.process_group)
    if log:
        log.log_evaluation(scores)
        for target in targets:
            log.log_predictions(network, target)
        log.build_record(scores=scores, scored_on=compute_dataset_digest(targets)).save(
            context.paths, context.name
        )


def copy_for_inference(context: TrainingContext, model: ModelBundle) -> Segmenter:
    """The network with its current weights, as it will predict once saved and loaded."""
    return context.runtime.prepare_for_inference(_copy_network(model))


def _copy_network(model: ModelBundle) -> Segmenter:
    with SkipRandomInit():
        network = model.metadata.build_network()
    network.load_state_dict(model.network.state_dict())
    network.frozen_statistics = model.network.frozen_statistics
    return network


def write_target_labels[Labels: HasPseudoLabels](
    context: TrainingContext, image_count: int, predict: Callable[[int], Labels], directory: Path
) -> Iterator[Labels]:
    """Yield `predict(index)` for each target image, while its labels are written to `directory`."""
    process_group = context.process_group
    set_cudnn_benchmark(False)
    results = process_group.map_ordered(predict, range(image_count))
    yield from track_progress(
        write_pseudo_labels(results, directory) if process_group.is_main_process else results,
        "labels",
        image_count,
    )
    process_group.barrier()  # Wait until the main process has closed the shard files.
