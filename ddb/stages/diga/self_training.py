"""DiGA's self-training: one run, in which the student relabels the target halfway."""

from pathlib import Path

from ddb.core.model_names import SELF_TRAINING, WARM_LABELS, WARM_UP
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.pseudo_label_store import read_pseudo_labels
from ddb.engine.config import TrainConfig
from ddb.methods.diga.config import CentroidConfig, SelfTrainingConfig
from ddb.methods.diga.self_training import SelfTraining, SelfTrainingSampler
from ddb.methods.diga.symmetric_distillation import SymmetricDistillation
from ddb.methods.diga.warm_labels import CENTROIDS_NAME
from ddb.methods.prototypes import load_prototypes
from ddb.stages.diga.labels import write_pseudo_labels
from ddb.stages.diga.shared import load_shared_inputs
from ddb.training.context import (
    build_labeled_sampler,
    build_target_sampler,
    build_training_context,
)
from ddb.training.resumable_run import Segment
from ddb.training.train_model import (
    build_model,
    copy_for_inference,
    train_model,
)
from ddb.training.training_inputs import build_label_loss


def run_self_training(config: StageConfig, paths: ProjectPaths) -> None:
    shared = load_shared_inputs(config, paths)
    self_training = config.read("diga.self_training", SelfTrainingConfig)
    centroid_config = config.read("diga.centroids", CentroidConfig)
    train = self_training.apply_to(config.read("train", TrainConfig))
    context = build_training_context(config, paths, SELF_TRAINING, train)
    model, runtime = build_model(context, WARM_UP), context.runtime
    distillation = SymmetricDistillation(
        model.network,
        shared.translator,
        shared.config,
        self_training,
        runtime,
        build_label_loss(context),
    )
    centroids = load_prototypes(paths.outputs / WARM_LABELS / CENTROIDS_NAME)
    method = SelfTraining(distillation, centroids, centroid_config, self_training, runtime)

    def build_sampler(label_directory: Path) -> SelfTrainingSampler:
        source, target = build_labeled_sampler(context), build_target_sampler(context)
        labels = read_pseudo_labels(label_directory)
        return SelfTrainingSampler(source, target, labels, distillation.second_view)

    def refresh_labels(checkpoint_directory: Path, is_first_step: bool) -> SelfTrainingSampler:
        directory = checkpoint_directory / "refreshed"
        if is_first_step:
            write_pseudo_labels(
                context, copy_for_inference(context, model), directory, centroid_config
            )
        return build_sampler(directory)

    refresh_step = train.steps // 2 if self_training.refresh == "half_time" else train.steps
    segments = [Segment(range(refresh_step), lambda *_: build_sampler(paths.outputs / WARM_LABELS))]
    if refresh_step < train.steps:
        segments.append(Segment(range(refresh_step, train.steps), refresh_labels))
    train_model(context, model, method, segments, [WARM_UP, WARM_LABELS, *shared.input_names])
