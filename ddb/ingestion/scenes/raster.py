"""Open a TIFF file with GDAL for reading in windows. Imported on first use, like rasterio."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rasterio
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader
from rasterio.session import DummySession
from rasterio.windows import Window

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import PixelData, translate_errors
from ddb.ingestion.decoding.tiff import decode_dataset
from ddb.ingestion.decoding.tiff_header import TiffPage

BLOCK_CACHE_BYTES = 32 * 2**20  # GDAL's default is 5% of the machine's memory
MAX_BLOCK_BYTES = 512 * 2**20  # of one tile or strip, which is decoded whole


class SilentGeoreferencing:
    """A mixin for rasterio's datasets, which otherwise warn about a file without a geotransform."""

    def _has_gcps_or_rpcs(self) -> bool:
        return True


class _Reader(SilentGeoreferencing, DatasetReader):
    pass


def create_gdal_environment() -> rasterio.Env:
    """GDAL neither reads nor writes a sidecar file in it, and looks for no cloud credentials."""
    return rasterio.Env(
        session=DummySession(),
        GDAL_CACHEMAX=BLOCK_CACHE_BYTES,
        GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR",
        GDAL_PAM_ENABLED=False,
    )


def describe_gdal_error(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error)


@contextmanager
def open_raster(path: Path, page_offset: int | None = None) -> Iterator[DatasetReader]:
    """Any error inside the block is raised as a UserError that names `path`.

    GDAL gets a file descriptor and one driver, so it sees no URL, /vsi path, VRT or sidecar file.
    `page_offset` is the position in the file of a page other than the first.
    """
    with translate_errors(path), path.open("rb") as file, create_gdal_environment():
        descriptor = str(file.fileno())
        name = f"GTIFF_DIR:off:{page_offset}:" * bool(page_offset) + f"/dev/fd/{descriptor}"
        try:
            with _Reader(name, "GTiff", GEOREF_SOURCES="INTERNAL") as dataset:
                yield dataset
        except RasterioError as error:
            message = describe_gdal_error(error).replace(name, "")
            raise ValueError(message.removeprefix(descriptor).strip(":,' ")) from None


def decode_region(
    dataset: DatasetReader, page: TiffPage, path: Path, region: tuple[slice, slice], is_mask: bool
) -> PixelData:
    """`dataset` is from `open_raster`. An error has the same text for every region of the file."""
    height, width = dataset.block_shapes[0]
    if height * width * dataset.count * math.ceil(page.bit_depth / 8) > MAX_BLOCK_BYTES:
        raise UserError(
            f"{path} is stored in blocks of {width}x{height} pixels, which are too large to "
            "decode; rewrite it in tiles, with `rio convert IN OUT --co tiled=yes`"
        )
    try:
        return decode_dataset(dataset, page, path, is_mask, Window.from_slices(*region))
    except RasterioError:
        raise ValueError("its pixel data is damaged or truncated") from None
