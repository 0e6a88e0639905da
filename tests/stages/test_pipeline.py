"""End-to-end pipelines on small datasets. DVC schedules the stages, which run in process."""

import builtins
import csv
import io
import json
import os
import pkgutil
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors import torch as safetensors
from safetensors.torch import load_file, save_file

from ddb.core.params_file import StageConfig, read_yaml
from ddb.data.pseudo_label_store import read_pseudo_labels
from ddb.project import fingerprint
from ddb.project.template import list_preset_names, load_preset
from tests.support import sample_datasets
from tests.support.pipeline import (
    ALL_STAGES,
    FROZEN_SETTINGS,
    QUICK_SETTINGS,
    SMALL_DATASETS,
    TINY,
    build_set_arguments,
    edit_params,
    read_mlflow_runs,
    read_summary,
    read_weight_files,
    run_pipeline_in_process,
)

MAIN_PRESETS = ("cpu-cnn", "gpu", "cpu-diga", "gta5-cityscapes", "hrda-synthia-cityscapes")
REAL_DATA_DIRECTORY = Path(__file__).parents[3] / "shared/data"


@contextmanager
def record_called_modules(modules):
    """Of every thread. Each function reports only its first call, so tracing costs little."""
    monitoring, tool = sys.monitoring, sys.monitoring.PROFILER_ID

    def record_call(*_):
        modules.add(sys._getframe(1).f_globals.get("__name__") or "")
        return monitoring.DISABLE

    monitoring.use_tool_id(tool, "trace_stage")
    monitoring.register_callback(tool, monitoring.events.PY_START, record_call)
    monitoring.set_events(tool, monitoring.events.PY_START)
    monitoring.restart_events()
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)


@pytest.fixture
def trace_stage(monkeypatch):
    """Traces the modules called, the params keys read and the files opened by each stage."""
    opened_paths = []

    def record_path(original_open):
        def open_path(file, *arguments, **options):
            opened_paths.append(file)
            return original_open(file, *arguments, **options)

        return open_path

    # Not an audit hook, which could not be removed and would slow down every later test.
    for module, name in (
        (builtins, "open"),
        (io, "open"),
        (os, "open"),
        (safetensors, "safe_open"),
    ):
        monkeypatch.setattr(module, name, record_path(getattr(module, name)))

    def trace_stage(stage, run):
        called_modules, read_keys, original_read = set(), set(), StageConfig.read
        opened_paths.clear()

        def record_read(self, key, schema):
            read_keys.add(key)
            return original_read(self, key, schema)

        def resolve_traced_entry_point(name):
            def call_entry_point(*arguments):
                with record_called_modules(called_modules):
                    pkgutil.resolve_name(name)(*arguments)

            return call_entry_point

        with (
            patch.object(StageConfig, "read", record_read),
            patch("ddb.stages.entry.pkgutil", resolve_name=resolve_traced_entry_point),
        ):
            run()
        if stage.name == "check" or (stage.name.startswith("encode_") and not read_keys):
            return
        script = stage.cmd.split()[2].removeprefix("pipelines.")
        inputs = {Path(path).resolve() for path in opened_paths if isinstance(path, str | Path)}
        assert f"outputs/code/{script}.txt" in [dep.def_path for dep in stage.deps]
        declared_modules = Path(f"outputs/code/{script}.txt").read_text().split()[1::2]
        used_modules = {module for module in called_modules if module.startswith("ddb.")}
        assert used_modules or not read_keys
        assert {
            name for name in used_modules if not name.startswith(fingerprint.PRESENTATION_MODULES)
        } <= set(declared_modules)
        if stage.name.endswith("teacher@r3"):  # it reads large.model instead
            read_keys.add("model")
        assert read_keys - {"runtime"} == {key for dep in stage.params for key in dep.params}

        # The catalog is the dependency for data/prepared; records are read only to link runs.
        declared_paths = [entry.fs_path for entry in (*stage.deps, *stage.outs)]
        declared_paths += [
            "outputs/records",
            *["data/prepared"] * any("catalog.json" in path for path in declared_paths),
        ]
        if script in ("source_only", "encode_source"):  # only to evaluate, or for its sources
            declared_paths.append("data/catalog.json")
        if script in ("final", "register", "report"):  # through their records
            declared_paths.append("outputs")
        if script == "score":  # beside its weights
            declared_paths.append("outputs/r2/class/model.json")
        if script == "student":
            assert (
                Path(f"outputs/{stage.name[-2:]}/class_prototypes.safetensors").resolve() in inputs
            )
        for path in filter(Path.is_file, inputs):
            if any(
                path.is_relative_to(Path(directory).resolve()) for directory in ("data", "outputs")
            ):
                assert any(
                    path.is_relative_to(Path(entry).resolve()) for entry in declared_paths
                ), path

    return trace_stage


def test_every_stage_declares_the_code_and_params_that_it_uses(project, trace_stage, tmp_path):
    (tmp_path / "w.pth").touch()
    root = project(
        *build_set_arguments(
            *SMALL_DATASETS,
            *ALL_STAGES,
            "self_training.enabled=true",
            "train.steps=1",
            "scores.both=[r1/region,r2/class]",
        ),
        *build_set_arguments(
            f"weights.model={tmp_path}/w.pth", f"large.model={TINY}", "rounds.r3=large"
        ),
    )
    executed_stages = run_pipeline_in_process(root, around=trace_stage)
    assert {name.partition("@")[0] for name in executed_stages} == read_yaml(root / "dvc.yaml")[
        "stages"
    ].keys()


def test_stages_on_cached_features_declare_what_they_use(ddb, streets, trace_stage, tmp_path):
    assert ddb("init", "p", "--preset=cpu", *streets, *build_set_arguments(*FROZEN_SETTINGS))[0]
    stages = run_pipeline_in_process(tmp_path / "p", "student@r1", around=trace_stage)
    assert {"encode_source", "encode_target"} <= set(stages)


def test_target_labels_affect_only_oracle_weights(project, streets, tmp_path):
    root = project(*streets, *build_set_arguments(*ALL_STAGES))
    run_pipeline_in_process(root)
    original_weights, scores = read_weight_files(root), read_summary(root)
    rng = np.random.default_rng(0)
    for path in (tmp_path / "dusk").glob("*/masks/*.png"):
        Image.fromarray(rng.integers(8, size=(96, 192), dtype=np.uint8)).save(path)
    relabeled_root = project(*streets, *build_set_arguments(*ALL_STAGES), name="again é")
    run_pipeline_in_process(relabeled_root)
    relabeled_weights = read_weight_files(relabeled_root)
    assert len(original_weights) == 22 and read_summary(relabeled_root)["final"] != scores["final"]
    assert {
        name for name in original_weights if original_weights[name] != relabeled_weights[name]
    } == {"oracle/model.safetensors"}
    # Changed target labels therefore rerun only evaluation and the oracle.
    assert set(run_pipeline_in_process(root)) == {
        "prepare_target@dusk",
        "catalog",
        "oracle",
        "final",
        "register",
        "report",
        "edge_scores",
    }
    assert read_summary(root) == read_summary(relabeled_root)


def test_new_target_image_does_not_retrain_source_only(project, streets, tmp_path):
    root = project(*streets)
    run_pipeline_in_process(root, "source_only")
    shutil.copy(
        next((tmp_path / "day/train/images").iterdir()), tmp_path / "dusk/train/images/new.png"
    )
    assert set(run_pipeline_in_process(root, "source_only")) == {"prepare_target@dusk", "catalog"}
    edit_params(root, "+targets.dusk.scale={short: 40}")  # which the model stores
    assert "source_only" in run_pipeline_in_process(root, "source_only")


def test_later_teachers_are_initialized_from_student_and_students_from_scratch(project, streets):
    arguments = build_set_arguments(
        "train.steps=1", "train.warmup_share=0", "dpdb.later_lr_scale=0.001"
    )
    root = project(*streets, *arguments)
    run_pipeline_in_process(root, "student@r2")

    def compute_weight_distance(model):
        first, second = (
            load_file(root / f"outputs/{name}/model.safetensors") for name in (model, "r1/student")
        )
        return (first["classifier.weight"] - second["classifier.weight"]).abs().max().item()

    # The magnitude of AdamW's first update equals the learning rate.
    assert compute_weight_distance("r2/region") == pytest.approx(0.001 * 2e-3, rel=0.1)
    assert compute_weight_distance("r2/class") == pytest.approx(0.001 * 2e-3, rel=0.1)
    assert compute_weight_distance("r2/student") > 0.05


def test_student_can_be_initialized_from_teacher_with_stored_hard_or_soft_labels(project, streets):
    settings = ["ckd.start=class", "ckd.lr_scale=0.001", "ckd.length=0.3", "~rounds.r2"]
    root = project(
        *streets,
        *build_set_arguments(*settings, "ckd.label_once.enabled=true", "train.warmup_share=0"),
    )
    for hard in ("true", "false"):
        edit_params(root, f"ckd.hard={hard}")
        run_pipeline_in_process(root, "student@r1")
        student, teacher = (
            load_file(root / f"outputs/r1/{name}/model.safetensors")["classifier.weight"]
            for name in ("student", "class")
        )
        assert (student - teacher).abs().max().item() == pytest.approx(0.001 * 2e-3, rel=0.1)
        latest_labels = max((root / ".resume").glob("checkpoints/*/labels"), key=os.path.getmtime)
        assert read_pseudo_labels(latest_labels)[0].shape[2] == (1 if hard == "true" else 9)


def test_large_target_is_subsampled_and_unused_prototypes_are_not_computed(project, streets):
    settings = ["ckd.label_once.enabled=true", "ckd.adaptive=false", "train.steps=4", "~rounds.r2"]
    root = project(*streets, *build_set_arguments(*settings))
    with patch("ddb.stages.student.MIN_IMAGE_COUNT", 1):
        run_pipeline_in_process(root, "student@r1")
    assert len(read_pseudo_labels(next((root / ".resume").glob("checkpoints/*/labels")))) == 2
    assert not load_file(root / "outputs/r1/class_prototypes.safetensors")
    edit_params(root, "ckd.adaptive=true")
    executed_stages = run_pipeline_in_process(root, "student@r1")
    assert set(executed_stages) == {
        "check",
        "prototypes@r1-region",
        "prototypes@r1-class",
        "student@r1",
    }
    assert load_file(root / "outputs/r1/class_prototypes.safetensors")


def test_freeze_statistics_preserves_pretrained_batch_norm_statistics(project, streets, tmp_path):
    save_file(
        timm.create_model("test_resnet").state_dict(), weights_path := tmp_path / "w.safetensors"
    )
    settings = (
        "model.pretrained=true",
        f"weights.model={weights_path}",
        "train.freeze_statistics=true",
    )
    root = project(*streets, *build_set_arguments(*settings))
    run_pipeline_in_process(root, "source_only")
    state = load_file(root / "outputs/source_only/model.safetensors")
    assert {int(count) for key, count in state.items() if key.endswith("num_batches_tracked")} == {
        0
    }


def test_pipeline_completes_with_unlabeled_target(project, streets, tmp_path):
    root = project(
        "--source", "day", "--target", "dusk/train/images", *build_set_arguments("~rounds.r2")
    )
    run_pipeline_in_process(root)
    html = (root / "reports/index.html").read_text()
    assert read_summary(root) == {} and (root / "outputs/final/model.safetensors").is_file()
    assert "there is no mIoU" in html and "data:image/png" in html


def test_multiple_sources_and_targets_with_special_characters_in_class_names(
    project, streets, tmp_path
):
    shutil.copytree(tmp_path / "day", tmp_path / "other")
    names = ["Sky", "<b>a,b (c)</b>", "=1+1", "$\\x$", "[/b]", "a/..", "नमस्ते", "a,.."]
    with (tmp_path / "other/classes.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("value", "name"), *enumerate(names)])
    arguments = [
        "--source",
        "other",
        "--target",
        "other",
        *build_set_arguments("classes.rename={'[/b]': road}", "~rounds.r2"),
    ]
    root = project(*streets, *arguments)
    run_pipeline_in_process(root)
    scores = read_summary(root)
    mean_miou = (scores["final_on_dusk"] + scores["final_on_other"]) / 2
    assert scores["final"] == pytest.approx(mean_miou, abs=0.011)
    assert "&lt;b&gt;a,b (c)" in (root / "reports/index.html").read_text()
    assert "\n'=1+1 (other)," in (root / "reports/per_class.csv").read_text()
    metrics = read_mlflow_runs(root)[1]["r1_student (baseline)"].data.metrics
    assert sum(key.startswith("pseudo_label_share/") for key in metrics) == 14


@pytest.mark.slow
def test_adding_or_removing_rounds_and_moving_data_retrains_no_existing_model(
    project, streets, tmp_path
):
    root = project(*streets, *build_set_arguments("~rounds.r2"))
    run_pipeline_in_process(root)

    def rerun_after_replacing(old, new):
        params_path = root / "params.yaml"
        params_path.write_text(params_path.read_text().replace(old, new))
        return set(run_pipeline_in_process(root)) - {
            "check",
            "final",
            "register",
            "report",
            "edge",
            "edge_scores",
        }

    round_1_line, round_2_line = "  r1: pretrained\n", "  r2: r1/student\n"
    assert all(
        "r2" in stage for stage in rerun_after_replacing(round_1_line, round_1_line + round_2_line)
    )
    assert read_summary(root)["final"] == read_summary(root)["r2_student"]
    assert rerun_after_replacing(round_2_line, "") == set() and "r2_student" not in read_summary(
        root
    )
    (tmp_path / "day").rename(tmp_path / "elsewhere")
    assert rerun_after_replacing(f"{tmp_path}/day", f"{tmp_path}/elsewhere") == {
        "prepare_source@day",
        "catalog",
    }
    assert rerun_after_replacing("workers: 4", "workers: 1") == set()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("classes.rename={skye: sky}", r"classes.rename names \['skye'\], which no dataset has"),
        ("oracle.enabled=true", "no target has train masks"),
    ],
)
def test_dataset_dependent_config_errors_are_raised_before_training(
    project, streets, tmp_path, setting, message
):
    shutil.rmtree(tmp_path / "dusk/train/masks")
    root = project(*streets, *build_set_arguments(setting))
    with pytest.raises(SystemExit, match=message):
        run_pipeline_in_process(root)
    assert not (root / "outputs/source_only").exists()


def run_preset(ddb, root, name, settings):
    values = load_preset(name)
    datasets = []
    for role, entries in (("source", values["sources"]), ("target", values["targets"])):
        for key in entries or [role]:
            sample_datasets.SAMPLE_DATASETS[key if entries else "folder"][0](root / key)
            datasets += [f"--{role}", key]
            settings = [*settings, f"{role}s.{key}.scale={{short: 32}}"]
            settings += [f"targets.{key}.val_scale={{short: 32}}"] * (role == "target")
    succeeded, output = ddb(
        "init", "p", "--preset", name, *datasets, *build_set_arguments(*settings)
    )
    assert succeeded, output
    run_pipeline_in_process(root / "p")
    scores = read_summary(root / "p")
    last_model = f"{max(values['rounds'])}_student" if values["rounds"] else "diga"
    last_model = "self_training" if values["self_training"]["enabled"] else last_model
    selected_model = json.loads((root / "p/outputs/choice.json").read_text())["model"].replace(
        "/", "_"
    )
    assert (
        0
        <= scores[last_model if values["final"]["choose"] == "last" else selected_model]
        == scores["final"]
    )
    assert ("final_13_classes" in scores) == ("synthia" in name)
    assert ("final_on_mapillary" in scores) == ("mapillary" in name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in MAIN_PRESETS else pytest.mark.slow)
        for name in list_preset_names()
        if name != "demo"
    ],
)
def test_preset_runs_all_its_stages(ddb, tmp_path, name):
    settings = FROZEN_SETTINGS if name == "cpu" else QUICK_SETTINGS
    architecture = load_preset(name)["model"]["architecture"]
    if architecture in ("ocr", "daformer", "hrda"):
        network = [f"model.architecture={architecture}", "model.options={decoder_channels: 8}"]
        settings = [*settings, *network, "sampling.crop=128"]
    run_preset(ddb, tmp_path, name, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pretrained"),
    [("cpu-cnn", "true"), ("gta5-cityscapes", "false"), ("diga-gta5-cityscapes", "false")],
)
def test_preset_runs_with_its_own_network(ddb, tmp_path, name, pretrained):
    run_preset(ddb, tmp_path, name, [*QUICK_SETTINGS[1:], f"model.pretrained={pretrained}"])


@pytest.mark.slow
@pytest.mark.skipif(not REAL_DATA_DIRECTORY.is_dir(), reason="needs the real datasets")
@pytest.mark.parametrize("kitti_role", ["--source", "--target"])
def test_pipeline_runs_on_multiple_real_datasets(project, kitti_role):
    datasets = [
        "--source",
        REAL_DATA_DIRECTORY / "camvid_day",
        "--target",
        REAL_DATA_DIRECTORY / "camvid_dusk",
    ]
    schedule = ["train.steps=120", "train.encoder_lr=0.003"]
    arguments = build_set_arguments("data.scale.short=48", "~rounds.r2", *schedule)
    root = project(*datasets, kitti_role, REAL_DATA_DIRECTORY / "kitti", *arguments)
    run_pipeline_in_process(root)
    # On 11 classes a constant prediction scores at most 100 / 11, if its class covers every pixel.
    assert min(read_summary(root)[model] for model in ("source_only", "final")) > 100 / 11
    assert ("final_on_kitti" in read_summary(root)) == (kitti_role == "--target")


@pytest.mark.slow
def test_demo_final_model_outperforms_source_only(ddb, tmp_path):
    assert ddb("init", "p", *build_set_arguments("train.seed=1"))[0]
    run_pipeline_in_process(tmp_path / "p")
    scores = read_summary(tmp_path / "p")
    assert scores["final"] > scores["source_only"] + 5
