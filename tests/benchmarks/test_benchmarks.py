import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["mlflow", "dvc", "cv2"]))  # also in the spawned processes
from benchmarks.__main__ import BENCHMARKS, run_benchmarks
from benchmarks.config import BenchmarkConfig
from tests.support.training import TINY, build_translator

if __name__ == "__main__":
    config = BenchmarkConfig(
        2, 64, warmup_calls=1, round_count=2, model=TINY, translator=build_translator().config
    )
    sys.exit(not run_benchmarks(BENCHMARKS, config))
"""


@pytest.mark.slow
def test_gpu_check_benchmarks_run_without_mlflow_and_dvc(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    (tmp_path / "tiny.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "tiny.py"], cwd=tmp_path, check=True)
    metrics = json.loads((tmp_path / "reports/benchmarks.json").read_text())
    assert sum(name.endswith("_speedup") for name in metrics) == 10
    assert sum(value is True for value in metrics.values()) == 7
