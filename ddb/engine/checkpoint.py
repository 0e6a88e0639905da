"""The state needed to resume training exactly, in one safetensors file."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from ddb.core.errors import UserError
from ddb.core.filesystem import write_atomically
from ddb.engine.trainer import Trainer


def _select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}:"
    return {key.removeprefix(start): t for key, t in tensors.items() if key.startswith(start)}


def _collect_tensors(trainer: Trainer) -> dict[str, Tensor]:
    states: dict[str, Mapping[str, Any]] = {
        "watch.sums": trainer.metrics.sums,
        "watch.counts": trainer.metrics.counts,
    }
    for name, state in trainer.checkpoint_state.items():
        states[name] = {"": state} if isinstance(state, Tensor) else state.state_dict()
    for phase, (_, optimizer) in enumerate(trainer.phases):
        for group, moments in optimizer.torch_optimizer.state_dict()["state"].items():
            states[f"optimiser.{phase}.{group}"] = moments
    return {
        f"{prefix}:{key}": torch.as_tensor(value).to(
            "cpu", memory_format=torch.contiguous_format, copy=True
        )
        for prefix, values in states.items()
        for key, value in values.items()
    }


class Checkpointer:
    def __init__(
        self,
        path: Path,
        trainer: Trainer,
        interval_minutes: float,
        get_metadata: Callable[[], object],
    ) -> None:
        """`get_metadata` returns JSON values to store with the trainer's state."""
        self.path, self.trainer, self.get_metadata = path, trainer, get_metadata
        self.interval_seconds = 60 * interval_minutes
        self.saved_step, self.last_attempt_time = 0, time.monotonic()

    @property
    def is_due(self) -> bool:
        elapsed = time.monotonic() - self.last_attempt_time
        return (
            self.trainer.runtime.process_group.is_main_process and elapsed >= self.interval_seconds
        )

    def save(self) -> None:
        """Save on rank 0. A non-finite state raises, so the last checkpoint is always valid."""
        trainer = self.trainer
        trainer.synchronize_metrics()
        is_saved = trainer.global_step == self.saved_step
        if is_saved or not trainer.runtime.process_group.is_main_process:
            return
        tensors = _collect_tensors(trainer)
        for name, values in tensors.items():
            if not name.startswith("watch.") and not values.isfinite().all():
                raise trainer.build_divergence_error(
                    f"{name} is not finite after step {trainer.global_step}"
                )
        scalers = [optimizer.scaler.state_dict() for _, optimizer in trainer.phases]
        header = {
            "step": trainer.global_step,
            "steps": trainer.config.steps,
            "scalers": scalers,
            "notes": self.get_metadata(),
        }
        try:
            write_atomically(
                self.path, save(tensors, {k: json.dumps(v) for k, v in header.items()})
            )
            self.saved_step = trainer.global_step
        finally:
            self.last_attempt_time = time.monotonic()

    def restore(self) -> Any:
        """Load the checkpoint into the trainer and return its metadata, or None if absent."""
        if not self.path.is_file():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                header = {key: json.loads(value) for key, value in file.metadata().items()}
            tensors = load(self.path.read_bytes())
        except (SafetensorError, ValueError) as error:
            raise UserError(
                f"{self.path} is damaged ({error}); `ddb checkpoints --remove "
                f"{self.path.parent.name}` resets the stage to step 0"
            ) from None
        trainer = self.trainer
        for name, state in trainer.checkpoint_state.items():
            if isinstance(state, Tensor):
                state.copy_(tensors[f"{name}:"])
            else:
                state.load_state_dict(_select_by_prefix(name, tensors))
        for phase, (_, optimizer) in enumerate(trainer.phases):
            groups = range(len(optimizer.base_learning_rates))
            moments = {
                group: _select_by_prefix(f"optimiser.{phase}.{group}", tensors) for group in groups
            }
            optimizer.torch_optimizer.load_state_dict(
                optimizer.torch_optimizer.state_dict() | {"state": moments}
            )
            if header["scalers"][phase]:  # empty unless the run was in fp16
                optimizer.scaler.load_state_dict(header["scalers"][phase])
        upload = trainer.runtime.upload_tensors
        trainer.metrics.sums.update(upload(_select_by_prefix("watch.sums", tensors)))
        trainer.metrics.counts.update(upload(_select_by_prefix("watch.counts", tensors)))
        trainer.global_step = self.saved_step = header["step"]
        return header["notes"]
