"""Which files are images, masks, annotations or ddb's own output."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ddb.core.errors import UserError
from ddb.ingestion.dataset_view import load_dataset
from ddb.ingestion.layouts.file_discovery import list_image_files
from ddb.ingestion.provenance import SourceIdentity, encode_output
from ddb.ingestion.validation import validate_dataset
from tests.support import sample_datasets
from tests.support.ingestion import index_dataset
from tests.support.sample_datasets import (
    build_stripes,
    save_array,
    write_pairs,
    write_photo,
    write_text,
)

INDEX_MASK = build_stripes([0] * 8 + [1] * 8)
COLOR_MASK = build_stripes([(0, 0, 90)] * 8 + [(128, 64, 128)] * 8)
TABLE = "name,value\nbackground,0\nobject,1\n"


def write_photos(root, *names):
    return [write_photo(root / name, INDEX_MASK.shape) for name in names]


def list_names(root, **params):
    return [
        entry.name for entries in index_dataset(root, **params).splits.values() for entry in entries
    ]


def write_predictions(output_directory, *stems):
    source = SourceIdentity("0" * 32, "0" * 32)
    for pattern in ("masks/{}.png", "confidence/{}.png", "overlays/{}.jpg"):
        for path in (output_directory / pattern.format(stem) for stem in stems):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_output(INDEX_MASK, path.suffix, source))
    write_text(output_directory / "legend.csv", "predicted value,name\n0,background\n1,object\n")


@pytest.mark.parametrize(
    ("masks", "mask_suffix"),
    [
        (["a_object0", "b_object0", "c_object0", "a_object1"], "_object0"),
        (["a_mask", "b_mask", "c_mask", "a_mask_1"], "_mask"),
        (["a_car", "b_car", "c_road"], None),
        (["a", "b", "c", "a (1)"], None),
        (["a", "b", "c", "a/2"], ""),
    ],
)
def test_additional_mask_of_image_is_never_dropped(tmp_path, masks, mask_suffix):
    write_photos(tmp_path / "images", "a.jpg", "b.jpg", "c.jpg")
    write_text(tmp_path / "classes.csv", TABLE)
    for stem in masks:
        save_array(tmp_path / f"masks/{stem}.png", INDEX_MASK)
    (problem,) = index_dataset(tmp_path, mask_suffix=mask_suffix).problems
    assert f"{masks[-1]}.png would be dropped" in problem


def test_second_annotator_masks_require_mask_suffix(tmp_path):
    for suffix in ("manual1", "manual2"):
        sample_datasets.write_folder_layout(tmp_path, mask="{split}/masks/{n}_" + suffix + ".png")
    assert validate_dataset(index_dataset(tmp_path, mask_suffix="_manual1")).problems == []


def test_mmsegmentation_layout_is_read(tmp_path):
    write_pairs(tmp_path, "img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}.png", INDEX_MASK)
    write_text(tmp_path / "classes.csv", TABLE)
    dataset = load_dataset(tmp_path)
    assert [sample.split for sample in dataset] == ["train"] * 3 + ["val"] * 3
    assert all(np.array_equal(sample.mask, INDEX_MASK) for sample in dataset)


@pytest.mark.parametrize(
    ("image", "mask", "array", "given", "layout"),
    [
        ("rgb/{n}.png", "truth/{n}.png", COLOR_MASK, "", "auto"),
        ("{n}.png", "{n}-roi.png", COLOR_MASK, "", "auto"),
        ("rgb/{n}.png", "truth/x{n}.png", INDEX_MASK, "", "auto"),
        ("rgb/{n}.png", "truth/{n}.png", INDEX_MASK * 255, "truth", "auto"),
        ("rgb/{n}.jpg", "PixelLabelData/x{n}.png", COLOR_MASK, "", "auto"),
        ("x_{n}.png", "y_{n}.png", INDEX_MASK, "", "auto"),
        ("rgb/{n}.png", "seg_maps/x{n}.png", COLOR_MASK, "", "images"),
        ("images/{n}.png", "masks/{n}.jpg", INDEX_MASK * 255, "masks", "auto"),
        ("images/{n}.png", "labels/train/{n}.png", COLOR_MASK, "labels/train", "images"),
        ("images/{n}.png", "parent/masks/{n}.png", COLOR_MASK, "parent", "auto"),
        ("images/{n}.png", "images/{n}_mask.png", COLOR_MASK, "", "folder"),
        ("train/images/{n}.png", "train/images/truth/{n}.png", COLOR_MASK, "", "auto"),
    ],
)
def test_masks_are_not_classified_as_images(tmp_path, image, mask, array, given, layout):
    write_pairs(tmp_path / "data", image, mask, array, ["all"])
    with pytest.raises(UserError, match="looks like a mask"):
        index_dataset(tmp_path / "data" / given, layout=layout)


def test_photos_are_not_classified_as_masks(tmp_path):
    write_photos(tmp_path / "labels", "cam1/1.png", "cam2/1.png", "cam2/1_left.png")
    save_array(tmp_path / "labels/blank/2.png", INDEX_MASK * 0)
    save_array(tmp_path / "labels/cam1/logo.png", COLOR_MASK)
    assert len(list_names(tmp_path / "labels")) == 5
    scan = np.pad(np.random.default_rng(0).integers(60, size=(12, 12), dtype=np.uint8), 20)
    save_array(tmp_path / "brain_segmentation/1.png", scan)
    assert list_names(tmp_path / "brain_segmentation") == ["1.png"]


@pytest.mark.parametrize(
    ("directory", "array"),
    [("pages", build_stripes([255] * 12 + [0] * 4)), ("road_segmentation/train", COLOR_MASK)],
)
def test_documents_and_flat_renderings_are_images(tmp_path, directory, array):
    paths = [save_array(tmp_path / directory / f"{index}.png", array) for index in range(2)]
    assert list_names(tmp_path / directory) == ["0.png", "1.png"]
    assert list_image_files(tmp_path / directory) == paths


def test_predicting_on_a_dataset_skips_its_masks(tmp_path):
    write_pairs(tmp_path / "data", "images/{n}.png", "masks/{n}.png", INDEX_MASK, ["all"])
    assert list_image_files(tmp_path / "data") == sorted((tmp_path / "data/images").iterdir())
    with pytest.raises(UserError, match="holds only masks"):
        list_image_files(tmp_path / "data/masks")


@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        (["train/1.jpg"], ["val/1.jpg", "test/1.jpg"]),
        (["a/Training/1.jpg", "a/Training/test/1.jpg"], ["a/Validation/1.jpg", "b/valid/1.jpg"]),
        (["train2017/1.jpg"], ["val2017/1.jpg", "test_images/1.jpg"]),
        (["car/1.jpg", "test_track/1.jpg", "train/1.jpg"], []),
        (["test/1.jpg"], []),
        (["night_train/1.jpg", "trainA/1.jpg"], ["night_val/1.jpg", "testA/a/1.jpg"]),
        (["baseline/1.jpg", "test1/1.jpg", "test2/1.jpg"], []),
    ],
)
def test_bare_val_and_test_directories_are_not_trained_on(tmp_path, kept, dropped):
    write_photos(tmp_path, *kept, *dropped)
    dataset_index = index_dataset(tmp_path)
    assert [entry.name for entry in dataset_index.splits["train"]] == kept
    assert sum(map(len, dataset_index.notes.values())) == len(dropped)
    assert validate_dataset(dataset_index).problems == []


LABELME_FILE = json.dumps({"imageData": "A" * 10**6, "shapes": [{"points": [[1, 1], [9, 9]]}]})
ANNOTATION_FILES = {
    "images/2.txt": "0 10 10 50 10 50 50\n",
    "images/1.txt": "3 0.5 0.5 0.1 0.1\r\n",
    "project-1.json": json.dumps([{"annotations": [{"result": [{"from_name": "label"}]}]}]),
    "via.json": json.dumps({"1.jpg": {"regions": [{"shape_attributes": {}}]}}),
    "ann/1.jpg.json": json.dumps({"objects": [{"geometryType": "bitmap"}]}),
    "a/b/c/export.json": json.dumps({"annotations": [{"category_id": 1}]}),
    "annotations.xml": "<?xml version='1.0'?>\n<annotations><image/></annotations>",
    "train.csv": "ImageId,EncodedPixels\n1.jpg,1 5\n",
    "labels/2.txt": "Car 0.00 0 -1.58 587.01 173.33\n",
    "1_seg.npz": "",
    "RoiSet.zip": "",
    "export.json": "",
}
SIDECAR_FILES = {
    "README.txt": "2024 photos, with annotations to follow\n",
    "poses.txt": "0 0.1 0.2 0.3 0.0 0.0 0.0 1.0\n",
    "README.md": "# labels",
    "images/1.txt": "a dog on a beach",
    "images/2.txt": "49.01 8.43 116.4 0.03 0.01 -1.2\n",
    "images/1.json": json.dumps({"file_name": "1.jpg", "categories": ["pets"], "shapes": []}),
    "images/1.jpg.aux.xml": "<PAMDataset></PAMDataset>",
    "metadata.csv": "file,latitude,longitude\n",
    "calibration.npz": "",
    "deep.json": "[" * 10**5,
}


@pytest.mark.parametrize("name", ANNOTATION_FILES)
def test_unread_annotations_are_a_problem_in_check_only(tmp_path, name):
    write_photos(tmp_path / "images", "1.jpg", "2.jpg")
    write_text(tmp_path / name, ANNOTATION_FILES[name])
    dataset_index = index_dataset(tmp_path)
    (problem,) = validate_dataset(dataset_index).problems
    assert f"annotation files that ddb does not read: {tmp_path / name}" in problem
    assert dataset_index.problems == []
    with pytest.raises(UserError, match="does not read"):
        load_dataset(tmp_path)
    assert len(load_dataset(tmp_path, layout="images")) == 2


def test_sidecar_files_are_accepted(tmp_path):
    write_photos(tmp_path / "images", "1.jpg", "2.jpg")
    for name, content in SIDECAR_FILES.items():
        write_text(tmp_path / name, content)
    for root in (tmp_path, tmp_path / "images"):
        report = validate_dataset(index_dataset(root))
        assert (report.problems, report.notes) == ([], {})


def test_annotations_converted_to_masks_are_accepted(tmp_path):
    sample_datasets.write_folder_layout(tmp_path)
    write_text(tmp_path / "train/images/1.json", LABELME_FILE)
    write_text(tmp_path / "annotations.xml", ANNOTATION_FILES["annotations.xml"])
    assert validate_dataset(index_dataset(tmp_path)).problems == []
    (tmp_path / "train/masks/1.png").unlink()
    assert "1.json (labelme JSON)" in validate_dataset(index_dataset(tmp_path)).problems[0]


@pytest.mark.parametrize("image_directory", ["", "images/", "train/images/", "train/"])
@pytest.mark.parametrize("output_directory", ["", "predictions", "{}predictions"])
def test_predictions_inside_a_dataset_change_nothing(tmp_path, image_directory, output_directory):
    paths = write_photos(tmp_path / image_directory, "1.jpg", "2.jpg")
    before = index_dataset(tmp_path)
    output_path = tmp_path / output_directory.format(image_directory)
    write_predictions(output_path, f"{image_directory}1", f"{image_directory}2")
    if output_directory or not image_directory:
        save_array(output_path / f"masks/{image_directory}2.png", INDEX_MASK)  # corrected: no stamp
    assert index_dataset(tmp_path) == index_dataset(tmp_path, layout=before.layout) == before
    assert list_image_files(tmp_path) == paths


def test_predictions_are_recognized_without_their_legend(tmp_path):
    write_photos(tmp_path, "1.jpg")
    write_predictions(tmp_path / "predictions", "1")
    (tmp_path / "predictions/legend.csv").unlink()
    assert list_names(tmp_path) == ["1.jpg"]
    with pytest.raises(UserError, match="no image that is not an earlier prediction"):
        index_dataset(tmp_path / "predictions/overlays")


def test_images_beside_predictions_are_a_labeled_dataset(tmp_path):
    write_predictions(tmp_path, "1", "2", "unused")
    write_photos(tmp_path / "images", "1.jpg", "2.jpg")
    save_array(tmp_path / "masks/2.png", 1 - INDEX_MASK)
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["background", "object"]
    assert [sample.mask[0, 0] for sample in dataset] == [0, 1]
    assert list(dataset.notes.values()) == [[str(tmp_path / "masks/1.png")]]
    assert validate_dataset(index_dataset(tmp_path)).problems == []


def test_legend_that_contradicts_the_class_table_is_rejected(tmp_path):
    write_pairs(tmp_path, "{split}/images/{n}.jpg", "{split}/masks/{n}.png", INDEX_MASK)
    write_predictions(tmp_path / "train", "1", "2", "3")
    write_text(tmp_path / "classes.csv", TABLE + "ignore,255\n")
    assert index_dataset(tmp_path).problems == []
    write_text(tmp_path / "classes.csv", "name,value\nobject,0\nbackground,1\n")
    assert "give the value 0 to different classes" in index_dataset(tmp_path).problems[0]


def test_contact_sheets_are_not_classified_as_images(ddb, tmp_path):
    write_photos(tmp_path, "other/1.jpg", "photos/1.jpg", "photos/ddb-check/1-unstamped.png")
    assert ddb("check", "other", "--out", "photos/sheets")[0]
    assert Image.open(tmp_path / "photos/sheets/1-other.png").format == "PNG"
    assert list_names(tmp_path / "photos") == ["1.jpg"]


def test_val_images_do_not_affect_intensity_range(tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(40, 40), dtype=np.uint16)
    save_array(tmp_path / "train/images/1.png", values)
    save_array(tmp_path / "val/images/2.png", values * 16)
    with_val = index_dataset(tmp_path).intensity.intensity_range
    shutil.rmtree(tmp_path / "val")
    assert with_val == index_dataset(tmp_path).intensity.intensity_range and with_val.white < 5000
