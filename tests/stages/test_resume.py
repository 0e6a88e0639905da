import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ddb.core.model_names import flatten_model_name
from ddb.engine.checkpoint import Checkpointer
from ddb.engine.checkpoint_directory import lock_checkpoint_directory
from ddb.engine.config import TrainConfig
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import Trainer
from ddb.methods.supervised import Supervised
from tests.support.faults import (
    STEPS,
    list_checkpoints,
    read_local_metric_histories,
    read_model_bytes,
    read_saved_step,
    remove_output,
    run_stage,
    wait_until,
)
from tests.support.pipeline import (
    edit_params,
    read_mlflow_runs,
    run_command,
    run_pipeline_in_process,
)
from tests.support.training import build_network, sample_ddb_batches

METHODS = {
    "source_only": "source_only",
    "teacher r1 class": "r1/class",
    "student r1": "r1/student",
    "translator": "styles/cyclegan",
    "diga_warm_up": "diga/warm_up",
    "diga_self_training": "diga/self_training",
    "diga_distillation": "diga/distilled",
}


@pytest.fixture
def executed_steps(monkeypatch):
    """The step indices that this process executes. Raises SIGTERM at those in `sigterm_steps`."""

    class StepLog(list):
        sigterm_steps = ()

    steps, original_train_step = StepLog(), Trainer.train_step

    def train_step(self, batch, step_index):
        steps.append(step_index)
        if step_index in steps.sigterm_steps:
            signal.raise_signal(signal.SIGTERM)
        original_train_step(self, batch, step_index)

    monkeypatch.setattr(Trainer, "train_step", train_step)
    return steps


@pytest.mark.parametrize(("command", "name"), METHODS.items())
def test_resume_after_random_sigkills_reproduces_weights_and_metrics_exactly(
    trained, root, forks, executed_steps, command, name
):
    remove_output(name)
    rng = random.Random(command)
    # One SIGKILL before DiGA's pseudo-label refresh at the halfway step, and one after it.
    for kill_step in (rng.randint(1, 3), rng.randint(7, 8)):
        process = forks.start(command)
        wait_until(lambda: read_saved_step() >= kill_step or not process.is_alive())  # noqa: B023
        time.sleep(rng.uniform(0, 0.08))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, Path("stage.log").read_text()
    saved_step = read_saved_step()
    run_stage(command)
    assert executed_steps == list(range(saved_step, STEPS))
    assert read_model_bytes(root, name) == read_model_bytes(trained, name)
    client, runs = read_mlflow_runs(root)
    (run,) = client.search_runs([runs[f"{flatten_model_name(name)} (baseline)"].info.experiment_id])
    assert run.info.status == "FINISHED"
    assert read_local_metric_histories(
        root, flatten_model_name(name)
    ) == read_local_metric_histories(trained, flatten_model_name(name))


def _enable_loader_workers():
    from ddb.engine.runtime import Runtime

    Runtime.worker_count = property(lambda self: 2, lambda self, _: None)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_process_group_saves_unscheduled_checkpoint(root, forks, signal_number):
    edit_params(
        root, "train.steps=100000", "runtime.checkpoint_minutes=60", "runtime.log_points=50000"
    )
    process = forks.start("source_only", _enable_loader_workers)
    wait_until(lambda: list(Path("mlruns").rglob("step_*.png")) or not process.is_alive())
    os.killpg(process.pid, signal_number)
    process.join(60)
    log = Path("stage.log").read_text()
    assert process.exitcode == 1 and "Traceback" not in log
    assert (
        read_saved_step() > 0
        and f"has a checkpoint of step {read_saved_step()}. `dvc repro` resumes" in log
    )
    assert [run.info.status for run in read_mlflow_runs(root)[1].values()] == ["KILLED"]


def _edit_code():
    with Path("pipelines/teacher.py").open("a") as file:
        file.write("EDITED = True\n")


def _edit_initial_weights():
    Path("outputs/pretrained/model.safetensors").write_bytes(b"other")


@pytest.mark.parametrize(
    ("apply_change", "should_resume"),
    [
        (lambda: edit_params(Path(), "runtime.log_points=9", "ckd.hard=false"), True),
        (lambda: edit_params(Path(), "dpdb.ema_momentum=0.5"), False),
        (
            lambda: (
                edit_params(Path(), "generate.dusk.seed=7")
                or run_pipeline_in_process(".", "catalog")
            ),
            False,
        ),
        (lambda: _edit_code() or run_pipeline_in_process(".", "check"), False),
        (_edit_initial_weights, False),
    ],
    ids=["unrelated", "params", "data", "code", "start"],
)
def test_resume_requires_identical_params_code_and_inputs(
    root, executed_steps, monkeypatch, apply_change, should_resume
):
    executed_steps.sigterm_steps = [2]
    with pytest.raises(SystemExit, match="checkpoint of step 3"):
        run_stage("teacher r1 region")
    apply_change()
    executed_steps.sigterm_steps = [4]
    with pytest.raises(SystemExit):
        run_stage("teacher r1 region")
    assert executed_steps[3] == (3 if should_resume else 0) and len(list_checkpoints()) == (
        1 if should_resume else 2
    )


def test_checkpoints_are_listed_and_removed_and_corruption_is_reported(
    ddb, root, executed_steps, monkeypatch
):
    monkeypatch.chdir(root)
    executed_steps.sigterm_steps = [1]
    for command in ("source_only", "translator"):
        with pytest.raises(SystemExit):
            run_stage(command)
    checkpoint, _ = list_checkpoints()
    output = ddb("checkpoints")[1]
    assert checkpoint.parent.name in output and f"2 of {STEPS}" in output and "stopped" in output
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    with pytest.raises(SystemExit, match=f"damaged.*--remove {checkpoint.parent.name}"):
        run_stage("source_only")
    assert not ddb("checkpoints", "--remove", "..")[0]
    assert (
        ddb("checkpoints", "--remove", checkpoint.parent.name)[0] and len(list_checkpoints()) == 1
    )
    assert ddb("checkpoints", "--remove-all")[0] and "no checkpoints" in ddb("checkpoints")[1]


def test_completed_stage_keeps_checkpoint_until_later_stage_runs(root, executed_steps):
    run_stage("source_only")
    remove_output("source_only")  # as DVC does if it was killed before caching the output
    run_stage("check")
    run_stage("source_only")
    assert len(executed_steps) == STEPS and Path("outputs/source_only/model.json").is_file()
    run_stage("final")
    assert list_checkpoints() == []


def test_checkpoint_with_highest_step_is_selected_among_parallel_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("ddb.engine.checkpoint_directory.LOCK_TIMEOUT_SECONDS", 0)
    with (
        lock_checkpoint_directory(tmp_path, "x") as first,
        lock_checkpoint_directory(tmp_path, "x") as second,
    ):
        for step, directory in enumerate((first, second), start=9):
            save_file({}, directory / "state.safetensors", {"step": str(step), "steps": "99"})
    with lock_checkpoint_directory(tmp_path, "x") as reacquired:
        assert reacquired == second != first


def test_checkpoint_restores_loss_scale(tmp_path):
    def build_trainer():
        runtime = Runtime(torch.device("cpu"), torch.float16)
        return Trainer(Supervised(build_network(), runtime), TrainConfig(), runtime, seed=0)

    first, second = build_trainer(), build_trainer()
    first.train_step([sample_ddb_batches()[0].source], 0)
    first.phases[0][1].scaler.update(new_scale=12.0)
    Checkpointer(tmp_path / "state", first, 0, dict).save()
    Checkpointer(tmp_path / "state", second, 0, dict).restore()
    assert second.phases[0][1].scaler.get_scale() == 12 and second.global_step == 1


@pytest.mark.slow
def test_killing_dvc_stops_stage_and_next_repro_resumes(root):
    edit_params(root, "train.steps=300")
    os.environ.pop("SHELL", None)  # DVC then starts the stage through an intermediate sh
    with subprocess.Popen(["dvc", "repro", "source_only"], env=os.environ) as dvc:
        wait_until(lambda: read_saved_step() > 0)
        dvc.kill()
    output = run_command(root, "dvc", "repro", "source_only")
    assert "resuming after step" in output and "after step 300" not in output
    assert len(list_checkpoints()) == 1
