"""DiGA's warm-up, which is the only stage of its generalisation mode."""

from ddb.core.model_names import PRETRAINED, WARM_UP
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.unpadded_sampler import UnpaddedCropSampler
from ddb.engine.config import TrainConfig
from ddb.methods.diga.config import WarmUpConfig
from ddb.methods.diga.symmetric_distillation import SymmetricDistillation
from ddb.methods.diga.warm_up import WarmUp, WarmUpSampler
from ddb.stages.diga.shared import load_shared_inputs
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


def train_warm_up(config: StageConfig, paths: ProjectPaths) -> None:
    shared, warm_up = load_shared_inputs(config, paths), config.read("diga.warm_up", WarmUpConfig)
    train = warm_up.apply_to(config.read("train", TrainConfig))
    context = build_training_context(config, paths, WARM_UP, train)
    model, runtime = build_model(context), context.runtime
    if shared.mode == "generalisation":
        target, warm_up = None, warm_up.model_copy(update={"target_statistics": False})
    else:
        target = UnpaddedCropSampler(build_target_sampler(context).split, context.sampling)
    distillation = SymmetricDistillation(
        model.network, shared.translator, shared.config, warm_up, runtime, build_label_loss(context)
    )
    sampler = WarmUpSampler(build_labeled_sampler(context), target, distillation.second_view)
    method = WarmUp(distillation, warm_up, runtime)
    train_model(context, model, method, sampler, [PRETRAINED, *shared.input_names])
