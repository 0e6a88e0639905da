"""Train one round's student, by cross-path knowledge distillation (CKD)."""

from pathlib import Path

from ddb.core.model_names import PRETRAINED, SOURCE_FEATURES, TARGET_FEATURES, TEACHER_PATHS
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.engine.config import TrainOverrides
from ddb.engine.update_config import read_train_config
from ddb.methods.ckd import Ckd, CkdConfig, CkdSampler, Teacher, prepare_teachers
from ddb.methods.offline_distillation import (
    OfflineDistillation,
)
from ddb.methods.prototypes import get_prototypes_path, load_prototypes
from ddb.models.serialization import load_model
from ddb.training.context import (
    build_training_context,
)
from ddb.training.offline_labels import build_offline_segment
from ddb.training.train_model import build_model, train_model
from ddb.training.training_inputs import TrainingInputs, build_label_loss

# Labeling an image costs more than many crops of it, so a large target is subsampled to this many
# crops per image, but not below that many images.
CROPS_PER_IMAGE, MIN_IMAGE_COUNT = 4, 500


def train_student(config: StageConfig, paths: ProjectPaths, round_name: str) -> None:
    ckd = config.read("ckd", CkdConfig)
    train = TrainOverrides(length=ckd.length, lr_scale=ckd.lr_scale).apply_to(
        read_train_config(config, paths)
    )
    teacher_names = [f"{round_name}/{path}" for path in TEACHER_PATHS]
    teachers = [_load_teacher(paths.outputs / name, ckd) for name in teacher_names]
    context = build_training_context(config, paths, f"{round_name}/student", train)
    initial_weights = PRETRAINED if ckd.start == PRETRAINED else f"{round_name}/{ckd.start}"
    model = build_model(context, initial_weights)
    inputs, label_loss = TrainingInputs(context), build_label_loss(context)
    directories = [initial_weights, *teacher_names]
    directories += inputs.list_directories(SOURCE_FEATURES, TARGET_FEATURES)
    directories += [f"{name}_prototypes" for name in teacher_names if ckd.adaptive]
    if not ckd.label_once.enabled:
        teachers = [t._replace(network=inputs.select_trained_part(t.network)) for t in teachers]
        network = inputs.select_trained_part(model.network)
        method = Ckd(network, teachers, ckd, context.runtime, label_loss)
        sampler = CkdSampler(inputs.build_source_sampler(), inputs.build_target_sampler(), ckd)
        train_model(context, model, method, sampler, directories)
        return

    max_images = max(MIN_IMAGE_COUNT, train.steps * train.batch_size // CROPS_PER_IMAGE)
    segment = build_offline_segment(
        context, lambda: prepare_teachers(teachers, context.runtime), ckd, max_images
    )
    offline_method = OfflineDistillation(model.network, ckd, context.runtime, label_loss)
    train_model(context, model, offline_method, [segment], directories)


def _load_teacher(directory: Path, ckd: CkdConfig) -> Teacher:
    prototypes = load_prototypes(get_prototypes_path(directory)) if ckd.adaptive else None
    return Teacher(load_model(directory).network, prototypes)
