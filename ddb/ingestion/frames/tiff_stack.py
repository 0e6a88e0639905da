"""Read a multi-page TIFF. tifffile tells the frames from the channels, and GDAL decodes a page."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import PixelData, translate_errors
from ddb.ingestion.decoding.tiff_header import read_tiff_pages
from ddb.ingestion.frames.frame import (
    Frame,
    FrameSequence,
    FrameSource,
    build_band_pixels,
    validate_frame_size,
    validate_volume_bytes,
)
from ddb.ingestion.scenes.scene_header import MAX_PLAIN_BYTES

TIFFFILE_IMAGEJ_VERSION = "1.11a"
MAX_UNLABELED_CHANNELS = 4
MAX_INTERLEAVED_BANDS, MIN_INTERLEAVED_SIDE = 24, 32
DEFAULT_AXIS_NOTE = (
    "the ImageJ channels are tifffile's default, and are read as frames; to read them as bands, "
    "save the file as OME-TIFF with the axes CYX"
)
MIN_IS_BLACK, RGB = 1, 2  # photometric interpretations


class RawLayout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StackFrame(FrameSource):
    offsets: tuple[int, ...]  # for each channel: of its page's header or, with `raw`, its pixels
    raw: RawLayout | None
    channel_names: tuple[str | None, ...]

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        with translate_errors(self.path):
            pages = [self._read_page(offset, is_mask) for offset in self.offsets]
            if len(pages) == 1:
                return pages[0]
            if any(page.values.shape != pages[0].values.shape for page in pages):
                raise ValueError("its channels differ in size")
        values = np.dstack([page.values for page in pages])
        is_named = values.shape[2] == len(self.channel_names)
        return build_band_pixels(
            values, self.channel_names if is_named else (None,) * len(values.T)
        )

    def _read_page(self, offset: int, is_mask: bool) -> PixelData:
        if self.raw:
            dtype, shape = self.raw
            values = np.fromfile(self.path, dtype, math.prod(shape), offset=offset).reshape(shape)
            return PixelData(values.astype(dtype.newbyteorder("=")), None, None, 1)
        from ddb.ingestion.decoding.tiff import decode_dataset
        from ddb.ingestion.scenes.raster import open_raster

        with self.path.open("rb") as file:
            header = next(read_tiff_pages(file))
        with open_raster(self.path, page_offset=offset) as dataset:
            return decode_dataset(dataset, header, self.path, is_mask)


@dataclass(frozen=True)
class InterleavedImage(FrameSource):
    """An (H, W, C) array, which tifffile stores as H pages unless C is 3 or 4."""

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        with _open_tiff(self.path) as tiff:
            values = tiff.asarray()
        if values.ndim == 2 or values.shape[2] == 1:
            return PixelData(values.reshape(self.size), None, None, 1)
        return build_band_pixels(values, (None,) * values.shape[2])


class _RaisingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            raise ValueError("its pages are truncated or damaged")


@contextmanager
def _open_tiff(path: Path) -> Iterator[Any]:
    """tifffile only logs a broken chain of pages, and would return the frames before it."""
    import tifffile

    tifffile.logger().addHandler(handler := _RaisingHandler())
    try:
        # An OME-TIFF can name other files, which are not opened.
        with translate_errors(path), tifffile.TiffFile(path, _multifile=False) as tiff:
            yield tiff
    finally:
        tifffile.logger().removeHandler(handler)


def open_tiff_stack(path: Path, name: str) -> FrameSequence:
    sources: list[StackFrame] = []
    with _open_tiff(path) as tiff:
        if image := _find_interleaved_image(tiff, path):
            return FrameSequence("stack", name, [Frame(path, image, 0)], [path])
        first, notes = tiff.pages.first, []
        size = first.imagelength, first.imagewidth
        validate_frame_size(path, size, int((tiff.imagej_metadata or {}).get("images", 1)))
        has_channels = not _has_default_channel_axis(tiff)
        if not has_channels:
            notes.append(DEFAULT_AXIS_NOTE)
        channel_names = _read_channel_names(tiff)
        all_series = [item for item in tiff.series if not item.keyframe.is_reduced]
        for series in all_series:
            page = series.keyframe
            if (page.imagelength, page.imagewidth) != size:
                notes.append("pages of another size than the first are skipped")
                continue
            if (page.shape, page.dtype) != (first.shape, first.dtype):
                raise UserError(f"{path} has pages of different types; save each type separately")
            validate_frame_size(path, size, len(sources) + series.size // page.size)
            validate_volume_bytes(path, page.nbytes)
            axes = _list_page_axes(series)
            offsets, raw = _locate_pages(series, path)
            offsets = offsets.reshape([length for _, length in axes])
            if has_channels and "C" in (axis_names := [axis for axis, _ in axes]):
                offsets = np.moveaxis(offsets, axis_names.index("C"), -1)
                del axes[axis_names.index("C")]
            else:
                offsets = offsets[..., None]
            is_8_bit = page.dtype in (np.uint8, bool)
            sources += [
                StackFrame(path, size, is_8_bit, tuple(channels), raw, channel_names)
                for channels in offsets.reshape(-1, offsets.shape[-1]).tolist()
            ]
        if len(all_series) > 1 or not has_channels:
            axes = [("Z", len(sources))]
    frames = [
        Frame(path, source, 0, number=number if len(sources) > 1 else None)
        for number, source in enumerate(sources)
    ]
    unique_notes = tuple(dict.fromkeys(notes))
    return FrameSequence("stack", name, frames, [path], notes=unique_notes, page_axes=tuple(axes))


def _find_interleaved_image(tiff: Any, path: Path) -> InterleavedImage | None:
    """None unless the pages are far too narrow to be frames."""
    if not tiff.is_shaped or tiff.pages.first.imagewidth > MAX_INTERLEAVED_BANDS:
        return None
    series, *others = tiff.series
    if others or series.axes != "QYX" or min(series.shape[:2]) < MIN_INTERLEAVED_SIDE:
        return None
    validate_frame_size(path, series.shape[:2], 1)
    if series.nbytes > MAX_PLAIN_BYTES:
        raise UserError(
            f"{path} declares {series.nbytes / 2**30:.1f} GiB of values, with a page for each row; "
            'save it with planarconfig="contig", so that it can be read in windows'
        )
    return InterleavedImage(path, series.shape[:2], series.dtype == np.uint8)


def _has_default_channel_axis(tiff: Any) -> bool:
    """`tifffile.imwrite(stack, imagej=True)` declares the first axis as channels unless told."""
    metadata = tiff.imagej_metadata or {}
    return bool(
        metadata.get("ImageJ") == TIFFFILE_IMAGEJ_VERSION
        and metadata.get("channels") == metadata.get("images")
        and metadata.get("channels", 1) > MAX_UNLABELED_CHANNELS
        and not {"Labels", "LUTs", "Ranges"} & metadata.keys()
    )


def _read_channel_names(tiff: Any) -> tuple[str | None, ...]:
    if not tiff.is_ome:
        return ()
    pixels = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
    channels = [] if pixels is None else pixels.findall("{*}Channel")
    return tuple(channel.get("Name") for channel in channels)


def _list_page_axes(series: Any) -> list[tuple[str, int]]:
    """The leading axes of a series, which count its pages."""
    axes: list[tuple[str, int]] = []
    for axis in zip(series.axes, series.shape, strict=True):
        if math.prod(length for _, length in axes) * series.keyframe.size < series.size:
            axes.append(axis)
    return axes


def _locate_pages(series: Any, path: Path) -> tuple[np.ndarray, RawLayout | None]:
    """The (N,) file offsets of the pages, and their layout if they need no decoder."""
    page = series.keyframe
    is_plain = (page.photometric, page.axes) in ((MIN_IS_BLACK, "YX"), (RGB, "YXS"))
    if (
        series.dataoffset is not None
        and (series.is_truncated or is_plain)
        and page.shape[2:] < (4,)
    ):
        if series.dataoffset + series.nbytes > path.stat().st_size:
            raise ValueError("it holds fewer pixels than its header declares")
        offsets = series.dataoffset + page.nbytes * np.arange(series.size // page.size)
        return offsets, RawLayout(page.dtype.newbyteorder(series.parent.byteorder), page.shape)
    if any(item is None for item in series):
        raise ValueError("some of its pages are missing, or in other files")
    return np.array([item.offset for item in series]), None
