"""The fork server, with this process in the role of DVC and a script that replaces the stage."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ddb.engine.interrupts import raise_on_interrupt
from ddb.stages.parent import is_alive
from tests.support.faults import wait_until
from tests.support.pipeline import run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the server needs Linux")

SCRIPT = """
import json, os, pathlib, signal, sys, time
from unittest.mock import patch
from ddb.stages import run_stage

def execute_stage(spec):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    values = dict(pid=os.getpid(), parent=os.getppid(), stage=os.environ["DVC_STAGE"])
    pathlib.Path("draft").write_text(json.dumps(values))
    os.replace("draft", "stage.json")
    exec(sys.argv[1])

with patch.dict(sys.modules, {"ddb.stages.entry": sys.modules[__name__]}):
    run_stage("generate")
"""
PRELOAD_SCRIPT = """
import os, signal, sys
from ddb.stages.fork_server import STAGES, preload_stage

for spec in STAGES.values():
    preload_stage(spec)
if not os.fork():
    import torch

    signal.alarm(100)
    torch.rand(2000, 2000).exp().sum()
    os._exit(torch.cuda._is_in_bad_fork())
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


class StageRunner:
    def __init__(self, root):
        self.root, self.server_pids = root, set()
        checkout = str(Path(__file__).parents[2])
        self.environment = os.environ | {"PYTHONPATH": checkout, "DDB_FORK_SERVER": "1"}

    def start_stage(self, code, stdout=None, **variables):
        """Return the process that DVC would wait for, and what the stage reports of itself."""
        (path := self.root / "stage.json").unlink(missing_ok=True)
        client = subprocess.Popen(
            [sys.executable, "-m", "pipelines.generate", code],
            cwd=self.root,
            env=self.environment | {"DVC_STAGE": "toy"} | variables,
            stdout=stdout,
        )
        wait_until(lambda: path.exists() or client.poll() is not None)
        stage = json.loads(path.read_text())
        self.server_pids |= {stage["parent"]} - {os.getpid()}
        return client, stage


def is_catching_sigterm(pid):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (signal.SIGTERM - 1) & 1


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "pipelines").mkdir()
    (root / "pipelines/__init__.py").touch()
    (root / "pipelines/generate.py").write_text(SCRIPT)
    yield (runner := StageRunner(root))
    for pid in runner.server_pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_stages_share_a_server_and_have_their_own_process_and_exit_status(runner):
    codes = {"pass": 0, "sys.exit(3)": 3, "1 / 0": 1, "os.kill(os.getpid(), 9)": 137}
    stages = []
    for code, expected_status in codes.items():
        client, stage = runner.start_stage(code, DVC_STAGE=code)
        assert (client.wait(), stage["stage"]) == (expected_status, code)
        assert stage["pid"] != client.pid
        stages.append(stage)
    assert len({stage["parent"] for stage in stages}) == 1
    assert len({stage["pid"] for stage in stages}) == len(codes)


def test_signal_to_the_client_reaches_the_stage_and_sigkill_kills_it(runner):
    client, _ = runner.start_stage("time.sleep(600)")
    wait_until(lambda: is_catching_sigterm(client.pid))
    client.terminate()
    assert client.wait() == 7

    client, stage = runner.start_stage("time.sleep(600)")
    process = psutil.Process(stage["pid"])
    client.kill()
    client.wait()
    wait_until(lambda: not is_alive(process))


def test_stage_with_another_environment_gets_another_server(runner):
    stages = []
    for variables in ({}, {"OMP_NUM_THREADS": "37"}):
        code = "sys.exit(os.environ.get('OMP_NUM_THREADS') == '37')"
        client, stage = runner.start_stage(code, **variables)
        assert client.wait() == bool(variables)
        stages.append(stage)
    assert stages[0]["parent"] != stages[1]["parent"]


@pytest.mark.parametrize("options", [{"DDB_FORK_SERVER": "0"}, {"stdout": subprocess.DEVNULL}])
def test_stage_runs_in_place_if_opted_out_or_redirected(runner, options):
    client, stage = runner.start_stage("pass", **options)
    assert (client.wait(), stage["pid"]) == (0, client.pid)


def test_stage_is_terminated_and_server_releases_the_output_when_dvc_is_killed(runner):
    code = "try: print('started', flush=True); time.sleep(600)\nfinally: print('saved')"
    command = [sys.executable, "-m", "pipelines.generate", code]
    with subprocess.Popen(
        [sys.executable, "-c", f"import subprocess; subprocess.run({command})"],
        cwd=runner.root,
        env=runner.environment | {"DVC_STAGE": "toy"},
        stdout=subprocess.PIPE,
    ) as dvc:
        assert dvc.stdout.readline() == b"started\n"
        server = psutil.Process(json.loads((runner.root / "stage.json").read_text())["parent"])
        assert "ddb.stages.fork_server" in server.cmdline()
        dvc.kill()
        wait_until(lambda: not is_alive(server), timeout=50)  # before its idle timeout
        assert dvc.stdout.read() == b"saved\n"


def test_disabled_stage_imports_no_library(tmp_path):
    (tmp_path / "outputs/switches").mkdir(parents=True)
    (tmp_path / "outputs/switches/oracle.txt").write_text("off")
    script = (
        "import sys; before = set(sys.modules); from ddb.stages import run_stage; "
        "run_stage('oracle'); print(*set(sys.modules) - before)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    modules = run_command(tmp_path, sys.executable, "-c", script, env=environment).split()
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"ddb"}
    assert (tmp_path / "outputs/oracle/off.txt").is_file()


@pytest.mark.slow
def test_forked_process_can_use_threads_and_cuda_after_all_stages_are_preloaded():
    """It could not if an import started OpenMP's threads or queried the CUDA driver."""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", PRELOAD_SCRIPT]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)


def test_repeated_signal_does_not_interrupt_the_cleanup(monkeypatch):
    monkeypatch.setattr("ddb.engine.interrupts.REPEAT_SECONDS", 600)
    with raise_on_interrupt():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        monkeypatch.setattr("ddb.engine.interrupts.REPEAT_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
