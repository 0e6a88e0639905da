"""Every case of ../shared/cases gives the result that its README states."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from ddb import load, load_dataset
from ddb.core.batch import SampleContext
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.params_file import parse_yaml
from ddb.core.visualization import to_display_image
from ddb.data.prepared_dataset import LabeledSplit, PreparedDataset
from ddb.data.samplers import LabeledCropSampler, SamplingConfig
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.decoding.image_conversion import resize_mask
from ddb.ingestion.prepare import DatasetWriter
from ddb.project import configure
from ddb.project.template import load_preset
from tests.support.annotations import build_mask, collect_problems
from tests.support.catalog import run_catalog_stage

CASES = Path(__file__).parents[3] / "shared/cases"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="needs the sample cases")


def load_case(name):
    return load_dataset(CASES / name / "dataset")


@pytest.mark.parametrize("name", sorted(path.parent.name for path in CASES.glob("*/expected")))
def test_masks_are_the_expected_ones(name):
    dataset = load_case(name)
    assert len(dataset) and len(dataset.classes) == 2
    for sample in dataset:
        expected = np.asarray(Image.open(CASES / name / "expected" / f"{sample.path.stem}.png"))
        np.testing.assert_equal(sample.mask, expected)
    assert collect_problems(dataset.path) == []


@pytest.mark.parametrize(
    ("name", "outline"), [("yolo_seg", 1), ("labelme_json", 1), ("label_studio_json", 0)]
)
def test_annotation_files_are_read(name, outline):
    dataset = load_case(name)
    expected = build_mask((1, 24, 48 + outline, 24, 72 + outline), size=(96, 96))
    np.testing.assert_equal([sample.mask for sample in dataset], [expected] * len(dataset))
    assert dataset.classes == ["background", "object"] and collect_problems(dataset.path) == []


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("coco_backup", r"instances\.json.*instances_old\.json"),
        ("coco_duplicate_id", "share the id"),
        ("coco_short_rle", "run lengths"),
        ("coco_nan_coordinate", "finite number"),
    ],
)
def test_invalid_coco_is_refused(name, pattern):
    (problem,) = collect_problems(CASES / name / "dataset")
    assert re.search(pattern, problem)


@pytest.mark.parametrize(
    ("name", "sample_count", "channel_count"),
    [
        ("bare_splits", 2, 3),
        ("geo_rgbn8", 2, 4),
        ("geo_4band16", 2, 4),
        ("geo_nodata8", 2, 3),
        ("tiff_stack", 10, 3),
        ("dicom", 2, 3),
        ("nifti", 10, 3),
        ("video", 5, 3),
    ],
)
def test_unlabeled_files_are_read(name, sample_count, channel_count):
    dataset = load_case(name)
    assert [sample.image.shape[2] for sample in dataset] == [channel_count] * sample_count
    assert ("bands in use" in repr(dataset)) == (channel_count == 4)
    assert collect_problems(dataset.path) == []


def test_large_scene_is_read_in_windows():
    dataset = load_case("geo_196_megapixels")
    assert len(dataset) > 1 and dataset[-1].image.size < 10**8


def test_band_interleaving_does_not_change_colors():
    planar, interleaved = (load_case(name)[0] for name in ("planar_rgb16", "gdal_default_uint16"))
    np.testing.assert_equal(planar.image, interleaved.image)


@pytest.mark.parametrize(
    "name", ["nodata_border", "narrow_range_thermal", "float_rgb", "signed_image"]
)
def test_images_have_full_contrast(name):
    assert np.ptp(to_display_image(load_case(name)[0].image)) > 200


def test_duplicates_stay_in_one_split(tmp_path):
    config = TargetConfig(path=str(CASES / "duplicate_target/dataset"))
    names = DatasetWriter(config, DataConfig(scale=Scale(short=16))).write(tmp_path / "out").names
    train, val = ({re.findall(r"\d+", name)[0] for name in names[s]} for s in ("train", "val"))
    assert train and val and not train & val


def test_recompressed_val_images_are_refused_as_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, target = (str(CASES / n / "dataset") for n in ("recompressed_source", "split_target"))
    with pytest.raises(UserError, match="holds images that the target"):
        run_catalog_stage({"s": {"path": source}}, {"t": {"path": target}})


def test_small_objects_survive_the_default_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(configure, "validate_models", lambda config: None)
    path = CASES / "small_objects/dataset"
    text = configure.render_params_file(tmp_path / "p", "cpu", [path], [path], [])
    scale = Scale(**parse_yaml(text, "params.yaml")["data"]["scale"])
    mask = load_dataset(path)[0].mask
    assert cv2.connectedComponents(resize_mask(mask, scale.compute_size(*mask.shape)))[0] > 95


def test_small_lesion_is_in_nearly_every_crop(tmp_path):
    config = DatasetConfig(path=str(CASES / "small_lesion/dataset"))
    manifest = DatasetWriter(config, DataConfig(scale=Scale(short=1024))).write(tmp_path / "out")
    split = LabeledSplit([PreparedDataset(tmp_path / "out")], manifest.classes)
    sampling = SamplingConfig(**load_preset("cpu")["sampling"])
    sampler = LabeledCropSampler(split, sampling)
    assert sum((sampler(SampleContext(0, i)).labels == 1).any() for i in range(200)) >= 193


@pytest.mark.filterwarnings("ignore:.*scaled to 8 bits")
def test_pillow_image_gives_the_mask_of_its_file(model):
    path, predictor = CASES / "pillow_rgb16_inference/dataset/a.tif", load(model)
    with Image.open(path) as image:
        np.testing.assert_equal(predictor(image), predictor(path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*scaled to 8 bits")
def test_onnx_preprocessing_gives_the_predicted_masks(model, monkeypatch):
    import onnxruntime
    import torch

    from ddb import load_preprocessor
    from ddb.inference.onnx_export import convert_to_onnx, save_onnx
    from ddb.models.serialization import load_model

    monkeypatch.setattr("ddb.engine.runtime._select_precision", lambda device: torch.float32)
    save_onnx(convert_to_onnx(load_model(model)), model / "model.onnx")
    session = onnxruntime.InferenceSession(model / "model.onnx")
    preprocessor = load_preprocessor(session.get_modelmeta().custom_metadata_map)
    for path in (CASES / "onnx_preprocessing/dataset").iterdir():
        mask = preprocessor.predict_mask(path, lambda x: session.run(["logits"], {"images": x})[0])
        assert (mask == load(model)(path)).mean() > 0.999
