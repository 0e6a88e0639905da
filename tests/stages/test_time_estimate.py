"""The time left for the whole pipeline."""

from itertools import count
from pathlib import Path

import pytest

from ddb.config.schema import validate_project_config
from ddb.core import console
from ddb.core.model_names import flatten_model_name
from ddb.core.params_file import StageConfig, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.models.config import ModelConfig
from ddb.project.template import load_preset
from ddb.stages.time_estimate import PipelineTimeEstimator, find_stale_outputs
from ddb.stages.work_plan import WorkPlan, compute_network_cost
from tests.support.faults import read_local_metric_histories, remove_output, run_stage
from tests.support.pipeline import edit_params

MODELS = ["source_only", "diga/warm_up", "diga/self_training", "r1/region", "r1/class"]
MODELS += ["r1/student", "oracle"]


def build_estimator(stage_name):
    paths = ProjectPaths.from_environment()
    return PipelineTimeEstimator(StageConfig(read_yaml(paths.params)), paths, stage_name)


def test_log_line_has_the_time_left_without_the_first_item(monkeypatch, capsys):
    """The first item takes 1000 s and each other 40 s, and 100 items' worth of work follows."""
    times = (0 if index < 0 else 1000 + 40 * index for index in count(-1))
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda: next(times)}))
    with console.show_pipeline_estimate({"train": 100}.get):
        for title in ("train", "other"):
            list(console.track_progress(range(3), title, 5))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "train: 2/5, 0:02:00 left; pipeline: about 1 h 9 min left"
    assert lines[-1] == "other: 3/5, 0:01:20 left"


def test_encoder_cost_is_the_published_one():
    """ResNet-18 takes 1.81 billion multiply-adds for 224x224 pixels."""
    cost = compute_network_cost(ModelConfig(architecture="fpn", encoder="tu-resnet18"), (224, 224))
    assert cost.encoder_flops * 224**2 == pytest.approx(2 * 1.81e9, rel=0.01)


def test_hrda_costs_a_context_crop_and_a_detail_crop_of_a_quarter_of_the_area_each():
    daformer, hrda = (
        compute_network_cost(ModelConfig(architecture=name, encoder="mit_b0"), size)
        for name, size in (("daformer", (128, 128)), ("hrda", (256, 256)))
    )
    assert 0.5 <= hrda.total_flops / daformer.total_flops < 0.6


def test_cached_features_cost_an_encoding_once_and_only_the_decoder_in_a_step():
    values = load_preset("cpu") | {"sources": {"a": {"path": "a"}}, "targets": {"b": {"path": "b"}}}
    values["model"] |= {"encoder": "tu-test_vit", "options": {"window": 336, "blocks": [6]}}
    plan = WorkPlan(validate_project_config(values, "the test"), val_pixel_count=1000)
    tasks = {task.title: task for task in plan.list_tasks()}
    assert tasks["encode source"].item_flops == plan.cost.encoder_flops * 336**2
    pixel_count = values["train"]["batch_size"] * (14 * values["features"]["patches"]) ** 2
    assert tasks["source_only"].item_flops == pytest.approx(
        3 * pixel_count * plan.cost.decoder_flops
    )
    assert tasks["source_only"].scoring_flops > tasks["r1/student"].scoring_flops > 0


def test_selection_costs_a_pass_of_each_candidate_and_the_report_one_of_four_models():
    config = validate_project_config(load_preset("demo"), "the test")
    plan = WorkPlan(config, val_pixel_count=10, selection_pixel_count=1000)
    assert plan.count_final_flops() == (8 * 1000 + 4 * 10) * plan.cost.total_flops


def test_planned_step_counts_are_those_that_the_stages_ran(trained, root):
    tasks = build_estimator("teacher").tasks
    assert len(tasks) == 8
    for task in tasks:
        history = read_local_metric_histories(trained, flatten_model_name(task.output))
        assert task.item_count == history["learning_rate"][-1][0]


@pytest.mark.parametrize(
    ("apply_change", "expected"),
    [
        (lambda: None, set()),
        (lambda: edit_params(Path(), "runtime.workers=1"), set()),
        (lambda: edit_params(Path(), "bridges.class.mask=cowmix"), {"r1/class"}),
        (lambda: remove_output("diga/warm_up"), {"diga/warm_up", "diga/self_training"}),
        (lambda: Path("outputs/code/source_only.txt").write_text("edited"), {"source_only"}),
        (lambda: Path("dvc.lock").unlink(), set(MODELS) - {"r1/region"}),
    ],
)
def test_only_stale_stages_and_those_after_them_are_counted(root, apply_change, expected):
    apply_change()
    stale = find_stale_outputs(MODELS, "r1/region", ProjectPaths.from_environment())
    assert stale == expected | {"r1/student", "oracle"}  # The oracle has never been enabled.


def test_running_stage_shows_the_estimate(root, monkeypatch, capsys):
    """After a teacher, the student remains: 8 passes in a step, against the teacher's 7."""
    estimator = build_estimator("teacher")
    # The teacher's prototypes take 4 images, and 2 are scored for it, the student and 4 reported.
    inference_pixels = (4 + 2 * 6) * 48 * 96
    assert estimator("r1/region") == pytest.approx(12 * 8 / 7 + inference_pixels / (7 * 2 * 64**2))
    assert estimator("score on dusk") is None
    monkeypatch.setattr(console, "LOG_INTERVAL_SECONDS", 0)
    edit_params(root, "train.steps=2")
    run_stage("source_only")
    assert "source_only: 2/2, 0:00:00 left; pipeline: about" in capsys.readouterr().out
