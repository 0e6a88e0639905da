import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import gpu_checks
from benchmarks.check_runner import Check, run_checks
from benchmarks.gpu_targets import TARGETS, format_targets
from benchmarks.results import read_results
from benchmarks.whole_run import read_compile_seconds
from ddb.stages.parent import is_alive
from tests.support.faults import wait_until

HANGING_SCRIPT = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(child.pid)
time.sleep(600)
"""
COMPILING_SCRIPT = """
import torch
from torch._dynamo.utils import get_compilation_metrics
for size in (2, 3):
    values = torch.ones(size, requires_grad=True)
    torch.compile(lambda x: x.sin().sum(), backend="aot_eager", dynamic=False)(values).backward()
print(*(metrics.duration_us for metrics in get_compilation_metrics()))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")


def test_crash_and_timeout_are_recorded_before_the_next_check_starts(capsys):
    read_outcomes = "print(open('reports/benchmarks.json').read())"
    checks = [
        Check("crash", ["-c", "import os; print('last words'); os.kill(os.getpid(), 9)"], 600),
        Check("hang", ["-c", "import time; time.sleep(600)"], 0.1),
        Check("last", ["-c", read_outcomes], 600),
    ]
    assert run_checks(checks, job_count=1) == ["crash", "hang"]
    outcomes = [result["outcome"] for result in read_results().values()]
    assert outcomes == ["failed", "timed out", "passed"]
    assert "timed out" in Path("reports/benchmarks/last.log").read_text()
    assert "last words" in capsys.readouterr().out


def test_interrupt_kills_the_descendants_of_a_check(monkeypatch):
    def interrupt_after_start(_):
        monkeypatch.undo()
        wait_until(lambda: log_path.read_text().endswith("\n"))
        processes.append(psutil.Process(int(log_path.read_text())))
        raise KeyboardInterrupt

    log_path, processes = Path("reports/benchmarks/hang.log").resolve(), []
    monkeypatch.setattr("time.sleep", interrupt_after_start)
    with pytest.raises(KeyboardInterrupt):
        run_checks([Check("hang", ["-c", HANGING_SCRIPT], 600)], job_count=1)
    wait_until(lambda: not is_alive(processes[0]))


@pytest.mark.parametrize(
    ("arguments", "first_name", "last_name"),
    [
        ([], "cuda_tests", "whole_run"),
        (["--data=datasets"], "cuda_tests", "accuracy"),
        (["ckd", "correctness"], "cuda_tests", "ckd"),
        (["speed"], "compile_dpdb", "whole_run"),
    ],
)
def test_checks_run_in_order_and_all_run_after_a_failure(
    monkeypatch, arguments, first_name, last_name
):
    monkeypatch.setattr(gpu_checks, "run_checks", lambda checks, _: [c.name for c in checks])
    with pytest.raises(SystemExit, match=f"did not pass: {first_name}, .*{last_name}$"):
        gpu_checks.main(["--tiny", *arguments])


@pytest.mark.parametrize(
    ("name", "message"), [("dpbd", "no tier or check dpbd"), ("accuracy", "needs --data")]
)
def test_invalid_selection_is_rejected(name, message):
    with pytest.raises(SystemExit, match=message):
        gpu_checks.main(["--tiny", name])


def test_targets_are_met_missed_or_not_measured():
    results = {"dpdb_step_speedup": 4, "ckd_step_speedup": 4.9, "whole_run_minutes": 10.5}
    lines = format_targets(results).splitlines()
    assert "  dpdb_step_speedup >= 4: 4, met" in lines
    assert "  ckd_step_speedup >= 5: 4.9, missed" in lines
    assert "  whole_run_minutes <= 10: 10.5, missed" in lines
    assert sum(line.endswith("not measured") for line in lines) == len(TARGETS) - len(results)


@pytest.mark.slow
def test_compile_seconds_equal_the_total_that_torch_reports(tmp_path):
    environment = {**os.environ, "TORCH_TRACE": str(tmp_path / "traces")}
    output = subprocess.check_output([sys.executable, "-c", COMPILING_SCRIPT], env=environment)
    microseconds = list(map(int, output.split()))
    assert len(microseconds) >= 2
    assert read_compile_seconds(tmp_path / "traces") == sum(microseconds) / 1e6


@pytest.mark.slow
def test_every_check_passes_at_a_tiny_size():
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_checks", "--tiny"], check=True)
    results = read_results()
    assert {f"check_{name}" for name in gpu_checks.MEASUREMENTS} < results.keys()
    assert results["pipeline_demo_mask_agreement"] > 0.9
    assert 0 < results["profile_gpu_preset_share_of_peak_flops"] < 1
    assert TARGETS.keys() - results.keys() == {"predict_gpu_speedup"}
    assert "predict_tiny_speedup" in results
