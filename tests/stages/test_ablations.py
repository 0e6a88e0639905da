"""An ablation changes only the parameter that it names, or is rejected."""

import json
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from ddb.config.model_validation import validate_models
from ddb.config.schema import validate_project_config
from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.core.params_file import flatten_dict, read_yaml
from ddb.models.segmenter import Segmenter
from ddb.project.template import list_preset_names, load_preset
from ddb.project.unused_keys import dump_flat_config, find_unused_keys
from tests.support.faults import run_stage
from tests.support.pipeline import (
    DIGA_ONLY,
    SMALL_DATASETS,
    build_set_arguments,
    edit_params,
    read_weight_files,
    run_pipeline_in_process,
)

SHORT_RECIPE = [*SMALL_DATASETS, "~rounds.r2", "ckd.label_once.enabled=true", "ckd.adaptive=false"]
SHORT_RECIPE += [f"bridges.{path}.self_training=false" for path in ("region", "class")]
# Other valid values, for keys that are not numbers or booleans.
ALTERNATIVES = {
    "mask": "cowmix",
    "source_share": 0.3,
    "restyle": "target",
    "zooms": [1, 2],
    "test_zooms": [1, 2],
    "mix_mask": "box",
    "reverse_teacher_view": "clean",
    "images": "source",
    "refresh": "never",
}


def write_params(values):
    Path("params.yaml").write_text(json.dumps(values))


def record_student(monkeypatch):
    """Run the stage. Returns the student's inputs and the per-pixel loss weights."""
    inputs, pixel_weights = [], defaultdict(int)
    encode, cross_entropy, kl_div = Segmenter.encode, F.cross_entropy, F.kl_div

    def record_input(network, images):
        if network.training:
            inputs.append(images)
        return encode(network, images)

    def record_weights(losses, select):
        def accumulate_gradient(gradient):
            pixel_weights[len(inputs)] += select(gradient)

        losses.register_hook(accumulate_gradient)
        return losses

    def record_cross_entropy(logits, labels, **options):
        losses = cross_entropy(logits, labels, **options)
        return record_weights(losses, lambda gradient: gradient * (labels != IGNORE_INDEX))

    def record_divergence(*arguments, **options):
        return record_weights(kl_div(*arguments, **options), lambda gradient: gradient[:, 0])

    with monkeypatch.context() as patches:
        patches.setattr(Segmenter, "encode", record_input)
        patches.setattr(F, "cross_entropy", record_cross_entropy)
        patches.setattr(F, "kl_div", record_divergence)
        run_stage("student r1")
    return inputs, list(pixel_weights.values())


def test_hard_and_soft_students_of_each_preset_get_identical_inputs_and_pixel_weights(
    project, monkeypatch
):
    root = project(
        *build_set_arguments(*SMALL_DATASETS, "~rounds.r2", "train.steps=2", "train.batch_size=4")
    )
    run_pipeline_in_process(root, "prototypes@r1-region", "prototypes@r1-class")
    monkeypatch.chdir(root)
    values = read_yaml(Path("params.yaml"))
    sections = [load_preset(name)["ckd"] | {"length": 1} for name in list_preset_names()]
    for section in {repr(section): section for section in sections}.values():
        recordings, students = [], set()
        for hard in (True, False):
            write_params(values | {"ckd": section | {"hard": hard}})
            recordings.append(record_student(monkeypatch))
            students.add(read_weight_files(root)["r1/student/model.safetensors"])
        torch.testing.assert_close(*recordings, rtol=1e-6, atol=0)
        assert len(students) == 2 and all(len(recorded) >= 2 for recorded in recordings[0])


def perturb_unused_keys(values):
    params = validate_project_config(values, "the test")
    unused, current = find_unused_keys(params, validate_models(params)), dump_flat_config(params)
    for key in unused.keys() - {"dpdb.flip_teacher"}:  # rejected by validation
        *sections, name = key.split(".")
        value, section = current[key], values
        for part in sections:
            section = section[part]
        if name in ALTERNATIVES:
            section[name] = ALTERNATIVES[name]
        elif isinstance(value, bool):
            section[name] = not value
        elif isinstance(value, int | float):
            section[name] = value + 1 if isinstance(value, int) else 0.9 * value
    return values


@pytest.mark.parametrize(
    ("settings", "stage"),
    [
        (SHORT_RECIPE, "student@r1"),
        pytest.param([*SMALL_DATASETS, "~rounds.r2"], "student@r1", marks=pytest.mark.slow),
        pytest.param([*SMALL_DATASETS, *DIGA_ONLY], "diga_self_training", marks=pytest.mark.slow),
    ],
)
def test_changing_every_unused_key_changes_no_weight(project, settings, stage):
    root = project(*build_set_arguments(*settings))
    run_pipeline_in_process(root, stage)
    expected, values = read_weight_files(root), flatten_dict(read_yaml(root / "params.yaml"))
    with chdir(root):
        write_params(perturb_unused_keys(read_yaml(Path("params.yaml"))))
    perturbed = flatten_dict(read_yaml(root / "params.yaml"))
    assert sum(perturbed[key] != value for key, value in values.items()) > 15
    run_pipeline_in_process(root, stage)
    assert read_weight_files(root) == expected


def test_experiment_that_changes_only_unused_keys_is_rejected(project, monkeypatch, capsys):
    root = project(*build_set_arguments(*SHORT_RECIPE))
    message = "bridges.region.mask has no effect, because bridges.region.self_training is false"
    edit_params(root, "train.steps=2")
    run_pipeline_in_process(root, "check")  # a baseline that is not committed
    monkeypatch.setenv("DVC_EXP_NAME", "variant")
    edit_params(root, "bridges.region.mask=cowmix", "runtime.workers=1")
    with pytest.raises(SystemExit, match=f"the same models as its baseline:\n  {message}"):
        run_pipeline_in_process(root, "check")
    edit_params(root, "train.steps=3")
    with pytest.raises(SystemExit, match=message):
        run_pipeline_in_process(root, "check")
    edit_params(root, "ckd.hard=false")
    run_pipeline_in_process(root, "check")
    assert message in capsys.readouterr().out
    edit_params(root, "ckd.hard=true", "bridges.region.self_training=true")
    run_pipeline_in_process(root, "check")
    assert "no effect" not in capsys.readouterr().out


def test_every_missing_key_is_an_error():
    values = load_preset("demo")
    keys = dump_flat_config(validate_project_config(values, "demo"))
    is_optional = ("sources.", "targets.", "data.scale.", "rounds.")
    for key in (k for k in keys if not k.startswith(is_optional) and ".options." not in k):
        *sections, name = key.split(".")
        section = values
        for part in sections:
            section = section[part]
        value = section.pop(name)
        with pytest.raises(UserError, match=f"{key}: missing"):
            validate_project_config(values, "demo")
        section[name] = value


def test_missing_key_stops_check_and_a_single_stage(project, monkeypatch):
    monkeypatch.chdir(root := project())
    edit_params(root, "~train.steps")
    for command in ("check", "source_only"):
        with pytest.raises(
            SystemExit, match=r"train.steps: missing; add it \(the paper's value is"
        ):
            run_stage(command)


def test_yaml_alias_is_rejected_since_dvc_would_lose_an_override(project, monkeypatch):
    monkeypatch.chdir(project())
    text = Path("params.yaml").read_text().replace("steps: 3", "steps: &count 3")
    Path("params.yaml").write_text(text.replace("workers: 4", "workers: *count"))
    with pytest.raises(SystemExit, match=r"has the YAML alias \*count"):
        run_stage("check")
