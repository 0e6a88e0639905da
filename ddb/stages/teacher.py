"""Train one teacher of one round, by dual-path domain bridging (DPDB)."""

from functools import partial

from ddb.core.input_bands import InputBands
from ddb.core.model_names import LARGE, PRETRAINED, SOURCE_FEATURES, TARGET_FEATURES, TRANSLATOR
from ddb.core.params_file import StageConfig, flatten_dict
from ddb.core.paths import ProjectPaths
from ddb.engine.config import TrainConfig, TrainOverrides
from ddb.engine.update_config import read_train_config
from ddb.methods.dpdb import Bridge, Dpdb, DpdbConfig, DpdbSampler
from ddb.models.config import LargeModelConfig
from ddb.models.cyclegan import load_translator
from ddb.stages.pretrained import LARGE_CONFIG_FILE
from ddb.training.context import (
    TrainingContext,
    build_training_context,
)
from ddb.training.train_model import build_model, train_model
from ddb.training.training_inputs import TrainingInputs, build_label_loss
from ddb.transforms.bridge_config import BridgeConfig
from ddb.transforms.style_transfer import StyleTransfer, apply_fda, apply_reinhard


def train_teacher(
    config: StageConfig, paths: ProjectPaths, round_name: str, teacher_path: str
) -> None:
    """`teacher_path` is DDB's "region" or "class" path."""
    initial_weights = config.read(f"rounds.{round_name}", str)
    name = f"{round_name}/{teacher_path}"
    train_across_bridge(config, paths, name, initial_weights, teacher_path)


def train_across_bridge(
    config: StageConfig, paths: ProjectPaths, name: str, initial_weights: str, teacher_path: str
) -> None:
    """`name` and `initial_weights` are directories below outputs/."""
    dpdb = config.read("dpdb", DpdbConfig)
    bridge_config = config.read(f"bridges.{teacher_path}", BridgeConfig)
    train, model_config = read_train_config(config, paths), None
    if is_large := initial_weights == LARGE:
        large = LargeModelConfig.model_validate_json(
            (paths.outputs / LARGE_CONFIG_FILE).read_bytes()
        )
        config.used_values |= flatten_dict({LARGE: large.model_dump(mode="json")})
        # A large teacher has an untrained decoder, so an update does not shorten its training.
        train = config.read("train", TrainConfig).model_copy(update=dict(large.rates))
        model_config = large.model
    train = resolve_train_config(train, dpdb, initial_weights)
    context = build_training_context(config, paths, name, train)

    model = build_model(context, initial_weights, model_config)
    bridge, pretrained_network = build_bridge(context, bridge_config, model.network.bands), None
    if dpdb.feature_distance and model.metadata.model.pretrained:
        encoder = LARGE if is_large else PRETRAINED
        pretrained_network = build_model(context, encoder, model_config).network
    inputs = TrainingInputs(context)
    source, target = inputs.build_source_sampler(), inputs.build_target_sampler()
    network = inputs.select_trained_part(model.network)
    directories = [initial_weights, *inputs.list_directories(SOURCE_FEATURES, TARGET_FEATURES)]
    label_loss, class_names = build_label_loss(context), context.catalog.classes.names
    train_model(
        context,
        model,
        Dpdb(network, bridge, dpdb, context.runtime, pretrained_network, label_loss, class_names),
        DpdbSampler(source, target, bridge.mask_generator, dpdb),
        inputs=directories + [TRANSLATOR] * (bridge_config.style == "cyclegan"),
        target_statistics=dpdb.target_statistics,
        learning_rate_keys="large.rates" if is_large else "",
    )


def resolve_train_config(train: TrainConfig, dpdb: DpdbConfig, initial_weights: str) -> TrainConfig:
    """A teacher that starts from a trained model has lower learning rates."""
    lr_scale = 1 if initial_weights in (PRETRAINED, LARGE) else dpdb.later_lr_scale
    return TrainOverrides(length=dpdb.length, lr_scale=lr_scale).apply_to(train)


def build_bridge(
    context: TrainingContext, config: BridgeConfig, bands: InputBands | None
) -> Bridge:
    style = _build_style_transfer(context, config, bands)
    source, target = (
        style if config.restyle == domain else None for domain in ("source", "target")
    )
    return Bridge(config.build_mask_generator(), source, target, config.self_training)


def _build_style_transfer(
    context: TrainingContext, config: BridgeConfig, bands: InputBands | None
) -> StyleTransfer | None:
    if config.style == "cyclegan":
        translator = context.runtime.move_to_device(
            load_translator(context.paths.outputs / TRANSLATOR)
        )
        return lambda images, _: translator.transfer_style(images, config.restyle)
    styles: dict[str, StyleTransfer] = {
        "fda": partial(apply_fda, beta=config.fda_beta),
        "reinhard": partial(apply_reinhard, bands=bands),
    }
    return styles.get(config.style)
