"""Distributed stages under torchrun: two processes, or two nodes that both run on localhost."""

import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.evaluation.records import read_record
from ddb.models.serialization import load_model
from ddb.training.evaluate_model import evaluate_on_targets
from tests.stages.test_resume import METHODS
from tests.support.faults import (
    read_model_bytes,
    read_saved_step,
    remove_output,
    run_stage,
    wait_until,
)
from tests.support.pipeline import edit_params, read_mlflow_runs
from tests.support.training import CPU

TWO_PROCESSES = ["runtime.processes=2"]
TWO_NODES = ["runtime.other_machines=[env]", "runtime.address=127.0.0.1"]


def run_distributed_stage(command):
    with pytest.raises(SystemExit) as exit_info:
        run_stage(command)
    return exit_info.value.code


def list_runs(root):
    client, _ = read_mlflow_runs(root)
    return client, client.search_runs([client.get_experiment_by_name("ddb").experiment_id])


def get_processes_by_rank(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return {child.environ().get("RANK"): child for child in children}


@pytest.mark.slow
def test_two_nodes_match_single_process_losses_and_scores(root):
    edit_params(root, "+model.options.decoder_dropout=0", "runtime.precision=fp32")
    edit_params(root, "train.batch_size=4", "train.accumulation=2", "train.optimiser=sgd")
    run_stage("teacher r1 class")
    edit_params(root, *TWO_NODES)
    Path(".resume/checkpoints").rename("finished")
    assert run_distributed_stage("teacher r1 class") == 0
    client, runs = list_runs(root)
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    for name in ("loss/source", "loss/bridge", "pseudo_label/confidence"):
        curves = [
            [point.value for point in client.get_metric_history(run.info.run_id, name)]
            for run in runs
        ]
        assert len(curves[0]) == 4 and curves[0] == pytest.approx(curves[1], rel=0.01)
        assert curves[0][0] == pytest.approx(curves[1][0], rel=1e-4)  # no accumulated error yet
    network, metadata = load_model(Path("outputs/r1/class"))
    expected = evaluate_on_targets(
        "alone",
        CPU.prepare_for_inference(network),
        metadata.classes,
        read_catalog(ProjectPaths.from_environment()).open_datasets(
            ProjectPaths.from_environment(), "targets"
        ),
    )
    assert read_record(ProjectPaths.from_environment(), "r1/class").scores == expected


@pytest.mark.slow
def test_two_processes_match_single_process_batch_norm_statistics(root):
    edit_params(root, "final.choose=infomax", "runtime.precision=fp32")
    run_stage("check")
    remove_output("source_only_bn")
    run_stage("source_only_bn")
    expected = (
        load_file("outputs/source_only_bn/model.safetensors"),
        read_record(ProjectPaths.from_environment(), "source_only_bn"),
    )
    remove_output("source_only_bn")
    edit_params(root, *TWO_PROCESSES)
    assert run_distributed_stage("source_only_bn") == 0
    for name, values in load_file("outputs/source_only_bn/model.safetensors").items():
        np.testing.assert_allclose(values, expected[0][name], rtol=1e-3, atol=1e-4)
    assert (
        read_record(ProjectPaths.from_environment(), "source_only_bn").scores["dusk"].images
        == expected[1].scores["dusk"].images
    )


def test_killed_rank_terminates_stage_and_sigterm_saves_checkpoint(root, forks):
    edit_params(root, *TWO_PROCESSES, "train.steps=60")
    process = forks.start("source_only")
    wait_until(lambda: read_saved_step() > 1 or not process.is_alive())
    children = get_processes_by_rank(process)
    sockets = [connection for child in children.values() for connection in child.net_connections()]
    assert {sock.laddr.ip for sock in sockets if sock.status == "LISTEN"} == {"127.0.0.1"}
    children["1"].kill()
    process.join(40)
    assert process.exitcode == 1 and not any(child.is_running() for child in children.values())
    assert "process 1, on" in Path("stage.log").read_text()

    process, previous_step = forks.start("source_only"), read_saved_step()
    wait_until(lambda: read_saved_step() > previous_step or not process.is_alive())
    psutil.Process(process.pid).send_signal(signal.SIGTERM)
    process.join(40)
    log = Path("stage.log").read_text()
    assert process.exitcode == 1 and "Traceback" not in log
    assert log.count(f"has a checkpoint of step {read_saved_step()}.") == 1


def test_unreachable_node_is_named_in_error(root):
    edit_params(root, *TWO_NODES, "runtime.other_machines=['false gpu2']")
    assert "'false gpu2' in runtime.other_machines ended with status 1" in run_distributed_stage(
        "source_only"
    )


def test_error_in_one_rank_terminates_all_ranks_with_its_message(root, capfd):
    edit_params(root, *TWO_PROCESSES)
    remove_output("source_only")
    Path("outputs/source_only").touch()  # only rank 0 writes this path
    assert run_distributed_stage("source_only") == 1
    stderr = capfd.readouterr().err
    assert "File exists: 'outputs/source_only'" in stderr and "Traceback" not in stderr


def test_indivisible_batch_runs_in_single_process(trained, root, capsys):
    edit_params(root, *TWO_PROCESSES, "translator.batch_size=1")
    run_stage("translator")
    assert "A batch of 1 can be shared by only 1 of 2" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("command", ["student r1", "diga_self_training"])
def test_distributed_resume_reproduces_weights_exactly(root, forks, command):
    name = METHODS[command]
    edit_params(root, *TWO_NODES, "ckd.label_once.enabled=true")
    assert run_distributed_stage(command) == 0
    expected = read_model_bytes(root, name)
    remove_output(name)
    Path(".resume/checkpoints").rename("finished")
    for kill_step in (2, 7):
        process = forks.start(command)
        wait_until(lambda: read_saved_step() >= kill_step or not process.is_alive())  # noqa: B023
        children = get_processes_by_rank(process)
        children[str(kill_step % 2)].kill()
        process.join(40)
        assert process.exitcode == 1 and not any(child.is_running() for child in children.values())
    assert run_distributed_stage(command) == 0
    assert read_model_bytes(root, name) == expected


@pytest.mark.slow
def test_remaining_stage_types_run_with_two_processes(trained, root):
    edit_params(root, *TWO_PROCESSES)
    output_by_command = {
        "prototypes r1 class": "outputs/r1/class_prototypes.safetensors",
        "diga_labels": "outputs/diga/warm_labels/centroids.safetensors",
    }
    for command, path in output_by_command.items():
        Path(path).unlink()
        assert run_distributed_stage(command) == 0
        for key, values in load_file(trained / path).items():
            np.testing.assert_allclose(load_file(path)[key], values, atol=1e-5)
    labels_path = "outputs/diga/warm_labels/labels-000.u8"
    assert Path(labels_path).read_bytes() == (trained / labels_path).read_bytes()
    for command in ("translator", "diga_warm_up", "diga_distillation"):
        remove_output(name := METHODS[command])
        assert run_distributed_stage(command) == 0 and read_model_bytes(root, name)
    assert [run.info.status for run in list_runs(root)[1]] == ["FINISHED"] * 5
