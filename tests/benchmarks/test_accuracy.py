"""The accuracy benchmark: its table, and its runs with `ddb init` and `dvc repro` replaced."""

import json

import pytest

from benchmarks import accuracy
from ddb.core.errors import UserError
from ddb.core.params_file import read_yaml
from tests.support.pipeline import QUICK_SETTINGS

SHIFTS = """
a: {title: A|1, source: s, target: t}
b: {title: B, source: t, target: s}
c: {title: C, source: s, target: u, held_out: true}
"""
PAGE = "before\n<!-- accuracy: cpu -->\nold\n<!-- /accuracy -->\nafter\n"
FINAL_MIOU = {"a": [50, 52, 60], "b": [70, 76, 0], "c": [10, 0, 0]}  # by seed


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shifts.yaml").write_text(SHIFTS)
    (tmp_path / "page.md").write_text(PAGE)
    options = ["--shift-file=shifts.yaml", "--page=page.md", "--work=work"]
    return lambda *arguments: accuracy.main([*options, *map(str, arguments)])


@pytest.fixture
def commands(monkeypatch):
    """The commands so far. A run whose FINAL_MIOU is 0 fails."""

    def run_module(directory, log_path, *arguments):
        if arguments[0] == "ddb":
            (arguments[2] / ".dvc").mkdir(parents=True)
            (arguments[2] / "params.yaml").write_text("train: {seed: 9}\n")
            log.append(f"init {arguments[2].name[0]}")
            return {}
        name, seed = directory.name[0], read_yaml(directory / "params.yaml")["train"]["seed"]
        log.append(f"{name}{seed}")
        (directory / "dvc.lock").touch()
        if not (final := FINAL_MIOU[name][seed]):
            raise UserError("dvc failed")
        summary = {"source_only": 40, "r1_student": 45, "final": final, "estimated_final": 55}
        (directory / "reports").mkdir(exist_ok=True)
        (directory / "reports/summary.json").write_text(json.dumps(summary))
        return {"wall_minutes": 2 + seed, "cpu_minutes": final / 10, "peak_gb": 1}

    log = []
    monkeypatch.setattr(accuracy, "run_module", run_module)
    return log


def test_runs_resume_and_survive_a_failure_and_the_table_has_them(
    run_benchmark, commands, tmp_path
):
    run_benchmark("c", "a", "--seeds", 0)
    with pytest.raises(SystemExit):
        run_benchmark("b", "a")
    assert commands == ["init c", "c0", "init a", "a0", "init b", "b0", "b1", "a1", "b2", "a2"]
    before, table, _, after = (text := (tmp_path / "page.md").read_text()).rsplit("\n\n", 3)
    assert (before, after) == ("before\n<!-- accuracy: cpu -->", "<!-- /accuracy -->\nafter\n")
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    assert header[2:8] == [
        *("Source-only", "Round 1, student", "Final", "Gain", "Estimate", "Its error")
    ]
    assert [", ".join([*row[:2], *row[4:6], *row[7:]]) for row in rows] == [
        r"A\|1, 3, 54.0 ± 5.3, 14.0 ± 5.3, 4.3 ± 1.2, 2.0, 5.0, 1.0",
        "B, 2, 73.0 ± 4.2, 33.0 ± 4.2, 18.0 ± 4.2, 2.0, 7.0, 1.0",
        "**Mean of 2 shifts**, 2, 62.0 ± 2.8, 22.0 ± 2.8, 11.0 ± 1.4, 2.0, 6.0, 1.0",
        "Held out: C, one run, 10.0, -30.0, 45.0, 2.0, 1.0, 1.0",
    ]

    (tmp_path / "page.md").write_text(PAGE)
    run_benchmark("--table-only")
    assert (tmp_path / "page.md").read_text() == text and len(commands) == 10
    # Other settings have their own projects and their own markers.
    run_benchmark("a", "--set", "ckd.hard=false", "--seeds", 0)
    assert (tmp_path / "page.md").read_text() == text and commands[10:] == ["init a", "a0"]


@pytest.mark.slow
def test_benchmark_trains_a_real_project(run_benchmark, streets, tmp_path):
    shift = {"title": "Streets", "source": str(streets[1]), "target": str(streets[3])}
    (tmp_path / "shifts.yaml").write_text(json.dumps({"streets": shift}))
    settings = [*QUICK_SETTINGS, "data.scale.short=48", "rounds={}"]
    run_benchmark("--preset=cpu-paper", *(f"--set={setting}" for setting in settings), "--seeds", 1)
    result = json.loads((tmp_path / "work/results.jsonl").read_text())
    root = tmp_path / "work" / result["project"]
    assert read_yaml(root / "params.yaml")["train"]["seed"] == 1
    assert result["summary"]["final"] == read_yaml(root / "reports/summary.json")["final"]
    assert result["usage"]["cpu_minutes"] > 0 and 0.2 < result["usage"]["peak_gb"] < 8
