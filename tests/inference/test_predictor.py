import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from benchmarks import reference
from ddb import load
from ddb.core.batch import to_image_batch
from ddb.core.errors import UserError
from ddb.inference import onnx_export
from ddb.inference.tiling import generate_tiles
from ddb.models.config import ModelConfig, Normalization
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_model
from tests.support.sample_datasets import write_photo
from tests.support.saved_models import save_random_model
from tests.support.training import FROZEN, LIGHT, TINY

IMAGE = (
    np.random.default_rng(0)
    .integers(256, size=(8, 16, 3), dtype=np.uint8)
    .repeat(8, 0)
    .repeat(8, 1)
)


def test_tiles_cover_each_pixel_once_and_fit_window():
    rng = np.random.default_rng(0)
    for height, width, window_size in rng.integers(1, 300, (200, 3)).tolist():
        pixel_indices = np.arange(height * width).reshape(height, width)
        counts = np.zeros_like(pixel_indices)
        for window, output_region, window_region in generate_tiles(
            height, width, max(window_size, 16)
        ):
            counts[output_region] += 1
            assert np.array_equal(
                pixel_indices[window][window_region], pixel_indices[output_region]
            )
            assert pixel_indices[window].size <= max(window_size, 16) ** 2
        assert (counts == 1).all()


def test_tiling_has_no_seams_when_receptive_field_is_within_margin(model):
    torch.manual_seed(0)
    local_network = Segmenter(
        nn.Conv2d(3, 4, 9, padding=4), nn.Identity(), nn.Conv2d(4, 19, 1), Normalization()
    )
    untiled, tiled, sizes = load(model, resize=1), load(model, resize=1, window=64), []
    untiled.network = tiled.network = local_network
    image = np.tile(IMAGE, (3, 2, 1))
    expected = untiled.predict(image, confidence=True)
    local_network.register_forward_pre_hook(lambda _, inputs: sizes.append(max(inputs[0].shape)))
    result = tiled.predict(image, confidence=True)
    assert len(sizes) > 12 and max(sizes) <= 64 and (result.mask == expected.mask).mean() > 0.9999
    np.testing.assert_allclose(result.confidence, expected.confidence, atol=1e-5)


def test_tta_averages_flips_takes_maximum_over_scales_and_confidence_is_softmax(model, monkeypatch):
    monkeypatch.setattr("ddb.engine.runtime._select_precision", lambda device: torch.float32)
    predictor = load(model, flip=True, zooms=[1, 2])
    network, image = load_model(model).network, to_image_batch(IMAGE, "cpu")
    logits_by_scale = []
    for scaled in (image, torch.nn.functional.interpolate(image, scale_factor=2, mode="bilinear")):
        logit_sum = reference.run_network(network, scaled)[0] + reference.run_network(
            network, scaled.flip(3)
        )[0].flip(3)
        logits_by_scale.append(reference.upsample_like(logit_sum / 2, image))
    confidence, mask = torch.maximum(*logits_by_scale)[0].detach().softmax(0).max(0)
    result = predictor.predict(IMAGE, confidence=True)
    assert (
        (result.mask == mask.numpy()).mean() > 0.999 > (load(model)(IMAGE) == mask.numpy()).mean()
    )
    np.testing.assert_allclose(result.confidence, confidence, atol=1e-4)


def test_predictor_accepts_directories_lists_and_arrays_with_any_channel_count(model, tmp_path):
    write_photo(tmp_path / "in/a/1.png", (30, 70))
    (tmp_path / "in/0.png").write_bytes(b"?")
    predictor = load(model)
    with pytest.warns(UserWarning, match="0.png cannot be read"):
        masks = predictor(tmp_path / "in")
    assert list(masks) == ["a/1.png"] and masks["a/1.png"].shape == (30, 70)
    with_alpha, flipped = np.dstack([IMAGE, IMAGE[..., 0]]), IMAGE[::-1, :, ::-1]
    rgb_mask, *other_masks = predictor([IMAGE, with_alpha, IMAGE / 255, flipped, IMAGE[:1, :1, :1]])
    assert np.array_equal(rgb_mask, other_masks[0]) and np.array_equal(rgb_mask, other_masks[1])
    assert other_masks[3].shape == (1, 1)
    with pytest.raises(UserError, match="a dict is not an image"):
        predictor({})


def test_predict_writes_overlays_and_on_request_confidence(ddb, model, tmp_path):
    Image.fromarray(IMAGE).save("x.png")
    assert ddb("predict", model, "x.png", "--out", "out", "--confidence", "--flip")[0]
    expected = load(model, flip=True).predict(IMAGE, confidence=True)
    assert (
        np.abs(np.asarray(Image.open("out/confidence/x.png")) - 255 * expected.confidence).max()
        <= 0.51
    )
    colors = expected.classes.build_palette()[expected.mask]
    assert (
        np.abs(np.asarray(Image.open("out/overlays/x.jpg")) - (IMAGE / 2 + colors / 2)).mean() < 12
    )
    assert "not an earlier prediction" in ddb("predict", model, "out/overlays", "--out", "out")[1]
    assert ddb("predict", model, "x.png", "--out", "out", "--no-overlays")[0]
    assert [path.name for path in (tmp_path / "out").glob("*/*")] == ["x.png"]
    write_photo(tmp_path / "mine/overlays/x.jpg", (8, 8))
    assert (
        "x.jpg is not an earlier prediction" in ddb("predict", model, "x.png", "--out", "mine")[1]
    )


def test_truncated_file_raw_sidecar_and_long_name_do_not_abort_prediction(ddb, model, tmp_path):
    frames = [Image.fromarray(IMAGE), Image.fromarray(IMAGE[::-1])]
    for name in ("b.jpg", "c" * 251 + ".png"):
        write_photo(tmp_path / "in" / name, (8, 8))
    frames[0].save(truncated_path := tmp_path / "in/a.tif", save_all=True, append_images=frames[1:])
    truncated_path.write_bytes(truncated_path.read_bytes()[: truncated_path.stat().st_size // 2])
    (tmp_path / "in/b.CR2").write_bytes(b"raw")
    succeeded, output = ddb("predict", model, "in", "--out", "out")
    assert not succeeded and all(text in output for text in ("Wrote 2", "a.tif cannot", "b.CR2 is"))


def _flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def _write_newer_format_version(path):
    path.write_text(json.dumps({"format_version": 2, "other": []}))


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.safetensors", _flip_bit, "is damaged"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        ("model.safetensors", lambda path: path.unlink(), "is missing"),
        ("model.json", lambda path: path.write_text(path.read_text()[:99]), "is damaged"),
        (
            "model.json",
            _write_newer_format_version,
            "format version 2, and this ddb reads 1; upgrade",
        ),
    ],
)
def test_corrupt_or_newer_model_error_names_file(ddb, model, name, corrupt, message):
    Image.fromarray(IMAGE).save("x.png")
    corrupt(model / name)
    succeeded, output = ddb("predict", model, "x.png", "--out", "out")
    assert not succeeded and str(model / name) in output and message in output


@pytest.mark.parametrize(
    "params",
    [
        TINY,
        pytest.param(ModelConfig(), marks=pytest.mark.slow),
        pytest.param(
            ModelConfig(architecture="diga", encoder="tu-test_resnet", test_zooms=[1, 0.5]),
            marks=pytest.mark.slow,
        ),
        pytest.param(LIGHT, marks=pytest.mark.slow),
        pytest.param(FROZEN.model_copy(update={"test_zooms": [1, 1.333]}), marks=pytest.mark.slow),
    ],
    ids=["cnn", "paper", "diga", "light", "frozen"],
)
def test_onnx_masks_match_torch_at_dynamic_input_sizes(ddb, tmp_path, params):
    directory = save_random_model(tmp_path / "model", params)
    succeeded, output = ddb("export", directory, "--out", "model.onnx")
    assert succeeded, output
    session, network = onnxruntime.InferenceSession("model.onnx"), load_model(directory).network
    assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[0] == "road"
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    for shape in ((1, 3, 33, 47), (2, 3, 128, 256), (1, 3, 201, 90)):
        images = torch.rand(shape)
        expected = network.predict(images).numpy()
        assert len(np.unique(expected)) > 1
        assert (session.run(["mask"], {"images": images.numpy()})[0] == expected).mean() >= 0.999

    network.classifier.weight.data = network.classifier.weight.data.flip(0)
    with pytest.raises(UserError, match="differ from torch's"):
        onnx_export.measure_onnx_agreement(
            load_model(directory)._replace(network=network), (tmp_path / "model.onnx").read_bytes()
        )
    assert (
        "not an earlier export"
        in ddb("export", directory, "--out", directory / "model.safetensors")[1]
    )


def test_cli_import_loads_no_heavy_modules():
    heavy_modules = {"torch", "numpy", "mlflow", "dvc", "pydantic"}
    code = f"import sys, ddb.cli; print({heavy_modules} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
