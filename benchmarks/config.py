"""The networks and batches that the benchmarks run on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from torch.utils.data import default_collate

from ddb.core.batch import LabeledBatch, Size
from ddb.engine.config import RuntimeConfig, TrainConfig
from ddb.engine.runtime import Runtime, build_runtime
from ddb.engine.trainer import Trainer, TrainingMethod
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.cyclegan import TranslatorNetworkConfig
from ddb.models.segmenter import Segmenter

CLASS_COUNT, PATCH_SIZE = 19, 16
# Dropout costs nothing, and without it both implementations compute the same values.
NO_DROPOUT: dict[str, Any] = {"decoder_dropout": 0}
PAPER_MODEL = ModelConfig(options=NO_DROPOUT)
Workload = Callable[[int], object]


class StepRunner(NamedTuple):
    network: Segmenter
    run_step: Callable[[int], Iterable[SupportsFloat]]  # returns the losses; valid for step 0


@dataclass(frozen=True)
class BenchmarkConfig:
    batch_size: int
    crop_side: int
    warmup_calls: int  # untimed
    round_count: int
    calls_per_round: int = 1
    runtime_config: RuntimeConfig = RuntimeConfig()  # noqa: RUF009 (frozen)
    model: ModelConfig | None = None  # None: each paper's model
    translator: TranslatorNetworkConfig = TranslatorNetworkConfig()  # noqa: RUF009 (frozen)

    @property
    def crop_size(self) -> Size:
        return self.crop_side, self.crop_side

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def build_runtime(self) -> Runtime:
        return build_runtime(self.runtime_config, TrainConfig().steps)

    def build_network(self, default: ModelConfig = PAPER_MODEL) -> Segmenter:
        return build_segmenter(self.model or default, CLASS_COUNT, Normalization())

    def generate_crops(self) -> LabeledBatch:
        """Generate noisy patches whose color encodes their class, so gradients are not noise."""
        cells = torch.randint(
            CLASS_COUNT,
            (self.batch_size, self.crop_side // PATCH_SIZE, self.crop_side // PATCH_SIZE),
        )
        labels = cells.repeat_interleave(PATCH_SIZE, 1).repeat_interleave(PATCH_SIZE, 2)
        images = torch.randint(192, (CLASS_COUNT, 3))[labels] + torch.randint(
            64, (*labels.shape, 3)
        )
        return LabeledBatch(images.byte(), labels.byte())

    def sample_batch(self, sample: Callable[[np.random.Generator], Any]) -> Any:
        rng = np.random.default_rng(0)
        return default_collate([sample(rng) for _ in range(self.batch_size)])


CPU_CONFIG = BenchmarkConfig(batch_size=2, crop_side=256, warmup_calls=1, round_count=3)
GPU_CONFIG = BenchmarkConfig(
    batch_size=4, crop_side=512, warmup_calls=4, round_count=3, calls_per_round=15
)


def build_step_runner(
    method: TrainingMethod, batch: Any, config: TrainConfig, runtime: Runtime
) -> StepRunner:
    """Run steps as a stage does, including upload and augmentation."""
    trainer = Trainer(method, config, runtime, seed=0)

    def run_step(index: int) -> list[torch.Tensor]:
        trainer.train_step([batch], index)
        return [total for name, total in trainer.metrics.sums.items() if name.startswith("loss/")]

    network = trainer.checkpoint_state["network"]
    assert isinstance(network, Segmenter)
    return StepRunner(network, run_step)
