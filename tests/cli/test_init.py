"""ddb init, the presets, and validation of params.yaml."""

import subprocess
from pathlib import Path

import pytest

from ddb.config.schema import ProjectConfig
from ddb.core.base_config import validate_config
from ddb.core.errors import UserError
from ddb.core.params_file import read_yaml
from ddb.project.template import TEMPLATE_DIRECTORY, list_preset_names, load_preset
from tests.support import sample_datasets

DEMO_PARAMS = TEMPLATE_DIRECTORY / "params.yaml"


def read_params(path):
    return validate_config(ProjectConfig, read_yaml(Path(path)), path)


def test_init_commits_project_with_detected_layouts(ddb, tmp_path):
    sample_datasets.write_folder_layout(
        tmp_path / "Mes données #1", mask="{split}/masks/{n}_gt.png"
    )
    sample_datasets.write_cvat(tmp_path / "夜")
    sample_datasets.write_roboflow(tmp_path / "b/夜")
    datasets = ["--source", "Mes données #1", "--target", "夜", "--target", "b/夜"]
    succeeded, output = ddb("init", "p", *datasets, "--set", "train.steps=7", "--set", "~rounds.r1")
    assert succeeded and "layout cvat" in output
    params = read_params("p/params.yaml")
    source = params.sources["mes_donnees_1"]
    assert (source.path, source.mask_suffix) == (str(tmp_path / "Mes données #1"), "_gt")
    assert [target.layout for target in params.targets.values()] == ["cvat", "roboflow"]
    assert (params.train.steps, list(params.rounds), params.generate) == (7, [], {})
    assert "# of each training stage" in Path("p/params.yaml").read_text()
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd="p") == b""
    assert "analytics = false" in Path("p/.dvc/config").read_text()
    assert "already has params.yaml" in ddb("init", "p")[1]


def test_benchmark_datasets_keep_preset_scales_in_any_argument_order(ddb, tmp_path):
    for name in ("gta5", "mapillary", "cityscapes"):
        sample_datasets.SAMPLE_DATASETS[name][0](tmp_path / name.upper())
    datasets = ["--source", "GTA5", "--target", "MAPILLARY", "--target", "CITYSCAPES"]
    assert ddb("init", "p", "--preset", "gta5-cityscapes-mapillary", *datasets)[0]
    params = read_params("p/params.yaml")
    assert params.sources["gta5"].scale.short == 720
    assert params.targets["mapillary"].path.endswith("MAPILLARY")
    assert [target.val_mask_scale for target in params.targets.values()] == [0.5, 1]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ckd.hrad=false", "ckd.hrad = False: unknown key; did you mean hard? allowed: hard, "),
        ("trian.steps=3", "did you mean train?"),
        ("train.steps=0", "train.steps = 0: Input should be greater than or equal to 1"),
        ("train.steps=true", "train.steps = True: Input should be a number"),
        ("train.head_lr=0,001", "train.head_lr = '0,001': Input should be a valid number"),
        ("train.head_lr=.nan", "train.head_lr = nan"),
        ("model.architecture=vgg", "model.architecture = 'vgg': Input should be 'paper', "),
        ("model.options.classes=3", "ddb sets classes itself"),
        (
            "sampling.crop=100",
            "sampling.crop = 100: fpn on tu-resnet18.tv_in1k takes multiples of 16",
        ),
        ("~rounds.r1", "rounds.r2 = 'r1/student': allowed: pretrained, large, source_only"),
        ("rounds.r1=r2/student", "rounds.r1 = 'r2/student': allowed"),
        ("rounds.x;y=pretrained", "rounds.x;y = 'x;y': String should match"),
        ("data.scale.long=20", "data.scale.long = 20: allowed: data.scale.short (96) or more"),
        ("~bridges.class", "must have exactly region and class"),
        ("classes.rename={a: b, b: c}", "'b' is itself renamed; write `a: c`"),
        ("~train", "train: missing"),
        ("train=3", "train = 3: should be a section"),
        ("train.steps", "write KEY=VALUE"),
        ("train.steps.x=1", "steps is a value, not a section"),
    ],
)
def test_config_error_names_key_value_and_allowed_values(ddb, setting, message):
    succeeded, output = ddb("init", "p", "--set", setting)
    assert not succeeded and message in output
    assert not Path("p").exists()


def test_invalid_dataset_or_preset_creates_no_project(ddb, tmp_path):
    sample_datasets.write_photo(tmp_path / "bare/1.png", (8, 8))
    for arguments, message in (
        (["p", "--preset", "nope"], "no preset 'nope'; allowed: cityscapes-acdc"),
        (["p", "--source", "bare"], "give --target"),
        (["p", "--source", "gone", "--target", "bare"], "gone is not a directory"),
        (["p", "--source", "bare", "--target", "bare"], "has no train images with masks"),
        (["bare/p", "--target", "bare"], "is inside the dataset"),
    ):
        assert message in ddb("init", *arguments)[1]
        assert not Path(arguments[0]).exists()


@pytest.mark.parametrize("name", list_preset_names())
def test_preset_contains_every_key_so_that_dvc_can_override_it(name):
    demo, values = load_preset("demo"), load_preset(name)
    values |= {role: values[role] or demo[role] for role in ("sources", "targets")}
    config = validate_config(ProjectConfig, values, name)
    dumped_config = config.model_dump(exclude={"sources", "targets"})
    dumped_config["data"]["scale"] = config.data.scale.dump_params()
    assert dumped_config == {key: values[key] for key in dumped_config}


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace("true", "True").replace("false", "FALSE").replace("fpn", "FPN"),
        lambda text: text.replace("hard: true", "hard: yes").replace("seed: 0", 'seed: "0"'),
        lambda text: text.replace("weight_decay: 0.01", "weight_decay: 1e-2"),
        lambda text: text.replace("rename: {}", "rename:"),
    ],
)
def test_equivalent_yaml_formatting_gives_identical_params(tmp_path, reformat):
    (tmp_path / "params.yaml").write_bytes(reformat(DEMO_PARAMS.read_text()).encode())
    assert read_params(tmp_path / "params.yaml") == read_params(DEMO_PARAMS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tsteps: 1", "line 2"),
        (b"a: 1\na: 2", "duplicate key"),
        ("a: 1".encode("utf-16"), "not UTF-8"),
        (b"", "must hold sections"),
        pytest.param(b"a: " + b"[" * 600 + b"]" * 600, "levels deep", id="nested"),
    ],
)
def test_malformed_params_error_names_cause(tmp_path, content, message):
    (tmp_path / "params.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_params(tmp_path / "params.yaml")
