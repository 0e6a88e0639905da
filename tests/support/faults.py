import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

from safetensors import safe_open

from tests.support.pipeline import read_mlflow_runs, reuse_confusion_charts

STEPS = 12


def run_stage(command):
    """Run the equivalent of `python -m pipelines.COMMAND` in process."""
    script, *arguments = command.split()
    with patch.object(sys, "argv", [script, *arguments]), reuse_confusion_charts():
        runpy.run_module(f"pipelines.{script}", run_name="__main__")


def _run_child_process(command, directory, environment, thread_count, initializer):
    import torch

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    os.chdir(directory)
    os.environ.update(environment)
    torch.set_num_threads(thread_count)
    sys.stdout = sys.stderr = Path("stage.log").open("a", buffering=1)  # noqa: SIM115
    for descriptor in (1, 2):  # inherited by subprocesses
        os.dup2(sys.stdout.fileno(), descriptor)
    if initializer:
        initializer()
    run_stage(command)


class StageProcessPool:
    """Runs each stage in a child process of a fork server that has preloaded the slow imports."""

    def __init__(self):
        self.context, self.processes = multiprocessing.get_context("forkserver"), []
        self.context.set_forkserver_preload(["tests.support.preload"])

    def start(self, command, initializer=None):
        import torch

        arguments = (command, Path.cwd(), dict(os.environ), torch.get_num_threads(), initializer)
        self.processes.append(self.context.Process(target=_run_child_process, args=arguments))
        self.processes[-1].start()
        return self.processes[-1]

    def end_all(self):
        for process in self.processes:
            process.kill()
            process.join()


def list_checkpoints():
    return sorted(Path(".resume/checkpoints").glob("*/state.safetensors"))


def read_saved_step():
    for path in list_checkpoints():
        with safe_open(path, "numpy") as file:  # "pt" would open it twice, around a replacement
            return int(file.metadata()["step"])
    return 0


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition was not met within {timeout} seconds"
        time.sleep(0.005)


def read_model_bytes(root, name):
    return (root / "outputs" / name / "model.safetensors").read_bytes()


def remove_output(name):
    shutil.rmtree(Path("outputs", name))


def read_metric_histories(client, run):
    """The (step, value) history of each metric, except the time-dependent throughput metrics."""
    return {
        key: sorted(
            (point.step, repr(point.value))
            for point in client.get_metric_history(run.info.run_id, key)
        )
        for key in run.data.metrics
        if not key.startswith("throughput")
    }


def read_local_metric_histories(root, name):
    client, runs = read_mlflow_runs(root)
    return read_metric_histories(client, runs[f"{name} (baseline)"])
