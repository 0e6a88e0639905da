"""Unsupervised model selection, large teachers and active learning."""

import json
import shutil
from contextlib import chdir

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from ddb.config.registry import list_candidates
from ddb.core.params_file import StageConfig, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.core.stage_configs import FinalConfig
from ddb.evaluation.active_learning import compute_class_disagreement, select_images_to_label
from ddb.models.serialization import load_model, read_model_metadata, save_model
from ddb.stages.report import write_report
from ddb.stages.select_model import select_final_model
from tests.support.pipeline import (
    build_set_arguments,
    edit_params,
    read_mlflow_runs,
    read_summary,
    read_weight_files,
    run_pipeline_in_process,
)

LIGHT_MODEL = (
    "{architecture: light, encoder: tu-test_vit, pretrained: false, test_zooms: [1], "
    "options: {window: 64, patch_size: 16, decoder_channels: 8}}"
)
INFOMAX_ARGUMENTS = build_set_arguments("~rounds.r2", "final.choose=infomax")


def read_selection(root):
    return json.loads((root / "outputs/choice.json").read_text())


def test_candidates_depend_on_rounds_and_enabled_stages():
    baselines, rounds = ["source_only", "source_only_bn"], {"r2": "r1/student", "r1": "large"}
    round_2_models = ["r2/region", "r2/class", "r2/student"]
    enabled = {"source_only_bn", "oracle"}
    assert list_candidates(rounds, enabled.__contains__) == [
        *baselines,
        "r1/student",
        *round_2_models,
    ]
    assert list_candidates(rounds, lambda _: False)[-1] == "r2/student"
    assert list_candidates({}, "diga/warm_up".__eq__) == ["source_only", "diga/warm_up"]
    assert FinalConfig().compares_candidates(is_generalization=False)
    assert not FinalConfig().compares_candidates(is_generalization=True)
    assert not FinalConfig(choose="last").compares_candidates(is_generalization=False)


def test_source_only_is_selected_and_reported_when_adaptation_collapses(project, streets):
    root = project(*streets, *INFOMAX_ARGUMENTS)
    run_pipeline_in_process(root)
    selection, weight_files = read_selection(root), read_weight_files(root)
    assert len(selection["information"]) == 5
    assert selection["information"][selection["model"]] == max(selection["information"].values())
    assert (
        weight_files["final/model.safetensors"]
        == weight_files[f"{selection['model']}/model.safetensors"]
    )
    assert read_summary(root)["final"] == read_summary(root)[selection["model"].replace("/", "_")]
    assert "infomax/r1_student" in read_mlflow_runs(root)[1]["summary (baseline)"].data.metrics

    for name in list(selection["information"])[1:]:
        collapsed = load_model(root / "outputs" / name)
        collapsed.network.classifier.bias.data[0] += 100
        save_model(collapsed, root / "outputs" / name)
    for name in ("outputs/final", "reports"):
        shutil.rmtree(root / name)
    (root / "outputs/choice.json").unlink()
    for run_stage in (select_final_model, write_report):  # outside the project's directory
        run_stage(StageConfig(read_yaml(root / "params.yaml")), ProjectPaths(root, root))
    html = (root / "reports/index.html").read_text()
    assert read_selection(root)["model"] == "source_only" and "seems not to have helped" in html
    names = read_model_metadata(root / "outputs/final").classes.names
    assert (
        collapsed_classes := read_selection(root)["faded"]["r1/student"]
    ) and 0 not in collapsed_classes
    assert ", ".join(names[index] for index in collapsed_classes) in html
    summary_run = read_mlflow_runs(root)[1]["summary (baseline)"].data
    assert round(summary_run.metrics["miou"], 2) == read_summary(root)["source_only"]
    assert (summary_run.tags["final_model"], summary_run.metrics["gain"]) == ("source_only", 0)


def test_batch_norm_adaptation_changes_only_running_statistics(project, streets):
    root = project(
        *streets, *INFOMAX_ARGUMENTS, *build_set_arguments("dpdb.target_statistics=true")
    )
    run_pipeline_in_process(root, "source_only_bn", "class_teacher@r1")
    source_state, adapted_state, teacher = (
        load_file(root / f"outputs/{name}/model.safetensors")
        for name in ("source_only", "source_only_bn", "r1/class")
    )
    for key, values in source_state.items():
        assert torch.equal(values, adapted_state[key]) != ("running" in key or "num_batches" in key)
    for state in (adapted_state, teacher):
        assert {int(count) for key, count in state.items() if "num_batches" in key} == {64}


def test_large_teachers_are_distilled_into_small_student_and_never_selected(
    project, streets, tmp_path
):
    save_file(
        timm.create_model("test_vit").state_dict(), weights_path := tmp_path / "w.safetensors"
    )
    large_settings = [
        f"large.model={LIGHT_MODEL}",
        "large.model.pretrained=true",
        f"weights.large={weights_path}",
    ]
    learning_rate_settings = ["large.rates.head_lr=0.007", "train.steps=1", "train.warmup_share=0"]
    method_settings = ["dpdb.feature_distance=0.1", "ckd.label_once.enabled=true"]
    root = project(
        *streets,
        *INFOMAX_ARGUMENTS,
        *build_set_arguments(
            "rounds.r1=large", *large_settings, *learning_rate_settings, *method_settings
        ),
    )
    run_pipeline_in_process(root, "final")
    model_configs = [
        read_model_metadata(root / f"outputs/r1/{role}").model for role in ("class", "student")
    ]
    assert [model.architecture for model in model_configs] == ["light", "fpn"]
    assert list(read_selection(root)["information"]) == [
        "source_only",
        "source_only_bn",
        "r1/student",
    ]
    run = read_mlflow_runs(root)[1]["r1_class (baseline)"]
    assert run.data.metrics["loss/source_features"] == pytest.approx(0, abs=1e-3)
    assert run.data.metrics["learning_rate"] == 7e-5
    edit_params(root, "large.rates.head_lr=0.001")
    executed_stages = run_pipeline_in_process(root, "student@r1", "source_only")
    assert "class_teacher@r1" in executed_stages and "source_only" not in executed_stages


def test_student_cannot_be_initialized_from_large_teacher(ddb, streets):
    succeeded, output = ddb("init", "p", *streets, *build_set_arguments("rounds.r1=large"))
    assert not succeeded and "cannot start from a large teacher" in output


def test_masking_without_self_training_is_rejected(ddb, streets):
    masking_arguments = build_set_arguments(
        "dpdb.masking.weight=1", "bridges.region.self_training=false"
    )
    succeeded, output = ddb(
        "init",
        "p",
        "--preset=cpu-cnn",
        *streets,
        *masking_arguments,
        *build_set_arguments("bridges.class.self_training=false"),
    )
    assert not succeeded and "dpdb.masking.weight would do nothing" in output
    assert ddb(
        "init",
        "p",
        "--preset=cpu-cnn",
        *streets,
        *masking_arguments,
        *build_set_arguments("bridges.class.self_training=true"),
    )[0]


def test_scoring_source_only_bn_with_frozen_statistics_is_rejected(ddb, streets):
    frozen_arguments = build_set_arguments("model.pretrained=true", "train.freeze_statistics=true")
    succeeded, output = ddb(
        "init", "p", *streets, *frozen_arguments, *build_set_arguments("scores.bn=[source_only_bn]")
    )
    assert not succeeded and "there is no source_only_bn" in output


def test_network_without_batch_norm_has_no_source_only_bn_candidate(project, streets):
    root = project(
        *streets,
        *INFOMAX_ARGUMENTS,
        *build_set_arguments(f"model={LIGHT_MODEL}", "train.layer_decay=0.5"),
    )
    edit_params(root, "+scores.used=[final]")
    run_pipeline_in_process(root)
    assert (
        json.loads((root / "reports/scores/used.json").read_text())["used"]
        == read_summary(root)["final"]
    )
    assert (
        "source_only_bn" not in read_summary(root) and len(read_selection(root)["information"]) == 4
    )


def test_disagreement_matches_expected_values_and_near_duplicates_are_deprioritized():
    first, second = torch.tensor([[0, 0], [1, 2]]), torch.tensor([[0, 1], [1, 1]])
    assert compute_class_disagreement(first, second, 4).tolist() == [0.25, 0.5, 0.25, 0]
    disagreement = np.array([[0.3, 0.3, 0, 0], [0.29, 0.29, 0, 0], [0, 0, 0.1, 0.1], [0, 0, 0, 0]])
    assert select_images_to_label(disagreement, 9) == [0, 2, 1, 3]


def test_suggested_images_come_from_train_split_and_can_be_added_as_source(
    ddb, project, streets, tmp_path
):
    root = project(*streets, *INFOMAX_ARGUMENTS)
    with chdir(root):
        assert "is not trained yet" in ddb("suggest")[1]
        run_pipeline_in_process(root, "region_teacher@r1", "class_teacher@r1")
    params_text = (root / "params.yaml").read_text()
    edit_params(root, "~edge", "~features", "~loss")  # as in a project of format 2
    with chdir(root / "outputs"):
        succeeded, output = ddb("suggest", "--count", "2")
    (root / "params.yaml").write_text(params_text)
    suggested_images = [
        path for path in (tmp_path / "dusk/train/images").iterdir() if path.name in output
    ]
    assert succeeded and len(suggested_images) == 2 and "of 4 images" in output

    for subdirectory in ("images", "masks"):
        (directory := tmp_path / "few/train" / subdirectory).mkdir(parents=True)
        for image in suggested_images:
            shutil.copy(
                next((tmp_path / "dusk/train" / subdirectory).glob(f"{image.stem}.*")), directory
            )
    shutil.copy(tmp_path / "dusk/classes.csv", tmp_path / "few")
    edit_params(root, f"+sources.few.path={tmp_path}/few", "sampling.equal_sources=true")
    assert "prepare_source@few" in run_pipeline_in_process(root, "source_only")
    with chdir(root):
        output = ddb("suggest")[1]
    assert "of 2 images" in output and not any(path.name in output for path in suggested_images)
    for subdirectory in ("images", "masks"):
        val_file = min((tmp_path / "dusk/val" / subdirectory).iterdir())
        shutil.copy(val_file, tmp_path / "few/train" / subdirectory / f"renamed{val_file.suffix}")
    with pytest.raises(SystemExit, match="holds images that the target dusk is scored on"):
        run_pipeline_in_process(root)
