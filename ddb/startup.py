"""Starting and ending a process quickly."""

import atexit
import gc
import os
import sys
import warnings


def collect_garbage_rarely() -> None:
    """torch and MLflow import millions of lasting objects; scanning them takes seconds a stage."""
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def ignore_pillow_warnings() -> None:
    """For ddb's own processes, which have their own size limit and need no EXIF but orientation."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _skip_final_collection() -> None:
    gc.freeze()
    # Triton's bindings would list what stays as leaks. Errors have been printed by now.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
