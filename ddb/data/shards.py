"""A list of uint8 or uint16 arrays of any shapes, stored in a few memory-mapped files."""

from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

SHARD_BYTES = 2**31


def _get_shard_path(stem: Path, shard: int, dtype: np.dtype) -> Path:
    return stem.with_name(f"{stem.name}-{shard:03}.u{8 * dtype.itemsize}")


def _get_index_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}-index.npy")


def has_shards(stem: Path) -> bool:
    return _get_index_path(stem).is_file()


def delete_shards(stem: Path) -> None:
    for path in list(stem.parent.glob(f"{stem.name}-*")):
        path.unlink()


class ShardWriter:
    def __init__(
        self, stem: Path, shard_bytes: int = SHARD_BYTES, dtype: DTypeLike = np.uint8
    ) -> None:
        self.stem, self.shard_bytes, self.shard = stem, shard_bytes, 0
        self.dtype = np.dtype(dtype)
        self.file: BinaryIO = _get_shard_path(stem, 0, self.dtype).open("wb")
        self.index: list[tuple[int, ...]] = []

    def append(self, array: np.ndarray) -> None:
        """Add an (H, W) or (H, W, C) array, which may be empty."""
        if array.itemsize != self.dtype.itemsize:
            raise TypeError(f"expected an array of {self.dtype}; got {array.dtype}")
        if self.file.tell() and self.file.tell() + array.nbytes > self.shard_bytes:
            self.file.close()
            self.shard += 1
            self.file = _get_shard_path(self.stem, self.shard, self.dtype).open("wb")
        self.index.append((self.shard, self.file.tell(), *array.shape))
        self.file.write(array.tobytes())

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.file.close()
        np.save(_get_index_path(self.stem), np.array(self.index, np.int64))


class ShardReader:
    def __init__(self, stem: Path) -> None:
        self.stem = stem
        self.index = np.load(_get_index_path(stem))
        is_16_bit = _get_shard_path(stem, 0, np.dtype(np.uint16)).is_file()
        self.dtype = np.dtype(np.uint16 if is_16_bit else np.uint8)
        self.maps: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> np.ndarray:
        """A read-only view; only the pages that are accessed are read from disk."""
        shard, offset, *shape = self.index[position].tolist()
        if shard not in self.maps:
            path = _get_shard_path(self.stem, shard, self.dtype)
            self.maps[shard] = np.memmap(path, np.uint8, "r")
        return np.ndarray(shape, self.dtype, self.maps[shard], offset)

    def __reduce__(self) -> tuple[Callable[..., "ShardReader"], tuple[Any, ...]]:
        # Data loader workers map the files again instead of receiving a copy of the data.
        return ShardReader, (self.stem,)
