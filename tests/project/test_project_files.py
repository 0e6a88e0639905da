"""What DVC and git store for a project: the class order, one copy of each file, and no images."""

import os
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest

from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.engine.checkpoint_directory import lock_checkpoint_directory, mark_finished
from ddb.project.create import create_project
from ddb.project.dvc_cache import validate_free_space
from tests.support.pipeline import (
    build_set_arguments,
    edit_params,
    run_command,
    run_pipeline_in_process,
)

STREET_CLASSES = ["sky", "building", "road", "sidewalk", "vegetation", "car", "person", "pole"]


def get_class_names(root):
    with chdir(root):
        return read_catalog(ProjectPaths.from_environment()).classes.names


def write_class_table(dataset, names):
    rows = "".join(f"{name},{value}\n" for value, name in enumerate(names))
    (dataset / "classes.csv").write_text(f"name,value\n{rows}")


def remove_class_order_support(root):
    """Simulate a project whose dvc.yaml does not list class_order.yaml."""
    pipeline = root / "dvc.yaml"
    pipeline.write_text(pipeline.read_text().replace(", class_order.yaml]", "]"))
    run_command(root, "git", "rm", "--force", "class_order.yaml")


def test_older_project_keeps_its_class_order_and_stores_each_shard_once(project, streets, tmp_path):
    root = project(*streets, *build_set_arguments("sources.day.scale={short: 256}"))
    run_pipeline_in_process(root, "catalog")
    shard = root / "data/prepared/sources/day/train-images-000.u8"
    assert shard.stat().st_nlink == 2

    remove_class_order_support(root)
    write_class_table(tmp_path / "day", ["tram", *STREET_CLASSES[:0:-1]])
    assert "prepare_source@day" in run_pipeline_in_process(root, "catalog")
    assert get_class_names(root) == [*STREET_CLASSES, "tram"]
    assert shard.stat().st_nlink == 2  # written again, with the content that the cache holds


@pytest.mark.slow
def test_variants_clones_and_the_run_cache_keep_the_class_order(project, streets, tmp_path):
    root = project(*streets)
    remove_class_order_support(root)
    for name, extra_class in (("few", "bus"), ("aerial", "tram")):
        shutil.copytree(tmp_path / "day", tmp_path / name)
        write_class_table(tmp_path / name, [extra_class, *STREET_CLASSES[:0:-1]])
    run_pipeline_in_process(root, "catalog")
    run_command(root, "git", "add", "--all")
    run_command(root, "git", "commit", "-m", "Run")

    variant = f"+sources.few.path={tmp_path}/few"
    run_command(root, "dvc", "exp", "run", "--temp", "-S", variant, "catalog")
    assert "bus" not in (root / "class_order.yaml").read_text()
    edit_params(root, f"+sources.aerial.path={tmp_path}/aerial")
    run_pipeline_in_process(root, "catalog")
    edit_params(root, "~sources.aerial", variant)  # the run cache has these params, with bus at 8
    run_pipeline_in_process(root, "catalog")
    assert get_class_names(root) == [*STREET_CLASSES, "tram", "bus"]

    run_command(root, "git", "commit", "--all", "-m", "Add a source")
    run_command(tmp_path, "git", "clone", root, "clone")
    run_pipeline_in_process(tmp_path / "clone", "catalog")
    assert get_class_names(tmp_path / "clone") == get_class_names(root)


@pytest.fixture
def empty_project(tmp_path, monkeypatch):
    monkeypatch.setattr("ddb.project.create.link_package", lambda root: None)
    monkeypatch.chdir(tmp_path)
    create_project(tmp_path, f"sources: {{a: {{path: '{tmp_path}/set [1]'}}}}\ntargets:")
    return tmp_path


@pytest.mark.parametrize(
    ("cache_type", "can_link", "copy_count"),
    [("hardlink,copy", True, 1), ("reflink,hardlink,copy", True, 2), ("hardlink,copy", False, 2)],
)
def test_disk_estimate_counts_the_copy_in_the_cache(
    empty_project, monkeypatch, cache_type, can_link, copy_count
):
    def fail_to_link(*_):
        raise OSError(18, os.strerror(18))

    monkeypatch.setattr("dvc_objects.fs.system.reflink", fail_to_link)
    if not can_link:
        monkeypatch.setattr("dvc_objects.fs.system.hardlink", fail_to_link)
    Path(".dvc/config").write_text(f'[cache]\ntype = "{cache_type}"\n')
    usage = shutil.disk_usage(".")._replace(free=copy_count * 40_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert (
        validate_free_space(ProjectPaths.from_environment(), Path("data/prepared/a"), 40_000_000)
        == usage.free
    )
    with pytest.raises(UserError, match=rf"needs {41 * copy_count}\.0 MB.* MB free") as error:
        validate_free_space(ProjectPaths.from_environment(), Path("data/prepared/a"), 41_000_000)
    assert ("cache.type hardlink,copy" in str(error.value)) == cache_type.startswith("reflink")


def test_finished_checkpoint_is_removed_when_another_stage_starts_training(tmp_path):
    with lock_checkpoint_directory(tmp_path, "r1_region-a") as finished:
        mark_finished(finished)
    with lock_checkpoint_directory(tmp_path, "r1_region-b") as interrupted:
        assert finished.is_dir()
    with lock_checkpoint_directory(tmp_path, "r1_class-a"):
        assert not finished.exists() and interrupted.is_dir()


def test_git_ignores_what_the_documented_commands_write(empty_project):
    names = ["predictions/legend.csv", "model.onnx", "model.onnx.0123.data", "mask.png"]
    names += ["new_photos/1.JPG", "few/masks/a.png", "set [1]/coco.json", "model/model.safetensors"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert subprocess.check_output(["git", "status", "--porcelain"], text=True) == ""
