import shutil
from pathlib import Path

from PIL import Image

from tests.support import sample_datasets
from tests.support.sample_datasets import build_stripes, save_array, write_photo, write_text


def test_valid_dataset_is_summarized(ddb, tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "data")
    write_text(tmp_path / "data/classes.csv", "name,value\n[/b]:sun:,0\nroad,1\nroad,2\nignore,9\n")
    succeeded, output = ddb("check", "data")
    assert succeeded
    for expected_text in (
        "3 train images (3 with masks)",
        "32x32 (6)",
        "[/b]:sun:",
        "25.00",
        "50.00",
    ):
        assert expected_text in output
    assert Image.open("ddb-check/1-data.png").width > 4 * 192


def test_every_problem_is_listed_in_one_pass(ddb, tmp_path):
    root = tmp_path / "data"
    sample_datasets.write_folder_layout(root)
    (root / "train/images/1.png").write_bytes(b"\x89PNG")
    save_array(root / "train/masks/1.png", build_stripes([77] * 16))
    shutil.copy(root / "train/images/2.png", root / "val/images/4.png")
    (root / "val/images/5.png").unlink()
    write_photo(root / "train/images/new.png", (8, 8))
    write_text(root / "train/images/phone.HEIC", "")
    succeeded, output = ddb("check", "nowhere", "data")
    assert not succeeded
    for problem in (
        "nowhere is not a directory",
        "images/1.png cannot be read",
        "masks/1.png holds 77",
        "in both train and val: data/train/images/2.png and data/val/images/4.png",
        "masks without an image: data/val/masks/5.png",
        "images without a mask: data/train/images/new.png",
        "phone.HEIC is of a type",
        "7 problem(s)",
    ):
        assert problem in output


def test_unmatched_classes_are_reported_and_nothing_is_written_into_datasets(ddb, tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "a")
    sample_datasets.write_roboflow(tmp_path / "b")
    succeeded, output = ddb("check", "a", "b", "--out", "a/sheets")
    assert succeeded and "b has no class named sky;" in output
    assert not Path("a/sheets").exists()
