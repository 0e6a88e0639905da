"""The distillation of the final model into a small network."""

import json
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from ddb import load
from ddb.config.model_validation import validate_models
from ddb.config.schema import validate_project_config
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.params_file import parse_yaml
from ddb.data.pseudo_label_store import read_pseudo_labels
from ddb.data.samplers import SamplingConfig
from ddb.methods.edge import EdgeConfig
from ddb.project.template import load_preset
from tests.support.pipeline import (
    TINY,
    build_set_arguments,
    read_mlflow_runs,
    run_pipeline_in_process,
)


def compute_miou(predicted, expected):
    return 100 * np.mean(
        [
            ((predicted == k) & (expected == k)).sum() / ((predicted == k) | (expected == k)).sum()
            for k in np.unique(expected)
        ]
    )


def test_edge_model_resumes_predicts_at_its_scale_and_is_scored(project, streets, tmp_path):
    settings = ["rounds={}", "final.choose=last", "data.scale.short=96"]
    settings += ["edge.enabled=true", "edge.max_images=3", "edge.length=2"]
    root = project(*streets, *build_set_arguments(*settings))
    with (
        patch("ddb.stages.edge.save_model", side_effect=KeyboardInterrupt),
        pytest.raises(SystemExit, match="resumes"),
    ):
        run_pipeline_in_process(root, "edge")
    labels = read_pseudo_labels(next(root.glob(".resume/checkpoints/edge-*/labels")))
    assert (len(labels), labels[0].shape) == (3, (96, 192, 1))
    with patch("ddb.stages.edge.load_network", side_effect=AssertionError):
        assert run_pipeline_in_process(root, "edge_scores") == ["edge", "edge_scores"]
    assert run_pipeline_in_process(root, "edge_scores") == []

    assert json.loads((root / "outputs/edge/model.json").read_text())["scale"]["short"] == 48
    images = sorted(tmp_path.glob("dusk/val/images/*"))
    final, edge = (
        np.stack(list(map(load(root / "outputs" / name), images))) for name in ("final", "edge")
    )
    truth = np.stack([Image.open(path) for path in sorted(tmp_path.glob("dusk/val/masks/*"))])
    state = load_file(root / "outputs/edge/model.safetensors")
    count = sum(v.numel() for key, v in state.items() if key.endswith((".weight", ".bias")))
    expected = {
        "final_miou": compute_miou(final, truth),
        "edge_miou": compute_miou(edge, truth),
        "agreement_miou": compute_miou(edge, final),
        "final_parameters": count,
        "edge_parameters": count,
    }
    metrics = json.loads((root / "reports/edge.json").read_text())
    assert metrics == pytest.approx(expected, abs=0.02)
    assert (
        metrics.items() <= read_mlflow_runs(root)[1]["edge_scores (baseline)"].data.metrics.items()
    )


def test_scale_factor_applies_to_crops_of_both_domains_and_to_the_stored_scale():
    edge = EdgeConfig(scale_factor=0.25, crop=64)
    sampling = edge.resize_sampling(SamplingConfig(crop_width=96, zoom={"source": [1, 2]}))
    assert sampling.crop_size == (64, 64)
    assert (sampling.zoom.source, sampling.zoom.target) == ([0.25, 0.5], [0.25])
    assert edge.resize_scale(Scale(short=40, long=400)) == Scale(short=16, long=100)


def test_invalid_edge_settings_are_rejected_and_the_defaults_are_the_presets():
    values = load_preset("demo")
    assert EdgeConfig(**values["edge"]) == EdgeConfig()
    values["model"] = parse_yaml(TINY, "TINY")
    values["edge"] |= {"enabled": True, "model": values["model"], "crop": 100}
    with pytest.raises(UserError, match=r"edge\.crop = 100: .* use 128"):
        validate_models(validate_project_config(values, "the test"))
    values["diga"] |= {"enabled": True, "mode": "generalisation"}
    with pytest.raises(UserError, match=r"edge\.enabled must be false"):
        validate_project_config(values | {"rounds": {}}, "the test")
