"""Masks that are boolean, signed, lossy or rotated, and the tables that describe them."""

import csv

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from ddb.core.errors import UserError
from ddb.core.text import escape_spreadsheet_formula
from ddb.ingestion.annotations.coco import CocoAnnotations
from ddb.ingestion.class_tables.table_files import build_inline_table, read_class_csv
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.decoding.mask_decoder import list_mask_codes, read_mask
from ddb.ingestion.sample_reader import SampleReader
from tests.support.sample_datasets import save_array, write_text


def create_blobs(seed=0):
    """(96, 128) zeros and ones."""
    coarse = np.random.default_rng(seed).normal(size=(5, 6))
    return (cv2.resize(coarse, (128, 96), interpolation=cv2.INTER_CUBIC) > 0.3).astype(np.uint8)


def create_table(*codes):
    return build_inline_table(
        {str(code): f"class {index}" for index, code in enumerate(codes)}, "t"
    )


BLOBS = create_blobs()


@pytest.mark.parametrize(("dtype", "foreground"), [(bool, 1), (bool, 255), ("u1", 1), ("u2", 1)])
def test_white_is_zero_mask_gives_its_stored_values(tmp_path, dtype, foreground):
    tifffile.imwrite(tmp_path / "mask.tif", BLOBS.astype(dtype), photometric="miniswhite")
    assert np.array_equal(read_mask(tmp_path / "mask.tif", create_table(0, foreground))[0], BLOBS)


@pytest.mark.parametrize(
    ("dtype", "ignored_value"),
    [("i1", -1), ("i2", -32768), ("i4", -100), ("i8", -1), ("f4", -9999)],
)
def test_negative_value_can_map_to_ignore_index(tmp_path, dtype, ignored_value):
    values, expected = BLOBS.astype(dtype), BLOBS.copy()
    values[:9], expected[:9] = ignored_value, 255
    write_text(
        table_path := tmp_path / "classes.csv", f"name,value\na,0\nb,1\nignore,{ignored_value}\n"
    )
    inline = build_inline_table({"0": "a", "1": "b", str(ignored_value): "ignore"}, "t")
    path = tmp_path / "mask.tif"
    for array, table in ((values, read_class_csv(table_path)), (np.dstack([values] * 3), inline)):
        tifffile.imwrite(path, array, photometric="rgb" if array.ndim == 3 else None)
        assert np.array_equal(read_mask(path, table).labels, expected)
    with pytest.raises(UserError, match=f"holds {ignored_value}, which .* does not list"):
        read_mask(path, create_table(0, 1, 255, 65535))


def test_values_and_bands_that_would_be_lost_are_rejected(tmp_path):
    path = tmp_path / "mask.tif"
    tifffile.imwrite(path, BLOBS.astype("u4") * 65536)
    with pytest.raises(UserError, match="other than integers from -32768 to 65535"):
        read_mask(path, create_table(0, 1))
    one_hot = np.stack([1 - BLOBS, BLOBS])
    tifffile.imwrite(path, one_hot, planarconfig="separate", photometric="minisblack")
    with pytest.raises(UserError, match="has 2 bands"):
        read_mask(path, create_table(0, 1))


@pytest.mark.parametrize("quality", [50, 75, 95])
@pytest.mark.parametrize(
    ("foreground", "codes"),
    [
        (255, (0, 255)),
        ((255, 255, 255), (0, 255)),
        (255, ("#000000", "#ffffff")),
        ((255, 0, 0), ("#000000", "#ff0000")),
    ],
)
def test_two_class_jpeg_mask_is_thresholded(tmp_path, foreground, codes, quality):
    for seed in range(4):
        expected = create_blobs(seed)
        values = np.multiply.outer(expected, foreground).astype(np.uint8)
        path = save_array(tmp_path / "mask.jpg", values, quality=quality)
        labels = read_mask(path, create_table(*codes)).labels
        assert (labels != expected).mean() <= (0.002 if foreground == (255, 0, 0) else 0)


def test_empty_jpeg_mask_is_background_and_the_values_are_listed_without_noise(tmp_path):
    path = save_array(tmp_path / "mask.jpg", BLOBS * 0)
    assert not read_mask(path, create_table(0, 255)).labels.any()
    assert list_mask_codes(save_array(path, BLOBS * 255)) == ["0", "255"]


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (BLOBS + create_blobs(1), range(8)),  # all of its noise is claimed by some class
        (BLOBS, (0, 1)),
        (BLOBS * 2, (0, 255)),
        (np.maximum(BLOBS * 255, create_blobs(1) * 128), (0, 255)),
        (np.maximum(BLOBS * 255, create_blobs(1) * 30), (0, 255)),
        (np.pad(np.full((1, 40), 100, np.uint8), 40) + 255 * np.eye(81, 120, 100, "u1"), (0, 255)),
    ],
)
def test_any_other_jpeg_mask_is_rejected_whatever_its_suffix(tmp_path, values, codes):
    path = save_array(tmp_path / "mask.jpg", values, quality=95).rename(tmp_path / "mask.png")
    with pytest.raises(UserError, match=r"has lossy compression, .* export the masks as PNG"):
        read_mask(path, create_table(*codes))


def test_webp_mask_of_adjacent_values_must_be_lossless(tmp_path):
    path, table = tmp_path / "mask.webp", create_table(*range(8))
    assert np.array_equal(read_mask(save_array(path, BLOBS, lossless=True), table).labels, BLOBS)
    with pytest.raises(UserError, match="has lossy compression"):
        read_mask(save_array(path, BLOBS), table)


def test_coco_polygons_on_a_rotated_photo_need_its_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_array(tmp_path / "photo.jpg", BLOBS * 255, exif=exif)
    regions = [(1, [[8, 8, 48, 8, 48, 40, 8, 40]])]
    expected = np.zeros((128, 96), np.uint8)
    expected[8:40, 8:48] = 1
    assert np.array_equal(
        SampleReader()(IndexEntry("", path, CocoAnnotations((128, 96), regions))).mask, expected
    )
    sample = SampleReader()(IndexEntry("", path, CocoAnnotations((96, 128), regions)))
    assert sample.mask is None and "EXIF rotation" in sample.diagnostics.problems[0]
    assert SampleReader()(IndexEntry("", path, CocoAnnotations((96, 128), []))).mask.shape == (
        128,
        96,
    )


def test_legend_of_predictions_is_a_class_table(tmp_path):
    names = ["road", "=sum", "-5 °C", "@home", "+", "'s Gravenhage", 'car, "red"; bus']
    with (tmp_path / "legend.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [("predicted value", "name"), *enumerate(map(escape_spreadsheet_formula, names))]
        csv.writer(file).writerows(rows)
    table = read_class_csv(tmp_path / "legend.csv")
    assert (table.classes.names, table.values) == (
        names,
        {index: index for index in (*range(7), 255)},
    )
