"""The training loop that all methods share."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ddb.core.errors import UserError
from ddb.engine.config import TrainConfig
from ddb.engine.data_loader import Sampler, build_data_loader
from ddb.engine.metric_accumulator import ImagePreview, MetricAccumulator
from ddb.engine.optimizer import FlatOptimizer, OptimizerSpec, compute_lr_factor
from ddb.engine.runtime import Runtime

NO_STEP = 2**62
CheckpointState = dict[str, nn.Module | Tensor]
# Losses that are yielded together share a forward pass.
LossIterator = Iterator[dict[str, Tensor]]


class OptimizationPhase(NamedTuple):
    """An optimizer, and the function of (batch, step, metrics) that yields its named losses."""

    optimizer_spec: OptimizerSpec
    compute_losses: Callable[[Any, int, MetricAccumulator], LossIterator]


class DivergenceError(UserError):
    pass


class TrainingMethod(Protocol):
    def get_checkpoint_state(self) -> CheckpointState:
        """Return the modules and tensors to checkpoint. Steps must update them in place."""

    def build_phases(self, config: TrainConfig) -> Sequence[OptimizationPhase]: ...


class MetricSnapshot(NamedTuple):
    """Metric means since the previous snapshot, and previews of the latest batch."""

    step: int
    metrics: dict[str, float | list[float]]
    previews: dict[str, ImagePreview]


class Trainer:
    def __init__(
        self, method: TrainingMethod, config: TrainConfig, runtime: Runtime, seed: int
    ) -> None:
        self.config, self.runtime, self.seed = config, runtime, seed
        self.metrics = MetricAccumulator()
        self.checkpoint_state = method.get_checkpoint_state()
        self.global_step = 0
        self.data_wait_seconds = 0.0  # since the previous snapshot
        # By loss name: the first step (1-based) at which it was not finite.
        self.first_nonfinite_step: dict[str, Tensor] = {}
        phases = method.build_phases(config)
        self.learning_rate_keys = phases[0].optimizer_spec.learning_rate_keys
        self.phases = [
            (phase.compute_losses, FlatOptimizer(phase.optimizer_spec, runtime)) for phase in phases
        ]
        # The same seed may initialize different weights on different hardware.
        for state in self.checkpoint_state.values():
            for tensor in [state] if isinstance(state, Tensor) else state.state_dict().values():
                runtime.process_group.broadcast(tensor)

    def train_step(self, micro_batches: Sequence[Any], step: int) -> None:
        """Update every phase once from host micro-batches, without synchronizing the device."""
        self._seed_dropout(step)
        for number, micro_batch in enumerate(micro_batches, start=1):
            if self.runtime.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            batch = self.runtime.upload_tensors(micro_batch)
            for compute_losses, optimizer in self.phases:
                # Each backward pass frees its activations before the next forward pass.
                for named_losses in compute_losses(batch, step, self.metrics):
                    loss = reduce(torch.add, named_losses.values())
                    optimizer.backward(loss / len(micro_batches))
                    self._record_losses(named_losses, step)
                if number == len(micro_batches):
                    optimizer.step(compute_lr_factor(step, self.config))
        self.global_step = step + 1

    def _record_losses(self, losses: dict[str, Tensor], step: int) -> None:
        for name, loss in losses.items():
            self.metrics.add_value(f"loss/{name}", loss)
            current = torch.where(loss.isfinite(), NO_STEP, step + 1)
            previous = self.first_nonfinite_step.get(name, current)
            self.first_nonfinite_step[name] = previous.minimum(current)

    def run_steps(
        self, sampler: Sampler, snapshot_count: int, steps: range
    ) -> Generator[MetricSnapshot | None, None, None]:
        """Yield after each step: a snapshot about `snapshot_count` times per run, else None."""
        accumulation = self.config.accumulation
        interval = math.ceil(self.config.steps / snapshot_count)
        micro_steps = range(steps.start * accumulation, steps.stop * accumulation)
        batch_size = self.config.micro_batch_size
        loader = iter(build_data_loader(sampler, self.seed, micro_steps, batch_size, self.runtime))
        last_step, last_time = steps.start, time.perf_counter()
        try:
            for global_step in range(steps.start + 1, steps.stop + 1):
                wait_start = time.perf_counter()
                micro_batches = list(islice(loader, accumulation))
                self.data_wait_seconds += time.perf_counter() - wait_start
                self.train_step(micro_batches, global_step - 1)
                if global_step % interval and global_step < steps.stop:
                    yield None
                    continue
                metrics = self._flush_metrics()
                seconds = time.perf_counter() - last_time
                metrics["throughput/steps_per_second"] = rate = (global_step - last_step) / seconds
                metrics["throughput/samples_per_second"] = rate * self.config.batch_size
                metrics["throughput/data_wait_share"] = self.data_wait_seconds / seconds
                yield MetricSnapshot(global_step, metrics, self.metrics.previews)
                last_step, last_time, self.data_wait_seconds = global_step, time.perf_counter(), 0.0
        finally:
            del loader  # A traceback would keep its workers alive.

    def synchronize_metrics(self) -> None:
        """All-reduce the metrics, and raise if a loss was not finite. Synchronizes the device."""
        self.metrics.all_reduce(self.runtime.process_group)
        earliest = min((int(step), name) for name, step in self.first_nonfinite_step.items())
        step, name = min(self.runtime.process_group.all_gather_object(earliest))
        if step != NO_STEP:
            raise self.build_divergence_error(f"loss/{name} was not finite at step {step}")

    def build_divergence_error(self, reason: str) -> DivergenceError:
        return DivergenceError(
            f"{reason}, so no model was written; lower {self.learning_rate_keys}"
        )

    def _flush_metrics(self) -> dict[str, float | list[float]]:
        self.synchronize_metrics()
        metrics = self.metrics.flush_means()
        metrics["learning_rate"] = self.phases[0][1].torch_optimizer.param_groups[0]["lr"]
        return metrics

    def _seed_dropout(self, step: int) -> None:
        entropy = [self.seed, 1, step, self.runtime.process_group.rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.runtime.device.type == "cuda":
            torch.cuda.manual_seed(seed)
