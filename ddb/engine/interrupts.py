"""Signal handling, so that a stage cleans up and training stops between steps."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WORKER_GRACE_SECONDS = 120
REPEAT_SECONDS = 1  # A signal to a process group arrives again from each process that forwards it.


@contextmanager
def _handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    # An ignored signal, as under nohup, stays ignored.
    handled = [signum for signum in STOP_SIGNALS if signal.getsignal(signum) != signal.SIG_IGN]
    previous = {n: signal.signal(n, lambda signum, _: handler(signum)) for n in handled}
    try:
        yield
    finally:
        for signum, previous_handler in previous.items():
            signal.signal(signum, previous_handler)


@contextmanager
def raise_on_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt at a stop signal, unless it repeats one within REPEAT_SECONDS."""
    last_time = -math.inf

    def handle_signal(_: int) -> None:
        nonlocal last_time
        if time.monotonic() - last_time > REPEAT_SECONDS:
            last_time = time.monotonic()
            raise KeyboardInterrupt

    with _handle_stop_signals(handle_signal):
        yield


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether a stop signal has arrived. The caller must poll it."""
    received: list[int] = []
    with _handle_stop_signals(received.append):
        yield lambda: bool(received)


def delay_worker_exit(worker_id: int) -> None:
    """A data loader worker that exited first would crash the trainer before it checkpoints."""
    for signum in STOP_SIGNALS:
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda *_: signal.alarm(WORKER_GRACE_SECONDS))
