"""The base class of the methods that train one segmenter with one optimizer."""

from abc import ABC, abstractmethod
from typing import Any

from ddb.engine.config import TrainConfig
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.optimizer import build_segmenter_optimizer_spec
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import CheckpointState, LossIterator, OptimizationPhase
from ddb.methods.input_space import select_input_space
from ddb.models.segmenter import Segmenter


class SegmenterMethod(ABC):
    def __init__(self, network: Segmenter, runtime: Runtime) -> None:
        self.network = runtime.prepare_for_training(network)
        self.space = select_input_space(self.network)

    def get_checkpoint_state(self) -> CheckpointState:
        return {"network": self.network}

    def build_phases(self, config: TrainConfig) -> list[OptimizationPhase]:
        spec = build_segmenter_optimizer_spec(self.network, config)
        return [OptimizationPhase(spec, self.compute_losses)]

    @abstractmethod
    def compute_losses(self, batch: Any, step: int, metrics: MetricAccumulator) -> LossIterator:
        """Yield the named losses of each forward pass of one step."""
