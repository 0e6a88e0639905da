"""labelme's own JSON files."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from ddb.ingestion.dataset_view import load_dataset
from tests.support.annotations import (
    SIZE,
    TOOL_EXPORTS,
    assert_matches_expected,
    build_mask,
    collect_problems,
    list_splits,
    read_masks,
    write_json,
    write_photos,
    write_rotated_photo,
)
from tests.support.sample_datasets import write_text

BOX = {"label": "car", "shape_type": "rectangle", "points": [[10, 5], [29, 9]]}
EXPECTED = build_mask((1, 5, 10, 10, 30))


def write_labels(path, image_path, shapes=(BOX,), **keys):
    document = {"shapes": shapes, "imagePath": image_path, "imageData": None}
    write_json(path, document | {"imageHeight": SIZE[0], "imageWidth": SIZE[1]} | keys)


def encode_png(image):
    image.save(buffer := io.BytesIO(), "png")
    return base64.b64encode(buffer.getvalue()).decode()


def test_masks_equal_those_of_labelme():
    assert_matches_expected(TOOL_EXPORTS / "labelme/dataset", TOOL_EXPORTS / "labelme/expected")


def test_embedded_image_replaces_a_missing_file(tmp_path):
    shutil.copy(TOOL_EXPORTS / "labelme/dataset/rotated.json", tmp_path)
    (sample,) = load_dataset(tmp_path)
    original = load_dataset(TOOL_EXPORTS / "labelme/dataset")[-1]
    np.testing.assert_equal(sample.mask, original.mask)
    assert np.abs(sample.image.astype(int) - original.image).max() < 8  # encoded again as JPEG
    assert collect_problems(tmp_path) == []


@pytest.mark.parametrize(
    ("image", "label_file", "image_path"),
    [
        ("{}/1.jpg", "{}/1.json", "1.jpg"),
        ("{}/1.JPG", "{}/1.json", "renamed.jpg"),
        ("{}/images/1.jpg", "{}/labels/1.json", "..\\images\\1.jpg"),
        ("{}/images/1.jpg", "{}/labels/1.json", "D:\\photos\\1.jpg"),
        ("images/{}/1.jpg", "annotations/{}/1.json", "1.jpg"),
        ("images/{}/1.jpg", "annotations/{}/1.json", "old.png"),
        ("a/b/{}/größe.jpg", "a/b/{}/x.json", "gro\u0308ße.jpg"),
    ],
)
def test_images_are_found_in_their_split(tmp_path, image, label_file, image_path):
    for split in ("train", "val", "test"):
        write_photos(tmp_path, image.format(split))
        write_labels(tmp_path / label_file.format(split), image_path, [BOX | {"label": split}])
    dataset = load_dataset(tmp_path)
    assert list_splits(tmp_path) == {image.format(split): split for split in ("train", "val")}
    assert [dataset.classes[sample.mask[7, 20]] for sample in dataset] == ["train", "val"]
    assert collect_problems(tmp_path) == collect_problems(tmp_path, layout="labelme-json") == []


def test_image_without_a_file_is_unlabeled_and_without_shapes_is_background(tmp_path):
    write_photos(tmp_path, "1.jpg", "2.jpg", "3.jpg")
    write_labels(tmp_path / "1.json", "1.jpg")
    write_labels(tmp_path / "2.json", "2.jpg", [])
    np.testing.assert_equal(list(read_masks(tmp_path).values()), [EXPECTED, build_mask(), None])


def test_files_without_any_shape_are_not_labels(tmp_path):
    write_photos(tmp_path, "1.jpg")
    write_labels(tmp_path / "1.json", "1.jpg", [], flags={"night": True})
    assert "no submitted region" in collect_problems(tmp_path)[0]


def test_missing_image_is_not_replaced_by_a_namesake_in_another_directory(tmp_path):
    write_photos(tmp_path, "a/2.jpg", "b/1.jpg")
    write_labels(tmp_path / "a/1.json", "1.jpg")
    assert "masks without an image" in collect_problems(tmp_path)[0]


def test_labels_file_gives_the_class_order(tmp_path):
    write_photos(tmp_path, "1.jpg")
    write_labels(
        tmp_path / "1.json", "1.jpg", [BOX, BOX | {"label": "Bus"}, BOX | {"label": "Car"}]
    )
    assert load_dataset(tmp_path).classes == ["background", "Bus", "Car"]
    write_text(tmp_path / "labels.txt", "__ignore__\n_background_\nroad\ncar\n")
    assert load_dataset(tmp_path).classes == ["background", "road", "car", "Bus"]


def test_shapes_on_the_unrotated_image_are_rotated_with_it(tmp_path):
    write_rotated_photo(tmp_path / "1.png")
    write_labels(tmp_path / "1.json", "1.png")
    np.testing.assert_equal(load_dataset(tmp_path)[0].mask, np.rot90(EXPECTED, -1))


def test_image_outside_the_dataset_is_not_read(tmp_path):
    (outside, _) = write_photos(tmp_path, "other.jpg", "data/2.jpg")
    for image_path in ("../other.jpg", str(outside), "https://example.invalid/other.jpg"):
        write_labels(tmp_path / "data/1.json", image_path)
        assert "masks without an image" in collect_problems(tmp_path / "data")[0]


def test_backup_is_not_merged(tmp_path):
    write_photos(tmp_path, "1.jpg")
    for name in ("1.json", "backup/1.json"):
        write_labels(tmp_path / name, "1.jpg")
    assert "both label" in collect_problems(tmp_path)[0]


MASK = BOX | {"shape_type": "mask"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"shapes": [BOX | {"points": [[float("nan"), 1], [2, 2]]}]},
            "shapes[0].points[0][0] = nan",
        ),
        ({"shapes": [BOX | {"points": [[1e300, 1], [2, 2]]}]}, "less than or equal"),
        ({"shapes": [BOX | {"shape_type": "circle", "points": [[1, 1], [9e5, 2]]}]}, "far outside"),
        ({"shapes": [BOX | {"points": [[1, 1]]}]}, "a rectangle needs 2 points"),
        ({"shapes": [BOX | {"shape_type": "cuboid"}]}, "shapes[0].shape_type = 'cuboid'"),
        ({"shapes": [BOX | {"label": " "}]}, "shapes[0].label"),
        ({"shapes": [MASK]}, "needs the key `mask`"),
        ({"shapes": [MASK | {"mask": "AAAA"}]}, "the mask of the shape 'car'"),
        ({"shapes": [MASK | {"mask": encode_png(Image.new("1", (999, 999)))}]}, "larger than"),
        ({"imageHeight": 500_000, "imageWidth": 1_000_000}, "size is given as"),
        ({"imageHeight": 40, "imageWidth": 20}, "is 40x20 but its mask is 20x40"),
        ({"shapes": None}, "shapes = None"),
    ],
)
def test_invalid_shape_is_one_problem(tmp_path, keys, message):
    write_photos(tmp_path, "1.jpg")
    write_labels(tmp_path / "1.json", "1.jpg", **keys)
    (problem,) = collect_problems(tmp_path)
    assert message in problem


@pytest.mark.parametrize(
    "content", ["", '{"shapes": [{"label": "a"', '{"shapes":' + "[" * 10**5], ids=len
)
def test_corrupt_file_is_one_problem(tmp_path, content):
    write_photos(tmp_path, "1.jpg", "2.jpg")
    write_labels(tmp_path / "1.json", "1.jpg")
    write_text(tmp_path / "2.json", content)
    (problem,) = collect_problems(tmp_path)
    assert "2.json is not valid labelme JSON" in problem


def test_oversized_file_is_not_parsed(tmp_path):
    write_photos(tmp_path, "1.jpg")
    write_labels(tmp_path / "1.json", "1.jpg")
    with (tmp_path / "1.json").open("r+b") as file:
        file.truncate(2**33)  # sparse
    assert "larger than 256 MiB" in collect_problems(tmp_path)[0]


def test_exported_copies_and_overlays_are_not_images(tmp_path):
    write_photos(
        tmp_path, "1.jpg", *(f"1_json/{name}.png" for name in ("img", "label", "label_viz"))
    )
    write_text(tmp_path / "1_json/label_names.txt", "_background_\ncar\n")
    write_labels(tmp_path / "1.json", "1.jpg")
    np.testing.assert_equal(read_masks(tmp_path), {"1.jpg": EXPECTED})


def test_broken_link_is_one_problem(tmp_path):
    write_photos(tmp_path, "1.jpg", "2.jpg")
    write_labels(tmp_path / "1.json", "1.jpg")
    (tmp_path / "2.json").symlink_to("missing")
    (problem,) = collect_problems(tmp_path)
    assert "2.json cannot be read" in problem
