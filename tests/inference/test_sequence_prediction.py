"""`ddb predict` and the Python API on volumes, stacks and videos."""

import json
from pathlib import Path

import av
import cv2
import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

from ddb import load
from ddb.inference.prediction import Prediction
from ddb.inference.predictor import Predictor
from tests.support.frames import (
    SERIES_AFFINE,
    read_frames,
    sample_volume,
    write_dicom,
    write_nifti,
    write_series,
    write_video,
)
from tests.support.inference import read_array
from tests.support.sample_datasets import STREET
from tests.support.saved_models import save_random_model

VOLUME = sample_volume(high=256, dtype=np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def predict(ddb, model, monkeypatch):
    """Run the command with a network that predicts each pixel's first channel modulo 3."""

    def segment_decoded(self, decoded, confidence=False, *, probabilities=False):
        levels = decoded.image[..., 0]
        one_hot = np.float32(levels % 3 == np.arange(3)[:, None, None]) if probabilities else None
        confidence_map = levels / 255 if confidence else None
        return Prediction(decoded.image, levels % 3, confidence_map, self.metadata.classes, one_hot)

    def run_predict(*arguments):
        succeeded, output = ddb("predict", model, *arguments, "--out=out")
        assert succeeded, output
        return output

    monkeypatch.setattr(Predictor, "segment_decoded", segment_decoded)
    return run_predict


def test_nifti_comes_back_on_its_own_grid(predict, model):
    codes = ["LPS", "RAI", "SRA", "PIL", "ALS", "ILP", "RSP"]
    for name in codes:
        write_nifti(Path(f"in/{name}.nii.gz"), VOLUME, axis_codes=name)
    predict("in", "--confidence")
    arrays = load(model)("in", probabilities=True)
    for name in codes:
        image, mask = (nibabel.load(f"{path}/{name}.nii.gz") for path in ("in", "out/masks"))
        assert_array_equal(mask.dataobj, np.asarray(image.dataobj) % 3, strict=True)
        assert_array_equal(mask.affine, image.affine)
        assert_array_equal(nibabel.load(f"out/confidence/{name}.nii.gz").dataobj, image.dataobj)
        assert_array_equal(arrays[name].argmax(0), mask.dataobj)


def test_series_comes_back_as_nifti_and_is_a_valid_source(predict, model):
    paths = write_series(Path("in/p1"), VOLUME, "IM{}", orientation=(-1, 0, 0, 0, 1, 0))
    write_dicom(Path("in/DICOMDIR"), None, SOPClassUID=uid.MediaStorageDirectoryStorage)
    output = predict("in", "--overlays")
    assert "Wrote 1 mask" in output
    assert "skipped: a DICOM report" in output
    mask = nibabel.load("out/masks/p1.nii.gz")
    assert_array_equal(mask.dataobj, VOLUME.T % 3)
    assert_allclose(mask.affine, SERIES_AFFINE * [-1, 1, -1, 1], atol=1e-6)
    assert len(list(Path("out/overlays/p1").iterdir())) == 4
    assert_array_equal(load(model)("in")["p1"], VOLUME % 3)
    assert_array_equal(load(model)(paths[2]), VOLUME[2] % 3)

    predict("in")  # replaces its own results
    predict(paths[2])
    assert_array_equal(read_array(f"out/masks/{paths[2].name}.png"), VOLUME[2] % 3)
    Path(f"out/masks/{paths[2].name}.png").unlink()
    Path("in").rename("out/images")
    images, masks = read_frames(Path("out"))
    assert_array_equal(masks, np.array(images) % 3)


def test_hyperstack_comes_back_with_its_axes_and_spacing(predict, model):
    values = sample_volume(shape=(2, 3, 6, 5), high=256, dtype=np.uint8)
    metadata = {"axes": "TZYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite("a.tif", values, imagej=True, resolution=(4, 4), metadata=metadata)
    predict("a.tif")
    with tifffile.TiffFile("out/masks/a.tif") as tiff:
        assert_array_equal(tiff.asarray(), values % 3)
        assert (tiff.series[0].axes, tiff.imagej_metadata["spacing"]) == ("TZYX", 2.5)
        assert tiff.pages[0].resolution == (4, 4)
    assert_array_equal(cv2.imreadmulti("out/masks/a.tif", flags=0)[1], values.reshape(6, 6, 5) % 3)
    assert_array_equal(load(model)("a.tif"), values % 3)


@pytest.mark.parametrize("size", [(16, 24), (15, 21)])
def test_video_comes_back_upright_with_its_timing(predict, model, size):
    clip, times = (
        sample_volume(shape=(5, *size, 3), high=256, dtype=np.uint8),
        [0, 10, 200, 240, 900],
    )
    write_video(Path("a.mp4"), clip, "libx264rgb", times, (90,), crf="0")
    predict("a.mp4")
    expected = np.rot90(clip[..., 0], axes=(1, 2)) % 3
    assert_array_equal(
        [read_array(path) for path in sorted(Path("out/masks/a").iterdir())], expected
    )
    assert_array_equal(load(model)("a.mp4"), expected)
    with av.open("out/overlays/a.mp4") as container:
        frames = list(container.decode(video=0))
    assert_allclose([1000 * frame.time for frame in frames], times)
    assert (frames[0].height, frames[0].width, frames[0].rotation) == (*size[::-1], 0)


def test_overlay_video_has_the_overlay_colors_and_frame_rate(predict, model):
    clip = np.full((3, 16, 16, 3), [200, 30, 90], np.uint8)
    predict(write_video(Path("a.mkv"), clip, "ffv1"))
    capture = cv2.VideoCapture("out/overlays/a.mp4")
    color = np.frombuffer(bytes.fromhex(load(model).metadata.classes.colors[2][1:]), np.uint8)
    assert_allclose(capture.read()[1][8, 8, ::-1], clip[0, 0, 0] / 2 + color / 2, atol=4)
    assert (capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)) == (25, 3)


def test_damaged_volume_leaves_no_result_and_stops_no_other(ddb, model):
    path = write_nifti(Path("in/a.nii.gz"), sample_volume(shape=(9, 32, 32), high=256))
    path.write_bytes(path.read_bytes()[:-900])
    write_nifti(Path("in/b.nii"), VOLUME[:2])
    Path("in/c.dcm").write_text("not DICOM")
    succeeded, output = ddb("predict", model, "in", "--out=out")
    assert not succeeded
    assert "2 problem(s)" in output
    assert [path.name for path in Path("out/masks").iterdir()] == ["b.nii.gz"]


def test_evaluate_agrees_with_predict(ddb, model):
    write_nifti(Path("data/val/images/a.nii.gz"), VOLUME[:2], axis_codes="SRA")
    labels = load(model)("data/val/images/a.nii.gz")
    Path("data/val/masks").mkdir()
    affine = nibabel.load("data/val/images/a.nii.gz").affine
    nibabel.save(nibabel.Nifti1Image(labels, affine), "data/val/masks/a.nii.gz")
    rows = "".join(f"{name},{value}\n" for value, name in enumerate(STREET))
    Path("data/classes.csv").write_text(f"name,value\n{rows}")
    for command in (
        ["evaluate", model, "data", "--json=score.json"],
        ["rank", model, model, "--images=data"],
        ["check", "data"],
    ):
        succeeded, output = ddb(*command)
        assert succeeded, output
    assert len(np.unique(labels)) > 1
    assert json.loads(Path("score.json").read_text())["miou"] == 100


def test_videos_among_photographs_are_skipped(predict, model):
    Path("photos").mkdir()
    for name in ("a", "b"):
        cv2.imwrite(f"photos/{name}.png", VOLUME[0])
    for name in ("a.mov", "flight.mp4"):  # the first is a Live Photo's
        Path("photos", name).write_bytes(b"not read")
    assert "a video among still images" in " ".join(predict("photos").split())
    assert sorted(path.name for path in Path("out/masks").iterdir()) == ["a.png", "b.png"]
    with pytest.warns(UserWarning, match="a video among still images"):
        assert list(load(model)("photos")) == ["a.png", "b.png"]
