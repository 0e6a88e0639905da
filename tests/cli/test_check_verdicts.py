"""`ddb check` and `ddb init` accept exactly the datasets that the pipeline accepts."""

import json
import shutil

import pytest
from ruamel.yaml import YAML

from ddb.core.errors import UserError
from ddb.core.text import parse_with_depth_limit
from ddb.ingestion.dvcignore import find_dvcignore_problems
from ddb.project.template import TEMPLATE_DIRECTORY, load_preset
from tests.support import sample_datasets
from tests.support.sample_datasets import write_text


def test_partially_labeled_target_is_accepted(ddb, tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "data")
    (tmp_path / "data/train/masks/2.png").unlink()
    succeeded, output = ddb("check", "data")
    assert succeeded and "images without a mask (1): data/train/images/2.png" in output


def test_dataset_that_is_not_yet_generated_is_accepted(ddb, tmp_path):
    shutil.copy(TEMPLATE_DIRECTORY / "params.yaml", tmp_path / "params.yaml")
    succeeded, output = ddb("check")
    assert succeeded and "has yet to generate it" in output


def test_target_without_any_source_class_is_rejected_in_project(ddb, tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "source")
    sample_datasets.write_cvat(tmp_path / "target")
    values = load_preset("demo")
    values |= {"sources": {"a": {"path": "source"}}, "targets": {"b": {"path": "target"}}}
    write_text(tmp_path / "params.yaml", json.dumps(values))
    succeeded, output = ddb("check")
    assert not succeeded and "include none of the sources' (sky, road)" in output
    write_text(
        tmp_path / "params.yaml", json.dumps(values | {"classes": {"rename": {"cat": "sky"}}})
    )
    assert ddb("check")[0]


def test_blank_frames_in_both_splits_are_not_duplicates(ddb, tmp_path):
    for name in ("train/images/1.png", "val/images/2.png"):
        sample_datasets.save_array(tmp_path / "data" / name, sample_datasets.build_stripes([0]))
    assert ddb("check", "data")[0]


def test_dvcignore_inside_dataset_is_reported(ddb, tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "data")
    write_text(tmp_path / "data/train/.dvcignore", "")
    for arguments in (["check", "data"], ["init", "p", "--source", "data", "--target", "data"]):
        succeeded, output = ddb(*arguments)
        assert not succeeded and "train/.dvcignore stops `dvc repro`" in output
    # DVC accepts one that the enclosing project ignores.
    write_text(tmp_path / ".dvcignore", ".dvcignore\n")
    assert find_dvcignore_problems(tmp_path / "data", tmp_path) == []
    assert find_dvcignore_problems(tmp_path / "data", tmp_path / "p")


@pytest.mark.parametrize(
    ("parse", "content"),
    [
        (json.loads, "[" * 65 + "]" * 65),
        (json.loads, '{"a":' * 10**6),
        (YAML(typ="safe", pure=True).load, "- " * 2000 + "a"),
        (YAML(typ="safe", pure=True).load, "&a [*a, *a]"),
    ],
    ids=["past the limit", "JSON overflow", "YAML overflow", "alias cycle"],
)
def test_nesting_beyond_limit_raises_user_error(parse, content):
    with pytest.raises(UserError, match="the file nests lists or mappings more than 64 levels"):
        parse_with_depth_limit(parse, content, "the file")


def test_nesting_up_to_the_limit_is_parsed():
    content = "[" * 64 + "1" + "]" * 64
    assert parse_with_depth_limit(json.loads, content, "the file") == json.loads(content)
