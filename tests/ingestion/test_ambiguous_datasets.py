"""Datasets that could be silently misread or partially skipped."""

import json
import shutil

import numpy as np
import pytest

from ddb.core.errors import UserError
from ddb.core.visualization import to_display_image
from ddb.ingestion.class_tables.table_files import read_labelmap
from ddb.ingestion.validation import validate_dataset
from tests.support import sample_datasets
from tests.support.ingestion import index_dataset, read_sample
from tests.support.sample_datasets import (
    ANY_PALETTE,
    build_stripes,
    save_array,
    write_pairs,
    write_photo,
    write_text,
)


def collect_problems(root):
    return "\n".join(validate_dataset(index_dataset(root)).problems)


def write_dataset(root, table, *masks):
    write_text(root / "classes.csv", table)
    for index, (array, palette) in enumerate(masks):
        write_photo(root / f"images/{index}.png", array.shape)
        save_array(root / f"masks/{index}.png", array, palette)
    return root


@pytest.mark.parametrize(
    "write_benchmark", [sample_datasets.write_camvid_11, sample_datasets.write_synscapes]
)
def test_user_class_table_takes_precedence_over_benchmark_table(tmp_path, write_benchmark):
    write_benchmark(tmp_path)
    root = next(tmp_path.glob("Synscapes"), tmp_path)
    write_text(root / "classes.csv", "name,value\nbackground,0\ncrack,1\n")
    assert index_dataset(tmp_path).table.classes.names == ["background", "crack"]


def test_numbered_palette_masks_alone_are_not_detected_as_gta5(tmp_path):
    write_pairs(
        tmp_path,
        "images/{n:05}.png",
        "labels/{n:05}.png",
        build_stripes([0, 7]),
        ["all"],
        ANY_PALETTE,
    )
    assert "has masks but no classes.csv" in collect_problems(tmp_path)


def test_color_mapped_to_two_classes_is_reported(tmp_path):
    black, red = (0, 0, 0), (200, 0, 0)
    swapped = (build_stripes([0, 1]), [black, red]), (build_stripes([1, 0]), [red, black])
    root = write_dataset(tmp_path / "a", "name,value\nsound,0\ncrack,1\n", *swapped)
    assert "#c80000 reads as one class in" in collect_problems(root)
    assert collect_problems(write_dataset(root, "name,color\nsound,#000000\ncrack,#c80000\n")) == ""

    grayscale_masks = (build_stripes([black, (1, 1, 1)]), None), (build_stripes([black]), None)
    table = "name,value,color\nroad,0,#804080\ncar,1,#0000ff\nsky,2,#000000\n"
    assert "#000000 reads as one class in" in collect_problems(
        write_dataset(tmp_path / "b", table, *grayscale_masks)
    )


def test_foreground_mapped_to_ignore_index_is_reported(tmp_path):
    table = "name,value\nsound,0\ncrack,1\nignore,255\n"
    assert "only 'sound' and `ignore`" in collect_problems(
        write_dataset(tmp_path, table, (build_stripes([0, 255]), None))
    )


def test_images_outside_layout_are_counted(tmp_path):
    sample_datasets.write_folder_layout(tmp_path, splits=("train", "val", "test", "train2"))
    assert "train2/images (3 images)" in collect_problems(
        tmp_path
    ) and "test/" not in collect_problems(tmp_path)
    assert "test/images (3 images)" in str(index_dataset(tmp_path).notes)


def test_nested_images_directory_does_not_hide_top_level_images(tmp_path):
    for name in ("1.jpg", "2.jpe", "report/images/logo.png"):
        write_photo(tmp_path / name, (8, 8))
    write_text(tmp_path / "results.json", "{}")
    assert (
        index_dataset(tmp_path).format_summary() == "layout images, 3 train images (0 with masks)"
    )


@pytest.mark.parametrize(
    ("name", "moves"),
    [
        ("gta5", {"images": "01_images", "labels": "01_labels"}),
        ("acdc", {"rgb_anon": "rgb_anon_trainvaltest", "gt": "gt_trainval"}),
        (
            "cityscapes",
            {"leftImg8bit": "leftImg8bit_trainvaltest", "gtFine": "gtFine_trainvaltest"},
        ),
        (
            "dark_zurich",
            {
                "rgb_anon/train": "Dark_Zurich_train_anon",
                "rgb_anon/val": "Dark_Zurich_val_anon",
                "gt": "Dark_Zurich_val_anon",
            },
        ),
    ],
)
def test_archives_may_be_extracted_to_separate_directories(tmp_path, name, moves):
    sample_datasets.SAMPLE_DATASETS[name][0](tmp_path)
    expected_summary = index_dataset(tmp_path).format_summary()
    for directory, archive in moves.items():
        shutil.move(tmp_path / directory, tmp_path / archive / directory)
    assert index_dataset(tmp_path).format_summary() == expected_summary


def test_coco_annotations_are_matched_by_image_id_or_reported(tmp_path):
    sample_datasets.write_coco(tmp_path, "images/{n}.jpg", "{split}.json")
    document = json.loads((tmp_path / "val.json").read_text())
    for annotation in document["annotations"]:
        annotation["image_id"] = {4: "4", 5: 5, 6: 99}[annotation["image_id"]]
    (tmp_path / "val.json").write_text(json.dumps(document))
    dataset_index = index_dataset(tmp_path)
    assert [len(entry.mask.regions) for entry in dataset_index.splits["val"]] == [3, 3, 0]
    assert "is for image 99, which is not listed" in dataset_index.problems[0]
    assert len(dataset_index.notes["all background: no annotations"]) == 1


def test_high_bit_depth_images_share_one_white_level(tmp_path):
    dark, bright = (np.full((50, 50), value, np.uint16) for value in (200, 3000))
    bright[0, 0] = 65535
    save_array(tmp_path / "dark.png", dark)
    save_array(tmp_path / "bright.png", bright)
    dataset_index = index_dataset(tmp_path)
    intensities = [
        to_display_image(read_sample(dataset_index, entry).image)[9, 9, 0]
        for entry in dataset_index.splits["train"]
    ]
    assert (dataset_index.intensity.intensity_range.white, intensities) == (3280, [232, 0])


def test_invalid_color_is_not_parsed_as_part_of_class_name(tmp_path):
    write_text(tmp_path / "labelmap.txt", "road:128,64::\n")
    with pytest.raises(UserError, match="line 1: '128,64' is not a color"):
        read_labelmap(tmp_path / "labelmap.txt")


def test_invalid_class_table_does_not_hide_other_problems(tmp_path):
    sample_datasets.write_folder_layout(tmp_path)
    write_text(tmp_path / "classes.csv", "name,value\nsky,x\nroad,y\n")
    write_text(tmp_path / "val/images/4.png", "")
    assert all(
        expected_text in collect_problems(tmp_path)
        for expected_text in ("line 2", "line 3", "4.png cannot be read")
    )


def test_roboflow_masks_with_mismatched_size_are_resized_or_skipped(tmp_path):
    sample_datasets.write_roboflow(tmp_path)
    save_array(tmp_path / "train/p1_jpg.rf.0f_mask.png", build_stripes([0] * 9))
    save_array(tmp_path / "train/p2_jpg.rf.0f_mask.png", build_stripes([0, 0, 1, 1, 2, 2]))
    dataset_index = index_dataset(tmp_path)
    empty, stretched, _ = (
        read_sample(dataset_index, entry).mask for entry in dataset_index.splits["train"]
    )
    assert empty is None and np.array_equal(stretched, build_stripes([0, 1, 2]))


def test_converted_coco_file_does_not_override_benchmark_labels(tmp_path):
    sample_datasets.write_cityscapes(tmp_path)
    write_text(tmp_path / "annotations/instancesonly_filtered_gtFine_train.json", "{}")
    assert index_dataset(tmp_path).layout == "cityscapes"
