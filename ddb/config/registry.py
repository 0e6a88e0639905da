"""The stages of the pipeline. The scripts, model selection and the report read this one table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ddb.core.model_names import (
    DISTILLED,
    DISTILLED_ENCODER,
    EDGE,
    EDGE_ENCODER,
    EDGE_SCORES,
    LARGE,
    ORACLE,
    SELF_TRAINED,
    SELF_TRAINING,
    SOURCE_FEATURES,
    SOURCE_ONLY,
    SOURCE_ONLY_BN,
    TARGET_FEATURES,
    TEACHER_PATHS,
    TRANSLATOR,
    WARM_LABELS,
    WARM_UP,
    flatten_model_name,
    sort_rounds,
)

EDGE_METRICS_FILE = "edge.json"


@dataclass(frozen=True)
class StageSpec:
    name: str  # of its script in pipelines/
    entry_point: str  # "module:function", called with (config, paths, *command-line arguments)
    # Each model's directory below outputs/, and its title. "{}" is the number of a round.
    models: Mapping[str, str] = field(default_factory=dict)
    # Whether an optional stage runs, given the whole validated params.yaml.
    is_enabled: Callable[[Any], bool] | None = None
    other_outputs: tuple[str, ...] = ()  # directories below outputs/ of an optional stage
    is_candidate: bool = True  # whether its models may become outputs/final
    has_record: bool = True  # false after `final`, which depends on all records
    metrics_file: str = ""  # below reports/, of an optional stage

    @property
    def outputs(self) -> list[str]:
        """The first one names an optional stage's switch and record."""
        return [*self.models, *self.other_outputs]

    @property
    def runs_per_round(self) -> bool:
        return any("{}" in model for model in self.models)


# In the order in which models are reported. With `final.choose: last`, the last candidate is final.
_SPECS = [
    StageSpec("check", "ddb.stages.check:check_project"),
    StageSpec("generate", "ddb.stages.generate:generate_dataset"),
    StageSpec("prepare", "ddb.stages.prepare:prepare_dataset"),
    StageSpec("catalog", "ddb.stages.catalog:write_catalog"),
    StageSpec("weights", "ddb.stages.weight_files:copy_weight_file"),
    StageSpec("pretrained", "ddb.stages.pretrained:fetch_pretrained_encoder"),
    StageSpec(
        "large",
        "ddb.stages.pretrained:fetch_large_encoder",
        is_enabled=lambda config: LARGE in config.rounds.values(),
        other_outputs=(LARGE,),
    ),
    StageSpec(
        "encode_source",
        "ddb.stages.encode:encode_source",
        is_enabled=lambda config: config.features.enabled,
        other_outputs=(SOURCE_FEATURES,),
    ),
    StageSpec(
        "encode_target",
        "ddb.stages.encode:encode_target",
        is_enabled=lambda config: config.features.enabled and bool(config.trained_bridges),
        other_outputs=(TARGET_FEATURES,),
    ),
    StageSpec(
        "source_only", "ddb.stages.supervised:train_source_only", {SOURCE_ONLY: "Source-only"}
    ),
    StageSpec(
        "source_only_bn",
        "ddb.stages.source_only_bn:adapt_batch_norm",
        {SOURCE_ONLY_BN: "Source-only, with the target's statistics"},
        lambda config: config.compares_candidates,
    ),
    StageSpec(
        "translator",
        "ddb.stages.translator:train_translator",
        is_enabled=lambda config: config.uses_translator,
        other_outputs=(TRANSLATOR,),
    ),
    StageSpec(
        "diga_warm_up",
        "ddb.stages.diga.warm_up:train_warm_up",
        {WARM_UP: "DiGA, warm-up"},
        lambda config: config.diga.enabled,
    ),
    StageSpec(
        "diga_labels",
        "ddb.stages.diga.labels:generate_warm_labels",
        is_enabled=lambda config: config.diga.has_self_training,
        other_outputs=(WARM_LABELS,),
    ),
    StageSpec(
        "diga_self_training",
        "ddb.stages.diga.self_training:run_self_training",
        {SELF_TRAINING: "DiGA, self-training"},
        lambda config: config.diga.has_self_training,
    ),
    StageSpec(
        "diga_distillation",
        "ddb.stages.diga.distillation:train_distilled_student",
        {DISTILLED: "DiGA, distilled"},
        lambda config: config.diga.has_self_training and config.diga.distillation.enabled,
        other_outputs=(DISTILLED_ENCODER,),
    ),
    StageSpec(
        "self_training",
        "ddb.stages.self_training:train_self_training_baseline",
        {SELF_TRAINED: "Self-training"},
        lambda config: config.self_training.enabled,
    ),
    StageSpec("prototypes", "ddb.stages.prototypes:write_prototypes"),
    StageSpec(
        "teacher",
        "ddb.stages.teacher:train_teacher",
        {f"r{{}}/{path}": f"Round {{}}, {path} teacher" for path in TEACHER_PATHS},
    ),
    StageSpec("student", "ddb.stages.student:train_student", {"r{}/student": "Round {}, student"}),
    StageSpec(
        "oracle",
        "ddb.stages.supervised:train_oracle",
        {ORACLE: "Oracle, trained on target labels"},
        lambda config: config.oracle.enabled,
        is_candidate=False,
    ),
    StageSpec("score", "ddb.stages.score:score_models"),
    StageSpec("final", "ddb.stages.select_model:select_final_model"),
    StageSpec("register", "ddb.stages.register:register_final_model"),
    StageSpec("report", "ddb.stages.report:write_report"),
    StageSpec(
        "edge",
        "ddb.stages.edge:train_edge_model",
        is_enabled=lambda config: config.edge.enabled,
        other_outputs=(EDGE, EDGE_ENCODER),
        has_record=False,
    ),
    StageSpec(
        "edge_scores",
        "ddb.stages.edge_scores:score_edge_model",
        is_enabled=lambda config: config.edge.enabled,
        other_outputs=(EDGE_SCORES,),
        has_record=False,
        metrics_file=EDGE_METRICS_FILE,
    ),
]
STAGES = {spec.name: spec for spec in _SPECS}


def list_models(rounds: Iterable[str], is_enabled: Callable[[str], bool]) -> dict[str, StageSpec]:
    """Each trained model's directory below outputs/, with its stage.

    `is_enabled` takes the first output of an optional stage.
    """
    specs = [
        spec
        for spec in STAGES.values()
        if spec.models and (spec.is_enabled is None or is_enabled(spec.outputs[0]))
    ]
    models: dict[str, StageSpec] = {}
    for runs_per_round, group in groupby(specs, lambda spec: spec.runs_per_round):
        patterns = {pattern: spec for spec in group for pattern in spec.models}
        for name in sort_rounds(rounds) if runs_per_round else [""]:
            models |= {pattern.format(name[1:]): spec for pattern, spec in patterns.items()}
    return models


def list_candidates(rounds: Mapping[str, str], is_enabled: Callable[[str], bool]) -> list[str]:
    """The models that may become outputs/final. Large teachers are another network."""
    large = {f"{name}/{path}" for name in rounds if rounds[name] == LARGE for path in TEACHER_PATHS}
    models = list_models(rounds, is_enabled)
    return [model for model, spec in models.items() if spec.is_candidate and model not in large]


def get_model_title(name: str) -> str:
    """The title of a model by its flat name, such as r1_student."""
    number = name.partition("_")[0][1:]
    titles = {
        flatten_model_name(pattern.format(number)): title.format(number)
        for spec in STAGES.values()
        for pattern, title in spec.models.items()
    }
    return titles[name]
