import pickle

import numpy as np
import pytest

from ddb.core.batch import SampleContext
from ddb.core.classes import Classes
from ddb.core.image_scale import Scale
from ddb.data.prepared_dataset import (
    LabeledSplit,
    Manifest,
    PreparedDataset,
    UnlabeledSplit,
    collect_source_classes,
)
from ddb.data.samplers import LabeledCropSampler, SamplingConfig, UnlabeledCropSampler
from ddb.data.shards import ShardReader, ShardWriter


def write_dataset(root, class_names, masks):
    """Write a prepared dataset whose RGB channels hold the label, image index and column index."""
    root.mkdir(exist_ok=True)
    with (
        ShardWriter(root / "train-images") as image_writer,
        ShardWriter(root / "train-masks") as mask_writer,
    ):
        for index, mask in enumerate(masks):
            channels = np.broadcast_arrays(mask, index, np.arange(mask.shape[1]))
            image_writer.append(np.dstack(channels).astype(np.uint8))
            mask_writer.append(mask.astype(np.uint8))
    pixel_counts = [np.bincount(mask.ravel(), minlength=256)[: len(class_names)] for mask in masks]
    np.save(root / "train-pixels.npy", pixel_counts)
    classes = Classes(names=class_names, colors=["#000000"] * len(class_names))
    manifest = Manifest(classes=classes, scale=Scale(short=16), names={}, notes={})
    (root / "manifest.json").write_text(manifest.model_dump_json())
    return PreparedDataset(root)


def sample_crops(sampler, crop_count):
    return [sampler(SampleContext(0, index)) for index in range(crop_count)]


def sample_labeled_crops(source, crop_count, **overrides):
    split = LabeledSplit([source], source.manifest.classes)
    return sample_crops(LabeledCropSampler(split, SamplingConfig(crop=16, **overrides)), crop_count)


def test_shards_split_at_size_limit_and_pickle_without_data(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(256, size=(height, 50, 3), dtype=np.uint8) for height in (9, 40, 3, 3, 80)
    ]
    with ShardWriter(tmp_path / "x", shard_bytes=7000) as writer:
        for array in arrays:
            writer.append(array)
    shards = ShardReader(tmp_path / "x")
    assert len(list(tmp_path.glob("*.u8"))) == 3
    assert all(np.array_equal(shards[index], array) for index, array in enumerate(arrays))
    assert len(pickle.dumps(shards)) < 1000
    assert np.array_equal(pickle.loads(pickle.dumps(shards))[4], arrays[4])


def test_epoch_samples_each_image_once_with_aligned_labels(tmp_path):
    masks = np.random.default_rng(0).integers(3, size=(20, 30, 40))
    crops = sample_labeled_crops(write_dataset(tmp_path, list("abc"), masks), 40)
    image_indices = [int(crop.images[0, 0, 1]) for crop in crops]
    assert sorted(image_indices[:20]) == sorted(image_indices[20:]) == list(range(20))
    assert image_indices[:20] != image_indices[20:]
    assert all((crop.images[..., 0] == crop.labels).all() for crop in crops)
    assert 10 < sum(crop.images[0, 0, 2] > crop.images[0, 1, 2] for crop in crops) < 30


def test_small_images_are_padded_with_ignore_index(tmp_path):
    source = write_dataset(tmp_path, list("ab"), [np.eye(5, 9, dtype=int)])
    target = sample_crops(
        UnlabeledCropSampler(UnlabeledSplit([source]), SamplingConfig(crop=16)), 1
    )[0]
    for valid_mask in (sample_labeled_crops(source, 1)[0].labels != 255, target.valid_mask):
        assert valid_mask[:5, :9].all() and valid_mask.sum() == 45


def test_target_margins_get_no_pseudo_labels_at_any_crop_position(tmp_path):
    source = write_dataset(tmp_path, list("ab"), [np.tile(np.arange(40)[:, None], 50)])
    config = SamplingConfig(crop=24, target_margins={"top": 0.1, "bottom": 0.25, "sides": 0.1})
    sampler = UnlabeledCropSampler(UnlabeledSplit([source]), config)
    pseudo_labeled_crops = sample_crops(
        lambda context: sampler.sample_pseudo_labeled(context, source.open_masks("train")), 30
    )
    for (image, valid_mask), (_, pseudo_labels) in zip(
        sample_crops(sampler, 30), pseudo_labeled_crops, strict=True
    ):
        row, column = image[..., 0], image[..., 2]
        expected = (row >= 4) & (row < 30) & (column >= 5) & (column < 45)
        assert valid_mask.equal(expected) and expected.equal(pseudo_labels != 255)


@pytest.mark.parametrize("sample_rare_classes", [True, False])
def test_equal_sources_samples_small_and_large_datasets_equally(tmp_path, sample_rare_classes):
    stripes = np.tile(np.arange(20) % 2, (20, 1))
    large_source = write_dataset(tmp_path / "many", list("abcd"), [stripes] * 30)
    small_source = write_dataset(tmp_path / "few", list("cdab"), [stripes + 2] * 2)
    split = LabeledSplit([large_source, small_source], large_source.manifest.classes)

    def measure_small_source_fraction(equal_sources):
        config = SamplingConfig(
            crop=16, equal_sources=equal_sources, rare_classes={"enabled": sample_rare_classes}
        )
        crops = sample_crops(LabeledCropSampler(split, config), 320)
        return np.mean([crop.images[0, 0, 0] >= 2 for crop in crops])

    assert LabeledCropSampler(split, SamplingConfig()).compute_class_frequencies().tolist() == [
        0.5,
        0.5,
        0,
        0,
    ]
    assert measure_small_source_fraction(True) == 0.5 and measure_small_source_fraction(
        False
    ) == pytest.approx(2 / 32, abs=0.04)


def test_max_class_share_rejects_crops_dominated_by_one_class(tmp_path):
    source = write_dataset(tmp_path, list("ab"), [np.tile(np.arange(48) // 24, (16, 1))])

    def measure_balanced_fraction(max_class_share):
        crops = sample_labeled_crops(source, 200, max_class_share=max_class_share)
        return np.mean([0.25 < crop.labels.float().mean() < 0.75 for crop in crops])

    assert measure_balanced_fraction(1) < 0.35 and measure_balanced_fraction(0.75) > 0.85


def test_rare_class_sampling_finds_a_class_of_nine_pixels(tmp_path):
    masks = np.random.default_rng(0).integers(2, size=(20, 40, 40))
    masks[7, 18:21, 18:21] = 2
    source = write_dataset(tmp_path, list("abcd"), masks)

    def measure_rare_class_fraction(enabled):
        crops = sample_labeled_crops(source, 100, rare_classes={"enabled": enabled})
        return np.mean([(crop.labels == 2).any() for crop in crops])

    assert measure_rare_class_fraction(False) < 0.1 and measure_rare_class_fraction(True) > 0.9


@pytest.mark.parametrize("corner", [(0, 0), (20, 150), (197, 197)])
def test_class_below_min_crop_share_is_in_every_crop_sampled_for_it(tmp_path, corner):
    mask = np.zeros((200, 200), int)
    mask[corner[0] : corner[0] + 3, corner[1] : corner[1] + 3] = 1
    rare_classes = {"enabled": True, "min_crop_share": 0.5}
    crops = sample_labeled_crops(
        write_dataset(tmp_path, list("ab"), [mask]), 20, rare_classes=rare_classes
    )
    assert all((crop.labels == 1).any() for crop in crops)
    assert all((crop.images[..., 0] == crop.labels).all() for crop in crops)


def test_scale_jitter_preserves_sampled_images_and_flips(tmp_path):
    source = write_dataset(
        tmp_path, list("abc"), np.random.default_rng(0).integers(3, size=(9, 60, 60))
    )

    def sample_images_and_flips(jitter):
        crops = sample_labeled_crops(
            source, 30, rare_classes={"enabled": True}, zoom={"jitter": jitter}
        )
        return [
            (crop.images[0, 0, 1], crop.images[0, 0, 2] > crop.images[0, 9, 2]) for crop in crops
        ]

    assert sample_images_and_flips(0) == sample_images_and_flips(0.3)


def test_source_classes_are_merged_by_name(tmp_path):
    first = write_dataset(
        tmp_path / "a", ["Road", "traffic light", "bus", "tram"], [np.array([[0, 1, 2]])]
    )
    second = write_dataset(
        tmp_path / "b", ["van", "TRAFFIC_LIGHT", "road", "dirt"], [np.array([[0, 1, 2, 3]])]
    )
    classes = collect_source_classes(
        [first, second], {"Bus": "vehicle", "van": "Vehicle", "dirt": "ignore"}
    )
    assert classes.names == ["Road", "traffic light", "vehicle", "tram"]
    assert classes.unseen == ["tram"]
    _, mask, lookup = LabeledSplit([first, second], classes)[1]
    assert lookup[mask].tolist() == [[2, 1, 0, 255]]


@pytest.mark.parametrize(
    ("scale", "size", "expected_size"),
    [
        (Scale(short=720, long=1280), (1052, 1914), (704, 1280)),
        (Scale(short=720, long=1280), (720, 1440), (640, 1280)),
        (Scale(short=512), (3000, 4000), (512, 683)),
        (Scale(short=512), (4000, 3000), (683, 512)),
    ],
)
def test_scale_computes_resized_shape(scale, size, expected_size):
    assert scale.compute_size(*size) == expected_size


@pytest.mark.parametrize("scale_factor", [0.25, 0.5, 2])
def test_rescaled_crops_align_images_with_labels_and_pseudo_labels(tmp_path, scale_factor):
    blocks = np.random.default_rng(0).integers(3, size=(4, 9)).repeat(16, 0).repeat(16, 1)
    source = write_dataset(tmp_path, ["a", "b", "c"], [blocks])
    zoom_params = {"source": [scale_factor], "target": [scale_factor], "jitter": 0.3}
    config = SamplingConfig(crop=24, crop_width=32, zoom=zoom_params)
    labeled_crops = sample_crops(
        LabeledCropSampler(LabeledSplit([source], source.manifest.classes), config), 20
    )
    target_sampler = UnlabeledCropSampler(UnlabeledSplit([source]), config)
    pseudo_labeled_crops = sample_crops(
        lambda context: target_sampler.sample_pseudo_labeled(context, source.open_masks("train")),
        20,
    )
    for image, labels in (*labeled_crops, *pseudo_labeled_crops):
        valid_mask = labels != 255
        assert labels.shape == (24, 32) and (
            scale_factor == 0.5 or valid_mask.all() == (scale_factor > 0.5)
        )
        assert (image[..., 0] == labels)[valid_mask].float().mean() > 0.7
        columns = image[0, valid_mask[0], 2].float()
        assert (
            0.9 / scale_factor
            < (columns.max() - columns.min()) / (len(columns) - 1)
            < 1.1 / scale_factor / 0.7
        )
