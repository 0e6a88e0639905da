import json
import re
import shutil
from typing import get_args

import numpy as np
import pytest

from ddb.core.errors import UserError
from ddb.ingestion.config import LayoutName
from ddb.ingestion.validation import validate_dataset
from tests.support import sample_datasets
from tests.support.ingestion import get_class_names, index_dataset, read_sample
from tests.support.sample_datasets import (
    SAMPLE_DATASETS,
    STRIPE,
    build_stripes,
    save_array,
    write_photo,
    write_text,
)


def test_every_layout_has_sample_dataset():
    covered_layouts = {layout for _, layout, _, _ in SAMPLE_DATASETS.values()}
    # test_geojson.py covers the layout that needs georeferenced images.
    assert covered_layouts == set(get_args(LayoutName)) - {"auto", "images", "geojson"}


@pytest.mark.parametrize("name", SAMPLE_DATASETS)
@pytest.mark.parametrize("is_explicit", [False, True])
def test_layout_decodes_to_expected_class_at_every_pixel(tmp_path, name, is_explicit):
    write_dataset, layout, train_count, val_count = SAMPLE_DATASETS[name]
    expected = np.repeat(write_dataset(tmp_path), STRIPE).tolist()
    dataset_index = index_dataset(tmp_path, layout=layout if is_explicit else "auto")
    assert (dataset_index.layout, *map(len, dataset_index.splits.values())) == (
        layout,
        train_count,
        val_count,
    )
    labeled_entries = dataset_index.list_labeled("train") + dataset_index.list_labeled("val")
    assert len(labeled_entries) == (val_count if name == "dark_zurich" else train_count + val_count)
    for entry in labeled_entries:
        assert all(
            get_class_names(row, dataset_index.table) == expected
            for row in read_sample(dataset_index, entry).mask
        )
    assert validate_dataset(dataset_index).problems == []


def test_gta5_defects_are_counted_and_listed(tmp_path):
    sample_datasets.write_gta5(tmp_path)
    save_array(tmp_path / "images/00001.png", np.full((32, 72, 3), 255, np.uint8))
    write_photo(tmp_path / "images/00002.png", (32, 90))
    dataset_index = index_dataset(tmp_path)
    report = validate_dataset(dataset_index)
    assert [
        read_sample(dataset_index, entry).mask is None for entry in dataset_index.splits["train"]
    ] == [
        1,
        1,
        0,
    ]
    assert {note: [file[-9:] for file in files] for note, files in report.notes.items()} == {
        "skipped: the image is blank": ["00001.png"],
        "skipped: image and mask differ in shape": ["00002.png"],
        "skipped: another rendering of the labels": ["inIds.png"],
        "repaired: unlisted mask values are ignored": ["00001.png", "00002.png", "00003.png"],
    }


def test_acdc_reference_images_are_excluded_from_train_directory(tmp_path):
    sample_datasets.write_acdc_merged(tmp_path)
    shutil.copytree(
        tmp_path / "rgb_anon/train_ref", tmp_path / "rgb_anon/train", dirs_exist_ok=True
    )
    dataset_index = index_dataset(tmp_path)
    assert len(dataset_index.splits["train"]) == 3
    assert len(dataset_index.notes["skipped: the name does not end in _rgb_anon"]) == 3


def test_subset_filters_entries_and_invalid_subset_is_rejected(tmp_path):
    sample_datasets.write_loveda(tmp_path / "a")
    names = [entry.name for entry in index_dataset(tmp_path / "a", subset="rural").splits["train"]]
    assert names == ["Rural/1.png", "Rural/2.png", "Rural/3.png"]
    with pytest.raises(UserError, match="subset 'suburb'"):
        index_dataset(tmp_path / "a", subset="suburb")
    sample_datasets.write_folder_layout(tmp_path / "b")
    with pytest.raises(UserError, match="no subsets"):
        index_dataset(tmp_path / "b", subset="rural")


def test_combined_mapillary_download_is_read_as_v1_2(tmp_path):
    sample_datasets.write_mapillary_2_0(tmp_path)
    sample_datasets.write_mapillary_1_2(tmp_path)
    assert index_dataset(tmp_path).layout == "mapillary-1.2"


def test_pairing_supports_nested_repeated_unicode_and_mixed_case_names(tmp_path):
    images = ["a/1.JPG", "b/1.jpg", "夜 景/caf\u00e9.v2.png", "1_2.png", "1.png"]
    masks = ["a/1.png", "b/1.PNG", "夜 景/cafe\u0301.v2.tif", "1_2.png", "1.bmp"]
    for value, (image, mask) in enumerate(zip(images, masks, strict=True)):
        write_photo(tmp_path / "images" / image, (32, 2))
        save_array(tmp_path / "masks" / mask, build_stripes([value]))
    for metadata_file in (".DS_Store", "._1.png", "Thumbs.db", "__MACOSX/1.png", ".cache/9.png"):
        write_text(tmp_path / "images" / metadata_file, "not an image")
    dataset_index = index_dataset(
        tmp_path, classes={str(value): f"类 {value}" for value in range(5)}
    )
    class_by_name = {
        entry.name: read_sample(dataset_index, entry).mask[0, 0]
        for entry in dataset_index.splits["train"]
    }
    assert class_by_name == {name: value for value, name in enumerate(images)}
    assert not dataset_index.unpaired


def test_multiple_mask_sets_require_mask_suffix(tmp_path):
    for observer in ("1stHO", "2ndHO"):
        sample_datasets.write_folder_layout(tmp_path, mask="{split}/masks/{n}_" + observer + ".png")
    with pytest.raises(UserError, match="_1stHO, _2ndHO; choose one"):
        index_dataset(tmp_path)
    assert index_dataset(tmp_path, mask_suffix="_2ndHO").splits["val"][0].mask.name == "4_2ndHO.png"


def test_images_and_masks_may_have_different_suffixes(tmp_path):
    sample_datasets.write_folder_layout(
        tmp_path, "images/2{n}_training.tif", "masks/2{n}_manual1.gif", ["all"]
    )
    assert [entry.mask.name[:2] for entry in index_dataset(tmp_path).splits["train"]] == [
        "21",
        "22",
        "23",
    ]


def test_plain_directory_is_dataset_unless_it_contains_mask_like_files(tmp_path):
    write_photo(tmp_path / "x/1.jpg", (8, 8))
    assert (
        index_dataset(tmp_path).format_summary() == "layout images, 1 train images (0 with masks)"
    )
    save_array(tmp_path / "x/1_mask.png", build_stripes([0]))
    with pytest.raises(UserError, match="looks like a mask"):
        index_dataset(tmp_path)
    assert len(index_dataset(tmp_path, layout="images").splits["train"]) == 2


def test_invalid_dataset_directories_raise_specific_errors(tmp_path):
    with pytest.raises(UserError, match="is not a directory"):
        index_dataset(tmp_path / "nowhere")
    with pytest.raises(UserError, match="holds no images"):
        index_dataset(tmp_path)
    sample_datasets.write_folder_layout(tmp_path / "a")
    with pytest.raises(UserError, match="not in the layout cityscapes, which has leftImg8bit"):
        index_dataset(tmp_path / "a", layout="cityscapes")
    (tmp_path / "a/classes.csv").unlink()
    assert re.search(r"no classes\.csv.*hold 0, 1, 2, 9", index_dataset(tmp_path / "a").problems[0])
    sample_datasets.write_voc(tmp_path / "b")
    sample_datasets.write_cvat(tmp_path / "c")
    with pytest.raises(UserError, match="several datasets"):
        index_dataset(tmp_path)


def test_coco_box_only_annotations_and_invalid_json_are_reported(tmp_path):
    sample_datasets.write_coco(tmp_path)
    path = tmp_path / "annotations/instances_val2017.json"
    document = json.loads(path.read_text())
    document["annotations"][0]["segmentation"] = []
    path.write_text(json.dumps(document))
    assert "a box without a segmentation" in index_dataset(tmp_path).problems[0]
    path.write_text("[1")
    with pytest.raises(UserError, match="not valid COCO JSON"):
        index_dataset(tmp_path)
