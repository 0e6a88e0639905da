"""A project that an earlier release created and trained, before and after `ddb upgrade`."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.pipeline import (
    QUICK_SETTINGS,
    SMALL_DATASETS,
    build_set_arguments,
    edit_params,
    patch_stage_runner,
    read_mlflow_runs,
    read_weight_files,
    run_command,
    run_pipeline_in_process,
)

RELEASE = "4fcea71"
REPOSITORY = Path(__file__).parents[2]
# The version that the release registered, in a process that has imported the current package.
SERVE_SCRIPT = """
import io, sys, ddb, mlflow, numpy, pandas, PIL.Image
request = pandas.DataFrame({"image": [open(sys.argv[1], "rb").read()]})
(mask,) = mlflow.pyfunc.load_model("models:/ddb/1").predict(request)["mask"]
expected = ddb.load("project/outputs/final")(sys.argv[1])
assert numpy.array_equal(PIL.Image.open(io.BytesIO(mask)), expected)
"""
# Run by the release. Its own test helper runs all stages in one process.
TRAIN_SCRIPT = """
from pathlib import Path
from ddb.tracking.outbox import Outbox
from tests.pipeline.helpers import repro_here
repro_here(Path.cwd())
outbox = Outbox(Path.cwd())
outbox.open("waiting", {"title": "waiting", "tags": {"variant": "x"}, "inputs": {}, "started": 1})
outbox.add("waiting", "metric", [("loss", 0.25)], step=7)
outbox.close("waiting", "FINISHED", 2)
assert outbox.waiting()
"""


FORMAT_2_COMMIT = "706a1f2"
FORMAT_2_TRAIN_SCRIPT = """
from tests.support.pipeline import run_pipeline_in_process
run_pipeline_in_process(".")
"""
# Earlier releases reject the keys that were added since.
OLD_SETTINGS = [
    *(setting for setting in QUICK_SETTINGS if not setting.startswith(("edge.", "features."))),
    *SMALL_DATASETS,
    "~rounds.r2",
]


def extract_release(commit, directory):
    """Return a function that runs Python with the code of `commit`, in a given directory."""
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the git history has no commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")
    environment = os.environ | {"PYTHONPATH": str(directory)}
    return lambda cwd, *arguments: run_command(cwd, sys.executable, *arguments, env=environment)


def read_masks(directory):
    return {path.name: np.array(Image.open(path)).tolist() for path in directory.glob("masks/*")}


@pytest.mark.slow
def test_released_project_runs_again_after_upgrade(ddb, tmp_path, monkeypatch):
    release, root = tmp_path / "release", tmp_path / "project"
    run_release = extract_release(RELEASE, release)
    settings = build_set_arguments(*OLD_SETTINGS, "~dpdb.ema_momentum")
    run_release(tmp_path, "-m", "ddb", "init", root, *settings)
    run_release(root, "-c", TRAIN_SCRIPT)
    images = root / "data/generated/dusk/val/images"
    run_release(root, "-m", "ddb", "predict", "outputs/final", images, "--out", tmp_path / "old")
    old_weights, old_runs = read_weight_files(root), read_mlflow_runs(root)[1]
    old_metadata = (root / "outputs/final/model.json").read_bytes()

    shutil.rmtree(release / "ddb")  # as pip replaces the package
    shutil.copytree(REPOSITORY / "ddb", release / "ddb")
    stopped = subprocess.run(["dvc", "repro"], cwd=root, capture_output=True, text=True)
    assert stopped.returncode and "run `ddb upgrade`" in stopped.stderr
    assert "Traceback" not in stopped.stderr

    monkeypatch.chdir(root)
    succeeded, output = ddb("upgrade")
    assert succeeded and "ddb upgrade --keep-outputs" in output and "your edits" not in output
    shutil.copytree(root, changed_root := tmp_path / "changed")
    succeeded, output = ddb("upgrade", "--keep-outputs")
    assert succeeded, output
    assert set(run_pipeline_in_process(root)) - {"check"} == {"register", "report"}, output
    assert read_weight_files(root) == old_weights
    assert (root / "outputs/final/model.json").read_bytes() == old_metadata
    assert ddb("predict", "outputs/final", images, "--out", tmp_path / "new")[0]
    assert read_masks(tmp_path / "new") == read_masks(tmp_path / "old") != {}

    store_uri = f"sqlite:///{root}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store_uri)
    run_command(tmp_path, sys.executable, "-c", SERVE_SCRIPT, next(images.iterdir()))
    monkeypatch.delenv("MLFLOW_TRACKING_URI")

    assert ddb("sync")[0]
    client, runs = read_mlflow_runs(root)
    for name, run in old_runs.items():
        assert run.data.metrics.items() <= client.get_run(run.info.run_id).data.metrics.items(), (
            name
        )
    (metric,) = client.get_metric_history(runs["waiting (x)"].info.run_id, "loss")
    assert (metric.step, metric.value) == (7, 0.25)

    # A stage whose params changed is not kept, and trains from the release's teachers.
    monkeypatch.chdir(changed_root)
    edit_params(changed_root, "ckd.lr_scale=0.5")
    assert ddb("upgrade", "--keep-outputs")[0]
    assert set(run_pipeline_in_process(changed_root)) - {"check"} == {
        "student@r1",
        "final",
        "register",
        "report",
        "edge",
        "edge_scores",
    }
    new_weights = read_weight_files(changed_root)
    assert (
        new_weights["r1/student/model.safetensors"] != old_weights["r1/student/model.safetensors"]
    )


@pytest.mark.slow
def test_format_2_project_keeps_its_models_when_disabled_stages_are_added(
    ddb, tmp_path, monkeypatch
):
    run_release, root = extract_release(FORMAT_2_COMMIT, tmp_path / "release"), tmp_path / "project"
    run_release(tmp_path, "-m", "ddb", "init", root, *build_set_arguments(*OLD_SETTINGS))
    run_release(root, "-c", FORMAT_2_TRAIN_SCRIPT)
    old_weights = read_weight_files(root)
    monkeypatch.chdir(root)
    assert ddb("upgrade")[0]
    shutil.copytree(root, changed_root := tmp_path / "changed")
    with patch_stage_runner():
        succeeded, output = ddb("upgrade", "--keep-outputs")
    assert succeeded and (root / "outputs/edge/off.txt").is_file(), output
    assert set(run_pipeline_in_process(root)) - {"check"} == {"register", "report"}, output
    assert read_weight_files(root) == old_weights

    # A new key that changes the training images keeps no model.
    monkeypatch.chdir(changed_root)
    edit_params(changed_root, "final.holdout_share=0.3")
    with patch_stage_runner():
        succeeded, output = ddb("upgrade", "--keep-outputs")
    assert succeeded and "catalog" in output and "source_only" not in output.partition("Kept")[2]
