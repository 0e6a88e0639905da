"""Write a mask or a confidence map as a tiled GeoTIFF. Imported on first use, like rasterio."""

import errno
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rasterio.errors import RasterioError
from rasterio.io import DatasetWriter, MemoryFile
from rasterio.windows import Window

from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.core.errors import UserError
from ddb.inference.tiling import Region
from ddb.ingestion.scenes.georeference import Georeference
from ddb.ingestion.scenes.raster import (
    SilentGeoreferencing,
    create_gdal_environment,
    describe_gdal_error,
    open_raster,
)
from ddb.ingestion.scenes.scene_header import Size

BLOCK_SIDE = 256
MIN_FREE_BYTES = 2**20  # with less, a failed write is put down to a full disk


class _Writer(SilentGeoreferencing, DatasetWriter):
    pass


def _create_dataset(
    name: str, size: Size, georeference: Georeference | None, classes: Classes | None
) -> DatasetWriter:
    """A mask with `classes`, and otherwise a confidence map."""
    georeference = georeference or Georeference()
    dataset = _Writer(
        name,
        "w",
        driver="GTiff",
        height=size[0],
        width=size[1],
        count=1,
        dtype="uint8",
        nodata=IGNORE_INDEX if classes else 0,  # a class's probability is at least 1 / 255
        crs=georeference.crs,
        transform=georeference.transform,
        gcps=None if georeference.transform else list(georeference.gcps) or None,
        rpcs=georeference.rpcs,
        tiled=True,
        blockxsize=BLOCK_SIDE,
        blockysize=BLOCK_SIDE,
        compress="deflate",
        bigtiff="if_safer",
    )
    dataset.set_band_description(1, "class" if classes else "confidence")
    if classes:
        dataset.write_colormap(1, dict(enumerate(map(tuple, classes.build_palette().tolist()))))
        dataset.update_tags(1, **{f"CLASS_{i}": name for i, name in enumerate(classes.names)})
    else:
        dataset.scales = (1 / 255,)
    return dataset


def encode_geotiff(
    values: np.ndarray, georeference: Georeference | None, classes: Classes | None
) -> bytes:
    """The file of (H, W) uint8 `values`: a mask with `classes`, and otherwise a confidence map."""
    size = values.shape[0], values.shape[1]
    with create_gdal_environment(), MemoryFile() as file:
        with _create_dataset(file.name, size, georeference, classes) as dataset:
            dataset.write(values, 1)
        return bytes(file.getbuffer())


class _RowBuffer:
    """Writes whole rows of blocks. A partly written block would be compressed and stored twice."""

    def __init__(self, dataset: DatasetWriter) -> None:
        self.dataset, self.top = dataset, 0
        self.rows = np.empty((0, dataset.width), np.uint8)  # from the row `top` on
        self.checksums: list[tuple[Window, int]] = []

    def add_region(self, region: Region, values: np.ndarray) -> None:
        rows, columns = region
        start, stop = rows.start - self.top, rows.stop - self.top
        if stop > len(self.rows):
            self.rows = np.pad(self.rows, [(0, stop + BLOCK_SIDE - len(self.rows)), (0, 0)])
        self.rows[start:stop, columns] = values
        if columns.stop < self.dataset.width:
            return
        count = stop if rows.stop == self.dataset.height else stop - stop % BLOCK_SIDE
        for offset in range(0, count, BLOCK_SIDE):
            strip = self.rows[offset : min(offset + BLOCK_SIDE, count)]
            window = Window(0, self.top + offset, self.dataset.width, len(strip))
            self.dataset.write(strip, 1, window=window)
            self.checksums.append((window, zlib.crc32(strip.data)))
        self.rows[: stop - count] = self.rows[count:stop]
        self.top += count


@contextmanager
def stream_geotiff(
    path: Path, size: Size, georeference: Georeference | None, classes: Classes | None
) -> Iterator[Callable[[Region, np.ndarray], None]]:
    """Yield a function that writes the (h, w) uint8 values of a region. Raises OSError.

    The regions partition the image, in row-major order.
    """
    try:
        with (
            path.open("w+b") as file,
            create_gdal_environment(),
            _create_dataset(f"/dev/fd/{file.fileno()}", size, georeference, classes) as dataset,
        ):
            yield (buffer := _RowBuffer(dataset)).add_region
    except RasterioError as error:
        raise _create_write_error(path, describe_gdal_error(error)) from None
    if not _has_checksums(path, buffer.checksums):  # rasterio raises no error of the final flush
        raise _create_write_error(path, "the file differs from what was written")


def _has_checksums(path: Path, checksums: list[tuple[Window, int]]) -> bool:
    try:
        with open_raster(path) as dataset:
            return all(
                zlib.crc32(dataset.read(1, window=window).data) == checksum
                for window, checksum in checksums
            )
    except UserError:
        return False


def _create_write_error(path: Path, reason: str) -> OSError:
    is_full = shutil.disk_usage(path.parent).free < MIN_FREE_BYTES
    return OSError(errno.ENOSPC if is_full else errno.EIO, reason)
