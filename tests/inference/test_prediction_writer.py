"""`ddb predict` into a directory that already has files."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from ddb import load
from ddb.core.errors import UserError
from ddb.inference.prediction_writer import PredictionWriter
from ddb.inference.predictor import Prediction
from tests.support.inference import copy_model, read_array
from tests.support.sample_datasets import STREET, write_photo
from tests.support.saved_models import build_classes

NAMES = ["road", "car", "sky"]


@pytest.fixture(autouse=True)
def write_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("day/a.png", "day/b.png", "night/a.png"):
        write_photo(tmp_path / name, (8, 8))


def write_results(images="day", output_directory="out", value=0, names=NAMES, overlays=True):
    """Write as the command does, for a model that predicts `value` everywhere."""
    files = PredictionWriter(Path(images), Path(output_directory), overlays, names)
    table = build_classes(names)
    for path in files.relative_paths:
        mask = np.full((8, 8), value, np.uint8)
        files.write_prediction(path, Prediction(read_array(path), mask, None, table))
    return files


def read_files(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def edit_mask(path, kept_keys):
    with Image.open(path) as image:
        metadata = PngImagePlugin.PngInfo()
        for key in kept_keys:
            metadata.add_text(key, image.text[key])
        image.putpixel((0, 0), 2)
        image.save(path, pnginfo=metadata)
    return Path(path).read_bytes()


def write_released_results(value):
    """The files of ddb at 4fcea71, which have a stamp and no checksum."""
    Path("out/masks").mkdir(parents=True)
    (metadata := PngImagePlugin.PngInfo()).add_text("Software", "made by ddb predict")
    Image.new("L", (8, 8), value).save("out/masks/a.png", pnginfo=metadata, compress_level=1)
    Path("out/legend.csv").write_bytes(b"predicted value,name\r\n0,road\r\n1,car\r\n2,sky\r\n")


def list_untracked_files():
    command = ["git", "ls-files", "--others", "--exclude-standard"]
    return set(subprocess.check_output(command, text=True).splitlines())


def test_results_are_updated_for_new_model_and_added_edited_or_moved_images(tmp_path):
    write_results()
    write_photo(tmp_path / "day/c.png", (8, 8))
    Image.new("RGB", (8, 8)).save("day/b.png")
    write_results(value=1, names=[*NAMES, "appended"])
    assert [read_array(f"out/masks/{name}.png").min() for name in "abc"] == [1, 1, 1]
    assert Path("out/legend.csv").read_text().endswith("3,appended\n")
    shutil.move("day", "moved")
    write_results("moved", value=2, names=[*NAMES, "appended"])
    assert read_array("out/masks/a.png").min() == 2
    assert all(b"made by ddb predict" in path.read_bytes()[:128] for path in Path().glob("out/*/*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": "night"}, "another image than night/a.png"),
        ({"images": "day/a.png", "names": NAMES[::-1]}, "differ from this model's"),
        ({"names": NAMES[:2]}, "differ from this model's"),
    ],
)
def test_conflicting_run_changes_nothing(arguments, message):
    write_results()
    before = read_files()
    with pytest.raises(UserError, match=message):
        write_results(value=1, **arguments)
    assert read_files() == before


@pytest.mark.parametrize("kept_keys", [[], ["Software"], ["Software", "Comment"]])
def test_corrected_mask_is_kept_whichever_text_the_editor_keeps(kept_keys):
    write_results()
    corrected = edit_mask("out/masks/a.png", kept_keys)
    assert write_results(value=1).modified_paths == [Path("out/masks/a.png")]
    assert Path("out/masks/a.png").read_bytes() == corrected
    assert read_array("out/masks/b.png").min() == 1
    with pytest.raises(UserError, match="another image"):
        write_results("night")
    Path("out/masks/a.png").unlink()
    assert not write_results(value=1).modified_paths and read_array("out/masks/a.png").max() == 1


def test_edited_overlay_is_neither_replaced_nor_deleted():
    write_results()
    with Image.open(path := Path("out/overlays/a.jpg")) as image:
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)  # Pillow keeps one comment
    edited = path.read_bytes()
    for overlays in (True, False):
        write_results(value=1, overlays=overlays)
        assert path.read_bytes() == edited and read_array("out/masks/a.png").min() == 1


def test_released_results_are_replaced_only_by_equal_pixels():
    write_released_results(value=1)
    before = read_files()
    with pytest.raises(UserError, match="has no checksum"):
        write_results("day/a.png", value=0)
    assert read_files() == before
    write_results(value=1)
    write_results(value=2)
    assert read_array("out/masks/a.png").min() == 2


def test_masks_without_a_legend_do_not_get_a_new_one():
    write_released_results(value=1)
    Path("out/legend.csv").unlink()
    with pytest.raises(UserError, match=r"has masks but no out/legend\.csv"):
        write_results("day/b.png")


@pytest.mark.parametrize("write_count", range(6))
def test_run_resumes_after_a_kill_at_any_write(monkeypatch, write_count):
    write_results(output_directory="expected")
    replace, remaining = Path.replace, iter(range(write_count))

    def replace_or_stop(path, target):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_stop)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process cleans up nothing
        write_results()
    assert Path("out/legend.csv").exists() or not Path("out/masks").exists()
    write_results()
    assert {p.relative_to("out"): content for p, content in read_files().items()} == {
        p.relative_to("expected"): content for p, content in read_files("expected").items()
    }


@pytest.mark.parametrize(
    ("output_directory", "own_gitignore", "visible"),
    [
        ("any name/[1]", False, set()),
        (".", False, {"legend.csv"}),
        (".", True, {"legend.csv"}),
        ("results", True, {"results/legend.csv"}),
    ],
)
def test_git_ignores_results_but_not_user_files(output_directory, own_gitignore, visible):
    subprocess.run(["git", "init", "-q"], check=True)
    Path(output_directory, "masks").mkdir(parents=True)
    for name in ["notes.txt", "logo.png", "masks/README.md", *[".gitignore"] * own_gitignore]:
        Path(output_directory, name).write_text("*.log\n")
    before = list_untracked_files()
    for _ in range(2):
        write_results(output_directory=output_directory)
    assert list_untracked_files() == before | visible
    assert not own_gitignore or Path(output_directory, ".gitignore").read_text() == "*.log\n"


@pytest.mark.parametrize("output_directory", ["day/predictions", "day"])
def test_results_inside_the_image_directory_are_not_inputs(ddb, model, output_directory):
    assert (
        "Wrote 2 masks"
        in ddb("predict", model, "day", "--out", output_directory, "--confidence")[1]
    )
    edit_mask(f"{output_directory}/masks/a.png", [])
    succeeded, output = ddb("predict", model, "day", "--out", output_directory)
    assert (
        succeeded
        and "Wrote 1 masks" in output
        and f"predicted: {output_directory}/masks/a.png" in output
    )
    assert "Wrote 2 masks" in ddb("predict", model, "day", "--out", "elsewhere")[1]
    assert list(load(model)("day")) == ["a.png", "b.png"]


def test_command_rejects_a_model_with_other_classes(ddb, model, tmp_path):
    other = copy_model(model, tmp_path / "other", classes=build_classes(STREET[::-1]).model_dump())
    assert ddb("predict", model, "day", "--out", "out")[0]
    before = read_files()
    assert not ddb("predict", other, "day/a.png", "--out", "out")[0]
    assert not ddb("predict", model, "night", "--out", "out")[0]
    assert read_files() == before


def test_command_lists_the_masks_that_it_skips(ddb, model):
    Image.fromarray(np.tri(8, dtype=np.uint8)).save("day/a_mask.png")
    is_success, output = ddb("predict", model, "day", "--out", "out")
    assert is_success and "skipped: a mask" in output and "a_mask.png" in output
