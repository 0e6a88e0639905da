"""Errors that are shown as a message, without a traceback."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
# torch and cuDNN have no exception type of their own for most of these.
OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "bad_alloc",
    "_STATUS_ALLOC_FAILED",
)
PEER_FAILURE_MESSAGES = (
    "by peer",
    "Timed out waiting",
    "NCCL communicator was aborted",
    "Broken pipe",
)


class UserError(Exception):
    """An error that the user can fix. The message names the file or key, and the remedy."""


class Interrupted(KeyboardInterrupt):
    """A requested interruption. The message says what has been saved."""


class StageSkipped(Exception):
    """An optional stage has nothing to do. The message is the reason."""


class LaunchRequired(Exception):
    """The stage has to be started again, as several processes."""


class RankFinished(Exception):
    """This process has no further part in its stage. The main process reports the outcome."""


def return_error_message[**P, R](function: Callable[P, R]) -> Callable[P, R | str]:
    """Return a UserError's message instead of raising it, so one invalid file aborts no batch."""

    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R | str:
        try:
            return function(*args, **kwargs)
        except UserError as error:
            return str(error)

    return wrapper


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def describe_os_error(error: OSError) -> str:
    if error.errno in DISK_FULL_ERRNOS:
        return f"the disk is full, so {error.filename or 'a file'} was not written; free some space"
    return str(error)


@contextmanager
def exit_on_user_error(out_of_memory_hint: str, resume_hint: str = "") -> Iterator[None]:
    """Print user, disk and out-of-memory errors without a traceback, and exit with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr, for an ASCII locale
    try:
        yield
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(". ".join(filter(None, [f"Error: {describe_os_error(error)}", resume_hint])))
    except KeyboardInterrupt as interrupt:
        sys.exit(". ".join(filter(None, ["Stopped", str(interrupt), resume_hint])))
    except (MemoryError, RuntimeError) as error:
        if is_under_torchrun() and any(text in str(error) for text in PEER_FAILURE_MESSAGES):
            cause = str(error).splitlines()[0][:200]
            sys.exit(f"Error: another process has ended or hangs ({cause}). {resume_hint}")
        has_memory_message = any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES)
        if not isinstance(error, MemoryError) and not has_memory_message:
            raise
        sys.exit(f"Error: out of memory; {out_of_memory_hint}")


def format_truncated_list(items: Sequence[object], limit: int = 8) -> str:
    """Join the first `limit` items, as in 'a, b and 3 more'."""
    joined = ", ".join(str(item) for item in items[:limit])
    return joined if len(items) <= limit else f"{joined} and {len(items) - limit} more"
