"""The scale, crop, steps and preset that `ddb init` chooses from the data and the hardware."""

import cv2
import numpy as np
import pytest
from PIL import Image

from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.params_file import parse_yaml
from ddb.ingestion.decoding.image_conversion import resize_mask
from ddb.project import autoconfig, configure, dataset_statistics, hardware
from ddb.project.dataset_statistics import ClassThickness, ImageShape, measure_objects
from ddb.project.hardware import GIB
from ddb.project.scale_selection import SourceStatistics, count_windows, select_scales
from ddb.project.template import load_preset
from tests.support.pipeline import TINY


@pytest.fixture(autouse=True)
def skip_model_validation(monkeypatch):
    monkeypatch.setattr(configure, "validate_models", lambda config: None)


def draw_squares(shape, side, count=1):
    """Squares of class 1 on a grid whose period is coprime to any resizing stride."""
    mask = np.zeros(shape, np.uint8)
    for index in range(count):
        top, left = (7 + 97 * position for position in divmod(index, 10))
        mask[top : top + side, left : left + side] = 1
    return mask


def write_dataset(root, masks, class_names=("background", "object")):
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True)
        for index, mask in enumerate(masks):
            Image.fromarray(mask).save(root / directory / f"{index}.png")
    rows = "".join(f'"{name}",{value}\n' for value, name in enumerate(class_names))
    (root / "classes.csv").write_text(f"name,value\n{rows}")
    return root


def render_values(source, target, *overrides, preset="gpu"):
    text = configure.render_params_file(source.parent / "p", preset, [source], [target], overrides)
    return parse_yaml(text, "params.yaml")


def select_scale(height, width, thickness, is_rare=False):
    shape, fraction = ImageShape(height, width / height), thickness / height
    source = SourceStatistics(shape, [ClassThickness("thing", fraction, fraction, is_rare)])
    short_sides, reason = select_scales({"source": source}, {}, 336, 14)
    return short_sides["source"], reason


def test_thickness_is_the_side_of_the_largest_inscribed_square():
    rng = np.random.default_rng(0)
    for _ in range(20):
        mask = np.kron(rng.random((5, 6)) < 0.4, np.ones(rng.integers(1, 5, 2), bool))
        count, components = cv2.connectedComponents(mask.view(np.uint8))
        expected = []
        for component in (components == index for index in range(1, count)):
            sides = [
                side
                for side in range(1, min(mask.shape) + 1)
                if np.lib.stride_tricks.sliding_window_view(component, (side, side))
                .all((2, 3))
                .any()
            ]
            expected.append((max(sides), component.sum()))
        assert sorted(zip(*measure_objects(mask), strict=True)) == sorted(expected)


@pytest.mark.parametrize(
    ("height", "width", "thickness", "expected_side", "expected_reason"),
    [
        (360, 480, 4, 504, "340,000 pixels"),  # CamVid
        (187, 621, 5, 336, "340,000 pixels"),  # KITTI
        (504, 896, 7, 448, "340,000 pixels"),  # IDDA
        (584, 876, 10, 504, "340,000 pixels"),  # HRF
        (960, 999, 15, 560, "340,000 pixels"),  # CHASE_DB1
        (1000, 1350, 20, 497, "340,000 pixels"),  # 504 would be 8 px above two windows
        (1000, 1000, 300, 336, "large objects"),
        (1000, 1000, 4, 1008, "thin objects"),  # 875 for 3.5 px, filled up to three windows
        (8000, 8000, 2, 2688, "0.7 px thick and may be lost. More exceeds the limit of 64"),
        (48, 64, 5, 144, "3x upsampling"),
    ],
)
def test_scale_follows_image_and_object_size(
    height, width, thickness, expected_side, expected_reason
):
    side, reason = select_scale(height, width, thickness)
    assert side == expected_side and expected_reason in reason


def test_rare_class_only_has_to_survive():
    assert select_scale(1000, 1000, 1, is_rare=True)[0] == 1008
    assert select_scale(1000, 1000, 1)[0] == 2688


def test_scale_respects_its_limits_and_reports_every_unresolved_class():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, thickness = int(2 ** rng.uniform(4, 13)), int(2 ** rng.uniform(0, 4))
        width = int(height * 2 ** rng.uniform(0, 3))
        side, reason = select_scale(height, width, thickness)
        assert min(336, 3 * height) <= side <= 3 * height
        assert count_windows(side, width / height, 336) <= 64
        assert thickness * (side + 1) / height >= 3.5 or "may be lost" in reason


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
def test_small_objects_survive_resizing(tmp_path, preset):
    mask = draw_squares((2048, 2048), 3, count=100)
    source = write_dataset(tmp_path / "source", [mask])

    def count_objects(*overrides):
        scale = Scale(**render_values(source, source, *overrides, preset=preset)["data"]["scale"])
        return cv2.connectedComponents(resize_mask(mask, scale.compute_size(*mask.shape)))[0] - 1

    assert count_objects() == 100
    assert count_objects("classes.rename={object: ignore}") < 95


def test_target_masks_and_unreadable_files_change_nothing(tmp_path):
    source = write_dataset(tmp_path / "source", [draw_squares((360, 480), 20)] * 3)
    target = write_dataset(tmp_path / "target", [draw_squares((200, 700), 1)] * 3)
    for path in ("source/images/0.png", "source/masks/1.png", "target/images/0.png"):
        (tmp_path / path).write_bytes(b"damaged")
    values = render_values(source, target, "targets.target.val_share=0")
    assert values["sources"]["source"]["scale"] == {"short": 576, "long": None}
    assert values["data"]["scale"]["short"] == 512 and "scale" not in values["targets"]["target"]


def test_targets_of_different_shapes_share_the_scale_that_the_model_stores(tmp_path):
    source = write_dataset(tmp_path / "source", [draw_squares((360, 480), 9)])
    wide = write_dataset(tmp_path / "wide", [draw_squares((187, 621), 9)])
    text = configure.render_params_file(tmp_path / "p", "cpu", [source], [source, wide], [])
    values = parse_yaml(text, "params.yaml")
    assert Scale(**values["data"]["scale"]) == Scale(short=504, long=1116)
    assert not any("scale" in entry for entry in values["targets"].values())


def test_mask_sample_is_bounded_and_grows_for_a_missing_class(tmp_path, monkeypatch):
    paths, read_mask = [], dataset_statistics.read_mask
    monkeypatch.setattr(dataset_statistics, "MAX_SAMPLED_FILES", 36)
    monkeypatch.setattr(
        dataset_statistics,
        "read_mask",
        lambda path, table: paths.append(path) or read_mask(path, table),
    )
    for names, expected_count in ((["a", "b"], 32), (["a", "b", "absent"], 36)):
        paths.clear()
        source = write_dataset(tmp_path / names[-1], [draw_squares((32, 32), 4)] * 40, names)
        render_values(source, source, f"targets.{names[-1]}.val_share=0")
        assert len(paths) == expected_count


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (144, 128, 128)),
        (["data.scale.short=100"], (100, 96, 96)),
        (["sampling.crop=64"], (128, 64, 64)),
        (["model.options.window=64"], (128, 64, 64)),
        (["model.options={window: 64}", "sampling.crop=96"], (128, 96, 64)),
        (["model.options={patch_size: 8}"], (144, 144, 144)),
        (["sources.source.scale={short: 70}"], (144, 64, 64)),
        ([f"model={TINY}", "data.scale.short=40"], (40, 64, None)),
    ],
)
def test_user_values_win_and_derived_values_follow(tmp_path, overrides, expected):
    source = write_dataset(tmp_path / "source", [draw_squares((48, 48), 9)])
    values = render_values(source, source, *overrides)
    window = values["model"]["options"].get("window")
    assert (values["data"]["scale"]["short"], values["sampling"]["crop"], window) == expected


def test_target_gets_the_area_of_a_source_whose_scale_is_set(tmp_path):
    source = write_dataset(tmp_path / "source", [draw_squares((400, 400), 9)])
    target = write_dataset(tmp_path / "target", [draw_squares((400, 1600), 9)])
    values = render_values(source, target, "sources.source.scale={short: 1024}")
    assert values["sources"]["source"]["scale"] == {"short": 1024}
    assert values["data"]["scale"]["short"] == 512  # 512 * 2048 = 1024 * 1024


def test_symlinked_directory_is_reported(tmp_path, capsys):
    source = write_dataset(tmp_path / "source", [draw_squares((48, 48), 9)])
    render_values(source, source)
    assert "symlinks" not in capsys.readouterr().out
    (source / "masks").symlink_to((source / "masks").rename(tmp_path / "elsewhere"))
    render_values(source, source)
    output = capsys.readouterr().out
    assert f"symlinks of {source / 'masks'};" in output and "prepare_source@source`" in output


def test_crop_that_cannot_be_a_window_is_rejected(tmp_path):
    source = write_dataset(tmp_path / "source", [draw_squares((48, 48), 9)])
    with pytest.raises(UserError, match=r"sampling.crop = 100: .* multiples of 32; use 128"):
        render_values(source, source, "sampling.crop=100")


def test_reasons_are_printed_and_are_comments_only_for_cpu_and_gpu(tmp_path, capsys):
    source = write_dataset(tmp_path / "source", [draw_squares((48, 48), 9)], ["a", "b: #\u2028c"])
    text = configure.render_params_file(tmp_path / "p", "gpu", [source], [source], [])
    line = "sampling.crop = 128: the smallest images have a short side of 144 px"
    assert line in capsys.readouterr().out and f"#   {line}" in text
    assert parse_yaml(text, "params.yaml").keys() == load_preset("gpu").keys()
    values, preset = render_values(source, source, preset="cpu-paper"), load_preset("cpu-paper")
    assert all(values[key] == preset[key] for key in ("data", "sampling", "train", "model"))


@pytest.mark.parametrize(
    ("preset", "class_count", "memory", "expected_factor", "recompute"),
    [
        ("cpu", 20, 80, 1, False),
        ("cpu", 30, 6, 1.5, False),
        ("cpu", 200, 0, 2, False),
        ("gpu", 200, 80, 10, False),
        ("gpu", 200, 8, 5, True),
    ],
)
def test_steps_and_memory_options(
    tmp_path, monkeypatch, preset, class_count, memory, expected_factor, recompute
):
    monkeypatch.setattr(autoconfig, "get_gpu_memory", lambda device: memory * GIB)
    names = [f"class {index}" for index in range(class_count)]
    source = write_dataset(tmp_path / "source", [draw_squares((200, 200), 9)], names)
    values = render_values(source, source, preset=preset)
    assert values["train"]["steps"] == expected_factor * load_preset(preset)["train"]["steps"]
    assert values["runtime"]["recompute"] == recompute
    crops = 1600 if (preset, class_count) == ("cpu", 200) else 256
    assert values["features"]["source"]["crops"] == crops
    assert values["train"]["accumulation"] == 1 + recompute
    overrides = ["train.steps=7", "runtime.recompute=false"]
    values = render_values(source, source, *overrides, preset=preset)
    assert (values["train"]["steps"], values["runtime"]["recompute"]) == (7, False)


@pytest.mark.parametrize(
    ("problem", "memory", "overrides", "expected"),
    [
        (None, 24, [], "gpu, because there is a usable GPU with 24 GiB"),
        (None, 24, ["runtime.device=cpu"], "cpu, because runtime.device is cpu"),
        (None, 4, [], "cpu, because the GPU has 4.0 GiB"),
        (None, 0, [], "cpu, because there is no CUDA GPU"),
        ("old driver", 24, [], "cpu, because the GPU is not usable: old driver"),
    ],
)
def test_default_preset_follows_hardware(monkeypatch, capsys, problem, memory, overrides, expected):
    monkeypatch.setattr(hardware, "find_gpu_problem", lambda index: problem)
    monkeypatch.setattr(hardware, "get_gpu_memory", lambda device: memory * GIB)
    assert configure.select_default_preset(True, overrides) == expected[:3]
    assert expected in capsys.readouterr().out
    assert configure.select_default_preset(False, overrides) == "demo"


@pytest.mark.slow
def test_gpu_preset_accepts_dinov3(tmp_path, monkeypatch):
    monkeypatch.undo()  # validation builds and runs the network
    source = write_dataset(tmp_path / "source", [draw_squares((48, 48), 9)])
    values = render_values(source, source, "model.encoder=tu-vit_small_patch16_dinov3.lvd1689m")
    assert values["model"]["options"]["window"] == values["sampling"]["crop"] == 128
