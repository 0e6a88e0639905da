import shutil
from pathlib import Path

import numpy as np
import pytest

from ddb.core import parallel
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.data.prepared_dataset import (
    LabeledSplit,
    PreparedDataset,
    UnlabeledSplit,
    collect_source_classes,
    find_shared_images,
)
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.prepare import DatasetWriter
from ddb.ingestion.synthetic import CLASSES, SyntheticConfig, write_synthetic_dataset
from ddb.ingestion.validation import validate_dataset
from tests.support import sample_datasets
from tests.support.ingestion import index_dataset
from tests.support.sample_datasets import build_stripes, save_array, write_photo

REAL_DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data"
DATA_CONFIG = DataConfig(scale=Scale(short=16))


def prepare_dataset(root, output_directory, config_class=TargetConfig, **params):
    DatasetWriter(config_class(path=str(root), **params), DATA_CONFIG).write(output_directory)
    return PreparedDataset(output_directory)


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


@pytest.fixture
def raw_directory(tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "raw")
    return tmp_path / "raw"


def test_train_masks_are_resized_and_val_masks_keep_their_size(raw_directory, tmp_path):
    dataset = prepare_dataset(raw_directory, tmp_path / "out")
    assert (
        dataset.open_images("train")[0].shape == dataset.open_images("val")[0].shape == (16, 16, 3)
    )
    assert dataset.open_masks("train")[0].tolist() == [[0, 1, 1, 255] * 4] * 16
    assert np.array_equal(dataset.open_masks("val")[0], build_stripes([0, 1, 1, 255] * 4))
    assert dataset.load_pixel_counts("train").tolist() == [[64, 128]] * 3
    assert prepare_dataset(raw_directory, tmp_path / "half", val_mask_scale=0.5).open_masks("val")[
        0
    ].shape == (
        16,
        16,
    )


def test_duplicates_are_found_at_any_scale_and_blank_images_also_need_matching_name(tmp_path):
    first, second, third = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    blank = np.zeros_like(first)

    def write_and_prepare(name, config_class, images, **params):
        for file_name, image in images.items():
            save_array(tmp_path / name / "train/images" / file_name, image)
            if config_class is DatasetConfig and file_name != "unlabelled.png":
                save_array(tmp_path / name / "train/masks" / file_name, build_stripes([0, 1] * 8))
        (tmp_path / name / "classes.csv").write_text("name,value\na,0\nb,1\n")
        return prepare_dataset(tmp_path / name, tmp_path / f"{name}-out", config_class, **params)

    source_images = {"a.png": first, "b.png": second, "d.png": blank, "unlabelled.png": third}
    target_images = {"b.png": third, "c.png": blank, "d.tif": blank, "e.bmp": first}
    source = write_and_prepare("source", DatasetConfig, source_images)
    target = write_and_prepare(
        "target", TargetConfig, target_images, scale=Scale(short=24), val_share=0
    )
    assert find_shared_images(source, target, "train") == [2, 3]


def test_preparation_is_deterministic_and_does_not_modify_input(
    raw_directory, tmp_path, monkeypatch
):
    write_photo(raw_directory / "train/images/alone.png", (20, 50))
    original_files = read_files(raw_directory)
    prepare_dataset(raw_directory, tmp_path / "first")
    monkeypatch.setattr(parallel, "PROCESS_POOL_MIN_ITEMS", 4)
    monkeypatch.setattr(parallel, "PROCESS_POOL_MIN_CPUS", 1)
    prepare_dataset(raw_directory.rename(tmp_path / "moved"), tmp_path / "second")
    assert read_files(tmp_path / "first") == read_files(tmp_path / "second")
    assert read_files(tmp_path / "moved") == original_files


def test_byte_count_estimate_matches_disk_usage(raw_directory, tmp_path):
    data_config, output_directory = DataConfig(scale=Scale(short=600)), tmp_path / "out"
    writer = DatasetWriter(TargetConfig(path=str(raw_directory)), data_config)
    estimate = writer.estimate_byte_count()
    writer.write(output_directory)
    assert (
        0.99 * estimate
        < sum(512 * path.stat().st_blocks for path in output_directory.iterdir())
        <= estimate
    )


def test_target_keeps_images_with_missing_or_fully_ignored_masks(raw_directory, tmp_path):
    (raw_directory / "train/masks/1.png").unlink()
    save_array(raw_directory / "train/masks/2.png", build_stripes([9] * 16))
    target = prepare_dataset(raw_directory, tmp_path / "target")
    source = prepare_dataset(raw_directory, tmp_path / "source", DatasetConfig)
    assert len(UnlabeledSplit([target])) == 3
    assert len(LabeledSplit([source], source.manifest.classes)) == 1
    assert source.manifest.notes == {
        "images without a mask": ["train/images/1.png"],
        "labels not used: every pixel of the mask is ignored": ["train/images/2.png"],
    }


def test_target_without_val_split_holds_out_images_and_source_keeps_all(raw_directory, tmp_path):
    shutil.rmtree(raw_directory / "val")
    names = prepare_dataset(raw_directory, tmp_path / "target").manifest.names
    assert (len(names["val"]), sorted(names["train"] + names["val"])) == (
        1,
        ["1.png", "2.png", "3.png"],
    )
    assert (
        len(
            prepare_dataset(raw_directory, tmp_path / "source", DatasetConfig).manifest.names[
                "train"
            ]
        )
        == 3
    )


def test_all_problems_are_reported_in_one_error(raw_directory, tmp_path):
    (raw_directory / "train/images/1.png").write_bytes(b"")
    save_array(raw_directory / "val/masks/5.png", build_stripes([77] * 16))
    with pytest.raises(UserError, match=r"(?s)2 problem.*1\.png cannot be read.*5\.png holds 77"):
        prepare_dataset(raw_directory, tmp_path / "out")


def test_synthetic_dataset_is_deterministic_and_dusk_is_darker(tmp_path):
    for name, style in (("a", "day"), ("b", "day"), ("c", "dusk")):
        write_synthetic_dataset(
            SyntheticConfig(look=style, train=6, val=1, seed=3), tmp_path / name
        )
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    day, dusk = (prepare_dataset(tmp_path / name, tmp_path / f"{name}-out") for name in "ac")
    assert (
        day.manifest.classes.names == list(CLASSES) and day.load_pixel_counts("train").sum(0).all()
    )
    assert dusk.open_images("train")[0].mean() < 0.75 * day.open_images("train")[0].mean()


@pytest.mark.skipif(not REAL_DATA_DIRECTORY.is_dir(), reason="needs the real datasets")
@pytest.mark.parametrize(
    ("name", "train_count", "val_count", "class_count"),
    [
        ("camvid_day", 305, 29, 11),
        ("camvid_dusk", 62, 62, 11),
        ("kitti", 150, 50, 11),
        ("hrf", 36, 6, 2),
        ("chase_db1", 8, 6, 2),
        ("roboflow_export", 6, 3, 12),  # of 7: one has an empty mask of another size
    ],
)
def test_real_datasets_load_unmodified(tmp_path, name, train_count, val_count, class_count):
    assert validate_dataset(index_dataset(REAL_DATA_DIRECTORY / name)).problems == []
    dataset = prepare_dataset(REAL_DATA_DIRECTORY / name, tmp_path)
    assert (
        len(dataset.list_labeled_indices("train")),
        len(dataset.list_labeled_indices("val")),
    ) == (
        train_count,
        val_count,
    )
    assert len(collect_source_classes([dataset], {}).names) == class_count
