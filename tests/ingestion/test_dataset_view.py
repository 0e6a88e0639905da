"""The dataset view of `ddb.load_dataset`."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ddb.core.errors import UserError
from ddb.ingestion.dataset_view import load_dataset
from tests.support import sample_datasets
from tests.support.sample_datasets import build_stripes, save_array, write_photo, write_text


def test_samples_contain_decoded_files(tmp_path):
    sample_datasets.write_folder_layout(tmp_path)
    (tmp_path / "train/masks/2.png").unlink()
    dataset = load_dataset(str(tmp_path))
    assert (dataset.classes, len(dataset)) == (["sky", "road"], 6)
    expected = [(f"{n}.png", "train" if n < 4 else "val") for n in range(1, 7)]
    for _ in range(2):
        assert [(sample.name, sample.split) for sample in dataset] == expected
    sample = dataset[-1]
    assert np.array_equal(sample.image, Image.open(tmp_path / "val/images/6.png"))
    assert np.array_equal(sample.mask, build_stripes([0, 1, 1, 255] * 4))
    assert sample.image.dtype == sample.mask.dtype == np.uint8
    assert [sample.mask is None for sample in dataset[:3]] == [False, True, False]
    assert "3 val images" in repr(dataset) and "images without a mask (1)" in repr(dataset)
    assert "image=uint8(32, 32, 3)" in repr(sample)
    with pytest.raises(IndexError):
        dataset[6]


def test_options_match_dataset_config(tmp_path):
    for suffix, value in (("_a", 0), ("_b", 7)):
        sample_datasets.write_pairs(
            tmp_path, "images/{n}.png", f"masks/{{n}}{suffix}.png", build_stripes([value])
        )
    dataset = load_dataset(tmp_path, mask_suffix="_b", classes={0: "sound", 7: "crack"})
    assert dataset.classes == ["sound", "crack"] and (dataset[0].mask == 1).all()
    with pytest.raises(UserError, match="layout = 'nope'"):
        load_dataset(tmp_path, layout="nope")


def test_problem_in_one_file_is_raised_on_access(tmp_path):
    sample_datasets.write_folder_layout(tmp_path)
    save_array(tmp_path / "train/masks/2.png", build_stripes([77] * 16))
    dataset = load_dataset(tmp_path)
    with pytest.raises(UserError, match=r"2\.png holds 77"):
        list(dataset)
    assert dataset[2].name == "3.png"


def test_ascii_locale_changes_no_name_and_torch_is_not_imported(tmp_path):
    write_photo(tmp_path / "données/images/café.png", (32, 4))
    save_array(tmp_path / "données/masks/cafe\u0301.png", build_stripes([0, 1]))
    write_text(tmp_path / "données/classes.csv", "name,value\nciel,0\nvégétation,1\n")
    script = (
        "import sys; from ddb.ingestion.dataset_view import load_dataset; from ddb.cli import main;"
        "sample = load_dataset(sys.argv[2])[0];"
        "assert sample.name == 'caf\\xe9.png' and sample.mask.any() and 'torch' not in sys.modules;"
        "main()"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", script, "check", "données"]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | locale)
    assert rb"v\xe9g\xe9tation" in output and rb"donn\xe9es: layout folder" in output
