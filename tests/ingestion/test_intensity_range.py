"""The intensity range of 16-bit, signed and float photographs."""

import numpy as np
import pytest
import tifffile

from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields, IntensityRange
from ddb.core.visualization import to_display_image
from ddb.ingestion.class_tables.table_files import build_inline_table
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.decoding.image_decoder import PixelData
from ddb.ingestion.decoding.intensity_range import compute_clipped_fraction, is_low_contrast
from ddb.ingestion.intensity_estimation import estimate_intensity
from ddb.ingestion.sample_reader import SampleReader
from tests.support.band_datasets import convert_to_rgb
from tests.support.sample_datasets import save_array

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)
NOISE = np.random.default_rng(0).normal(size=(64, 64))
TWELVE_BITS = IntensityRange(0, 4095)


def create_ramp(low, high, dtype="u2"):
    return (low + (high - low) * RAMP).astype(dtype)


def write_images(directory, arrays, nodata=None):
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]  # GDAL_NODATA
    paths = [directory / f"{index}.tif" for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        tifffile.imwrite(path, array, extratags=tags)
    return paths


def read_dataset(directory, *arrays, nodata=None):
    """The (H, W) gray levels of each image."""
    paths = write_images(directory, arrays, nodata)
    reader = SampleReader(intensity=estimate_intensity(paths))
    samples = [reader(IndexEntry("", path)) for path in paths]
    assert [problem for sample in samples for problem in sample.diagnostics.problems] == []
    return [to_display_image(sample.image)[..., 0].astype(int) for sample in samples]


def wrap_values(values, **fields):
    return PixelData(values, None, None, 1, **fields)


@pytest.mark.parametrize("seed", range(12))
def test_any_offset_and_scale_gives_full_contrast(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, offset, span = [
        ("u2", rng.uniform(0, 60_000), rng.uniform(300, 5000)),
        ("i2", rng.uniform(-30_000, 0), rng.uniform(300, 5000)),
        ("i4", rng.uniform(1e8, 2e9), 1000),
        ("f4", rng.normal() * 1e-4, 1e-5),
    ][seed % 4]
    values = create_ramp(offset, offset + span, dtype)
    [image] = read_dataset(tmp_path, values)
    assert abs(image - 255 * RAMP).max() <= 2
    assert np.ptp(convert_to_rgb(wrap_values(values), "without a range")) >= 16


@pytest.mark.parametrize(
    ("dtype", "fill_value", "is_declared"),
    [
        ("u2", 65535, True),
        ("u2", 65535, False),
        ("u2", 0, False),
        ("u2", 40_000, False),
        ("i2", -9999, False),
        ("f4", np.nan, False),
        ("f4", np.inf, False),
        ("f4", -3.4028234663852886e38, True),
        ("f4", 3.4e38, False),
    ],
)
def test_nodata_border_is_excluded_from_the_range(tmp_path, dtype, fill_value, is_declared):
    values = create_ramp(7000, 9000, dtype)
    bordered = values.copy()
    bordered[:, :40] = fill_value
    images = read_dataset(tmp_path, values, bordered, nodata=fill_value if is_declared else None)
    assert np.ptp(images[0]) >= 225
    assert np.array_equal(images[0][:, 40:], images[1][:, 40:])


def test_declared_nodata_is_excluded_anywhere_and_reported(tmp_path):
    values = create_ramp(7000, 9000)
    values[10:60, 5:60] = 20_000
    assert read_dataset(tmp_path, values, nodata=20_000)[0][-1, -1] == 255
    assert (
        "has nodata pixels"
        in SampleReader()(IndexEntry("", tmp_path / "0.tif")).diagnostics.notes[0]
    )


def test_exports_of_one_photo_at_several_depths_give_its_pixels(tmp_path):
    photo = create_ramp(40, 180, "u1")
    for export in (photo.astype("u2") * 257, photo.astype("f4") / 255):
        assert all(np.array_equal(image, photo) for image in read_dataset(tmp_path, photo, export))
    photo = create_ramp(10, 240, "u1")
    assert np.array_equal(read_dataset(tmp_path, photo / 255)[0], photo)


def test_small_bright_object_stays_brighter_than_the_background(tmp_path):
    values = (1000 + 20 * NOISE).astype("u2")
    values[30:32, 30:32] = 30_000
    [image] = read_dataset(tmp_path, values)
    assert image[30, 30] == 255 and np.percentile(image, 99.5) < 230 and image.std() > 25


def test_single_saturated_frame_does_not_reduce_contrast_of_others(tmp_path):
    values = create_ramp(29_000, 30_000)
    hot_frame = values.copy()
    hot_frame[20:40, 20:40] = 50_000 + 500 * NOISE[:20, :20]
    assert np.ptp(read_dataset(tmp_path, values, values, hot_frame)[0]) > 125


def test_empty_frames_do_not_saturate_the_objects_of_the_others(tmp_path):
    empty_frame = (100 + 3 * NOISE).astype("u2")
    cells = empty_frame.copy()
    cells[10:20, 10:20], cells[40:50, 40:50] = 1000, 2000
    *_, image = read_dataset(tmp_path, empty_frame, empty_frame, empty_frame, cells)
    assert abs(image[15, 15] - 122) <= 2 and image[45, 45] == 255


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (2000, 125), (-5, 0), (np.nan, 124)])
def test_constant_image_maps_to_expected_intensity(tmp_path, value, expected):
    assert (read_dataset(tmp_path, np.full((4, 4), value, "f4"))[0] == expected).all()


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_dataset_on_two_scales_is_rejected(tmp_path, dtype):
    narrow = create_ramp(0, 4095 if dtype == "u2" else 1, dtype) / 2
    paths = write_images(tmp_path, [narrow.astype(dtype), create_ramp(0, 65535)])
    with pytest.raises(UserError, match=r"0\.tif holds values from .* and .*1\.tif from .* scale"):
        estimate_intensity(paths)


def test_file_degraded_by_intensity_range_is_reported(tmp_path):
    reader = SampleReader(
        build_inline_table({"0": "a", "1": "b"}, "t"),
        intensity=IntensityFields(white=4095, bit_depth=16),
    )
    mask = save_array(tmp_path / "mask.png", (RAMP > 0.5).astype("u1"))
    bright, normalized, dim = write_images(
        tmp_path, [create_ramp(3000, 60_000), RAMP, create_ramp(0, 30)]
    )
    assert (
        "is mostly clipped in the intensity"
        in reader(IndexEntry("", bright)).diagnostics.problems[0]
    )
    assert "under 16 gray levels" in reader(IndexEntry("", normalized)).diagnostics.problems[0]
    assert "under 16 gray levels" in reader(IndexEntry("", dim, mask)).diagnostics.problems[0]
    diagnostics = reader(IndexEntry("", dim)).diagnostics
    assert not diagnostics.problems and "under 16 gray levels" in diagnostics.notes[0]
    [cloud] = write_images(tmp_path, [create_ramp(6000, 9000)])
    assert "is mostly clipped" in reader(IndexEntry("", cloud, mask)).diagnostics.problems[0]
    diagnostics = reader(IndexEntry("", cloud)).diagnostics
    assert not diagnostics.problems and "is mostly clipped" in diagnostics.notes[0]


def test_clipped_fraction_counts_valid_values_only():
    values = np.array([[np.nan, -1, 100, 2000, 4100, 5000, 9000, 9001]], "f4").repeat(2, 0)
    values = np.pad(values, 9, constant_values=np.nan)
    assert compute_clipped_fraction(wrap_values(values, nodata=-1), TWELVE_BITS) == 0.5
    assert compute_clipped_fraction(wrap_values(np.full((4, 4), 60_000, "u2")), TWELVE_BITS) == 1
    assert (
        compute_clipped_fraction(wrap_values(create_ramp(0, 255, "u1")), IntensityRange(0, 1)) == 0
    )


def test_low_contrast_ignores_hot_pixels_and_borders_but_not_small_objects():
    values = create_ramp(1000, 1100)
    values[5, 5], values[:, :3] = 4000, 0
    assert is_low_contrast(wrap_values(values), TWELVE_BITS)
    values[30:33, 30:33] = 3000
    assert not is_low_contrast(wrap_values(values), TWELVE_BITS)
    assert not is_low_contrast(wrap_values(np.full((4, 4), 7, "u2")), TWELVE_BITS)


@pytest.mark.parametrize("white_level", [1, 255, 1023, 4095, 16383, 65535])
def test_model_with_only_a_white_level_keeps_its_mapping(white_level):
    integers = np.arange(65536).reshape(256, 256)
    for values in (integers.astype("u2"), integers.astype("i4"), integers * (white_level / 65535)):
        expected = (values.astype(np.float32) * (255 / white_level)).clip(max=255).round()
        image = convert_to_rgb(wrap_values(values), "the image", IntensityRange(0, white_level))
        assert np.array_equal(image[..., 0], expected)


def test_labeled_night_frame_is_listed_and_used(tmp_path):
    reader = SampleReader(
        build_inline_table({"0": "a", "1": "b"}, "t"),
        intensity=IntensityFields(white=4095, bit_depth=16),
    )
    mask = save_array(tmp_path / "mask.png", (RAMP > 0.5).astype("u1"))
    night, glare = write_images(tmp_path, [create_ramp(14, 204), create_ramp(0, 5000)])
    for path, expected in ((night, "under 16 gray levels"), (glare, "over 1% of the image")):
        diagnostics = reader(IndexEntry("", path, mask)).diagnostics
        assert not diagnostics.problems and expected in diagnostics.notes[0]


def test_sparse_objects_on_sensor_noise_keep_their_brightness(tmp_path):
    values = np.random.default_rng(0).normal(500, 10, (300, 300)).astype("u2")
    values[10:15, 10:15], values[40:45, 40:45], values[99, 99] = 1500, 2500, 60_000
    [image] = read_dataset(tmp_path, values)
    assert np.median(image) < 10 and 100 < image[12, 12] < 140 and image[42, 42] > 225


@pytest.mark.parametrize("fill_value", [-999, -32767, -3.4e38])
def test_undeclared_nodata_inside_an_image_is_excluded_from_the_range(tmp_path, fill_value):
    values = RAMP.astype("f4")
    values[20:40, 20:40] = fill_value
    assert estimate_intensity(write_images(tmp_path, [values, RAMP, RAMP])).intensity_range == (
        0,
        1,
    )
