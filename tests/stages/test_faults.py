import math
import resource
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from safetensors.torch import load_file

from ddb.engine.trainer import Trainer
from tests.support.faults import (
    STEPS,
    list_checkpoints,
    read_model_bytes,
    read_saved_step,
    remove_output,
    run_stage,
)
from tests.support.pipeline import edit_params, read_mlflow_runs, run_pipeline_in_process


@pytest.fixture
def inject_before_step(monkeypatch):
    """Call `action(trainer)` before step `target_step`. The call returns an undo function."""

    def inject(target_step, action):
        original = Trainer.train_step

        def train_step(self, batch, step_index):
            if step_index == target_step:
                action(self)
            original(self, batch, step_index)

        monkeypatch.setattr(Trainer, "train_step", train_step)
        return lambda: monkeypatch.setattr(Trainer, "train_step", original)

    return inject


def test_non_finite_loss_reports_step_and_saves_no_model(root, inject_before_step):
    remove_output("source_only")
    inject_before_step(
        4, lambda trainer: trainer.checkpoint_state["network"].classifier.bias.data.fill_(math.inf)
    )
    message = r"not finite at step 5, .*last good checkpoint: .*state\.safetensors, of step 4"
    with pytest.raises(SystemExit, match=message):
        run_stage("source_only")
    assert not Path("outputs/source_only").exists()
    assert all(tensor.isfinite().all() for tensor in load_file(list_checkpoints()[0]).values())
    assert read_mlflow_runs(root)[1]["source_only (baseline)"].info.status == "FAILED"


def test_non_finite_weights_after_last_step_save_no_model(root, inject_before_step):
    def inject_nan_gradient(trainer):
        trainer.checkpoint_state["network"].classifier.bias.grad.fill_(math.nan)

    remove_output("source_only")
    inject_before_step(STEPS - 1, inject_nan_gradient)
    with pytest.raises(SystemExit, match=f"classifier.bias is not finite after step {STEPS}"):
        run_stage("source_only")
    assert not Path("outputs/source_only").exists()


def _limit_address_space():
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2 * 2**30,) * 2)


def test_out_of_memory_error_names_settings_to_lower(root, forks):
    edit_params(root, "sampling.crop=4096", "train.batch_size=8")
    forks.start("source_only", _limit_address_space).join()
    log = Path("stage.log").read_text()
    assert (
        "out of memory; set runtime.recompute to true, lower train.batch_size" in log
        and "Traceback" not in log
    )


def test_full_disk_preserves_checkpoint_and_existing_outputs(
    trained, root, inject_before_step, capsys, monkeypatch
):
    original, disk_full = Path.write_bytes, []
    monkeypatch.setattr(
        Path,
        "write_bytes",
        lambda path, data: original(Path("/dev/full") if disk_full else path, data),
    )
    remove_injection = inject_before_step(5, disk_full.append)
    with pytest.raises(SystemExit, match="the disk is full, so outputs/r1/region/model"):
        run_stage("teacher r1 region")
    assert "keeps its checkpoint of step 5: the disk is full" in capsys.readouterr().out
    assert read_saved_step() == 5 and not list(root.rglob("*.draft"))
    assert read_model_bytes(root, "r1/region") == read_model_bytes(trained, "r1/region")

    disk_full.clear()
    remove_injection()
    remove_output("r1/region")
    run_stage("teacher r1 region")
    assert "resuming after step 5" in capsys.readouterr().out
    assert read_model_bytes(root, "r1/region") == read_model_bytes(trained, "r1/region")


def test_params_edited_during_a_stage_are_not_recorded_as_its_inputs(
    root, inject_before_step, capsys
):
    edit_params(root, "train.seed=5")
    remove_injection = inject_before_step(
        3, lambda _: edit_params(root, "train.seed=777", "ckd.hard=false")
    )
    with pytest.raises(SystemExit, match=r"Error: train\.seed changed in params\.yaml during"):
        run_pipeline_in_process(root, "source_only")
    recorded = YAML(typ="safe").load(root / "dvc.lock")["stages"]["source_only"]
    assert recorded["params"]["params.yaml"]["train"]["seed"] == 0

    remove_injection()
    edit_params(root, "train.seed=5")
    run_pipeline_in_process(root, "source_only")
    assert f"resuming after step {STEPS} of {STEPS}" in capsys.readouterr().out


def test_editing_unread_params_does_not_abort_stage(root, inject_before_step):
    inject_before_step(3, lambda _: edit_params(root, "ckd.hard=false", "runtime.workers=1"))
    run_stage("source_only")
    assert "hard: false" in (root / "params.yaml").read_text()
