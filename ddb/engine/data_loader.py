"""A data loader whose randomness depends only on (seed, step, index in the batch)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from ddb.core.batch import SampleContext
from ddb.engine.interrupts import delay_worker_exit
from ddb.engine.runtime import Runtime

Sampler = Callable[[SampleContext], Any]


@dataclass(frozen=True)
class _SamplerDataset(Dataset[Any]):
    sampler: Sampler
    seed: int

    def __getitem__(self, index: int) -> Any:
        return self.sampler(SampleContext(self.seed, int(index)))


def build_data_loader(
    sampler: Sampler, seed: int, steps: range, batch_size: int, runtime: Runtime
) -> Iterable[Any]:
    """Load this rank's shard of the batches of `steps`, which may start anywhere in the run."""
    indices = np.arange(steps.start * batch_size, steps.stop * batch_size)
    shard_size = batch_size // runtime.process_group.world_size
    return DataLoader(
        _SamplerDataset(sampler, seed),
        shard_size,
        sampler=indices.reshape(-1, runtime.process_group.world_size, shard_size)[
            :, runtime.process_group.rank
        ].ravel(),
        num_workers=runtime.worker_count,
        # Other start methods would import torch again and copy the memory-mapped images.
        multiprocessing_context="fork" if runtime.worker_count else None,
        worker_init_fn=delay_worker_exit,
        pin_memory=runtime.device.type == "cuda",
    )
