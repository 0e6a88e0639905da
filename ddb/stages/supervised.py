"""The lower and upper bound: a model trained on the sources' labels, or on the targets'."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ddb.core.model_names import ORACLE, PRETRAINED, SOURCE_FEATURES, SOURCE_ONLY
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import DatasetRole
from ddb.data.feature_store import EncodingConfig, LabeledFeatureSampler
from ddb.engine.data_loader import Sampler
from ddb.engine.update_config import read_train_config
from ddb.methods.supervised import Supervised, SupervisedSampler
from ddb.models.config import ModelConfig
from ddb.training.context import build_labeled_sampler, build_training_context
from ddb.training.crop_encoding import encode_crops
from ddb.training.resumable_run import Segment
from ddb.training.train_model import build_model, train_model
from ddb.training.training_inputs import TrainingInputs, build_label_loss


def train_source_only(config: StageConfig, paths: ProjectPaths) -> None:
    context = build_training_context(config, paths, SOURCE_ONLY, read_train_config(config, paths))
    inputs = TrainingInputs(replace(context, data_digest=paths.source_catalog.read_text("utf-8")))
    directories = inputs.list_directories(SOURCE_FEATURES)
    sampler = SupervisedSampler(inputs.build_source_sampler())
    _train_supervised(inputs, "sources", sampler, directories)


def train_oracle(config: StageConfig, paths: ProjectPaths) -> None:
    context = build_training_context(config, paths, ORACLE, read_train_config(config, paths))
    data_digest = context.data_digest + paths.target_labels.read_text("utf-8")
    inputs = TrainingInputs(replace(context, data_digest=data_digest))
    sampler, model = build_labeled_sampler(context, "targets"), config.read("model", ModelConfig)
    encoding = config.read("features.source", EncodingConfig)

    def build_sampler(checkpoint_directory: Path, is_first_step: bool) -> Sampler:
        if not inputs.uses_features:
            return SupervisedSampler(sampler)
        # Encoded here, so that no other stage can read the target's labels.
        directory = checkpoint_directory / "target"
        if is_first_step and context.process_group.is_main_process:
            encode_crops(paths, model, context.runtime, sampler, encoding, directory)
        context.process_group.barrier()
        return SupervisedSampler(LabeledFeatureSampler(directory, inputs.patches))

    _train_supervised(inputs, "targets", [Segment(range(context.train.steps), build_sampler)], [])


def _train_supervised(
    inputs: TrainingInputs,
    role: DatasetRole,
    data: Sampler | Sequence[Segment],
    directories: list[str],
) -> None:
    context = inputs.context
    model = build_model(context)
    network = inputs.select_trained_part(model.network)
    method = Supervised(network, context.runtime, build_label_loss(context, role))
    train_model(context, model, method, data, [PRETRAINED, *directories])
