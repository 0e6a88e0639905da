"""The warm-up model's pseudo-labels for the target, and the initial class centroids."""

from pathlib import Path

from ddb.core.console import track_progress
from ddb.core.model_names import WARM_LABELS, WARM_UP, split_model_name
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.engine.config import TrainConfig
from ddb.engine.data_loader import build_data_loader
from ddb.evaluation.records import StageRecord
from ddb.methods.diga.config import CentroidConfig
from ddb.methods.diga.crdomix import SecondView
from ddb.methods.diga.warm_labels import (
    CENTROIDS_NAME,
    compute_source_centroids,
    predict_image_labels,
)
from ddb.methods.diga.warm_up import WarmUpSampler
from ddb.methods.prototypes import Prototypes, average_class_means, save_prototypes
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_model
from ddb.stages.diga.shared import load_shared_inputs
from ddb.stages.prototypes import log_prototype_support
from ddb.tracking.run import start_run
from ddb.training.context import (
    TrainingContext,
    build_labeled_sampler,
    build_target_sampler,
    build_training_context,
)
from ddb.training.train_model import (
    write_target_labels,
)
from ddb.transforms.photometric import PhotometricConfig

MAX_SOURCE_CROPS = 3000  # the authors' running mean stops at this count


def generate_warm_labels(config: StageConfig, paths: ProjectPaths) -> None:
    shared = load_shared_inputs(config, paths)
    centroid_config = config.read("diga.centroids", CentroidConfig)
    augmentation = config.read("diga.warm_up.augment", PhotometricConfig)
    train = TrainConfig(steps=1, seed=config.read("train.seed", int))
    uses_source = centroid_config.images in ("source", "crdomix")
    context = build_training_context(config, paths, WARM_LABELS, train, batched=uses_source)
    runtime, process_group = context.runtime, context.process_group
    network = runtime.prepare_for_inference(load_model(paths.outputs / WARM_UP).network)
    centroids = write_pseudo_labels(context, network, context.output_directory, centroid_config)
    if uses_source:
        view, source = SecondView(shared.config, augmentation), build_labeled_sampler(context)
        steps = range(-(-min(len(source.split), MAX_SOURCE_CROPS) // train.batch_size))
        sampler = WarmUpSampler(source, None, view)
        loader = build_data_loader(sampler, context.seed, steps, train.batch_size, runtime)
        translator = shared.translator and runtime.move_to_device(shared.translator)
        on_device = map(runtime.upload_tensors, track_progress(loader, "centroids", len(steps)))
        centroids = compute_source_centroids(
            network, on_device, view, translator, centroid_config, process_group
        )
    if not process_group.is_main_process:
        return
    stage = split_model_name(WARM_LABELS)[0]
    inputs = [WARM_UP, *context.catalog.list_record_names("targets")]
    with start_run(paths, WARM_LABELS, stage, config.used_values, inputs) as run:
        save_prototypes(centroids, context.output_directory / CENTROIDS_NAME)
        log_prototype_support(run, WARM_UP, context.catalog.classes, centroids)
        run.log_file(context.output_directory / CENTROIDS_NAME)
    StageRecord(run=run.key).save(paths, WARM_LABELS)


def write_pseudo_labels(
    context: TrainingContext, network: Segmenter, directory: Path, config: CentroidConfig
) -> Prototypes:
    """Returns the class centroids of the same pass over the target."""
    split = build_target_sampler(context).split
    results = write_target_labels(
        context,
        len(split),
        lambda i: predict_image_labels(
            network, split[i], config.min_cells, split.get_valid_mask(i)
        ),
        directory,
    )
    return average_class_means(result.means for result in results)
