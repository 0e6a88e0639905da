"""A project created from an installed wheel and run by `dvc` subprocesses."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support.pipeline import (
    QUICK_SETTINGS,
    SMALL_DATASETS,
    build_set_arguments,
    parse_executed_stages,
    read_mlflow_runs,
    read_summary,
    read_weight_files,
    run_command,
)

CHECKOUT = Path(__file__).parents[2]
ROUND_2_STAGES = {
    "region_teacher@r2",
    "class_teacher@r2",
    "prototypes@r2-region",
    "prototypes@r2-class",
    "student@r2",
}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    run_command(
        CHECKOUT, sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory
    )
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def env(site_directory):
    environment = {**os.environ, "PYTHONPATH": str(site_directory)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # bytecode files must not invalidate stages
    return environment


@pytest.fixture(scope="module")
def project(tmp_path_factory, env):
    root = tmp_path_factory.mktemp("work") / "my project"
    init_command = [
        sys.executable,
        "-m",
        "ddb",
        "init",
        root,
        *build_set_arguments(*QUICK_SETTINGS, *SMALL_DATASETS),
    ]
    run_command(root.parent, *init_command, env=env)
    assert "mIoU on the targets" in run_command(root, "dvc", "repro", env=env)
    run_command(root, "git", "add", "--all")
    run_command(root, "git", "commit", "-m", "Run")
    return root


def test_repro_writes_models_and_summary(project):
    models = [
        f"{round_name}_{role}"
        for round_name in ("r1", "r2")
        for role in ("region", "class", "student")
    ]
    assert list(read_summary(project)) == ["source_only", "source_only_bn", *models, "final"]
    selection, weight_files = (
        json.loads((project / "outputs/choice.json").read_text()),
        read_weight_files(project),
    )
    assert (
        weight_files["final/model.safetensors"]
        == weight_files[f"{selection['model']}/model.safetensors"]
    )
    tracked_files = {
        name for name in run_command(project, "git", "ls-files").split() if "pipelines" not in name
    }
    assert tracked_files == {
        *(".dvc/.gitignore", ".dvc/config", ".dvcignore", ".gitignore", "class_order.yaml"),
        *("dvc.lock", "dvc.yaml", "params.yaml", "reports/per_class.csv", "reports/summary.json"),
        "reports/edge.json",
    }


def test_second_repro_runs_no_stage(project, env):
    assert parse_executed_stages(run_command(project, "dvc", "repro", env=env)) == set()
    assert "up to date" in run_command(project, "dvc", "status", env=env)


def test_each_stage_logs_run_with_lineage_params_metrics_and_artifacts(project):
    client, runs = read_mlflow_runs(project)
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    teacher = runs["r2_class (baseline)"]
    assert {
        "stage": "class",
        "round": "r2",
    }.items() <= teacher.data.tags.items()
    assert teacher.data.tags["input.r1_student"] == runs["r1_student (baseline)"].info.run_id
    assert teacher.data.params["bridges.class.mask"] == "classmix"
    assert teacher.data.metrics["miou"] == pytest.approx(
        read_summary(project)["r2_class"], abs=0.01
    )
    assert teacher.data.metrics.keys() >= {
        *("loss/source", "loss/bridge", "learning_rate", "throughput/steps_per_second"),
        *("pseudo_label/confidence", "pseudo_label_share/road", "iou/dusk/road"),
    }
    artifact_paths = " ".join(map(str, Path(unquote(teacher.info.artifact_uri[7:])).rglob("*.png")))
    assert all(name in artifact_paths for name in ("bridged", "dusk/predictions", "dusk/confusion"))
    curve = client.get_metric_history(runs["summary (baseline)"].info.run_id, "round_miou")
    expected = [read_summary(project)[name] for name in ("source_only", "r1_student", "r2_student")]
    assert {point.step: round(point.value, 2) for point in curve} == dict(enumerate(expected))
    assert (
        round(runs["summary (baseline)"].data.metrics["miou"], 2) == read_summary(project)["final"]
    )


def test_soft_variant_reuses_round_1_teachers_and_its_runs_outlive_temporary_workspace(
    project, env
):
    command = ["dvc", "exp", "run", "--temp", "-n", "soft", "-S", "ckd.hard=false"]
    executed_stages = parse_executed_stages(run_command(project, *command, env=env))
    # Those three run only if the variant changes which weights are final.
    assert executed_stages - {"register", "edge", "edge_scores"} == {
        "check",
        "student@r1",
        *ROUND_2_STAGES,
        "final",
        "report",
    }
    _, runs = read_mlflow_runs(project)
    student = runs["r1_student (soft)"]
    assert student.data.tags["input.r1_region"] == runs["r1_region (baseline)"].info.run_id
    assert student.info.run_name == "r1_student (soft: ckd.hard=false)"
    assert Path(unquote(student.info.artifact_uri[7:]), "dusk/predictions.png").is_file()
    assert runs["summary (soft)"].data.params["ckd.hard"] == "False"
    html = Path(unquote(runs["summary (soft)"].info.artifact_uri[7:]), "index.html").read_text()
    assert f"<h1>{project.name}</h1>" in html and "Variant soft: ckd.hard=false." in html


@pytest.mark.slow
def test_queued_experiments_share_tracking_store(project, env):
    for name, setting in (("one", "~rounds.r2"), ("bound", "oracle.enabled=true")):
        run_command(project, "dvc", "exp", "run", "--queue", "-n", name, "-S", setting, env=env)
    run_command(project, "dvc", "exp", "run", "--run-all", "-j", "2", env=env)
    assert {"summary (one)", "oracle (bound)", "summary (bound)"} <= read_mlflow_runs(project)[
        1
    ].keys()


@pytest.mark.slow
def test_editing_installed_module_reruns_only_dependent_stages(
    project, site_directory, env, tmp_path
):
    moved_root = shutil.copytree(project, tmp_path / "moved")

    def rerun_after_editing(module, *targets):
        path = site_directory / "ddb" / module
        original = path.read_text()
        path.write_text(original + "\nEDITED = True\n")
        try:
            return parse_executed_stages(run_command(moved_root, "dvc", "repro", *targets, env=env))
        finally:
            path.write_text(original)

    assert rerun_after_editing("cli/check.py") == {"check"}
    assert rerun_after_editing("methods/ckd.py") == {
        "check",
        "student@r1",
        "student@r2",
        "final",
        "register",
        "report",
        "edge",
    }
    assert all(
        str(moved_root) in run.info.artifact_uri for run in read_mlflow_runs(moved_root)[1].values()
    )
