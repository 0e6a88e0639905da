"""The keys of params.yaml that have no effect, given the values of the others."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from ddb.config.schema import ProjectConfig
from ddb.core.model_names import DISTILLED, LARGE, PRETRAINED, TRANSLATOR
from ddb.core.params_file import flatten_dict
from ddb.methods.diga.config import needs_translator
from ddb.models.segmenter import Segmenter

# Whether the rule applies, its reason, and the keys or sections that it makes unused.
Rule = tuple[bool, str, list[str]]


def find_unused_keys(config: ProjectConfig, network: Segmenter | None = None) -> dict[str, str]:
    """Each unused dotted key, with the reason. `network` is that of `config.model`."""
    rules = [*_list_shared_rules(config), *_list_ddb_rules(config), *_list_diga_rules(config)]
    if network is not None and LARGE not in config.rounds.values():
        rules += _list_batch_norm_rules(config, network)
    reasons: dict[str, str] = {}
    for key in dump_flat_config(config):
        for applies, reason, prefixes in rules:
            if applies and any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes):
                reasons.setdefault(key, reason)
    return reasons


def dump_flat_config(config: ProjectConfig) -> dict[str, Any]:
    """By dotted key, without `runtime`. Two spellings of a value, such as 1 and 1.0, are equal."""
    return flatten_dict(config.model_dump(mode="json", exclude={"runtime"}))


def find_changed_keys(config: ProjectConfig, baseline: ProjectConfig) -> list[str]:
    values, baseline_values = dump_flat_config(config), dump_flat_config(baseline)
    keys = baseline_values | values
    changed = [key for key in keys if values.get(key, ...) != baseline_values.get(key, ...)]
    # An empty mapping is a key of its own, which its first entry replaces.
    return [key for key in changed if not any(other.startswith(f"{key}.") for other in changed)]


def _prefix_keys(section: str, keys: Iterable[str]) -> list[str]:
    return [f"{section}.{key}" for key in keys]


def _list_shared_rules(config: ProjectConfig) -> Iterator[Rule]:
    enabled = config.get_optional_stages()
    datasets = [*config.sources.values(), *config.targets.values()]
    yield (
        all(dataset.scale for dataset in datasets),
        "every dataset has its own scale",
        ["data.scale"],
    )
    yield (
        not config.features.enabled,
        "features.enabled is false",
        _prefix_keys("features", ["patches", "source", "target"]),
    )
    yield (
        config.features.enabled,
        "features.enabled is true, so crops are augmented once, before they are encoded",
        [f"{method}.{key}" for method in ("dpdb", "ckd") for key in ("augment", "distort_source")],
    )
    yield (
        config.model.architecture == "frozen" and DISTILLED not in config.list_diga_models(),
        "the encoder is frozen",
        ["train.encoder_lr", "train.layer_decay", "train.decay_encoder_norms"],
    )
    yield not enabled[LARGE], "no round starts from large", [LARGE, "weights.large"]
    yield "initial" not in config.weights, "weights.initial is not set", ["update"]
    yield "initial" in config.weights, "weights.initial is set", ["weights.model"]
    edge_keys = _prefix_keys("edge", dict(config.edge).keys() - {"enabled"})
    yield not config.edge.enabled, "edge.enabled is false", [*edge_keys, "weights.edge"]
    yield (
        not enabled[TRANSLATOR],
        "neither DiGA nor a bridge has the style cyclegan",
        ["translator", "weights.perceptual"],
    )
    yield (
        not config.sampling.rare_classes.enabled,
        "sampling.rare_classes.enabled is false",
        _prefix_keys("sampling.rare_classes", ["temperature", "min_image_share", "min_crop_share"]),
    )
    yield (
        len(config.sources) == 1 and not (config.oracle.enabled and len(config.targets) > 1),
        "there is only one source",
        ["sampling.equal_sources"],
    )
    for section, model, use in (
        ("model", config.model, "model"),
        ("large.model", config.large.model, "large"),
        ("diga.distillation.model", config.diga.distillation.model, "distillation"),
        ("edge.model", config.edge.model, "edge"),
    ):
        yield not model.pretrained, f"{section}.pretrained is false", [f"weights.{use}"]
    yield (
        not config.translator.weights.perceptual,
        "translator.weights.perceptual is 0",
        ["weights.perceptual"],
    )
    for key, value in dump_flat_config(config).items():
        section, _, name = key.rpartition(".")
        if name == "jitter_probability":
            yield not value, f"{key} is 0", [f"{section}.jitter_strength"]


def _list_ddb_rules(config: ProjectConfig) -> Iterator[Rule]:
    dpdb, ckd = config.dpdb, config.ckd
    yield not config.trained_bridges, "rounds is empty", ["bridges", "dpdb", "features.target"]
    yield not config.rounds, "rounds is empty", ["bridges.region", "prototypes", "ckd"]
    for path, bridge in config.bridges.items():
        section = f"bridges.{path}"
        mask_keys = _prefix_keys(section, ["mask", "source_share"])
        yield not bridge.self_training, f"{section}.self_training is false", mask_keys
        yield set(bridge.mask) == {"none"}, f"{section}.mask is none", [f"{section}.source_share"]
        yield bridge.style == "none", f"{section}.style is none", [f"{section}.restyle"]
        yield bridge.style != "fda", f"{section}.style is not fda", [f"{section}.fda_beta"]
    yield (
        not any(bridge.self_training for bridge in config.bridges.values()),
        "bridges.region.self_training and bridges.class.self_training are false",
        _prefix_keys("dpdb", ["ema_momentum", "confidence_threshold", "augment", "masking"]),
    )
    yield not dpdb.feature_distance, "dpdb.feature_distance is 0", ["dpdb.feature_classes"]
    masking_keys = _prefix_keys("dpdb.masking", ["share", "block"])
    yield not dpdb.masking.weight, "dpdb.masking.weight is 0", masking_keys
    yield (
        set(config.rounds.values()) <= {PRETRAINED, LARGE},
        "no round starts from a trained model",
        ["dpdb.later_lr_scale"],
    )
    yield not ckd.adaptive, "ckd.adaptive is false", ["prototypes"]
    yield ckd.hard, "ckd.hard is true", ["ckd.soft_weight", "ckd.soft_temperature"]
    yield (
        not ckd.label_once.enabled,
        "ckd.label_once.enabled is false",
        _prefix_keys("ckd.label_once", dict(ckd.label_once).keys() - {"enabled"}),
    )
    yield not ckd.label_once.dropped_share, "its dropped_share is 0", ["ckd.label_once.sure"]


def _list_diga_rules(config: ProjectConfig) -> Iterator[Rule]:
    diga = config.diga
    is_generalization = diga.mode == "generalisation"
    yield (
        not diga.enabled,
        "diga.enabled is false",
        _prefix_keys("diga", dict(diga).keys() - {"enabled"}),
    )
    yield (
        is_generalization,
        "diga.mode is generalisation",
        _prefix_keys("diga", ["centroids", "self_training", "warm_up.target_statistics"]),
    )
    yield (
        diga.enabled and is_generalization and not config.rounds,
        "diga.mode is generalisation and rounds is empty",
        ["sampling.zoom.target", "sampling.target_margins", "final.choose"],
    )
    yield (
        DISTILLED not in config.list_diga_models(),
        "DiGA's distillation is off",
        [
            "weights.distillation",
            *_prefix_keys("diga.distillation", dict(diga.distillation).keys() - {"enabled"}),
        ],
    )
    yield diga.mode != "adaptation", f"diga.mode is {diga.mode}", ["diga.shared.style"]
    yield not needs_translator(diga.mode, diga.shared), "CrDoMix is off", ["diga.shared.mix_mask"]
    yield (
        not diga.shared.hard_examples.enabled,
        "diga.shared.hard_examples.enabled is false",
        _prefix_keys("diga.shared.hard_examples", ["threshold", "min_share"]),
    )
    for name, stage in (("warm_up", diga.warm_up), ("self_training", diga.self_training)):
        section = f"diga.{name}"
        yield (
            stage.second_view_loss != "distil",
            f"{section}.second_view_loss is {stage.second_view_loss}",
            _prefix_keys(section, ["distil_weight", "reverse_weight", "reverse_teacher_view"]),
        )
        yield (
            not stage.distil_weight,
            f"{section}.distil_weight is 0",
            _prefix_keys(section, ["reverse_weight", "reverse_teacher_view"]),
        )
        yield (
            not stage.augment.blend,
            f"{section}.augment.blend is 0",
            _prefix_keys(f"{section}.augment", dict(stage.augment).keys() - {"blend"}),
        )
        yield (
            not stage.reverse_weight,
            f"{section}.reverse_weight is 0",
            [f"{section}.reverse_teacher_view"],
        )
    yield (
        diga.warm_up.second_view_loss == "none" and diga.centroids.images != "crdomix",
        "diga.warm_up.second_view_loss is none",
        ["diga.warm_up.augment"],
    )
    yield (
        is_generalization and diga.warm_up.second_view_loss != "distil",
        "no stage of DiGA runs the EMA teacher",
        _prefix_keys("diga.shared", ["ema_momentum", "teacher_dropout"]),
    )
    yield (
        diga.warm_up.adversarial_weight > 0,
        "the adversarial loss updates the statistics in every step",
        ["diga.warm_up.target_statistics"],
    )


def _list_batch_norm_rules(config: ProjectConfig, network: Segmenter) -> Iterator[Rule]:
    yield (
        not network.list_unfrozen_batch_norms(),
        "batch norm is frozen (train.freeze_statistics) or absent",
        ["dpdb.target_statistics", "diga.warm_up.target_statistics"],
    )
    has_statistics = any(isinstance(layer, _BatchNorm) for layer in network.encoder.modules())
    yield (
        not (has_statistics and config.model.pretrained)
        and DISTILLED not in config.list_diga_models(),
        "the encoder has no pretrained batch norm",
        ["train.freeze_statistics"],
    )
    yield (
        not config.model.pretrained,
        "model.pretrained is false",
        ["dpdb.feature_distance", "dpdb.feature_classes"],
    )
