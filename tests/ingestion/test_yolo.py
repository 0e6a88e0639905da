"""YOLO segmentation datasets."""

import numpy as np
import pytest

from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.dataset_view import load_dataset
from ddb.ingestion.layouts.scanner import scan_dataset
from tests.support.annotations import (
    TOOL_EXPORTS,
    assert_matches_expected,
    build_mask,
    collect_problems,
    list_splits,
    read_masks,
    write_photos,
    write_rotated_photo,
)
from tests.support.ingestion import index_dataset
from tests.support.sample_datasets import save_array, write_text

ROW = "1 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5\n"
EXPECTED = build_mask((2, 5, 11, 10, 31))
NAMES = "names: [road, car]\n"


def write_dataset(root, images, files):
    write_photos(root, *images)
    for image in images:
        write_text((root / image.replace("images/", "labels/")).with_suffix(".txt"), ROW)
    for name, content in files.items():
        write_text(root / name, content)
    return root


@pytest.mark.parametrize("library", ["ultralytics", "supervision"])
def test_masks_equal_those_of_the_library(library):
    assert_matches_expected(TOOL_EXPORTS / library / "dataset", TOOL_EXPORTS / library / "expected")


@pytest.mark.parametrize(
    ("pattern", "files"),
    [
        ("images/{}/1.jpg", {"data.yaml": "path: /gone/x\ntrain: images/train\nval: images/val\n"}),
        ("{}/images/1.jpg", {"data.yaml": "train: ../train/images\nval: ../val/images\n"}),
        ("{}/images/1.jpg", {"my.yml": "train: C:\\x\\train\nval: [C:\\x\\val\\images]\n"}),
        ("{}/images/1.jpg", {"data.yaml": "train: https://example.invalid/a.zip\n"}),
        ("images/{}2017/1.jpg", {"data.yaml": "download: exit(1)\n"}),
        ("x/images/{}/1.jpg", {"data.yaml": "path: x\ntrain: images/train\nval: images/val\n"}),
        ("{}/1.jpg", {"data.yaml": ""}),
        (
            "images/{}/1.jpg",
            {
                "data.yaml": "path: ./\nTrain: a.txt\nValidation: lists/b.txt\n",
                "a.txt": "data/images/train/1.jpg\r\n\r\n",
                "lists/b.txt": "..\\images\\val\\1.JPG",
            },
        ),
    ],
)
def test_splits_are_found_inside_the_dataset(tmp_path, pattern, files):
    files = {name: text + NAMES * name.endswith("ml") for name, text in files.items()}
    write_dataset(tmp_path, [pattern.format(split) for split in ("train", "val", "test")], files)
    assert list_splits(tmp_path) == {pattern.format(split): split for split in ("train", "val")}
    np.testing.assert_equal(list(read_masks(tmp_path).values()), [EXPECTED] * 2)
    assert collect_problems(tmp_path) == collect_problems(tmp_path, layout="yolo") == []


def test_data_yaml_overrides_directory_names(tmp_path):
    settings = NAMES + "train: [images/day, images/val]\nval: images/test\n"
    images = [f"images/{name}/1.jpg" for name in ("day", "val", "test", "unused")]
    write_dataset(tmp_path, images, {"data.yaml": settings})
    assert list_splits(tmp_path) == dict(zip(images, ["train", "train", "val"], strict=False))


def test_val_that_repeats_train_is_no_val_split(tmp_path):
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES + "train: images\nval: images"})
    assert list_splits(tmp_path) == {"images/1.jpg": "train"}


def test_listed_image_is_not_replaced_by_its_namesake(tmp_path):
    files = {"data.yaml": NAMES + "train: t.txt\nval: v.txt", "t.txt": "images/a/1.jpg"}
    write_dataset(tmp_path, ["images/a/1.jpg"], files | {"v.txt": "images/b/1.jpg"})
    assert list_splits(tmp_path) == {"images/a/1.jpg": "train"}
    assert "without an image: images/b/1.jpg" in collect_problems(tmp_path)[0]


@pytest.mark.parametrize(
    ("files", "classes", "index"),
    [
        ({"data.yaml": "names:\n  1: car\n  0: road\n"}, ["road", "car"], 2),
        ({"data.yaml": "names: {'1': car, '7': 2024}\n"}, ["car", "2024"], 1),
        ({"data.yaml": "nc: 2\n"}, ["class_0", "class_1"], 2),
        ({"data.yaml": "names: [Background, car]\n"}, ["car"], 1),
        ({"data.yaml": "names: [car, ignore]\n"}, ["car"], 255),
        ({"classes.txt": "\ufeffroad \r\ntraffic light\r\n\r\n"}, ["road", "traffic light"], 2),
        ({"labels/classes.txt": "road\ncar"}, ["road", "car"], 2),
        ({"obj.names": "road\ncar"}, ["road", "car"], 2),
        ({"classes.csv": "name,value\ncar,1\nroad,0\n"}, ["road", "car"], 2),
    ],
)
def test_class_names_are_read(tmp_path, files, classes, index):
    dataset = load_dataset(write_dataset(tmp_path, ["images/1.jpg"], files))
    assert (dataset.classes, dataset[0].mask[7, 20]) == (["background", *classes], index)
    assert dataset.notes == {}


def test_classes_key_replaces_the_names(tmp_path):
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES})
    assert load_dataset(tmp_path, classes={1: "bus"}).classes == ["background", "bus"]


def test_one_split_of_an_export_takes_the_names_beside_it(tmp_path):
    write_dataset(tmp_path, ["valid/images/1.jpg"], {"data.yaml": NAMES + "val: valid/images"})
    np.testing.assert_equal(read_masks(tmp_path / "valid"), {"images/1.jpg": EXPECTED})


def test_missing_label_file_is_background_only_in_a_labeled_split(tmp_path):
    write_dataset(tmp_path, ["images/val/1.jpg"], {"data.yaml": NAMES, "labels/val/2.txt": "\n"})
    write_photos(tmp_path, "images/val/2.jpg", "images/val/3.jpg", "images/train/4.jpg")
    masks = list(read_masks(tmp_path).values())
    np.testing.assert_equal(masks, [None, EXPECTED, build_mask(), build_mask()])


def test_smaller_polygon_is_on_top_in_any_order(tmp_path):
    rows = ROW + "0 0 0 1 0 1 1 0 1"
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES, "labels/1.txt": rows})
    np.testing.assert_equal(load_dataset(tmp_path)[0].mask, np.maximum(EXPECTED, 1))


def test_coordinates_refer_to_the_upright_image(tmp_path):
    write_rotated_photo(write_dataset(tmp_path, ["1.jpg"], {"data.yaml": NAMES}) / "1.jpg")
    expected = build_mask((2, 10, 21, 5, 16), size=(40, 20))
    np.testing.assert_equal(load_dataset(tmp_path)[0].mask, expected)


def test_mask_files_take_precedence(tmp_path):
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES})
    save_array(tmp_path / "labels/1.png", EXPECTED)
    assert index_dataset(tmp_path).layout == "folder"


def test_detection_dataset_has_no_labels(tmp_path):
    files = {"data.yaml": NAMES, "labels/1.txt": "0 0.5 0.5 0.2 0.2\n"}
    write_dataset(tmp_path, ["images/1.jpg"], files)
    assert index_dataset(tmp_path).format_summary().startswith("layout folder, 1 train images (0")
    assert "YOLO boxes, without polygons" in collect_problems(tmp_path)[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/1.txt", ROW + "0 0.5 0.5 0.2 0.2", "line 2: a box without a polygon"),
        ("labels/1.txt", ROW.strip() + " 0.9", "9 numbers follow"),
        ("labels/1.txt", "0 1 1 30 1 30 9", "coordinate 30 is not from 0 to 1"),
        ("labels/1.txt", "0 nan 0 1 0 1 1", "coordinate nan"),
        ("labels/1.txt", "0 1e300 0 1 0 1 1", "coordinate 1e+300"),
        ("labels/1.txt", "0 0,5 0 1 0 1 1", "decimal points"),
        ("labels/1.txt", "2 0 0 1 0 1 1", "class id 2 has no name"),
        ("labels/1.txt", "inf 0 0 1 0 1 1", "class id inf has no name"),
        ("labels/1.txt", "\n" * 200_000, "more than 100000 lines"),
        ("labels/1.txt", "0" + " 0 0 1 1" * 60_000, "perimeter"),
        ("labels/9.txt", ROW, "masks without an image"),
        ("data.yaml", NAMES + "nc: 3", "2 names, but `nc: 3`"),
        ("data.yaml", "names: [[a], b]", "no valid `names`"),
        ("data.yaml", "names: &a [*a]", "levels deep"),
        ("data.yaml", "names: [a", "not valid YAML"),
        ("data.yaml", NAMES + "train: {a: b}", "must be a path"),
        ("data.yaml", NAMES + "#" * 300_000, "larger than 256 KiB"),
        ("data.yaml", "", "no class names"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_file_is_one_problem(tmp_path, name, content, message):
    write_dataset(
        tmp_path, ["images/1.jpg", "images/2.jpg"], {"data.yaml": NAMES} | {name: content}
    )
    (problem,) = collect_problems(tmp_path)
    assert message in problem


@pytest.mark.parametrize(
    ("schema", "labeled", "missing", "expected"),
    [
        (DatasetConfig, ["1", "2"], ["3"], ["1", "2", "3"]),
        (DatasetConfig, ["1"], ["2", "3"], ["1"]),
        (DatasetConfig, ["a/1", "a/2"], ["a/3", "b/4"], ["1", "2", "3"]),
        (TargetConfig, ["1", "2"], ["3"], ["1", "2"]),
        (TargetConfig, ["train/1", "val/2"], ["train/3", "val/4"], ["1", "2", "4"]),
        (TargetConfig, ["val/1"], ["train/2", "val/3", "val/4"], ["1"]),
    ],
)
def test_partly_labeled_images_are_not_background(tmp_path, schema, labeled, missing, expected):
    write_dataset(tmp_path, [f"images/{name}.jpg" for name in labeled], {"data.yaml": NAMES})
    write_photos(tmp_path, *(f"images/{name}.jpg" for name in missing))
    entries = scan_dataset(schema(path=str(tmp_path))).list_entries()
    assert len(entries) == len(labeled + missing)
    assert sorted(entry.image.stem for entry in entries if entry.mask) == expected
    assert collect_problems(tmp_path) == []


@pytest.mark.parametrize("layout", ["images", "folder"])
def test_named_layout_lists_the_labels_that_it_skips(tmp_path, layout):
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES})
    assert collect_problems(tmp_path, layout=layout) == []
    dataset = load_dataset(tmp_path, layout=layout)
    assert dataset[0].mask is None and "`layout: auto` reads" in "".join(dataset.notes)


def test_image_of_a_misnamed_label_file_is_not_background(tmp_path):
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES, "labels/2.jpg.txt": ROW})
    write_photos(tmp_path, "images/2.jpg", "runs/segment/val/val_batch0_labels.jpg")
    np.testing.assert_equal(read_masks(tmp_path), {"images/1.jpg": EXPECTED, "images/2.jpg": None})


def test_only_empty_label_files_are_no_labels(tmp_path):
    write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES, "labels/1.txt": ""})
    assert not index_dataset(tmp_path).list_labeled("train")
    assert "no submitted region" in collect_problems(tmp_path)[0]


def test_broken_link_is_one_problem(tmp_path):
    write_photos(write_dataset(tmp_path, ["images/1.jpg"], {"data.yaml": NAMES}), "images/2.jpg")
    (tmp_path / "labels/2.txt").symlink_to("missing")
    (problem,) = collect_problems(tmp_path)
    assert "2.txt cannot be read" in problem
