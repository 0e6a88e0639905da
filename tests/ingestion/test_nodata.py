"""Nodata and 16-bit precision, from the files to the crops of a batch."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ddb
from ddb.core.batch import SampleContext, to_float_images
from ddb.core.errors import UserError
from ddb.data.prepared_dataset import LabeledSplit, PreparedDataset, UnlabeledSplit
from ddb.data.samplers import LabeledCropSampler, SamplingConfig, UnlabeledCropSampler
from ddb.ingestion.decoding.image_conversion import resize_image, resize_mask
from ddb.methods.label_loss import LabelLoss
from tests.support.band_datasets import (
    HALVES,
    SIDE,
    prepare_band_dataset,
    sample_bands,
    write_band_dataset,
)
from tests.support.sample_datasets import save_array

IS_VALID = np.add.outer(np.arange(SIDE), np.arange(SIDE)) > 20  # without the top left corner


def sample_crops(sampler, count=12):
    return [sampler(SampleContext(0, index)) for index in range(count)]


def write_constant_dataset(root, band_count=5):
    """Valid pixels map to 49151 in the window 0 to 1000, unless nodata is mixed into them."""
    values = np.where(IS_VALID[..., None], np.full(band_count, 750), -9999).astype("i2")
    other = np.zeros_like(values)  # so that the mean, which fills nodata, is another value
    return write_band_dataset(root, [values, other], nodata=-9999)


@pytest.mark.parametrize(
    ("dtype", "band_count", "fill_value", "options"),
    [
        ("u1", 3, 0, {"nodata": 0}),
        ("u1", 3, 255, {"nodata": 255}),
        ("u1", 4, 0, {"nodata": 0}),
        ("u2", 1, 65535, {"nodata": 65535}),
        ("i2", 5, -9999, {"nodata": -9999}),
        ("f4", 2, np.nan, {}),
        ("f4", 3, -3.4028234663852886e38, {"nodata": -3.4028234663852886e38}),
        ("u1", 3, 7, {"valid_mask": IS_VALID, "compress": "lzw"}),
    ],
)
def test_every_kind_of_nodata_is_ignored(tmp_path, dtype, band_count, fill_value, options):
    values = sample_bands(band_count, dtype)
    values[~IS_VALID] = fill_value
    root = write_band_dataset(tmp_path / "data", [values], **options)
    [sample] = ddb.load_dataset(root)
    assert np.array_equal(sample.valid_mask, IS_VALID) and np.array_equal(sample.mask, HALVES)
    stored_mask = prepare_band_dataset(root).open_masks("train")[0]
    assert np.array_equal(stored_mask, np.where(IS_VALID, HALVES, 255))
    assert len(np.unique(sample.image[~IS_VALID], axis=0)) == 1


@pytest.mark.parametrize("bands", ["auto", "rgb"])
def test_binary_alpha_marks_nodata_and_infrared_does_not(tmp_path, bands):
    values = sample_bands(4)
    values[~IS_VALID, 3] = 0  # water
    [sample] = ddb.load_dataset(write_band_dataset(tmp_path, [values]), bands=bands)
    assert sample.valid_mask is None
    values[IS_VALID, 3] = 255
    [sample] = ddb.load_dataset(write_band_dataset(tmp_path, [values]), bands=bands)
    assert np.array_equal(sample.valid_mask, IS_VALID) and sample.image.shape[2] == 3


@pytest.mark.parametrize(("dtype", "nodata", "is_valid"), [("u1", 0, True), ("i2", -9999, False)])
def test_nodata_value_in_one_band(tmp_path, dtype, nodata, is_valid):
    values = sample_bands(3, dtype)
    values[0, 0, 1] = nodata
    [sample] = ddb.load_dataset(write_band_dataset(tmp_path, [values], nodata=nodata))
    assert (sample.valid_mask is None) == is_valid


def test_moments_leave_out_nodata(tmp_path):
    dataset = ddb.load_dataset(write_constant_dataset(tmp_path), intensity_window=(0, 1000))
    expected_mean = 0.75 * IS_VALID.sum() / (IS_VALID.sum() + SIDE**2)
    assert [band.mean for band in dataset.bands] == pytest.approx([expected_mean] * 5, abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_resizing_mixes_no_nodata_into_valid_pixels(seed):
    rng = np.random.default_rng(seed)
    is_valid, size = rng.random((23, 31)) < 0.6, tuple(rng.integers(5, 70, 2).tolist())
    color = rng.integers(256, size=rng.integers(1, 10)).astype(["u1", "u2"][seed % 2])
    image = np.where(is_valid[..., None], color, 3)
    expected = np.where(resize_mask(is_valid, size)[..., None], color, 3)
    assert np.array_equal(resize_image(image, size, is_valid), expected)


@pytest.mark.parametrize("band_count", [1, 2, 3, 5, 9])
def test_resizing_any_band_count_averages_by_area(band_count):
    image = sample_bands(band_count, "u2")[:30, :30] * 200
    expected = image.repeat(2, 0).repeat(2, 1).reshape(20, 3, 20, 3, -1).mean((1, 3))
    assert abs(resize_image(image, (20, 20)) - expected).max() <= 0.51


@pytest.mark.parametrize("short", [20, SIDE, 45])
def test_crops_have_no_label_and_no_weight_at_nodata(tmp_path, short):
    root = write_constant_dataset(tmp_path / "data")
    dataset = prepare_band_dataset(root, short=short, intensity_window=(0, 1000))
    config = SamplingConfig(crop=40, zoom={"source": [0.7, 1, 1.6], "target": [0.7, 1, 1.6]})
    labeled = LabeledCropSampler(LabeledSplit([dataset], dataset.manifest.classes), config)
    unlabeled = UnlabeledCropSampler(UnlabeledSplit([dataset]), config)
    pseudo_labels = [np.zeros((short, short), np.uint8)] * 2
    crops = [
        *sample_crops(unlabeled),
        *((image, labels != 255) for image, labels in sample_crops(labeled)),
        *(
            (image, labels != 255)
            for image, labels in sample_crops(
                lambda context: unlabeled.sample_pseudo_labeled(context, pseudo_labels)
            )
        ),
    ]
    fill_value = round(65535 * dataset.manifest.bands[0].mean)
    valid_values, other_values = (
        {int(v) for image, valid in crops for v in np.unique(image.numpy()[valid.numpy() == state])}
        for state in (True, False)
    )
    assert (valid_values, other_values) == ({0, 49151}, {fill_value})


def test_target_crops_of_a_sparse_scene_hold_valid_pixels(tmp_path):
    values = np.zeros((96, 96, 3), "u1")
    values[:6, :6] = sample_bands(3)[:6, :6]
    root = write_band_dataset(tmp_path / "data", [values], mask=np.eye(96, dtype="u1"), nodata=0)
    split = UnlabeledSplit([prepare_band_dataset(root, short=96)])
    crops = sample_crops(UnlabeledCropSampler(split, SamplingConfig(crop=16)))
    assert all(crop.valid_mask.any() for crop in crops)


@pytest.mark.parametrize("options", [{}, {"iou_weight": 1, "dice_weight": 1}, {"ohem": (0.7, 0.1)}])
def test_crop_that_is_all_nodata_has_zero_loss_and_gradient(options):
    logits = torch.ones(1, 2, 4, 4, requires_grad=True)
    labels = torch.full((1, 8, 8), 255, dtype=torch.uint8)
    loss = LabelLoss(**options).compute_head_loss(logits, labels)
    loss.backward()
    assert loss == 0 and (logits.grad == 0).all()


def test_image_that_is_all_nodata_is_skipped(tmp_path):
    empty = np.full((SIDE, SIDE, 4), np.nan, "f4")
    root = write_band_dataset(tmp_path / "data", [empty, sample_bands(4, "f4")])
    manifest = prepare_band_dataset(root).manifest
    assert len(manifest.names["train"]) == 1
    assert manifest.notes["skipped: every pixel of the image is nodata"] == ["train/images/0.tif"]
    with pytest.raises(UserError, match="entirely nodata"):
        prepare_band_dataset(write_band_dataset(tmp_path / "empty", [empty]))


@pytest.mark.parametrize("band_count", [1, 4])
def test_classes_within_one_8_bit_level_stay_distinct(tmp_path, band_count):
    values = np.repeat((30_080 + 40 * HALVES.astype("u2"))[..., None], band_count, 2)
    full_range = sample_bands(band_count, "u2") * 258
    assert np.ptp((values / 257).round()) == 0
    root = write_band_dataset(tmp_path / "data", [values, full_range])
    dataset = prepare_band_dataset(root, short=24, intensity_window=(0, 65535))
    split = LabeledSplit([dataset], dataset.manifest.classes)
    crops = sample_crops(
        LabeledCropSampler(split, SamplingConfig(crop=32, zoom={"source": [1.5]})), 2
    )
    [(images, labels)] = DataLoader(crops, 2, num_workers=1, multiprocessing_context="fork")
    inputs = to_float_images(images)[:, 0] * 65535
    index = int(inputs.std((1, 2)).argmin())
    medians = [inputs[index][labels[index] == label].median().item() for label in (0, 1)]
    assert medians == pytest.approx([30_080, 30_120], abs=0.01)


def test_8_bit_and_16_bit_datasets_share_a_batch(tmp_path):
    photo = sample_bands(3)
    datasets = [
        prepare_band_dataset(write_band_dataset(tmp_path / name, [values]))
        for name, values in (("a", photo), ("b", photo.astype("u2") * 257))
    ]
    sampler = UnlabeledCropSampler(UnlabeledSplit(datasets), SamplingConfig(crop=SIDE))
    images = torch.stack([crop.images for crop in sample_crops(sampler)]).numpy()
    expected = photo.astype("u2") * 257
    assert all((image == expected).all() or (image == expected[:, ::-1]).all() for image in images)


def test_photographs_are_stored_without_new_files_and_open_without_new_keys(tmp_path):
    photo = sample_bands(3)
    dataset = prepare_band_dataset(write_band_dataset(tmp_path / "data", [photo]))
    assert (dataset.root / "train-images-000.u8").read_bytes() == photo.tobytes()
    assert not list(dataset.root.glob("*-valid*"))
    manifest = dataset.manifest.model_dump(
        mode="json", include={"classes", "scale", "names", "notes"}
    )
    (dataset.root / "manifest.json").write_text(json.dumps(manifest | {"white": 4095}))
    split = UnlabeledSplit([PreparedDataset(dataset.root)])
    assert np.array_equal(split[0], photo) and split.get_valid_mask(0) is None
    assert split.get_fill_color(0).tolist() == [124, 116, 104]


@pytest.mark.parametrize("bands", ["auto", "rgb"])
@pytest.mark.parametrize("is_opaque", [IS_VALID, np.zeros_like(IS_VALID)], ids=["part", "none"])
def test_alpha_of_a_plain_tiff_is_dropped_like_that_of_a_png(tmp_path, bands, is_opaque):
    colors = sample_bands(3)
    for name in ("a.png", "b.tif"):
        save_array(tmp_path / name, np.dstack([colors, is_opaque * np.uint8(255)]))
    samples = list(ddb.load_dataset(tmp_path, bands=bands))
    np.testing.assert_equal([sample.image for sample in samples], [colors, colors])
    assert [sample.valid_mask for sample in samples] == [None, None]
