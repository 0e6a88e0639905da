"""The `diga` config section. Each stage reads only its own subsections."""

from typing import Literal

from pydantic import Field, NonNegativeFloat

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.model_names import DigaMode
from ddb.engine.config import TrainConfig, TrainOverrides
from ddb.models.config import ModelConfig
from ddb.transforms.photometric import PhotometricConfig
from ddb.transforms.strong_augmentation import StrongAugmentationConfig


class HardExampleConfig(BaseConfig):
    enabled: bool = False
    threshold: UnitInterval = 0.7
    min_share: UnitInterval = 0.055  # of a batch's pixels: the authors' 100,000 of 4 x 512 x 896


class DigaSharedConfig(BaseConfig):
    """Settings shared by warm-up and self-training."""

    style: Literal["cyclegan", "none"] = "cyclegan"  # none: no CrDoMix
    mix_mask: Literal["class", "box"] = "class"
    ema_momentum: float = Field(0.999, ge=0, lt=1)
    teacher_dropout: bool = True
    hard_examples: HardExampleConfig = HardExampleConfig()


class SecondViewConfig(TrainOverrides):
    """The augmentation and loss of a source crop's second view."""

    second_view_loss: Literal["distil", "supervised", "none"] = "distil"
    distil_weight: NonNegativeFloat = 0.5  # λ
    reverse_weight: NonNegativeFloat = 0.5  # α
    reverse_teacher_view: Literal["augmented", "clean"] = "augmented"
    augment: PhotometricConfig = PhotometricConfig()


class WarmUpConfig(SecondViewConfig):
    adversarial_weight: NonNegativeFloat = 0
    target_statistics: bool = True


class CentroidConfig(BaseConfig):
    images: Literal["crdomix_and_target", "source", "crdomix", "target"] = "crdomix_and_target"
    min_cells: int = Field(5, ge=1)


class SelfTrainingConfig(SecondViewConfig):
    second_view_loss: Literal["distil", "supervised"] = "distil"
    distil_weight: NonNegativeFloat = 0.25
    augment: PhotometricConfig = PhotometricConfig(blend=0.3)
    centroid_momentum: float = Field(0.9999, gt=0, le=1)
    refresh: Literal["half_time", "never", "every_step"] = "half_time"


class DistillationConfig(TrainOverrides):
    enabled: bool = False
    model: ModelConfig = ModelConfig()
    confidence_threshold: UnitInterval = 0.95
    soft_weight: NonNegativeFloat = 1
    augment: StrongAugmentationConfig = StrongAugmentationConfig()
    # None: the value in `train`. `lr_scale` multiplies both learning rates.
    encoder_lr: float | None = Field(None, gt=0, le=1)
    head_lr: float | None = Field(None, gt=0, le=1)
    weight_decay: UnitInterval | None = None

    def apply_to(self, train: TrainConfig) -> TrainConfig:
        keys = {"encoder_lr", "head_lr", "weight_decay"}
        overrides = self.model_dump(include=keys, exclude_none=True)
        return super().apply_to(train.model_copy(update=overrides))


class DigaConfig(BaseConfig):
    enabled: bool = False
    mode: DigaMode = "adaptation"
    shared: DigaSharedConfig = DigaSharedConfig()
    warm_up: WarmUpConfig = WarmUpConfig()
    centroids: CentroidConfig = CentroidConfig()
    self_training: SelfTrainingConfig = SelfTrainingConfig()
    distillation: DistillationConfig = DistillationConfig()

    @property
    def has_self_training(self) -> bool:
        return self.enabled and self.mode != "generalisation"


def needs_translator(mode: DigaMode, shared: DigaSharedConfig) -> bool:
    """Only adaptation has a second domain to translate to."""
    return mode == "adaptation" and shared.style == "cyclegan"
