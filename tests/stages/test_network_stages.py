"""OCR, DAFormer and HRDA in the pipeline."""

import signal

import pytest

from ddb import load
from ddb.engine.trainer import Trainer
from ddb.models.serialization import read_model_metadata
from tests.support.faults import read_model_bytes, remove_output, run_stage
from tests.support.networks import NETWORKS
from tests.support.pipeline import (
    DIGA_ONLY,
    SMALL_DATASETS,
    build_set_arguments,
    run_pipeline_in_process,
)

pytestmark = pytest.mark.slow


def format_model(architecture):
    """With dropout, and with HRDA's default detail size."""
    return (
        f"{{architecture: {architecture}, encoder: tu-test_resnet, pretrained: false, "
        "test_zooms: [1], options: {decoder_channels: 8}}"
    )


@pytest.mark.parametrize("architecture", NETWORKS)
def test_interrupted_self_training_resumes_exactly(project, monkeypatch, architecture):
    settings = [f"model={format_model(architecture)}", "diga.shared.style=none", "train.steps=4"]
    root = project(*build_set_arguments(*SMALL_DATASETS, *DIGA_ONLY, *settings))
    run_pipeline_in_process(root, "diga_self_training")
    expected = read_model_bytes(root, "diga/self_training")

    executed_steps, original_train_step = [], Trainer.train_step

    def train_step(self, batch, step):
        executed_steps.append(step)
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        original_train_step(self, batch, step)

    monkeypatch.setattr(Trainer, "train_step", train_step)
    monkeypatch.chdir(root)
    remove_output("diga/self_training")
    (root / ".resume").rename(root / "finished_checkpoints")
    with pytest.raises(SystemExit, match="checkpoint of step 3"):
        run_stage("diga_self_training")
    run_stage("diga_self_training")
    assert executed_steps == [0, 1, 2, 3]
    assert read_model_bytes(root, "diga/self_training") == expected


@pytest.mark.parametrize(("teacher", "student"), [("hrda", "ocr"), ("ocr", "hrda")])
def test_large_teachers_train_a_student_of_another_network(project, teacher, student):
    settings = [f"large.model={format_model(teacher)}", f"model={format_model(student)}"]
    settings += ["rounds={r1: large}", "sampling.crop=128"]
    root = project(*build_set_arguments(*SMALL_DATASETS, *settings))
    run_pipeline_in_process(root)
    for name, architecture in (("r1/class", teacher), ("r1/student", student)):
        model = read_model_metadata(root / "outputs" / name).model
        assert model.architecture == architecture
        assert model.options.get("detail_size") == (64 if architecture == "hrda" else None)
    image = next((root / "data/generated/dusk/val/images").iterdir())
    assert load(root / "outputs/r1/student").predict(image).mask.ndim == 2
