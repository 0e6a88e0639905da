"""Keep the readers of the latest files open, so that each frame does not start from the first."""

import os
import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from ddb.core.errors import UserError, return_error_message
from ddb.ingestion.decoding.image_decoder import translate_errors
from ddb.ingestion.frames.frame import FrameSource


def cache_reader[Source: FrameSource, Reader](
    max_count: int,
) -> Callable[[Callable[[Source], Reader]], Callable[[Source], Reader]]:
    """Call a function once for each source, even from several threads. A UserError is kept too."""

    def decorate(open_reader: Callable[[Source], Reader]) -> Callable[[Source], Reader]:
        cache_lock = threading.Lock()

        @lru_cache(max_count)
        def get_entry(*key: object) -> tuple[threading.Lock, list[Any]]:
            return threading.Lock(), []

        @wraps(open_reader)
        def get_reader(source: Source) -> Reader:
            with translate_errors(source.path):
                status = source.path.stat()
            with cache_lock:
                # A forked process must not share its parent's file offsets.
                version = status.st_ino, status.st_size, status.st_mtime_ns, os.getpid()
                entry_lock, result = get_entry(source, version)
            with entry_lock:
                if not result:
                    result.append(return_error_message(open_reader)(source))
            if isinstance(result[0], str):
                raise UserError(result[0])
            return result[0]

        return get_reader

    return decorate
