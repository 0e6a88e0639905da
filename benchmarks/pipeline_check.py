"""A few steps of every stage through the real commands, with a resume, predict and export."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from PIL import Image

from ddb.engine.checkpoint_directory import STATE_NAME
from ddb.studies.subprocesses import build_stage_environment

NETWORK = (
    "{architecture: fpn, encoder: tu-test_resnet, pretrained: false, test_zooms: [1], options: {}}"
)
OFFLINE_SETTINGS = [
    "sources={day: {path: data/generated/day}}",
    "targets={dusk: {path: data/generated/dusk}}",
    "model.pretrained=false",
]
TINY_SETTINGS = [
    "generate={day: {look: day, train: 6, val: 0, seed: 1}, "
    "dusk: {look: dusk, train: 4, val: 2, seed: 2}}",
    "data.scale.short=64",
    "sampling.crop=64",
    "train.steps=6",
    "train.batch_size=2",
    "runtime.checkpoint_minutes=0",
]
# By preset. Together they run every stage that uses a device.
RECIPES = {
    "demo": [
        *(f"{key}={NETWORK}" for key in ("model", "diga.distillation.model", "edge.model")),
        *(f"{key}.enabled=true" for key in ("oracle", "diga", "diga.distillation", "edge")),
        "~rounds.r2",
        "edge.crop=64",
        "edge.length=1",
        "translator.length=1",
        "translator.network={width: 4, blocks: 1, gain_only: false}",
        "translator.weights.perceptual=0",
    ],
    "cpu": [
        "model.encoder=tu-test_vit",
        "model.options={window: 64, patch_size: 8, blocks: [2, 6], decoder_channels: 8}",
        "features.source.crops=6",
        "features.target.crops=4",
        "features.patches=3",
    ],
}
REPRO_ARGUMENTS = ["dvc", "repro", "report", "edge_scores"]  # `register` uses no device
INTERRUPTED_STAGE = "r1_region"
MIN_MASK_AGREEMENT = 0.9  # A barely trained network has many near-ties.


def _start_module(directory: Path, *arguments: str) -> psutil.Popen:
    command = [sys.executable, "-m", *arguments]
    return psutil.Popen(command, cwd=directory, env=build_stage_environment())


def run_module(directory: Path, *arguments: str) -> None:
    if status := _start_module(directory, *arguments).wait():
        raise subprocess.CalledProcessError(status, arguments)


@contextmanager
def create_project(preset: str, settings: Sequence[str]) -> Iterator[Path]:
    """Yield the root of a temporary project that generates its data and uses no server.

    Changes to the environment end with the project.
    """
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ):
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
            os.environ.pop(name, None)
        options = [f"--set={setting}" for setting in (*OFFLINE_SETTINGS, *settings)]
        run_module(Path(directory), "ddb", "init", "project", f"--preset={preset}", *options)
        yield Path(directory, "project")


def _interrupt_training(root: Path) -> None:
    """Run the pipeline up to a checkpoint of INTERRUPTED_STAGE."""
    dvc = _start_module(root, *REPRO_ARGUMENTS)
    pattern = f".resume/checkpoints/{INTERRUPTED_STAGE}-*/{STATE_NAME}"
    while not any(root.glob(pattern)):
        if dvc.poll() is not None:
            raise RuntimeError(f"`dvc repro` ended before a checkpoint of {INTERRUPTED_STAGE}")
        time.sleep(0.02)
    for process in dvc.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # a data loader's worker may have ended
            process.send_signal(signal.SIGTERM)  # A background job ignores SIGINT.
    if not dvc.wait():
        raise RuntimeError("`dvc repro` ignored the interrupt")


def _predict_masks(root: Path, device: str) -> np.ndarray:
    arguments = ["outputs/final", "data/generated/dusk/train/images", f"--device={device}"]
    run_module(root, "ddb", "predict", *arguments, f"--out=predictions/{device}")
    paths = sorted(root.glob(f"predictions/{device}/masks/*.png"))
    return np.stack([np.asarray(Image.open(path)) for path in paths])


def check_pipeline(preset: str, device: str) -> dict[str, object]:
    settings = [*TINY_SETTINGS, *RECIPES[preset], f"runtime.device={device}"]
    with create_project(preset, settings) as root:
        _interrupt_training(root)
        command, environment = [sys.executable, "-m", *REPRO_ARGUMENTS], build_stage_environment()
        result = subprocess.run(
            command, cwd=root, env=environment, stdout=subprocess.PIPE, text=True
        )
        print(result.stdout, flush=True)
        result.check_returncode()
        if "resuming after step" not in result.stdout:
            raise RuntimeError(f"{INTERRUPTED_STAGE} did not resume from its checkpoint")
        masks = {name: _predict_masks(root, name) for name in {"cpu", device}}
        run_module(root, "ddb", "export", "outputs/final", "--out=model.onnx")
    if (agreement := float(np.mean(masks[device] == masks["cpu"]))) < MIN_MASK_AGREEMENT:
        raise RuntimeError(f"masks on {device} equal the CPU's on only {agreement:.1%} of pixels")
    return {f"pipeline_{preset}_mask_agreement": round(agreement, 4)}
