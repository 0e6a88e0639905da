"""The selection of bands, their ranges and moments, and datasets whose bands differ."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import ddb
from ddb.core.band_matching import validate_matching_bands
from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import build_catalog, compute_dataset_digest
from ddb.ingestion.config import TargetConfig
from ddb.ingestion.decoding.image_decoder import read_pixels
from tests.support.band_datasets import (
    HALVES,
    SIDE,
    prepare_band_dataset,
    sample_bands,
    write_band_dataset,
    write_bands,
)

BGRN, RGBN = ("Blue", "Green", "Red", "Near Infrared"), ("red", "green", "blue", "nir")


def load_image(root, values, bands="auto", **options):
    write_bands(root / "image.tif", values, **options)
    return ddb.load_dataset(root, bands=bands)[0].image


@pytest.mark.parametrize(
    ("band_count", "options", "bands", "expected_bands"),
    [
        (2, {}, "auto", [1, 2]),
        (4, {}, "auto", [1, 2, 3, 4]),  # GDAL declares the fourth as alpha
        (13, {}, "auto", list(range(1, 14))),
        (4, {"names": BGRN}, "auto", [3, 2, 1, 4]),
        (3, {"names": BGRN[:3]}, "auto", [3, 2, 1]),
        (3, {"names": ("nir", "red", "green")}, "auto", [1, 2, 3]),
        (5, {"colors": ("gray", "blue", "green", "red", "undefined")}, "auto", [4, 3, 2, 1, 5]),
        (4, {"names": ("reflectance",) * 4}, "auto", [1, 2, 3, 4]),
        (6, {}, "rgb", [1, 2, 3]),
        (2, {}, "rgb", [1, 1, 1]),
        (6, {}, [6, 1], [6, 1]),
        (6, {}, "4, 3,2", [4, 3, 2]),
        (6, {}, [5], [5, 5, 5]),
        (3, {}, [3, 2, 1], [3, 2, 1]),
        (4, {"names": BGRN}, ["NIR", "red", 2], [4, 3, 2]),
        (4, {"names": BGRN}, [1, 2, 3, 4], [1, 2, 3, 4]),
        (4, {"names": ("B02", "B03", "B04", "B8A")}, ["b8a", "B02"], [4, 1]),
    ],
)
def test_selected_bands_are_the_channels(tmp_path, band_count, options, bands, expected_bands):
    values = sample_bands(band_count)
    image = load_image(tmp_path, values, bands, **options)
    assert image.dtype == np.uint8
    assert np.array_equal(image, values[..., np.subtract(expected_bands, 1)])


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_alpha_of_a_photograph_is_a_band_only_if_listed(tmp_path, suffix):
    values = sample_bands(4)
    values[..., 3] = 255
    values[:2, :, 3] = 128  # a feathered edge
    Image.fromarray(values).save(tmp_path / f"image.{suffix}")
    dataset = ddb.load_dataset(tmp_path)
    assert dataset.bands is None and np.array_equal(dataset[0].image, values[..., :3])
    assert np.array_equal(ddb.load_dataset(tmp_path, bands=[1, 2, 3, 4])[0].image, values)


def test_data_in_the_alpha_of_a_png_is_reported(tmp_path):
    Image.fromarray(sample_bands(4)).save(tmp_path / "image.png")
    [note] = ddb.check_dataset(tmp_path).notes
    assert note.startswith("the alpha band is not used")
    assert ddb.check_dataset(tmp_path, bands=[1, 2, 3, 4]).notes == {}


def test_described_fourth_band_is_never_alpha(tmp_path):
    values = sample_bands(4)
    values[..., 3] = 255 * HALVES
    assert np.array_equal(load_image(tmp_path, values, names=("", "", "", "water")), values)


@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f4", "f8"])
def test_each_band_has_its_own_range_and_moments(tmp_path, dtype):
    ramp = np.linspace(0, 1, SIDE * SIDE).reshape(SIDE, SIDE, 1)
    lows = np.array([5000, 20_000, 300, 9000]) - (dtype != "u2") * 6000
    spans = np.array([2046, 10_230, 1023, 0])
    write_bands(tmp_path / "image.tif", (lows + spans * ramp).round().astype(dtype))
    dataset = ddb.load_dataset(tmp_path)
    for channel, band in enumerate(dataset.bands[:3]):
        assert (band.black, band.white) == (lows[channel], lows[channel] + spans[channel])
        assert (band.mean, band.std) == pytest.approx((0.5, 12**-0.5), abs=1e-3)
        assert abs(dataset[0].image[..., channel] - 65535 * ramp[..., 0]).max() <= 1
    assert dataset.bands[3].std == 0.01  # a constant band


def test_val_images_affect_no_band(tmp_path):
    images = [sample_bands(5, "u2", seed) * 9 for seed in range(2)]
    expected = prepare_band_dataset(write_band_dataset(tmp_path / "a", images)).manifest.bands
    root = write_band_dataset(tmp_path / "b", images)
    write_band_dataset(root, [sample_bands(5, "u2", 7) * 10], "val")
    assert prepare_band_dataset(root, schema=TargetConfig).manifest.bands == expected


def test_window_maps_physical_values_without_complaint(tmp_path):
    slice_values = np.full((SIDE, SIDE, 1), -1000, "i2")
    slice_values[0, :4, 0] = [-160, -60, 240, 3000]
    root = write_band_dataset(tmp_path / "ct", [slice_values])
    dataset = prepare_band_dataset(root, intensity_window=(-160, 240))
    assert dataset.open_images("train")[0][0, :5, 0].tolist() == [0, 16384, 65535, 65535, 0]
    assert (dataset.manifest.intensity_window, dataset.manifest.notes) == ((-160, 240), {})
    assert "intensity window -160 to 240" in repr(
        ddb.load_dataset(root, intensity_window=(-160, 240))
    )


def test_files_in_another_band_order_are_aligned_by_name(tmp_path):
    values = sample_bands(4)
    write_bands(tmp_path / "a.tif", values, RGBN)
    write_bands(tmp_path / "b.tif", values[..., [2, 1, 0, 3]], BGRN)
    assert all(np.array_equal(sample.image, values) for sample in ddb.load_dataset(tmp_path))


@pytest.mark.parametrize(("band_count", "other_count"), [(4, 3), (3, 5), (5, 6), (1, 2), (6, 5)])
def test_file_with_other_bands_is_the_only_problem(tmp_path, band_count, other_count):
    for name in "bc":
        write_bands(tmp_path / f"{name}.tif", sample_bands(band_count))
    write_bands(tmp_path / "a.tif", sample_bands(other_count))
    [problem] = ddb.check_dataset(tmp_path).problems
    assert f"a.tif has {other_count} band(s)" in problem and "set `bands`" in problem
    assert ddb.check_dataset(tmp_path, bands="rgb").problems == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bands": [5]}, r"has no band 5\. It has 4 band\(s\): 1 \(Blue\), 2"),
        ({"bands": ["swir"]}, "has no band 'swir'"),
        ({"bands": ["blue", 1]}, "would repeat its band 1"),
        ({"bands": [0, 1, 2]}, r"bands = \[0, 1, 2\]: should be auto, rgb, or a list .*from 1"),
        ({"bands": []}, "should be auto"),
        ({"bands": [True]}, "should be auto"),
        ({"bands": [1, 1]}, "each band once"),
        ({"intensity_window": (400, 40)}, "low < high"),
    ],
)
def test_invalid_key_names_its_cause(tmp_path, keys, message):
    write_bands(tmp_path / "image.tif", sample_bands(4), BGRN)
    with pytest.raises(UserError, match=message):
        ddb.load_dataset(tmp_path, **keys)


@pytest.mark.parametrize(
    ("first", "second", "is_match"),
    [
        ((4, RGBN, "auto"), (4, BGRN, "auto"), True),
        ((4, RGBN, "auto"), (4, (), "auto"), True),
        ((4, BGRN, "auto"), (4, (), "auto"), False),  # the second may be in either order
        ((4, RGBN, "auto"), (3, (), "auto"), False),
        ((4, RGBN, "auto"), (4, (*RGBN[:3], "swir"), "auto"), False),
        ((2, ("VV", "VH"), "auto"), (2, ("VH", "VV"), "auto"), False),
        ((2, ("VV", "VH"), "auto"), (2, ("VH", "VV"), ["VV", "VH"]), True),
        ((2, ("B4", "B8"), [1, 2]), (2, ("SR_B4", "SR_B5"), [1, 2]), True),
        ((4, RGBN, [1, 2, 3, 4]), (4, BGRN, [1, 2, 3, 4]), False),
        ((3, (), "auto"), (6, (), [4, 3, 2]), True),
        ((3, (), "auto"), (3, ("nir", "red", "green"), "auto"), False),
        ((3, (), "auto"), (3, ("nir", "red", "green"), [1, 2, 3]), True),
        ((1, (), "auto"), (6, (), [4]), True),
    ],
)
def test_datasets_must_give_the_same_channels(tmp_path, first, second, is_match):
    mappings = {}
    for key, (band_count, names, bands) in {"sources.a": first, "targets.b": second}.items():
        write_bands(tmp_path / key / "image.tif", sample_bands(band_count, "u2"), names)
        mappings[key] = ddb.load_dataset(tmp_path / key, bands=bands).dataset_index.intensity
    for ordered in (mappings, dict(reversed(mappings.items()))):
        if is_match:
            validate_matching_bands(ordered)
        else:
            with pytest.raises(UserError, match=r"the bands of .* differ .*targets\.b\.bands"):
                validate_matching_bands(ordered)


def test_catalog_rejects_other_bands_and_digests_cover_the_mapping(tmp_path):
    paths = ProjectPaths(tmp_path, tmp_path)
    datasets = [
        prepare_band_dataset(
            write_band_dataset(tmp_path / name, [sample_bands(count)]), paths.prepared / role / name
        )
        for role, name, count in (("sources", "a", 4), ("targets", "b", 5))
    ]
    with pytest.raises(UserError, match=r"bands of sources\.a .* those of targets\.b"):
        build_catalog(paths, ["a"], ["b"], {}, {})
    digest, manifest = compute_dataset_digest(datasets[:1]), datasets[0].manifest
    datasets[0].manifest = manifest.model_copy(update={"bands": manifest.bands[::-1]})
    assert compute_dataset_digest(datasets[:1]) != digest


@pytest.mark.slow
def test_init_rejects_datasets_whose_bands_differ(ddb, tmp_path):
    write_band_dataset(tmp_path / "aerial", [sample_bands(4)])
    write_band_dataset(tmp_path / "drone", [sample_bands(3, seed=1)])
    succeeded, output = ddb("init", "project", "--source", "aerial", "--target", "drone")
    assert not succeeded and "targets.drone.bands" in output, output
    assert not (tmp_path / "project/params.yaml").exists()


def test_check_prints_the_bands_in_use(ddb, tmp_path):
    write_bands(tmp_path / "data/image.tif", sample_bands(4), BGRN)
    succeeded, output = ddb("check", "data")
    assert succeeded, output
    assert "bands in use: 3 (Red), 2 (Green), 1 (Blue), 4 (Near Infrared) of 4" in " ".join(
        output.split()
    )


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4, 4, 60_000), "has 60000 bands, and the limit is 512"),
        ((4000, 4000, 200), "needs 3.0 GiB"),
    ],
)
def test_oversized_file_is_rejected_from_its_header(tmp_path, shape, message):
    path = tmp_path / "image.tif"
    options = {"photometric": "minisblack", "planarconfig": "contig", "bigtiff": True}
    tifffile.imwrite(path, shape=shape, dtype="u1", **options)  # a sparse file
    with pytest.raises(UserError, match=message):
        read_pixels(path)


@pytest.mark.parametrize(
    "values", [sample_bands(5, "u2") + 32768, sample_bands(1, "f4") / 255], ids=["offset", "0 to 1"]
)
def test_window_in_other_units_is_refused(tmp_path, values):
    root = write_band_dataset(tmp_path, [values, np.zeros_like(values)])
    with pytest.raises(UserError, match=r"\[-160, 240\] would make every sampled image blank"):
        ddb.load_dataset(root, intensity_window=(-160, 240))


def test_mostly_saturated_fourth_band_is_not_dropped_without_a_note(tmp_path):
    values = sample_bands(4)
    values[:20, :, 3] = 255
    notes = ddb.check_dataset(write_band_dataset(tmp_path, [values])).notes
    assert "the alpha band is not used" in "".join(notes)
