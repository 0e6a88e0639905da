"""The `train` and `runtime` config sections."""

from typing import Annotated, Literal

from pydantic import Field

from ddb.core.base_config import BaseConfig, UnitInterval

Multiplier = Annotated[float, Field(gt=0, le=100)]


class TrainConfig(BaseConfig):
    steps: int = Field(40_000, ge=1)
    seed: int = Field(0, ge=0)
    batch_size: int = Field(4, ge=2)  # batch norm needs two crops
    accumulation: int = Field(1, ge=1)  # micro-batches per optimizer step
    freeze_statistics: bool = False  # of the pretrained encoder's batch norm
    optimiser: Literal["adamw", "sgd"] = "adamw"
    encoder_lr: float = Field(6e-5, gt=0, le=1)
    layer_decay: float = Field(1, gt=0, le=1)  # encoder_lr factor per block below the top
    head_lr: float = Field(6e-4, gt=0, le=1)
    weight_decay: float = Field(0.01, ge=0, le=1)
    decay_encoder_norms: bool = True  # whether weight decay applies to them
    warmup_share: UnitInterval = 0.0375
    decay_power: float = Field(1, ge=0, le=10)

    @property
    def micro_batch_size(self) -> int:
        """Crops per domain in one forward pass, summed over all processes."""
        return self.batch_size // self.accumulation

    def should_freeze_statistics(self, pretrained: bool) -> bool:
        """A randomly initialized encoder has no batch norm statistics to preserve."""
        return self.freeze_statistics and pretrained


class TrainOverrides(BaseConfig):
    """One stage's overrides of the `train` section."""

    length: Multiplier = 1  # multiplies train.steps
    lr_scale: Multiplier = 1
    batch_size: int | None = Field(None, ge=2)

    def apply_to(self, train: TrainConfig) -> TrainConfig:
        return train.model_copy(
            update={
                "steps": max(1, round(self.length * train.steps)),
                "batch_size": self.batch_size or train.batch_size,
                "encoder_lr": self.lr_scale * train.encoder_lr,
                "head_lr": self.lr_scale * train.head_lr,
            }
        )


class RuntimeConfig(BaseConfig):
    """No stage depends on these keys, so changing one causes no retraining."""

    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: Literal["auto", "blocks", "cuda_graphs"] | bool = "auto"
    recompute: bool = False
    processes: int = Field(1, ge=1, le=64)  # per node
    other_machines: list[Annotated[str, Field(pattern=r"\S")]] = Field([], max_length=255)
    address: str | None = Field(None, pattern=r"^\w[\w.:\-]*$")  # of this node, for the others
    workers: int = Field(4, ge=0, le=64)
    log_points: int = Field(50, ge=1)
    checkpoint_minutes: float = Field(5, ge=0)
