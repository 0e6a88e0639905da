"""Datasets with one binary mask for each class or object."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ddb.core.errors import UserError
from ddb.ingestion.annotations.binary_masks import read_binary_mask
from ddb.ingestion.annotations.regions import Region, compose_regions
from ddb.ingestion.dataset_view import load_dataset
from ddb.ingestion.layouts.layout_detection import detect_layout
from tests.support.annotations import build_mask, collect_problems, list_splits, write_photos
from tests.support.ingestion import index_dataset
from tests.support.sample_datasets import save_array, write_text

LARGE, SMALL = (2, 18, 4, 30), (5, 9, 26, 36)  # they overlap
BINARY = build_mask((1, *LARGE))
TABLE = "name,value\nbackground,0\nlesion,255\n"


def write_dataset(root, image, large, small, splits=("train",)):
    """Three images for each split. The last one lacks the small object."""
    for split in splits:
        for n in (1, 2, 3):
            write_photos(root, image.format(n=n, split=split))
            save_array(root / large.format(n=n, split=split), 255 * BINARY)
            if n < 3:
                save_array(root / small.format(n=n, split=split), build_mask((255, *SMALL)))
    return root


def assert_masks(dataset, large, small):
    large, small = dataset.classes.index(large), dataset.classes.index(small)
    both = build_mask((large, *LARGE), (small, *SMALL))
    expected = [both, both, large * BINARY] * (len(dataset) // 3)
    np.testing.assert_equal([sample.mask for sample in dataset], expected)
    assert expected and dataset.layout == "binary-masks"


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{n}.jpg", "masks/CLASS/{n}.png"),
        ("images/{n}.jpg", "masks/CLASS/{n}_mask.png"),
        ("images/{n}.jpg", "masks/{n}_CLASS.png"),
        ("images/{n}.jpg", "masks/{n}-CLASS-0.png"),
        ("images/{n}.jpg", "masks/{n}/CLASS.png"),
        ("images/{n}.jpg", "masks_CLASS/{n}.png"),
        ("photos/{n}.jpg", "labels/CLASS/{n}.png"),
        ("x{n}.jpg", "x{n}_CLASS.png"),
        ("case{n}/image.png", "case{n}/masks/CLASS.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/CLASS/{n}.png"),
        ("images/{split}/{n}.jpg", "masks/{split}/CLASS/{n}.png"),
        ("images/{split}/{n}.jpg", "masks/CLASS/{split}/{n}.png"),
        ("{split}_images/{n}.jpg", "{split}_masks/{n}_CLASS.png"),
    ],
)
@pytest.mark.parametrize("table", ["", "name,value\nroad,1\nvoid,0\ncar,2\n"])
def test_path_names_the_class(tmp_path, image, mask, table):
    splits = ("train", "val", "test") if "split" in image else ("",)
    write_dataset(tmp_path, image, *(mask.replace("CLASS", c) for c in ("road", "car")), splits)
    if table:
        write_text(tmp_path / "classes.csv", table)
    dataset = load_dataset(tmp_path)
    assert dataset.classes == (["road", "void", "car"] if table else ["background", "car", "road"])
    names = np.array(["void" if table else "background", "road", "car"])
    expected = names[build_mask((1, *LARGE), (2, *SMALL))]
    np.testing.assert_equal(np.array(dataset.classes)[dataset[-2].mask], expected)
    assert [sample.split for sample in dataset][::3] == ["train", "val"][: len(splits)]
    assert collect_problems(tmp_path) == collect_problems(tmp_path, layout="binary-masks") == []


@pytest.mark.parametrize(
    ("image", "large", "small"),
    [
        ("images/{n}.jpg", "masks/{n}_object0.png", "masks/{n}_object1.png"),
        ("images/{n}.jpg", "masks/{n}.png", "masks/{n}_2.png"),
        ("images/{n}.jpg", "masks/{n}/1.png", "masks/{n}/2.png"),
        # BUSI
        ("scans/scan ({n}).png", "scans/scan ({n})_mask.png", "scans/scan ({n})_mask_1.png"),
        # Data Science Bowl
        ("a{n}/images/a{n}.png", f"a{{n}}/masks/{'1f' * 32}.png", f"a{{n}}/masks/{'e2' * 32}.png"),
    ],
)
def test_objects_are_merged(tmp_path, image, large, small):
    write_dataset(tmp_path, image, large, small)
    assert_masks(load_dataset(tmp_path), "object", "object")
    write_text(tmp_path / "classes.csv", TABLE)
    assert_masks(load_dataset(tmp_path), "lesion", "lesion")
    assert collect_problems(tmp_path) == collect_problems(tmp_path, layout="binary-masks") == []
    assert detect_layout(tmp_path) in ("folder", "images", "binary-masks")


def test_idrid_is_read_without_its_test_split(tmp_path):
    masks = "A. Segmentation/2. All Segmentation Groundtruths/{split}"
    write_dataset(
        tmp_path,
        "A. Segmentation/1. Original Images/{split}/IDRiD_0{n}.jpg",
        masks + "/5. Optic Disc/IDRiD_0{n}_OD.tif",
        masks + "/4. Soft Exudates/IDRiD_0{n}_SE.tif",
        ("a. Training Set", "b. Testing Set"),
    )
    assert_masks(load_dataset(tmp_path), "Optic Disc", "Soft Exudates")
    assert len(list_splits(tmp_path)) == 3 and collect_problems(tmp_path) == []


def test_directory_of_the_image_names_a_listed_class(tmp_path):
    write_dataset(
        tmp_path, "{split}/{n}.png", "{split}/{n}_mask.png", "{split}/{n}_mask_1.png", "ab"
    )
    dataset = load_dataset(tmp_path, classes={0: "background", 1: "a", 2: "b"})
    assert [sample.mask.max() for sample in dataset] == [1, 1, 1, 2, 2, 2]


def test_numbered_directories_are_classes(tmp_path):
    write_dataset(tmp_path, "images/{n}.jpg", "masks/1/{n}.png", "masks/2/{n}.png")
    assert_masks(load_dataset(tmp_path), "1", "2")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("masks/{n}_manual1.png", "masks/{n}_manual2.png"),
        ("masks/{n}_1stHO.png", "masks/{n}_2ndHO.png"),
        ("masks/expert_a/{n}.png", "masks/expert_b/{n}.png"),
        ("masks/{n}.png", "masks_old/{n}.png"),
        ("masks/{n}.png", "masks/{n} (1).png"),
        ("masks/{n}.png", "masks/{n}.gif"),
        ("masks/{n}.png", "labels/{n}.png"),
        ("masks/{n}_car.png", "masks/{n}_road.png"),  # classes that the table lacks
    ],
)
def test_other_versions_of_a_mask_are_not_merged(tmp_path, first, second):
    write_text(write_dataset(tmp_path, "images/{n}.jpg", first, second) / "classes.csv", TABLE)
    assert collect_problems(tmp_path)


def test_masks_of_the_same_object_are_merged_only_on_request(tmp_path):
    write_dataset(tmp_path, "images/{n}.jpg", "masks/{n}_1.png", "masks/{n}_2.png")
    for n in (1, 2):
        save_array(tmp_path / f"masks/{n}_2.png", 255 * np.roll(BINARY, 1))
    assert collect_problems(tmp_path)
    assert index_dataset(tmp_path, layout="binary-masks").problems == []


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (BINARY, {}),
        (BINARY.astype(bool), {}),
        (BINARY * np.uint16(65535), {}),
        (BINARY, {"palette": [(0, 0, 0), (255, 0, 0)]}),
        (1 - BINARY, {"palette": [(255, 255, 255), (0, 0, 0)]}),
        (BINARY[..., None] * np.uint8([0, 0, 128]), {}),
        (BINARY[..., None] * np.uint8([0, 0, 0, 255]), {}),
        (BINARY[..., None] * np.uint8([255, 0, 0, 0]) + np.uint8([0, 0, 0, 255]), {}),
        (BINARY * 255, {"format": "jpeg"}),
        (np.asarray(Image.fromarray(BINARY * 255).filter(ImageFilter.GaussianBlur(0.5))), {}),
    ],
)
def test_encodings_of_a_binary_mask_are_equal(tmp_path, array, options):
    np.testing.assert_equal(
        read_binary_mask(save_array(tmp_path / "1.png", array, **options)), BINARY
    )


@pytest.mark.parametrize("values", [(1, 2), (128, 255)])
def test_mask_with_several_classes_is_not_thresholded(tmp_path, values):
    mask = build_mask((values[0], *LARGE), (values[1], *SMALL))
    with pytest.raises(UserError, match="not a binary mask"):
        read_binary_mask(save_array(tmp_path / "1.png", mask))


def test_masks_of_different_sizes_are_a_problem(tmp_path):
    write_dataset(tmp_path, "images/{n}.jpg", "masks/{n}_road.png", "masks/{n}_car.png")
    save_array(tmp_path / "masks/1_road.png", BINARY.T)
    (problem,) = collect_problems(tmp_path)
    assert "1_road.png is 20x40, but" in problem


def test_composition_equals_painting_by_decreasing_area():
    rng = np.random.default_rng(0)
    for _ in range(50):
        regions = [
            Region(index, rng.random(rng.integers(1, 9, 2)) < 0.7, *rng.integers(-9, 14, 2))
            for index in range(1, 9)
        ]
        layers = np.zeros((len(regions), 40, 40), bool)
        for layer, (_, pixels, top, left) in zip(layers, regions, strict=True):
            layer[top + 10 :, left + 10 :][: pixels.shape[0], : pixels.shape[1]] = pixels
        layers, expected = layers[:, 10:20, 10:22], np.zeros((10, 12), np.uint8)
        for index in np.argsort(-layers.sum(axis=(1, 2)), kind="stable"):
            expected[layers[index]] = index + 1
        np.testing.assert_equal(compose_regions((10, 12), regions), expected)


@pytest.mark.parametrize("mask", ["masks/CLASS/{n}.png", "masks_CLASS/{n}.png"])
@pytest.mark.parametrize("names", [("grade3", "grade4"), ("zone_1", "zone_2")])
def test_numbered_directories_are_separate_classes(tmp_path, mask, names):
    write_dataset(tmp_path, "images/{n}.jpg", *(mask.replace("CLASS", name) for name in names))
    assert_masks(load_dataset(tmp_path), *(name.replace("_", " ") for name in names))
