"""The layouts and class lists of MMSegmentation and nnU-Net."""

import numpy as np
import pytest

from ddb.ingestion.dataset_view import load_dataset
from tests.support.annotations import collect_problems, list_splits, write_json
from tests.support.sample_datasets import build_stripes, write_pairs, write_text

MASK = build_stripes([0, 1, 2, 255])
CONFIG = """
raise SystemExit("a config is never executed")
names = {}
loader = dict(dataset=dict(metainfo=dict(classes=names), reduce_zero_label={}))
"""


@pytest.mark.parametrize("directories", [("img_dir", "ann_dir"), ("images", "annotations")])
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.py", CONFIG.format(("a", "b", "c"), False), [0, 1, 2, 255]),
        ("config.py", CONFIG.format(["a", "b"], True), [255, 0, 1, 255]),
        ("classes.txt", "a\r\nb\r\nc\r\n", [0, 1, 2, 255]),
    ],
)
def test_config_decides_the_zero_label(tmp_path, directories, name, content, expected):
    image, mask = (f"{directory}/{{split}}/{{n}}.png" for directory in directories)
    write_pairs(tmp_path, image, mask, MASK, ("training", "validation"), count=1)
    write_text(tmp_path / name, content)
    dataset = load_dataset(tmp_path)
    assert dataset.classes[:2] == ["a", "b"] and dataset[1].split == "val"
    np.testing.assert_equal(dataset[0].mask, build_stripes(expected))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.py", "def broken(", "The masks hold 0, 1, 2, 255. MMSegmentation ignores 255"),
        ("config.py", "classes = ('a', 'b', 'c')", "`reduce_zero_label` as either"),
        ("classes.txt", "a\nb\n", "holds 2, which"),
    ],
)
def test_zero_label_is_not_guessed(tmp_path, name, content, message):
    write_pairs(tmp_path, "img_dir/{n}.png", "ann_dir/{n}.png", MASK, ["all"], count=1)
    write_text(tmp_path / name, content)
    (problem,) = collect_problems(tmp_path)
    assert message in problem


@pytest.mark.parametrize("extension", ["", ".png"])
def test_split_lists_are_applied(tmp_path, extension):
    write_pairs(tmp_path, "img_dir/{n}.png", "ann_dir/{n}.png", MASK, ["all"])
    files = {"classes.txt": "a\nb\nc", "splits/train.txt": "1\n", "splits/val.txt": f"3{extension}"}
    for name, content in files.items():
        write_text(tmp_path / name, content)
    assert list_splits(tmp_path) == {"1.png": "train", "3.png": "val"}


@pytest.mark.parametrize(
    "labels",
    [
        {"0": "background", "1": "liver", "2": "tumor", "255": "ignore"},
        {"tumor": [2], "background": 0, "liver": "1", "ignore": 255},
    ],
)
def test_nnunet_labels_are_the_class_table(tmp_path, labels):
    write_pairs(tmp_path, "imagesTr/c{n}_0000.png", "labelsTr/c{n}.png", MASK, ["all"])
    write_json(tmp_path / "dataset.json", {"labels": labels})
    dataset = load_dataset(tmp_path)
    assert (dataset.layout, dataset.classes) == ("nnunet", ["background", "liver", "tumor"])
    np.testing.assert_equal(dataset[0].mask, MASK)


def test_overlapping_nnunet_regions_need_a_class_table(tmp_path):
    write_pairs(tmp_path, "imagesTr/c{n}.png", "labelsTr/c{n}.png", MASK, ["all"])
    write_json(tmp_path / "dataset.json", {"labels": {"background": 0, "organ": [1, 2]}})
    assert "'organ' several values" in collect_problems(tmp_path)[0]
    write_text(tmp_path / "classes.csv", "name,value\na,0\nb,1\nc,2\nignore,255\n")
    assert collect_problems(tmp_path) == []
