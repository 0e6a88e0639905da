"""Parallel maps with ordered results and a bounded number of them in memory."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

from ddb.startup import ignore_pillow_warnings

# Decoders release the GIL, so threads saturate a few cores. Processes scale to many, but must
# amortize their startup and the copying of each result.
PROCESS_POOL_MIN_ITEMS, PROCESS_POOL_MIN_CPUS = 2000, 5


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`function` and the items must be picklable."""
    if len(items) < PROCESS_POOL_MIN_ITEMS or get_cpu_count() < PROCESS_POOL_MIN_CPUS:
        return threaded_map(function, items)
    pool = ProcessPoolExecutor(
        get_cpu_count(), multiprocessing.get_context("spawn"), _initialize_worker
    )
    return ordered_map(pool, function, items)


def threaded_map[T, R](
    function: Callable[[T], R], items: Iterable[T], prefetch_count: int | None = None
) -> Iterator[R]:
    """At most `prefetch_count` results are computed ahead of the consumer."""
    return ordered_map(ThreadPoolExecutor(get_cpu_count()), function, items, prefetch_count)


def _initialize_worker() -> None:
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"
    ignore_pillow_warnings()


def ordered_map[T, R](
    pool: Executor,
    function: Callable[[T], R],
    items: Iterable[T],
    prefetch_count: int | None = None,
) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    prefetch_count = 3 * get_cpu_count() if prefetch_count is None else prefetch_count
    with pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
