"""The cheapest adaptation: no training, only the target's batch-norm statistics."""

from ddb.core.errors import StageSkipped
from ddb.core.model_names import SOURCE_ONLY, SOURCE_ONLY_BN
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.engine.config import TrainConfig
from ddb.tracking.run import start_run
from ddb.tracking.training_logging import TrainingLogger
from ddb.training.context import build_training_context
from ddb.training.train_model import (
    build_model,
    estimate_target_statistics,
    save_and_evaluate_model,
)


def adapt_batch_norm(config: StageConfig, paths: ProjectPaths) -> None:
    train = config.read("train", TrainConfig)
    context = build_training_context(config, paths, SOURCE_ONLY_BN, train)
    model = build_model(context, SOURCE_ONLY)
    is_main_process = context.process_group.is_main_process
    if not model.network.list_unfrozen_batch_norms():
        if is_main_process:
            raise StageSkipped("Batch norm is frozen or absent.")
        return
    estimate_target_statistics(context, model)
    if not is_main_process:
        save_and_evaluate_model(context, model, log=None)
        return
    inputs = [SOURCE_ONLY, *context.catalog.list_record_names("targets")]
    with start_run(paths, SOURCE_ONLY_BN, SOURCE_ONLY_BN, config.used_values, inputs) as run:
        save_and_evaluate_model(
            context, model, TrainingLogger(run, context.catalog.classes, total_steps=0)
        )
