"""The schema of params.yaml, with the validation rules that span its sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ddb.config.registry import STAGES, list_models
from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.classes import ClassConfig
from ddb.core.model_names import (
    DISTILLED,
    FINAL,
    LARGE,
    ORACLE,
    PRETRAINED,
    SELF_TRAINING,
    SOURCE_ONLY,
    TEACHER_PATHS,
    TRANSLATOR,
    WARM_UP,
    sort_rounds,
)
from ddb.core.params_file import validate_no_missing_keys
from ddb.core.stage_configs import FinalConfig, OptionalStageConfig
from ddb.data.feature_store import FeatureConfig
from ddb.data.samplers import SamplingConfig
from ddb.engine.config import RuntimeConfig, TrainConfig
from ddb.engine.update_config import UpdateConfig
from ddb.evaluation.metrics import ReportConfig
from ddb.ingestion.config import DataConfig, DatasetConfig, DatasetName, TargetConfig
from ddb.ingestion.synthetic import SyntheticConfig
from ddb.methods.ckd import CkdConfig
from ddb.methods.cyclegan import TranslatorConfig
from ddb.methods.diga.config import DigaConfig, needs_translator
from ddb.methods.dpdb import DpdbConfig
from ddb.methods.edge import EdgeConfig
from ddb.methods.label_loss import LossConfig
from ddb.methods.prototypes import PrototypeConfig
from ddb.models.config import LargeModelConfig, ModelConfig
from ddb.models.cyclegan import MIN_SIZE, SIZE_DIVISOR
from ddb.models.discriminators import OutputDiscriminator
from ddb.models.weight_files import WeightFiles
from ddb.transforms.bridge_config import BridgeConfig

RoundName = Annotated[str, Field(pattern=r"^r[1-9][0-9]*$")]
ScoreName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,99}$")]


class ProjectConfig(BaseConfig):
    sources: dict[DatasetName, DatasetConfig] = Field(min_length=1)
    targets: dict[DatasetName, TargetConfig]
    generate: dict[DatasetName, SyntheticConfig]
    data: DataConfig
    classes: ClassConfig
    rounds: dict[RoundName, str]
    model: ModelConfig
    large: LargeModelConfig
    weights: WeightFiles
    update: UpdateConfig = UpdateConfig()
    sampling: SamplingConfig
    features: FeatureConfig = FeatureConfig()
    train: TrainConfig
    loss: LossConfig = LossConfig()
    bridges: dict[str, BridgeConfig]
    dpdb: DpdbConfig
    prototypes: PrototypeConfig
    ckd: CkdConfig
    translator: TranslatorConfig
    diga: DigaConfig
    self_training: OptionalStageConfig = OptionalStageConfig()
    oracle: OptionalStageConfig
    final: FinalConfig
    edge: EdgeConfig = EdgeConfig()
    report: ReportConfig
    scores: dict[ScoreName, Annotated[list[str], Field(min_length=1, max_length=2)]]
    runtime: RuntimeConfig

    @property
    def trained_bridges(self) -> dict[str, BridgeConfig]:
        """The bridges that a round or the stage self_training uses."""
        return {
            path: bridge
            for path, bridge in self.bridges.items()
            if self.rounds or (self.self_training.enabled and path == "class")
        }

    @property
    def uses_translator(self) -> bool:
        styles = [bridge.style for bridge in self.trained_bridges.values()]
        has_crdomix = self.diga.enabled and needs_translator(self.diga.mode, self.diga.shared)
        return has_crdomix or "cyclegan" in styles

    @property
    def compares_candidates(self) -> bool:
        diga_generalizes = self.diga.enabled and self.diga.mode == "generalisation"
        return self.final.compares_candidates(diga_generalizes and not self.rounds)

    def get_optional_stages(self) -> dict[str, bool]:
        """Whether each is enabled, by its directory below outputs/."""
        return {
            spec.outputs[0]: spec.is_enabled(self) for spec in STAGES.values() if spec.is_enabled
        }

    def list_diga_models(self) -> list[str]:
        is_enabled = self.get_optional_stages()
        return [model for model in (WARM_UP, SELF_TRAINING, DISTILLED) if is_enabled[model]]

    @model_validator(mode="after")
    def _validate_across_sections(self) -> Self:
        errors = [
            *self._find_model_errors(),
            *self._find_feature_errors(),
            *self._find_size_errors(),
            *self._find_batch_size_errors(),
        ]
        if errors := [*errors, *self._find_ineffective_options()]:
            raise ValueError("\n".join(errors))
        return self

    def _find_model_errors(self) -> Iterator[str]:
        diga_models, is_enabled = self.list_diga_models(), self.get_optional_stages()
        # The distilled model is another network.
        initial_models = [PRETRAINED, LARGE, SOURCE_ONLY]
        initial_models += [model for model in diga_models if model != DISTILLED]
        for name in sort_rounds(self.rounds):
            if self.rounds[name] not in initial_models:
                yield (
                    f"rounds.{name} = {self.rounds[name]!r}: allowed: {', '.join(initial_models)}; "
                    "to start from a model directory, run `ddb update MODEL`"
                )
            initial_models.append(f"{name}/student")
        if is_enabled[LARGE] and self.ckd.start != PRETRAINED:
            yield (
                f"ckd.start = {self.ckd.start!r}: a student cannot start from a large teacher, "
                f"which is another network; set it to {PRETRAINED}"
            )
        if self.bridges.keys() != set(TEACHER_PATHS):
            yield (
                f"bridges has {list(self.bridges)}: it must have exactly "
                f"{' and '.join(TEACHER_PATHS)}"
            )
        models = [*list_models(self.rounds, is_enabled.__getitem__), FINAL]
        for name, scored in self.scores.items():
            if not set(scored) <= set(models):
                yield f"scores.{name} = {scored}: allowed models: {', '.join(models)}"
        is_generalization = self.diga.enabled and self.diga.mode == "generalisation"
        if is_generalization and self.diga.warm_up.adversarial_weight:
            yield "diga.warm_up.adversarial_weight must be 0: generalisation may not see the target"
        if is_generalization and self.diga.distillation.enabled:
            yield "diga.distillation.enabled must be false: generalisation may not see the target"
        if is_generalization and self.edge.enabled and not self.rounds:
            yield "edge.enabled must be false: generalisation may not see the target"
        if is_generalization and self.self_training.enabled:
            yield "self_training.enabled must be false: generalisation may not see the target"
        if self.self_training.enabled and not all(
            bridge.self_training for path, bridge in self.bridges.items() if path == "class"
        ):
            yield "self_training.enabled needs bridges.class.self_training: true"
        if not self.targets and (self.rounds or is_enabled[ORACLE] or not is_generalization):
            yield "targets is empty: add one. Only DiGA's generalisation mode, alone, needs none"

    def _find_feature_errors(self) -> Iterator[str]:
        if not self.features.enabled:
            return
        if self.model.architecture != "frozen":
            yield (
                f"model.architecture = {self.model.architecture!r}: features.enabled needs frozen. "
                "For another network, start from the preset cpu-cnn or gpu"
            )
        needs_pixels = {
            **{f"bridges.{path}.style": b.style != "none" for path, b in self.bridges.items()},
            **{f"rounds.{name}": start == LARGE for name, start in self.rounds.items()},
            "dpdb.flip_teacher": self.dpdb.flip_teacher,
            "dpdb.masking.weight": self.dpdb.masking.weight > 0,
            "dpdb.feature_distance": self.dpdb.feature_distance > 0,
            "ckd.label_once.enabled": self.ckd.label_once.enabled,
        }
        for key in filter(needs_pixels.get, needs_pixels):
            yield (
                f"{key}: this value needs pixels in each step, and features.enabled trains on "
                "cached encodings; change either, or start from the preset cpu-cnn or gpu"
            )

    def _find_ineffective_options(self) -> Iterator[str]:
        if any(bridge.self_training for bridge in self.bridges.values()):
            return
        is_enabled = {
            "weighting": self.dpdb.weighting == "class",
            "flip_teacher": self.dpdb.flip_teacher,
            "masking.weight": self.dpdb.masking.weight > 0,
        }
        for key in filter(is_enabled.get, is_enabled):
            yield (
                f"dpdb.{key} would do nothing, as no teacher self-trains; set "
                "bridges.region.self_training or bridges.class.self_training to true"
            )

    def _find_batch_size_errors(self) -> Iterator[str]:
        accumulation, sizes = self.train.accumulation, {"train": self.train.batch_size}
        stages = ("warm_up", "self_training", "distillation")
        for stage, _ in zip(stages, self.list_diga_models(), strict=False):
            if size := getattr(self.diga, stage).batch_size:
                sizes[f"diga.{stage}"] = size
        for key, size in sizes.items():
            if size % accumulation or size // accumulation < 2:
                yield (
                    f"train.accumulation = {accumulation}: it must split {key}.batch_size "
                    f"({size}) into equal parts of 2 or more crops"
                )

    def _find_size_errors(self) -> Iterator[str]:
        sides, divisor, min_size = self.sampling.crop_size, SIZE_DIVISOR, MIN_SIZE
        if self.get_optional_stages()[TRANSLATOR] and any(
            side % divisor or side < min_size for side in sides
        ):
            yield (
                f"sampling.crop gives {sides}: the translator takes multiples of {divisor} "
                f"from {min_size} up"
            )
        adversarial = self.diga.enabled and self.diga.warm_up.adversarial_weight
        if adversarial and min(sides) < OutputDiscriminator.MIN_SIZE:
            yield (
                f"sampling.crop gives {sides}: the discriminator takes "
                f"{OutputDiscriminator.MIN_SIZE} and up"
            )
        scales = {"data.scale": self.data.scale}
        for role, datasets in (("sources", self.sources), ("targets", self.targets)):
            for name, dataset in datasets.items():
                for key in ("scale", "val_scale"):
                    if scale := getattr(dataset, key, None):
                        scales[f"{role}.{name}.{key}"] = scale
        for key, scale in scales.items():
            if scale.short and scale.long and scale.long < scale.short:
                yield f"{key}.long = {scale.long}: allowed: {key}.short ({scale.short}) or more"
        pixels = (self.data.scale.short or 0) ** 2
        if pixels and self.prototypes.min_pixels > pixels:
            yield (
                f"prototypes.min_pixels = {self.prototypes.min_pixels}: allowed: at most the "
                f"{pixels} pixels that data.scale gives an image"
            )


def validate_project_config(values: Any, origin: object) -> ProjectConfig:
    config = validate_config(ProjectConfig, values, origin)
    validate_no_missing_keys(config, origin)
    return config
