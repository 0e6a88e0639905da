import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from dvc.repo import Repo
from dvc.utils.hydra import apply_overrides
from mlflow import MlflowClient
from ruamel.yaml import YAML

from ddb.core.params_file import parse_yaml
from ddb.report.charts import plot_confusion_matrix

TINY = (
    "{architecture: fpn, encoder: tu-test_resnet, pretrained: false, test_zooms: [1], options: "
    "{decoder_pyramid_channels: 32, decoder_segmentation_channels: 32}}"
)
QUICK_SETTINGS = [
    f"model={TINY}",
    f"diga.distillation.model={TINY}",
    f"edge.model={TINY}",
    "edge.crop=64",
    "translator.network={width: 2, blocks: 1, gain_only: false}",
    "translator.weights.perceptual=0",
    "sampling.crop=64",
    "sampling.crop_width=null",
    "train.steps=3",
    "train.batch_size=2",
    "runtime.device=cpu",
]
FROZEN_SETTINGS = [
    "model.encoder=tu-test_vit",
    "model.pretrained=false",
    "model.options={window: 32, patch_size: 8, blocks: [2, 6], decoder_channels: 8}",
    "features.source.crops=6",
    "features.target.crops=4",
    "features.patches=3",
    "sampling.crop=32",
    *QUICK_SETTINGS[-3:],
]
PAPER_STUDENT = ["ckd.start=pretrained", "ckd.length=1.0"]
DIGA_ONLY = ["diga.enabled=true", "rounds={}"]
ALL_STAGES = [
    "oracle.enabled=true",
    "diga.enabled=true",
    "diga.distillation.enabled=true",
    "edge.enabled=true",
]
SMALL_DATASETS = [
    "generate.day={look: day, train: 6, val: 0, seed: 1}",
    "generate.dusk={look: dusk, train: 4, val: 2, seed: 2}",
    "data.scale.short=48",
]


def build_set_arguments(*settings):
    return [part for setting in settings for part in ("--set", setting)]


def run_command(root, *command, env=None):
    """Run `command` in a subprocess, assert that it succeeds and return its stdout."""
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def parse_executed_stages(output):
    return set(re.findall(r"Running stage '(.+)'", output))


def parse_yaml_quickly(text, path, typ="safe"):
    if typ != "safe":
        return YAML(typ=typ).load(text) or {}
    return json.loads(text) if text.startswith('{"') else parse_yaml(text, path) or {}


@contextmanager
def modify_lock_as_json(path, fs):
    """Write dvc.lock as JSON: DVC's YAML round trips take a third of a small pipeline's time."""
    path = Path(path)
    values = parse_yaml_quickly(path.read_text("utf-8"), path) if path.exists() else {}
    yield values
    dump_json(path, values)


def dump_json(path, values):
    Path(path).write_text(json.dumps(values, ensure_ascii=False), "utf-8")


def plot_confusion_matrix_once(scores, images={}):  # noqa: B006
    """Once for each list of class names, as a chart takes longer than a tiny stage's training."""
    if (names := tuple(scores.iou)) not in images:
        images[names] = plot_confusion_matrix(scores)
    return images[names]


def reuse_confusion_charts():
    return patch("ddb.tracking.training_logging.plot_confusion_matrix", plot_confusion_matrix_once)


@contextmanager
def patch_stage_runner(around=lambda stage, run: run()):
    """Make DVC run stage scripts in process, to save import time. Yields the executed stages."""
    executed_stages = []

    def run_stage(stage, **_):
        _, _, module, *arguments = stage.cmd.split()
        executed_stages.append(stage.addressing)
        with patch.object(sys, "argv", [module, *arguments]), patch.dict(os.environ):
            around(stage, lambda: runpy.run_module(module, run_name="__main__"))

    with (
        patch("dvc.stage.run.cmd_run", run_stage),
        patch("dvc.rwlock.rwlock", lambda *_: nullcontext()),  # no other process uses the project
        patch("ddb.report.inspection.FEATURE_POINT_COUNT", 100),
        reuse_confusion_charts(),
        patch("dvc.utils.serialize.dump_yaml", dump_json),
        patch("dvc.dvcfile.modify_yaml", modify_lock_as_json),
        patch("dvc.utils.serialize._yaml.parse_yaml", parse_yaml_quickly),
        patch("dvc.utils.serialize.parse_yaml", parse_yaml_quickly),
    ):
        yield executed_stages


def run_pipeline_in_process(root, *targets, **options):
    """Run `dvc repro` in process. Returns the names of the executed stages."""
    with chdir(root), patch_stage_runner(**options) as executed_stages, Repo(".") as repo:
        repo.reproduce(list(targets) or None)
    return executed_stages


def edit_params(root, *settings):
    apply_overrides(root / "params.yaml", list(settings))


def read_weight_files(root):
    files = (root / "outputs").rglob("*.safetensors")
    return {str(path.relative_to(root / "outputs")): path.read_bytes() for path in files}


def read_summary(root):
    return json.loads((root / "reports/summary.json").read_text())


def read_mlflow_runs(root):
    client = MlflowClient(f"sqlite:///{root}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("ddb").experiment_id])
    return client, {
        f"{run.info.run_name.split()[0]} ({run.data.tags['variant'].partition('-')[0]})": run
        for run in reversed(runs)
    }
