import json
import sys
from concurrent.futures import Executor, Future
from contextlib import chdir

import pytest
from dvc.cli import main as dvc_main

from ddb.core.errors import UserError
from ddb.project.template import TEMPLATE_DIRECTORY
from ddb.studies.plan import plan_runs
from ddb.studies.results import format_mean_and_std
from ddb.studies.runner import StudyRunner
from ddb.studies.study import discover_studies, read_study
from tests.support.pipeline import build_set_arguments, edit_params, patch_stage_runner, run_command

STUDIES = discover_studies(TEMPLATE_DIRECTORY)
CUSTOM_STUDY = """
title: Mine
by_class: true
rows:
  <b>[/x] plain: {model: r1/region, paper: 12.5}
  Both: {model: [r1/region, r1/class]}
  Cow: {model: r1/region, set: bridges.region.mask=cowmix}
"""


@pytest.fixture
def root(project, streets, monkeypatch):
    project_root = project(*streets, *build_set_arguments("train.steps=2"))
    (project_root / "studies").mkdir()
    (project_root / "studies/mine.yaml").write_text(CUSTOM_STUDY)
    monkeypatch.chdir(project_root)
    return project_root


@pytest.fixture
def executed_stages(monkeypatch):
    """Run DVC and the stages in process. Yields the names of the executed stages."""

    def run_dvc(self, arguments, log_name):
        if dvc_main(arguments):
            raise UserError("DVC failed")

    class InlineExecutor(Executor):  # stages set signal handlers: main thread only
        def submit(self, function, *arguments):
            (future := Future()).set_result(function(*arguments))
            return future

    monkeypatch.setattr(StudyRunner, "_run_dvc", run_dvc)
    monkeypatch.setattr("ddb.studies.runner.ThreadPoolExecutor", lambda jobs: InlineExecutor())
    with patch_stage_runner() as stages:
        yield stages


def read_results(root, name="mine"):
    lines = (root / f"reports/studies/{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_std_is_sample_standard_deviation():
    assert [format_mean_and_std(values) for values in ([1, 2, 6], [4, None], [])] == [
        "3.0 ± 2.6",
        "4.0",
        None,
    ]


def test_study_shares_stages_and_restart_skips_completed_rows(
    ddb, root, executed_stages, monkeypatch
):
    original_params = (root / "params.yaml").read_bytes()
    succeeded, output = ddb("study", "mine", "--seeds", 1)
    assert succeeded and "<b>[/x] plain" in output and "12.5" in output and "road" in output
    assert (
        executed_stages.count("prepare_source@day")
        == executed_stages.count("class_teacher@r1")
        == 1
    )
    assert executed_stages.count("region_teacher@r1") == 2 and "student@r1" not in executed_stages
    assert len({row["miou"] for row in read_results(root)}) == 3
    assert (root / "params.yaml").read_bytes() == original_params

    # Simulate a kill before the last row was recorded: nothing is retrained.
    path = root / "reports/studies/mine.jsonl"
    complete_results = read_results(root)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    executed_stages.clear()
    assert "2 of 3 runs are in" in ddb("study", "mine", "--seeds", 1)[1]
    assert not any("teacher" in stage for stage in executed_stages)
    assert [row["miou"] for row in read_results(root)] == [row["miou"] for row in complete_results]

    succeeded, output = ddb("study", "mine", "--seeds", 2)
    seed_scores = [row["miou"] for row in read_results(root) if row["row"] == "Cow"]
    assert (
        "3 of 6 runs" in output
        and format_mean_and_std(seed_scores) in output
        and seed_scores[0] != seed_scores[1]
    )

    edit_params(root, "runtime.workers=1")
    assert "6 of 6 runs" in ddb("study", "mine", "--seeds", 2)[1]

    monkeypatch.setattr(StudyRunner, "_run_seed", lambda *_: sys.exit(1))
    assert "0 of 3 runs" in ddb("study", "mine", "--seeds", 1, "--set", "train.head_lr=0.5")[1]
    next((root.parent / "dusk/val/images").iterdir()).unlink()
    assert "0 of 3 runs" in ddb("study", "mine", "--seeds", 1)[1]


def test_run_is_retried_after_dvc_lock_failure(ddb, root, executed_stages, monkeypatch):
    original, locked = StudyRunner._run_dvc, [True]

    def run_dvc(self, arguments, log_name):
        if "exp" in arguments and locked and locked.pop():
            raise UserError("DVC failed; it ends: ERROR: Unable to acquire lock.")
        original(self, arguments, log_name)

    monkeypatch.setattr(StudyRunner, "_run_dvc", run_dvc)
    (root / "studies/mine.yaml").write_text("rows: {a: {model: source_only}}")
    assert ddb("study", "mine", "--seeds", 1)[0] and not locked and len(read_results(root)) == 1


def test_run_is_not_recorded_if_params_changed_during_study(
    ddb, root, executed_stages, monkeypatch
):
    original = StudyRunner.run_shared_stages
    monkeypatch.setattr(
        StudyRunner,
        "run_shared_stages",
        lambda self: (original(self), edit_params(root, "train.steps=1"))[0],
    )
    succeeded, output = ddb("study", "mine", "--seeds", 1)
    assert not succeeded and "has changed since the study began" in output
    assert not (root / "reports/studies").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "rows: {a: {model: r1/student, set: ckd.hrad=false}}",
            "row 'a': DVC cannot apply the settings (Could not override 'ckd.hrad",
        ),
        ("rows: {a: {model: r1/student, set: 'ckd.hard=true,false'}}", "DVC cannot apply"),
        ("rows: {a: {model: r1/student, set: ckd.hard=perhaps}}", "ckd.hard = 'perhaps'"),
        ("rows: {a: {model: r7/student}}", "allowed models: source_only"),
        ("rows: {a: {model: 'r1/student; ls'}}", "is no model"),
        ("rows: {a: {model: source_only, set: 'ckd.hard=???'}}", "DVC cannot apply"),
        ("rows: {a: {model: source_only, set: train.seed=4}}", "leave that to --seeds"),
        ("rows: {a: {model: source_only, set: sampling.crop=100}}", "use 128"),
        ("rows: {a: {model: source_only, set: 'rounds={}'}}", "does nothing"),
        ("rows: {a: {model: source_only, set: targets.dusk.path=/x}}", "does not name"),
        ("rows: {a: {model: r1/class}, b: {model: r1/class, set: ckd.hard=true}}", "same run"),
        ("rows: {a: {modle: x}}", "did you mean model?"),
        ("rows:\n  a: {model: source_only}\n  a: {model: r1/class}", "duplicate key"),
    ],
)
def test_invalid_study_is_rejected_before_any_stage_runs(ddb, root, text, message):
    (root / "bad.yaml").write_text(text)
    succeeded, output = ddb("study", "bad.yaml")
    assert not succeeded and message in output and "bad.yaml" in output
    assert not (root / "outputs").exists()


def test_studies_are_listed_and_each_row_is_distinct_run(ddb, root):
    assert all(f"{name} " in ddb("study")[1] for name in ("ddb-1a", "ddb-12", "diga-e", "mine"))
    assert "one of: ddb-1a, ddb-1b" in ddb("study", "ddb-99")[1]
    edit_params(root, "diga.shared.style=none", "bridges.region.mask=none", "ckd.hard=false")
    for path in STUDIES.values():
        with chdir(root):
            runs = plan_runs(read_study(path), 1, [], path)
        assert len({run.compute_key("") for run in runs}) == len(runs) > 2


@pytest.mark.slow
def test_every_study_runs(ddb, root, executed_stages):
    for name, path in STUDIES.items():
        succeeded, output = ddb("study", name, "--seeds", 1)
        assert succeeded, output
        rows = {row["row"]: row["miou"] for row in read_results(root, name)}
        assert rows.keys() == read_study(path).rows.keys()
        assert all(0 <= miou <= 100 for miou in rows.values())


@pytest.mark.slow
def test_seeds_run_concurrently_in_subprocesses(root):
    output = run_command(
        root, sys.executable, "-m", "ddb", "study", "mine", "--seeds=2", "--jobs=2"
    )
    assert len(read_results(root)) == 6 and "±" in output
    assert "mine-cow-seed1" in run_command(root, "dvc", "exp", "list")
