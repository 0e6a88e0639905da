"""Collective operations. All processes of a stage must make the same calls in the same order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 writes files and logs."""
        return self.rank == 0

    def select_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's items. Each item belongs to exactly one rank; a shard may be empty."""
        return items[self.rank :: self.world_size]

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values := values.clone())
        return values

    def all_reduce_mean_(self, values: Tensor) -> None:
        if self.world_size > 1:
            dist.all_reduce(values.div_(self.world_size))

    def all_gather(self, values: Tensor) -> Tensor:
        """Concatenate each rank's (N, ...) into (world_size * N, ...), in global batch order."""
        if self.world_size == 1:
            return values
        ranks = torch.arange(self.world_size, device=values.device).view(-1, *[1] * values.ndim)
        return (
            self.all_reduce(torch.where(ranks == self.rank, values, 0))
            .flatten(0, 1)
            .to(values.dtype)
        )

    def broadcast(self, values: Tensor) -> None:
        if self.world_size > 1:
            dist.broadcast(contiguous := values.contiguous(), 0)
            values.copy_(contiguous)

    def all_reduce_any(self, *flags: bool) -> list[bool]:
        """Return the logical OR of each flag over all ranks, without synchronizing a GPU."""
        return [bool(count) for count in self.all_reduce(torch.tensor(flags).int()).tolist()]

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return every rank's value, in rank order. Tensors in `value` must be on the CPU."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.all_gather_object(None)  # through Gloo, which needs no GPU

    def map_ordered[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield all results in order. Each rank computes only its shard."""
        for start in range(0, len(items), self.world_size):
            local_results = [
                function(item) for item in self.select_shard(items[start : start + self.world_size])
            ]
            for results in self.all_gather_object(local_results):
                yield from results


SINGLE_PROCESS = ProcessGroup()
