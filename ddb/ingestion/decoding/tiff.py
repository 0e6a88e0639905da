"""Decode a TIFF file with rasterio. Imported on first use, since loading GDAL takes 0.1 s."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader, MemoryFile
from rasterio.session import DummySession
from rasterio.windows import Window

from ddb.core.errors import UserError
from ddb.core.intensity import MAX_BANDS
from ddb.ingestion.decoding.tiff_header import JPEG_COMPRESSIONS, Tag, TiffPage
from ddb.ingestion.pixel_data import PixelData

WHITE_IS_ZERO, PALETTE, CIELAB = 0, 3, 8  # values of Tag.PHOTOMETRIC
PREMULTIPLIED_ALPHA = 1  # a value of Tag.EXTRA_SAMPLES
RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
CMYK = (ColorInterp.cyan, ColorInterp.magenta, ColorInterp.yellow, ColorInterp.black)
MAX_DECODED_BYTES = 2**31  # of all bands of one image, window or TIFF tile


class _UngeoreferencedReader(DatasetReader):
    def read_transform(self) -> list[float]:
        """The identity. The base class warns about every file without a geotransform."""
        return [0, 1, 0, 0, 0, 1]


@contextmanager
def translate_gdal_errors() -> Iterator[None]:
    """Raise GDAL's innermost message as a ValueError."""
    try:
        yield
    except RasterioError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # GDAL's messages start with the name of the file.
        raise ValueError(str(cause).rpartition(".tif")[2].strip(":,' ")) from None


def decode_tiff(file: IO[bytes], page: TiffPage, origin: object, is_mask: bool) -> PixelData:
    """The whole first page, without its orientation applied."""
    _validate_decoded_size(page, page.size, origin)
    # Unconverted, since GDAL's RGB for CIELAB is off by up to 77 levels.
    prefix = "GTIFF_RAW:" if page.tags.get(Tag.PHOTOMETRIC) == CIELAB else ""
    # GDAL gets the bytes and never the name, so it sees no URL, /vsi path or sidecar file.
    with (
        translate_gdal_errors(),
        rasterio.Env(session=DummySession()),
        MemoryFile(_read_without_orientation(file, page)) as memory_file,
        _UngeoreferencedReader(
            prefix + memory_file.name, "GTiff", GEOREF_SOURCES="NONE"
        ) as dataset,
    ):
        return decode_dataset(dataset, page, origin, is_mask)


def _validate_decoded_size(page: TiffPage, size: tuple[int, int], origin: object) -> None:
    if page.band_count > MAX_BANDS:
        raise UserError(
            f"{origin} has {page.band_count} bands, and the limit is {MAX_BANDS}; "
            "write the bands in use to a new file with `rio stack --bidx`"
        )
    byte_count = math.prod(size) * page.band_count * math.ceil(page.bit_depth / 8)
    if byte_count > MAX_DECODED_BYTES:
        raise UserError(
            f"{origin} needs {byte_count / 2**30:,.1f} GiB to decode {size[0]}x{size[1]} pixels of "
            f"{page.band_count} band(s) at once, and the limit is {MAX_DECODED_BYTES // 2**30} "
            "GiB; cut it into tiles"
        )


def _read_without_orientation(file: IO[bytes], page: TiffPage) -> bytes:
    """GDAL ignores the orientation tag, except for CMYK and YCbCr, where it flips strips."""
    file.seek(0)
    content = file.read()
    if page.tags.get(Tag.ORIENTATION, 1) == 1:
        return content
    field = page.value_offsets[Tag.ORIENTATION]
    upright = (1).to_bytes(field.stop - field.start, page.byte_order)
    return b"".join([content[: field.start], upright, content[field.stop :]])


def _find_color_bands(colors: tuple[ColorInterp, ...], is_mask: bool) -> list[int] | None:
    """The indices, from 1, of a CMYK image's inks or of a mask's values; otherwise None."""
    for color_space in (RGB, CMYK) if is_mask else (CMYK,):
        if set(color_space) <= set(colors):
            return [colors.index(color) + 1 for color in color_space]
    if not is_mask:
        return None
    bands = [band for band, color in enumerate(colors, start=1) if color != ColorInterp.alpha]
    return bands[:3] if len(bands) >= 3 else bands[:1] or [1]


def decode_dataset(
    dataset: DatasetReader,
    page: TiffPage,
    origin: object,
    is_mask: bool = False,
    window: Window | None = None,
) -> PixelData:
    """All bands of `window` in an open TIFF with the header `page`. No orientation is applied."""
    if dataset.dtypes[0].startswith("complex"):
        raise UserError(f"{origin} holds complex numbers; save their amplitude instead")
    size = (int(window.width), int(window.height)) if window else page.size
    _validate_decoded_size(page, size, origin)
    _validate_decoded_size(page, dataset.block_shapes[0][::-1], origin)
    colors, notes = dataset.colorinterp, []
    descriptions = [name and name.strip() for name in dataset.descriptions]
    alpha, bands = None, list(dataset.indexes)
    # A description, such as `nir`, overrides GDAL's default of alpha for a fourth band.
    is_alpha = is_mask or (descriptions[-1] or "alpha").lower() in ("alpha", "a", "mask")
    if dataset.count > 1 and colors[-1] == ColorInterp.alpha and is_alpha:
        alpha = dataset.read(bands.pop(), window=window)
    color_bands = _find_color_bands(colors, is_mask)
    unused_bands = set(bands) - set(color_bands or bands)
    if is_mask and any(np.ptp(dataset.read(band, window=window)) for band in unused_bands):
        raise UserError(
            f"{origin} has {dataset.count} bands; save the mask with one band of class values, "
            "or three of colors"
        )
    bands = color_bands or bands
    values = np.moveaxis(dataset.read(bands, window=window), 0, -1)
    valid_mask = None
    if dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]:
        valid_mask = dataset.read_masks(1, window=window) != 0

    if color_bands and len(bands) == len(CMYK):
        maximum = np.iinfo(values.dtype).max
        brightness = (maximum - values).astype(np.float32)
        values = (brightness[..., :3] * brightness[..., 3:] / maximum).round().astype(values.dtype)
    is_premultiplied = page.tags.get(Tag.EXTRA_SAMPLES) == PREMULTIPLIED_ALPHA
    if is_premultiplied and alpha is not None and values.dtype == np.uint8:
        straight = values * np.uint16(255) // alpha.clip(min=1)[..., None]
        values = straight.clip(max=255).astype(np.uint8)
    values = values[..., 0] if len(bands) == 1 else values
    nodata = dataset.nodata
    if nodata is not None and values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            nodata = float(values.dtype.type(nodata))

    palette, photometric = None, page.tags.get(Tag.PHOTOMETRIC)
    maximum = 2**page.bit_depth - 1
    if photometric == PALETTE:
        colormap = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
        palette = np.pad(colormap, [(0, max(0, 256 - len(colormap))), (0, 0)])
    elif photometric == CIELAB:
        if page.bit_depth != 8:
            raise UserError(f"{origin} is {page.bit_depth}-bit CIELAB; save it as RGB")
        values = np.asarray(Image.frombytes("LAB", size, values.tobytes()).convert("RGB"))
    elif is_mask:
        values = values.astype(bool) if maximum == 1 and values.ndim == 2 else values
    elif values.dtype == np.uint8:
        values = _convert_to_display_levels(values, page)
        nodata = (
            None if nodata is None else float(_convert_to_display_levels(np.array(nodata), page))
        )
    elif photometric == WHITE_IS_ZERO:
        notes.append(f"WhiteIsZero is not applied to {values.dtype}: low values are dark")
    is_converted = bool(color_bands) or photometric in (PALETTE, CIELAB)
    return PixelData(
        values,
        palette,
        alpha,
        1,
        nodata,
        tuple(notes),
        is_lossy=page.tags.get(Tag.COMPRESSION) in JPEG_COMPRESSIONS,
        band_names=() if is_converted else tuple(descriptions),
        band_colors=() if is_converted else tuple(color.name for color in colors),
        valid_mask=valid_mask,
        is_alpha_ambiguous=not is_premultiplied,
        is_plain_tiff=not page.has_geotiff_tags,
    )


def _convert_to_display_levels(values: np.ndarray, page: TiffPage) -> np.ndarray:
    """Stored values of up to 8 bits as 0 to 255, with 0 as black."""
    maximum = 2**page.bit_depth - 1
    values = maximum - values if page.tags.get(Tag.PHOTOMETRIC) == WHITE_IS_ZERO else values
    return values if maximum == 255 else (values * (255 / maximum)).round().astype(np.uint8)
