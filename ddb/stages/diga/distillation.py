"""DiGA's last student, which has a network and pretrained weights of its own."""

from ddb.core.model_names import DISTILLED, DISTILLED_ENCODER, SELF_TRAINING
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.engine.config import TrainConfig
from ddb.methods.diga.config import DistillationConfig
from ddb.methods.diga.distillation import Distillation, DistillationSampler
from ddb.models.pretrained import fetch_encoder
from ddb.models.serialization import load_model
from ddb.models.weight_files import WeightFiles
from ddb.training.context import (
    build_labeled_sampler,
    build_target_sampler,
    build_training_context,
)
from ddb.training.train_model import (
    build_model,
    train_model,
)
from ddb.training.training_inputs import build_label_loss


def train_distilled_student(config: StageConfig, paths: ProjectPaths) -> None:
    distillation = config.read("diga.distillation", DistillationConfig)
    weight_files = config.read("weights", WeightFiles)
    teacher = load_model(paths.outputs / SELF_TRAINING).network
    train = distillation.apply_to(config.read("train", TrainConfig))
    context = build_training_context(config, paths, DISTILLED, train)
    if context.process_group.is_main_process:
        directory = paths.outputs / DISTILLED_ENCODER
        fetch_encoder(paths, distillation.model, weight_files, "distillation", directory)
    context.process_group.barrier()
    model = build_model(context, DISTILLED_ENCODER, distillation.model)
    source, target = build_labeled_sampler(context), build_target_sampler(context)
    train_model(
        context,
        model,
        Distillation(
            model.network, teacher, distillation, context.runtime, build_label_loss(context)
        ),
        DistillationSampler(source, target, distillation),
        inputs=[DISTILLED_ENCODER, SELF_TRAINING],
    )
