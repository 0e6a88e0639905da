"""Decoding of images and masks in the encodings that common programs write."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ddb.core.errors import UserError
from ddb.ingestion.class_tables.table_files import build_inline_table
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.decoding.mask_decoder import read_mask
from ddb.ingestion.sample_reader import SampleReader
from tests.support.sample_datasets import build_stripes, save_array, write_photo

CLASS_INDICES = build_stripes([2, 0, 1, 2])
VALUES = np.array([0, 3, 7], np.uint8)
COLORS = np.array([(0, 0, 0), (128, 64, 128), (70, 70, 70)], np.uint8)
VALUE_TABLE = build_inline_table({"0": "a", "3": "b", "7": "c"}, "the table")
COLOR_TABLE = build_inline_table({"#000000": "a", "#804080": "b", "70 70 70": "c"}, "the table")
BINARY_MASK = build_stripes([0, 1, 1])


def add_alpha(array, alpha=255):
    return np.dstack([array, np.broadcast_to(alpha, array.shape[:2])]).astype(np.uint8)


def read_image(path):
    return SampleReader()(IndexEntry("", path))


@pytest.mark.parametrize("extension", ["png", "tif", "gif", "bmp", "ppm"])
def test_masks_decode_from_every_file_format(tmp_path, extension):
    grayscale = VALUES[CLASS_INDICES]
    for array, table in (
        (grayscale, VALUE_TABLE),
        (np.dstack([grayscale] * 3), VALUE_TABLE),
        (COLORS[CLASS_INDICES], COLOR_TABLE),
    ):
        assert np.array_equal(
            read_mask(save_array(tmp_path / f"m.{extension}", array), table)[0], CLASS_INDICES
        )


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_masks_decode_with_alpha_and_16_bit_depth(tmp_path, extension):
    path = tmp_path / f"m.{extension}"
    table_16_bit = build_inline_table({"0": "a", "768": "b", "1792": "c"}, "the table")
    for array, table in (
        (add_alpha(COLORS[CLASS_INDICES]), COLOR_TABLE),
        (add_alpha(COLORS[CLASS_INDICES], 255 * (CLASS_INDICES > 0)), COLOR_TABLE),
        (add_alpha(VALUES[CLASS_INDICES]), VALUE_TABLE),
        (VALUES[CLASS_INDICES].astype(np.uint16) * 256, table_16_bit),
    ):
        assert np.array_equal(read_mask(save_array(path, array), table)[0], CLASS_INDICES)
    cv2.imwrite(str(path), np.dstack([VALUES[CLASS_INDICES].astype(np.uint16)] * 3))
    assert np.array_equal(read_mask(path, VALUE_TABLE)[0], CLASS_INDICES)


def test_pgm_with_small_maxval_is_not_rescaled(tmp_path):
    (tmp_path / "m.pgm").write_bytes(b"P5 3 1 7\n\x07\x00\x03")
    assert read_mask(tmp_path / "m.pgm", VALUE_TABLE)[0].tolist() == [[2, 0, 1]]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_palettes_may_differ_by_file(tmp_path, order):
    indices = np.argsort(order).astype(np.uint8)[CLASS_INDICES]
    path = save_array(tmp_path / "m.png", indices, COLORS[list(order)])
    assert np.array_equal(read_mask(path, COLOR_TABLE)[0], CLASS_INDICES)
    palette = np.random.default_rng(order).integers(256, size=(8, 3))
    assert np.array_equal(
        read_mask(save_array(path, VALUES[CLASS_INDICES], palette), VALUE_TABLE)[0], CLASS_INDICES
    )


@pytest.mark.parametrize("foreground", ["1", "255", "#ffffff"])
def test_one_bit_masks_decode_by_value_or_color(tmp_path, foreground):
    table = build_inline_table(
        {"0" if foreground[0] != "#" else "#000000": "a", foreground: "b"}, "t"
    )
    assert np.array_equal(
        read_mask(save_array(tmp_path / "m.png", BINARY_MASK > 0), table)[0], BINARY_MASK
    )


def test_value_255_follows_class_table_and_is_not_implicitly_ignored(tmp_path):
    path = save_array(tmp_path / "m.png", BINARY_MASK * 255)
    assert np.array_equal(
        read_mask(path, build_inline_table({"0": "a", "255": "b"}, "t"))[0], BINARY_MASK
    )
    with pytest.raises(UserError, match=r"m\.png holds 255, which t does not list"):
        read_mask(path, build_inline_table({"0": "a", "1": "b"}, "t"))


def test_ambiguous_masks_are_rejected(tmp_path):
    ignore_table = build_inline_table({"0": "a", "1": "b", "255": "ignore"}, "t")
    for name, array, palette, table, message in (
        (
            "m.png",
            build_stripes([(0, 0, 0), (1, 2, 3)]),
            None,
            COLOR_TABLE,
            "holds #010203, which the table does not list",
        ),
        ("m.png", COLORS[CLASS_INDICES], None, VALUE_TABLE, "#804080, but the table lists values"),
        ("m.jpg", VALUES[CLASS_INDICES], None, VALUE_TABLE, "export the masks as PNG"),
        (
            "m.png",
            add_alpha(BINARY_MASK * 0, BINARY_MASK * 255),
            None,
            VALUE_TABLE,
            "transparent and opaque",
        ),
        ("m.png", BINARY_MASK, [(0, 0, 0), (255, 255, 255)], ignore_table, "lists both 1 and 255"),
        (
            "m.tif",
            BINARY_MASK.astype(np.float32) / 2,
            None,
            ignore_table,
            "other than integers",
        ),
    ):
        with pytest.raises(UserError, match=message):
            read_mask(save_array(tmp_path / name, array, palette), table)


def test_images_decode_from_every_bit_depth_and_mode(tmp_path):
    rgb = np.asarray(Image.open(write_photo(tmp_path / "rgb.png", (9, 7))))
    grayscale = rgb[..., 0]
    Image.fromarray(rgb).convert("CMYK").save(tmp_path / "cmyk.tif")
    cv2.imwrite(str(tmp_path / "deep.png"), rgb[..., ::-1].astype(np.uint16) * 257)
    for path in (
        tmp_path / "cmyk.tif",
        tmp_path / "deep.png",
        save_array(tmp_path / "a.png", add_alpha(rgb)),
    ):
        assert np.array_equal(read_image(path).image, rgb)
    twelve_bit = (grayscale * (4095 / 255)).round().astype(np.uint16)
    for array in (
        grayscale,
        grayscale.astype(np.uint16) * 257,
        twelve_bit,
        grayscale.astype(np.float32) / 255,
    ):
        assert np.array_equal(
            read_image(save_array(tmp_path / "g.tif", array)).image, np.dstack([grayscale] * 3)
        )


@pytest.mark.parametrize("extension", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_image_and_mask(tmp_path, extension, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.random.default_rng(0).integers(3, size=(12, 20), dtype=np.uint8)
    path = save_array(tmp_path / f"i.{extension}", np.dstack([stored * 100] * 3), exif=exif)
    upright = (
        (np.asarray(ImageOps.exif_transpose(Image.open(path)))[..., 0] / 100).round().astype(int)
    )
    # Only its shape distinguishes a mask in the stored orientation from an upright mask.
    for mask in [upright, *[stored] * (orientation >= 5)]:
        entry = IndexEntry("", path, save_array(tmp_path / "m.png", VALUES[mask]))
        image, labels, diagnostics, _ = SampleReader(VALUE_TABLE)(entry)
        assert diagnostics.problems == []
        assert np.array_equal((image[..., 0] / 100).round(), upright)
        assert np.array_equal(labels, upright)


def test_mask_is_resized_only_if_aspect_ratio_matches_image(tmp_path):
    mask = save_array(tmp_path / "m.png", VALUES[CLASS_INDICES])
    doubled_sample = SampleReader(VALUE_TABLE)(
        IndexEntry("", write_photo(tmp_path / "a.png", (64, 16)), mask)
    )
    assert np.array_equal(doubled_sample.mask, CLASS_INDICES.repeat(2, 0).repeat(2, 1))
    square_sample = SampleReader(VALUE_TABLE)(
        IndexEntry("", write_photo(tmp_path / "b.png", (32, 32)), mask)
    )
    assert "b.png is 32x32 but its mask is 8x32" in square_sample.diagnostics.problems[0]


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "gif", "bmp", "ppm"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_truncated_image_is_reported_by_name(tmp_path, extension, kept_fraction):
    path = write_photo(tmp_path / f"i.{extension}", (64, 64))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    assert f"i.{extension} cannot be read" in read_image(path).diagnostics.problems[0]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_100, 60_000])
def test_image_over_pixel_limit_is_rejected_from_header(tmp_path, side):
    content = bytearray(write_photo(tmp_path / "i.png", (2, 2)).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "i.png").write_bytes(content)
    assert "more than 170 megapixels" in read_image(tmp_path / "i.png").diagnostics.problems[0]


def test_multi_frame_image_is_rejected(tmp_path):
    frame = Image.fromarray(CLASS_INDICES)
    frame.save(tmp_path / "i.tif", save_all=True, append_images=[frame])
    assert "several frames" in read_image(tmp_path / "i.tif").diagnostics.problems[0]
