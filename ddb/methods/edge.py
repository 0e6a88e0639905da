"""The `edge` config section: offline distillation of the final model into a small network."""

from pydantic import Field

from ddb.core.base_config import BaseConfig
from ddb.core.image_scale import Scale
from ddb.data.samplers import SamplingConfig
from ddb.engine.config import Multiplier, TrainConfig
from ddb.methods.ckd import CkdConfig, LabelOnceConfig
from ddb.models.config import LearningRates, ModelConfig

# The student is to reproduce its teacher, so pseudo-labels are neither rebalanced nor filtered.
EDGE_DISTILLATION = CkdConfig(
    adaptive=False,
    label_once=LabelOnceConfig(enabled=True, balance=0, dropped_share=0, source_weight=0.5),
)


class EdgeConfig(BaseConfig):
    enabled: bool = False
    model: ModelConfig = ModelConfig(
        architecture="fpn",
        encoder="tu-resnet18.tv_in1k",
        options={"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 64},
    )
    rates: LearningRates = LearningRates(encoder_lr=1e-4, layer_decay=1, head_lr=2e-3)
    length: Multiplier = 1  # multiplies train.steps
    batch_size: int = Field(4, ge=2)
    scale_factor: float = Field(0.5, ge=0.1, le=1)  # of the final model's input sides
    crop: int = Field(128, ge=16, le=4096)  # in pixels, after `scale_factor`
    max_images: int = Field(128, ge=1)  # target images that the final model labels

    def build_train_config(self, steps: int, seed: int) -> TrainConfig:
        """The other keys of `train` are tuned for another network."""
        return TrainConfig(
            steps=max(1, round(self.length * steps)),
            seed=seed,
            batch_size=self.batch_size,
            freeze_statistics=True,
            **self.rates.model_dump(),
        )

    def resize_sampling(self, sampling: SamplingConfig) -> SamplingConfig:
        zooms = {
            domain: [self.scale_factor * factor for factor in getattr(sampling.zoom, domain)]
            for domain in ("source", "target")
        }
        zoom = sampling.zoom.model_copy(update=zooms)
        return sampling.model_copy(update={"crop": self.crop, "crop_width": None, "zoom": zoom})

    def resize_scale(self, scale: Scale) -> Scale:
        return scale.multiply_sides(self.scale_factor)
