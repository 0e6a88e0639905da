"""ddb.train_model: its arguments, its child process, and the examples of docs/python.md."""

import io
import os
import re
import shutil
import signal
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch

import ddb
from ddb.api import training
from ddb.api.dvc_process import run_pipeline
from ddb.core.params_file import parse_yaml, read_yaml
from tests.support.pipeline import FROZEN_SETTINGS, QUICK_SETTINGS, parse_executed_stages


def parse_overrides(settings):
    pairs = (setting.partition("=") for setting in [*settings, "data.scale.short=48"])
    return {key: parse_yaml(text, key) for key, _, text in pairs}


OVERRIDES = parse_overrides(QUICK_SETTINGS)


def write_pipeline(root, script):
    """A DVC project whose only stage runs `script`."""
    (root / ".dvc").mkdir()
    (root / ".dvc/config").write_text("[core]\nno_scm = true\ncheck_update = false\n")
    (root / "dvc.yaml").write_text("stages: {toy: {cmd: python toy.py}}")
    (root / "toy.py").write_text(script)


class InterruptingOutput(io.StringIO):
    """Like a notebook's stdout, it has no file descriptor. Raises once, at a matching line."""

    def __init__(self, pattern):
        super().__init__()
        self.pattern = pattern

    def write(self, text):
        if self.pattern and re.search(self.pattern, text):
            self.pattern = None
            raise KeyboardInterrupt
        return super().write(text)


def test_arguments_create_and_update_params(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "run_pipeline", lambda root: None)
    monkeypatch.setattr(training, "Predictor", lambda directory: directory)
    monkeypatch.chdir(datasets)
    root, rng_state = tmp_path / "project", torch.get_rng_state()
    path = root / "params.yaml"
    overrides = OVERRIDES | {"train.steps": np.int64(7), "train.head_lr": 1e-5, "~rounds.r2": None}
    arguments = {"sources": ["day"], "targets": "dusk", "preset": "cpu-paper"}
    with pytest.raises(ddb.UserError, match="did you mean steps"):
        ddb.train_model(root, **arguments, overrides={"train.step": 1})
    assert not root.exists()

    assert ddb.train_model(root, **arguments, overrides=overrides) == root / "outputs/final"
    assert torch.equal(torch.get_rng_state(), rng_state)
    values = read_yaml(path)
    assert (values["train"]["steps"], values["train"]["head_lr"]) == (7, 1e-5)
    assert list(values["rounds"]) == ["r1"]
    path.write_text(text := "# My comment\n" + path.read_text())
    ddb.train_model(root, **arguments, overrides=overrides)
    ddb.train_model(root)
    for invalid, message in [
        ({"overrides": {"train.seed": 5, "train.steps": -1}}, "train.steps = -1"),
        ({"overrides": {"train.steps": object()}}, "cannot hold"),
        ({"overrides": ["train.steps=1"]}, "expected a dict"),
        ({"sources": ["absent"]}, "absent"),
        ({"preset": "gpu"}, "only applies to a new project"),
    ]:
        with pytest.raises(ddb.UserError, match=message):
            ddb.train_model(root, **invalid)
    assert path.read_text() == text

    inner = shutil.copytree("day", root / "more/day")
    ddb.train_model(root, sources=["day", inner], overrides={"train.steps": 9})
    values["train"]["steps"] = 9
    values["sources"]["day_2"] = {"path": str(inner), "layout": "folder"}
    assert read_yaml(path) == values
    assert re.findall("#.*", path.read_text()) == re.findall("#.*", text)
    assert "/more/day" in (root / ".gitignore").read_text().splitlines()


def test_project_of_an_earlier_release_matches_its_preset(tmp_path):
    text = "# Any small dataset, on a laptop.\n#\n"
    training._validate_preset("cpu", text, tmp_path)
    with pytest.raises(ddb.UserError, match="only applies to a new project"):
        training._validate_preset("gpu", text, tmp_path)


def test_failed_stage_raises_its_own_message(tmp_path, monkeypatch):
    write_pipeline(tmp_path, "import ddb, sys; print('step 1'); sys.exit('Error: bad\\n  mask é')")
    monkeypatch.setenv("PATH", "")
    with redirect_stdout(io.StringIO()) as output, pytest.raises(ddb.UserError) as error:
        run_pipeline(tmp_path)
    assert str(error.value) == "the stage toy failed: bad\n  mask é"
    assert "step 1" in output.getvalue()


def test_interrupt_waits_for_the_stage_to_finish_saving(tmp_path):
    script = """import pathlib, time
try:
    print("training")
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.3)
    pathlib.Path("checkpoint").touch()
    raise SystemExit("Stopped")
"""
    write_pipeline(tmp_path, script)
    with (
        redirect_stdout(InterruptingOutput("^training")) as output,
        pytest.raises(KeyboardInterrupt),
    ):
        run_pipeline(tmp_path)
    assert (tmp_path / "checkpoint").exists() and "Stopped" in output.getvalue()


@pytest.mark.slow
def test_documented_examples_run_and_a_second_call_runs_no_stage(
    datasets, tmp_path, monkeypatch, capsys
):
    shutil.copytree(datasets, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    quick_code = code.replace('{"train.steps": 100}', "overrides")
    assert quick_code != code

    def get_process_state():
        return os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGINT)

    overrides = parse_overrides(FROZEN_SETTINGS)
    namespace, state = {"overrides": overrides}, get_process_state()
    exec(quick_code, namespace)
    assert "final" in parse_executed_stages(capsys.readouterr().out)
    model = ddb.train_model("project", sources=["day"], preset="cpu", overrides=overrides)
    assert not parse_executed_stages(capsys.readouterr().out)
    assert ddb.evaluate_model(model, "dusk", without=["sky"]) == namespace["scores"]
    assert get_process_state() == state
