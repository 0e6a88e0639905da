import numpy as np
import pytest
import torch
from PIL import Image

from ddb.data.shards import ShardReader
from ddb.methods.diga.self_training import SelfTrainingSampler
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.project.template import list_preset_names, load_preset
from tests.support.pipeline import (
    DIGA_ONLY,
    build_set_arguments,
    edit_params,
    read_mlflow_runs,
    read_summary,
    read_weight_files,
    run_pipeline_in_process,
)

DIGA_STAGES = {"diga_warm_up", "diga_labels", "diga_self_training", "diga_distillation"}
ALWAYS_EXECUTED_STAGES = {"check", "final", "register", "report", "edge", "edge_scores"}


def list_trained_models(root):
    return {name.rpartition("/")[0] for name in read_weight_files(root) if "model" in name}


def test_diga_only_produces_final_model_and_refreshes_pseudo_labels_halfway(
    project, streets, monkeypatch
):
    labels_by_step, original_call = {}, SelfTrainingSampler.__call__

    def record_labels(self, sample_context):
        labels_by_step[sample_context.sample_index // 2] = np.array(self.warm_labels[0])
        return original_call(self, sample_context)

    monkeypatch.setattr(SelfTrainingSampler, "__call__", record_labels)
    root = project(
        *streets, *build_set_arguments(*DIGA_ONLY, "train.steps=4", "model.test_zooms=[1,0.5]")
    )
    run_pipeline_in_process(root)
    warm_labels = ShardReader(root / "outputs/diga/warm_labels/labels")[0]
    assert [np.array_equal(warm_labels, labels) for labels in labels_by_step.values()] == [
        True,
        True,
        False,
        False,
    ]
    assert labels_by_step[3].shape == (48, 96)

    scores, weight_files = read_summary(root), read_weight_files(root)
    assert scores["final"] == scores["diga"] == scores["diga_self_training"]
    assert scores["final_single_scale"] != scores["final"] and "diga_warm_up" in scores
    assert (
        weight_files["final/model.safetensors"]
        == weight_files["diga/self_training/model.safetensors"]
    )
    runs = read_mlflow_runs(root)[1]
    run = runs["diga_self_training (baseline)"].data
    assert run.tags["input.translator"] == runs["translator (baseline)"].info.run_id
    assert {"loss/distillation", "pseudo_label/consensus_coverage", "miou"} <= run.metrics.keys()
    html = (root / "reports/index.html").read_text()
    assert all(
        text in html for text in ("Consensus coverage", "their translations", "at one scale")
    )


@pytest.mark.slow
def test_enabling_diga_retrains_no_ddb_teacher_and_can_initialize_rounds(project, streets):
    root = project(*streets, *build_set_arguments("~rounds.r2"))
    run_pipeline_in_process(root)
    assert not any("diga" in name or "cyclegan" in name for name in list_trained_models(root))

    def rerun_with(*settings):
        edit_params(root, *settings)
        return set(run_pipeline_in_process(root)) - ALWAYS_EXECUTED_STAGES

    assert rerun_with("diga.enabled=true") == {"translator", *DIGA_STAGES}
    assert (
        read_summary(root)["final"]
        == read_summary(root)["r1_student"]
        != read_summary(root)["diga"]
    )
    assert rerun_with("diga.distillation.enabled=true") == {"diga_distillation"}
    assert read_summary(root)["diga"] == read_summary(root)["diga_distilled"]
    executed_stages = rerun_with("bridges.region.style=cyclegan")
    assert executed_stages == {"region_teacher@r1", "prototypes@r1-region", "student@r1"}
    assert {"region_teacher@r1", "class_teacher@r1"} <= rerun_with(
        "rounds.r1=diga/warm_up"
    ) - DIGA_STAGES
    assert any(
        "input.diga_warm_up" in run.data.tags
        for name, run in read_mlflow_runs(root)[1].items()
        if "r1_class" in name
    )


def test_generalization_weights_are_independent_of_target(project, streets, tmp_path):
    settings = build_set_arguments(*DIGA_ONLY, "diga.mode=generalisation", "data.scale.short=48")
    root = project(*streets, *settings)
    run_pipeline_in_process(root)
    assert list_trained_models(root) == {"pretrained", "source_only", "diga/warm_up", "final"}
    assert read_summary(root)["final"] == read_summary(root)["diga_warm_up"]
    targetless_root = project("--source", "day", *settings, name="without")
    run_pipeline_in_process(targetless_root)
    assert read_weight_files(targetless_root) == read_weight_files(root)


def test_semi_supervised_uses_only_configured_fraction_of_labels(project, streets, tmp_path):
    settings = build_set_arguments(
        *DIGA_ONLY, "diga.mode=semi_supervised", "sources.dusk.train_share=0.5"
    )
    datasets = ["--source", "dusk", "--target", "dusk", *build_set_arguments("data.scale.short=48")]
    root = project(*datasets, *settings)
    run_pipeline_in_process(root, "final")
    assert "diga/self_training" in list_trained_models(
        root
    ) and "styles/cyclegan" not in list_trained_models(root)
    expected_weights, manifest = (
        read_weight_files(root),
        (root / "data/prepared/sources/dusk/manifest.json").read_text(),
    )
    unused_masks = [
        path for path in (tmp_path / "dusk/train/masks").iterdir() if path.stem not in manifest
    ]
    assert len(unused_masks) == 2
    for path in unused_masks:
        Image.fromarray(np.flipud(Image.open(path))).save(path)
    assert (
        not DIGA_STAGES & set(run_pipeline_in_process(root, "final"))
        and read_weight_files(root) == expected_weights
    )


def test_dataset_without_val_split_is_never_evaluated_on_training_labels(project, streets):
    datasets = [
        "--source",
        "dusk/train",
        "--target",
        "dusk/train",
        *build_set_arguments("data.scale.short=48"),
    ]
    root = project(*datasets, *build_set_arguments("sources.train.train_share=0.75"))
    run_pipeline_in_process(root, "catalog")
    edit_params(root, "sources.train.train_share=1")
    with pytest.raises(SystemExit, match="trains on images that the target train is scored on"):
        run_pipeline_in_process(root, "catalog")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["rounds.r1=diga/warm_up"], "allowed: pretrained, large, source_only"),
        (
            [*DIGA_ONLY, "diga.mode=generalisation", "diga.warm_up.adversarial_weight=1"],
            "may not see",
        ),
        (
            [*DIGA_ONLY, "model.architecture=diga", "model.options={}", "sampling.crop=66"],
            "multiples of 4",
        ),
        (
            [*DIGA_ONLY, "diga.distillation.enabled=true", "diga.distillation.model.encoder=x"],
            "in diga.dist",
        ),
        (["scores.a=[r3/student]"], "allowed models: source_only, source_only_bn, r1/region"),
        (["bridges.class.mask=cow"], "'cowmix'"),
    ],
)
def test_invalid_settings_are_rejected_before_training(ddb, streets, settings, message):
    succeeded, output = ddb(
        "init", "p", "--preset", "cpu-cnn", *streets, *build_set_arguments(*settings)
    )
    assert not succeeded and message in output


@pytest.mark.parametrize("name", list_preset_names())
def test_distilled_student_of_each_preset_accepts_any_input_size(name):
    model = ModelConfig(**load_preset(name)["diga"]["distillation"]["model"])
    with torch.device("meta"):
        network = build_segmenter(model, 2, Normalization()).eval()
        assert network.predict(torch.zeros(1, 3, 100, 170)).shape == (1, 100, 170)
