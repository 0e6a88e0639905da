"""A run that starts from a trained model, alone and as the last step of the labeling loop."""

import json
import shutil
from contextlib import chdir

import pytest
import torch
from safetensors.torch import load_file

from ddb.api import training
from ddb.core.params_file import read_yaml
from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset
from ddb.models.config import ModelConfig
from ddb.models.serialization import read_model_metadata
from tests.support.pipeline import (
    FROZEN_SETTINGS,
    build_set_arguments,
    edit_params,
    read_mlflow_runs,
    run_pipeline_in_process,
)
from tests.support.saved_models import save_random_model


def read_class_names(directory):
    return json.loads((directory / "model.json").read_text())["classes"]["names"]


def test_update_adopts_the_network_and_copies_a_model_out_of_outputs(
    ddb, project, streets, model, tmp_path
):
    root = project(*streets, "--set", "model.options.decoder_pyramid_channels=64")
    write_synthetic_dataset(SyntheticConfig(look="dusk", train=2, val=0, seed=9), tmp_path / "few")
    params_text = (root / "params.yaml").read_text()
    with chdir(root):
        assert "is not trained yet" in ddb("update")[1]
        shutil.copytree(model, root / "outputs/final")
        assert "missing is not a directory" in ddb("update", "--source", "missing")[1]
        assert (root / "params.yaml").read_text() == params_text
        assert not any((root / "initial_models").iterdir())
        succeeded, output = ddb("update", "--source", "../few", "--set", "update.length=0.5")
    assert succeeded, output
    params, metadata = read_yaml(root / "params.yaml"), (model / "model.json").read_text()
    assert list(params["sources"]) == ["day", "few"] and params["update"]["length"] == 0.5
    assert params["model"]["options"] == json.loads(metadata)["model"]["options"]
    (snapshot,) = (root / "initial_models").iterdir()
    assert params["weights"] == {"initial": str(snapshot)}
    assert (snapshot / "model.json").read_text() == metadata

    edit_params(root, "model.options.decoder_pyramid_channels=16")
    with pytest.raises(SystemExit, match=r"weights\.initial: .* is another network"):
        run_pipeline_in_process(root, "check")


@pytest.mark.slow
@pytest.mark.parametrize("uses_features", [False, True])
def test_corrected_suggestions_update_the_final_model(
    ddb, project, streets, tmp_path, uses_features
):
    if uses_features:
        settings = build_set_arguments(*FROZEN_SETTINGS, "train.steps=8")
        succeeded, output = ddb("init", "p", "--preset", "cpu", *streets, *settings)
        assert succeeded, output
        root = tmp_path / "p"
    else:
        root = project(*streets, *build_set_arguments("train.steps=8", "rounds={r1: pretrained}"))
    run_pipeline_in_process(root, "final")
    old_names = read_class_names(root / "outputs/final")
    old_weights = load_file(root / "outputs/final/model.safetensors")

    with chdir(root):
        arguments = ["--count", "2", "--out", "../few", "--format", "labelme"]
        succeeded, output = ddb("suggest", *arguments)
        assert succeeded, output
        for path in (tmp_path / "few").glob("*.json"):
            document = json.loads(path.read_bytes())
            box = {"label": "boat", "shape_type": "rectangle", "points": [[5, 5], [60, 60]]}
            path.write_text(json.dumps(document | {"shapes": [*document["shapes"][1:], box]}))
        with (tmp_path / "few/labels.txt").open("a") as labels:
            labels.write("boat\n")
        succeeded, output = ddb("update", "--source", "../few", "--set", "update.lr_scale=1e-6")
        assert succeeded, output
    assert "weights@initial" in run_pipeline_in_process(root)

    assert read_class_names(root / "outputs/final") == [*old_names, "boat"]
    for name in ("source_only", "r1/region", "r1/class", "r1/student"):
        weights = load_file(root / "outputs" / name / "model.safetensors")
        for key in (key for key in weights if key.endswith("weight")):
            old = old_weights[key]
            torch.testing.assert_close(weights[key][: len(old)], old, atol=1e-4, rtol=0)
    client, _ = read_mlflow_runs(root)
    runs = client.search_runs([client.get_experiment_by_name("ddb").experiment_id])
    step_counts = [
        max(point.step for point in client.get_metric_history(run.info.run_id, "loss/source"))
        for run in runs
        if run.info.run_name.startswith("source_only ")
    ]
    assert sorted(step_counts) == [2, 8]
    assert "This run is an update" in (root / "reports/index.html").read_text()
    assert run_pipeline_in_process(root) == []

    snapshot = next((root / "initial_models").iterdir())
    for path in (root / "outputs/r1/student").iterdir():
        shutil.copyfile(path, snapshot / path.name)
    assert "source_only" in run_pipeline_in_process(root, "source_only")


def test_train_model_starts_a_new_or_existing_project_from_a_model(
    streets, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "run_pipeline", lambda root: None)
    monkeypatch.setattr(training, "Predictor", lambda directory: directory)
    root, datasets = tmp_path / "p", {"sources": tmp_path / "day", "targets": tmp_path / "dusk"}
    other_network = ModelConfig(architecture="segformer", encoder="tu-test_resnet")
    other_model = save_random_model(tmp_path / "other", other_network)
    for directory in (model, other_model):
        training.train_model(root, **datasets, preset="cpu-paper", initial_model=directory)
        params, expected = read_yaml(root / "params.yaml"), read_model_metadata(directory).model
        assert params["weights"] == {"initial": str(directory)}
        assert params["model"]["architecture"] == expected.architecture
        assert params["model"]["options"] == expected.options
