"""Random access to the slices of a volume that can only be decoded from start to end."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import batched, chain

import numpy as np

from ddb.core.errors import DISK_FULL_ERRNOS, UserError

CHUNK_BYTES = 2**23


class SliceSpool:
    """Slices in an unnamed temporary file, so that memory does not grow with the volume."""

    def __init__(self, planes: Iterable[np.ndarray], plane_count: int, axis: int = 0) -> None:
        """Store the slices along `axis` of `np.stack(planes)`."""
        self._file, self._lock = tempfile.TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        planes = iter(planes)
        first = next(planes)
        shape = [plane_count, *first.shape]
        self.slice_count, self.slice_shape, self.dtype = shape.pop(axis), shape, first.dtype
        self._slice_bytes = plane_count * first.nbytes // self.slice_count
        chunk_size, plane_index = max(1, CHUNK_BYTES // first.nbytes) if axis else 1, 0
        for chunk in batched(chain([first], planes), chunk_size):
            if axis == 0:
                self._write(plane_index * first.nbytes, chunk[0])
            else:  # the chunk holds some rows of every slice
                offset = plane_index * first.nbytes // self.slice_count
                for index, rows in enumerate(np.moveaxis(np.stack(chunk), axis, 0)):
                    self._write(index * self._slice_bytes + offset, rows)
            plane_index += len(chunk)
        if plane_index != plane_count:
            raise ValueError(f"it holds {plane_index} of {plane_count} frames")

    def _write(self, offset: int, values: np.ndarray) -> None:
        self._file.seek(offset)
        content = memoryview(values.tobytes())
        try:
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS:
                raise
            raise UserError(
                f"{tempfile.gettempdir()} has no space for a decoded volume; free some, or set "
                "TMPDIR to another directory"
            ) from None

    def read_slice(self, index: int) -> np.ndarray:
        content = bytearray(self._slice_bytes)
        with self._lock:
            self._file.seek(index * self._slice_bytes)
            self._file.readinto(content)
        return np.frombuffer(content, self.dtype).reshape(self.slice_shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read_slice, range(self.slice_count))
