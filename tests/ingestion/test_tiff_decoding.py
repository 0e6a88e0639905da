"""TIFF files as tifffile, Pillow and GDAL write them, and PIL images that have lost bits."""

import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image, ImageOps

from ddb.core.errors import UserError
from ddb.core.intensity import IntensityRange
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.decoding.image_decoder import (
    decode_pillow_image,
    has_high_bit_depth,
    read_pixels,
    read_size,
)
from ddb.ingestion.sample_reader import SampleReader
from tests.support.band_datasets import convert_to_rgb

RGB = np.random.default_rng(0).integers(256, size=(20, 28, 3), dtype=np.uint8)
GRAYSCALE = RGB[..., 0]
RGB_12_BIT = RGB.astype(np.uint16) * 16


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


def read_rgb(path):
    return convert_to_rgb(read_pixels(path), path)


def write_geotiff(path, values, **options):
    height, width, count = values.shape
    transform = rasterio.Affine(10, 0, 0, 0, -10, 0)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, None, transform, values.dtype, **options
    ) as dataset:
        dataset.write(np.moveaxis(values, -1, 0))


@pytest.mark.parametrize("dtype", ["i1", "u1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
def test_every_sample_layout_gives_the_stored_values(path, dtype):
    rng = np.random.default_rng(list(dtype.encode()))
    expected = (RGB // 2 - (0 if dtype[0] == "u" else np.int16(50))).astype(dtype)
    for planar_config in ("contig", "separate") * 3:
        tifffile.imwrite(
            path,
            expected if planar_config == "contig" else np.moveaxis(expected, -1, 0),
            planarconfig=planar_config,
            photometric=str(rng.choice(["rgb", "minisblack"])),
            byteorder=str(rng.choice(["<", ">"])),
            bigtiff=bool(rng.integers(2)),
            tile=(16, 16) if rng.integers(2) else None,
            compression="zlib" if rng.integers(2) else None,
        )
        assert np.array_equal(read_pixels(path).values, expected)
        assert (read_size(path), has_high_bit_depth(path)) == ((20, 28), dtype != "u1")


@pytest.mark.parametrize("orientation", [1, 3, 4, 6])
@pytest.mark.parametrize(
    ("mode", "compression", "tolerance"),
    [
        ("1", "group4", 0),
        ("P", "tiff_lzw", 0),
        ("LA", "tiff_lzw", 0),
        ("RGBA", "packbits", 0),
        ("CMYK", "tiff_lzw", 1),
        ("LAB", "tiff_lzw", 0),
        ("RGB", "jpeg", 2),
        ("YCbCr", "jpeg", 2),
        ("YCbCr", "tiff_lzw", 2),
    ],
)
def test_color_modes_match_pillow(path, mode, compression, tolerance, orientation):
    image = Image.fromarray(RGB).convert(mode)
    image.save(path, compression=compression, tiffinfo={274: orientation, 278: 8})
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    assert abs(read_rgb(path).astype(int) - expected).max() <= tolerance


def test_16_bit_cmyk_and_premultiplied_alpha_are_converted_to_rgb(path):
    inks = np.array([[[0, 65535, 0, 0], [0, 0, 65535, 65535 - 257 * 100]]], np.uint16)
    tifffile.imwrite(path, inks, photometric="separated")
    assert read_rgb(path).tolist() == [[[255, 0, 255], [100, 100, 0]]]
    pixel = np.array([[[10, 20, 51, 51]]], np.uint8)
    tifffile.imwrite(path, pixel, photometric="rgb", extrasamples=["assocalpha"])
    assert read_rgb(path).tolist() == [[[50, 100, 255]]]


def test_white_is_zero_and_low_bit_depths_are_displayed_correctly(path):
    tifffile.imwrite(path, GRAYSCALE, photometric="miniswhite")
    assert np.array_equal(read_rgb(path)[..., 0], 255 - GRAYSCALE)
    tifffile.imwrite(path, GRAYSCALE > 99, photometric="miniswhite")
    assert np.array_equal(read_rgb(path)[..., 0], 255 * (GRAYSCALE <= 99))
    write_geotiff(path, RGB[..., :1] // 16, nbits=4)
    assert np.array_equal(read_rgb(path)[..., 0], GRAYSCALE // 16 * 17)


@pytest.mark.parametrize(
    ("band_count", "options", "expected_note"),
    [
        (4, {}, "bands in use: 1, 2, 3 of 4"),  # GDAL marks the fourth as alpha
        (4, {"photometric": "rgb"}, "bands in use: 1, 2, 3 of 4"),
        (6, {}, "bands in use: 1, 2, 3 of 6"),
        (2, {}, "bands in use: 1 of 2"),
    ],
)
def test_dropped_bands_are_reported(path, band_count, options, expected_note):
    write_geotiff(path, np.dstack([RGB, RGB])[..., :band_count], **options)
    image, _, diagnostics, _ = SampleReader()(IndexEntry("", path))
    assert np.array_equal(image, RGB if band_count > 2 else np.dstack([GRAYSCALE] * 3))
    assert diagnostics.notes == [expected_note]


def test_declared_band_colors_are_used_and_overviews_are_not_frames(path):
    write_geotiff(path, RGB[..., ::-1], photometric="minisblack")
    with rasterio.open(path, "r+") as dataset:
        dataset.colorinterp = [rasterio.enums.ColorInterp[c] for c in ("blue", "green", "red")]
        dataset.write_mask(True)
        dataset.build_overviews([2])
    assert np.array_equal(read_rgb(path), RGB)


def test_names_and_sidecar_files_do_not_reach_gdal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("other.tif", RGB)
    content = (tmp_path / "other.tif").read_bytes()
    names = ["no suffix", "photo.png", "GTIFF_DIR:2:other.tif", os.fsdecode(b"caf\xe9.tif")]
    for name in names:
        (tmp_path / name).write_bytes(content)
        (tmp_path / f"{name}.aux.xml").write_text(
            '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
            "</PAMDataset>"
        )
        pixels = read_pixels((tmp_path / name).relative_to(tmp_path))
        assert np.array_equal(pixels.values, RGB) and pixels.nodata is None
    assert len(os.listdir()) == 2 * len(names) + 1
    (tmp_path / "virtual.tif").write_text(
        '<VRTDataset rasterXSize="28" rasterYSize="20"><VRTRasterBand band="1"><SimpleSource>'
        "<SourceFilename>other.tif</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    with pytest.raises(UserError, match="not an image"):
        read_pixels(tmp_path / "virtual.tif")


def test_unsupported_tiffs_name_their_cause(path):
    tifffile.imwrite(path, GRAYSCALE.astype(np.complex64))
    with pytest.raises(UserError, match="complex numbers"):
        read_pixels(path)
    tifffile.imwrite(path, RGB, subfiletype=1)
    with pytest.raises(UserError, match="starts with a preview"):
        read_pixels(path)
    tifffile.imwrite(path, shape=(14_000, 14_000), dtype="u1")  # a sparse file
    with pytest.raises(UserError, match="more than 170 megapixels"):
        read_pixels(path)


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg"])
def test_truncated_tiff_is_rejected_without_log_output(path, compression, capfd):
    write_geotiff(path, RGB, compress=compression)
    content = path.read_bytes()
    for length in np.linspace(4, len(content) - 20, 12).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=r"image\.tif cannot be read") as raised:
            read_pixels(path)
        assert "vsimem" not in str(raised.value)
    assert capfd.readouterr().err == ""


def test_threads_lose_no_warning_and_leave_the_filters_unchanged(tmp_path, capfd, caplog):
    paths = [tmp_path / "image.tif", tmp_path / "image.png"]
    for path in paths:
        Image.fromarray(RGB).resize((200, 200)).save(path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        expected_filters = list(warnings.filters)
        with ThreadPoolExecutor(4) as pool:
            for _ in pool.map(read_pixels, paths * 30):
                warnings.warn("from the caller", stacklevel=1)
        assert warnings.filters == expected_filters
    assert [str(warning.message) for warning in caught] == ["from the caller"] * 60
    assert (capfd.readouterr().err, caplog.text) == ("", "")


@pytest.mark.parametrize("suffix", ["tif", "png", "ppm"])
def test_16_bit_pil_image_gives_the_pixels_of_its_file_or_an_error(tmp_path, suffix):
    path = tmp_path / f"image.{suffix}"
    cv2.imwrite(str(path), RGB_12_BIT[..., ::-1])

    def convert_image(image):
        return convert_to_rgb(decode_pillow_image(image), "the image", IntensityRange(0, 4080))

    image = Image.open(path)
    assert np.array_equal(convert_image(image), RGB)
    assert np.array_equal(convert_image(Image.open(io.BytesIO(path.read_bytes()))), RGB)
    image.load()
    assert np.array_equal(convert_image(image), RGB)
    converted = image.convert("RGB")
    image.paste((9, 9, 9), (0, 0, 5, 5))
    clipped_grayscale = Image.fromarray(RGB_12_BIT[..., 0] + 256).convert("RGB")
    for reduced in (image, converted, clipped_grayscale):
        with pytest.raises(UserError, match="reduced to 8 bits by Pillow"):
            convert_image(reduced)
    assert np.array_equal(convert_image(Image.fromarray(RGB)), RGB)
