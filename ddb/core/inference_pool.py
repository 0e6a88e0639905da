"""Concurrent inference on model replicas. One image saturates neither the CPU nor a GPU."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ddb.core.parallel import ordered_map

MAX_WORKER_COUNT = 4  # each holds the activations of one image
# On images above half of this, a CPU's intra-op threads are efficient, and need less memory.
MAX_CONCURRENT_STAGE_PIXELS = 2**18


class HasDevice(Protocol):
    @property
    def device(self) -> torch.device: ...


def compute_stage_concurrency(device: torch.device, images: Iterable[np.ndarray]) -> int:
    """The `max_workers` of a stage's pass over memory-mapped (H, W, C) `images`."""
    if device.type != "cpu":
        return 1
    max_pixel_count = max((math.prod(image.shape[:2]) for image in images), default=1)
    return max(MAX_CONCURRENT_STAGE_PIXELS // max_pixel_count, 1)


def _replicate_model[Model](model: Model) -> Model:
    """A deep copy that shares the weights of `model`: a network, or an object that holds some.

    Some timm encoders store features on the module during a forward pass.
    """
    members = tree_leaves([model, getattr(model, "__dict__", None)])
    networks = [member for member in members if isinstance(member, nn.Module)]
    memo = {id(weights): weights for network in networks for weights in network.parameters()}
    return copy.deepcopy(model, memo)


def map_with_replicas[Model: HasDevice, T, R](
    function: Callable[[Model, T], R], model: Model, items: Iterable[T], max_workers: int
) -> Iterator[R]:
    """Map in order on up to `max_workers` threads, which divide torch's intra-op threads."""
    thread_count, on_gpu = torch.get_num_threads(), model.device.type == "cuda"
    worker_count = min(max_workers, 2 if on_gpu else min(MAX_WORKER_COUNT, thread_count))
    if worker_count < 2:
        yield from (function(model, item) for item in items)
        return
    replicas = [_replicate_model(model) for _ in range(worker_count)]
    thread_state = threading.local()

    def initialize_worker() -> None:
        thread_state.model = replicas.pop()
        if on_gpu:
            torch.cuda.set_device(model.device)
        else:
            torch.set_num_threads(thread_count // worker_count)

    pool = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        yield from ordered_map(
            pool, lambda item: function(thread_state.model, item), items, worker_count
        )
    finally:
        torch.set_num_threads(thread_count)
