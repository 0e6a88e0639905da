"""ddb export --int8"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ddb import load, load_preprocessor
from ddb.core.errors import UserError
from ddb.inference.int8_verification import (
    generate_calibration_batches,
    measure_int8_agreement,
    read_sample_windows,
)
from ddb.models.config import ModelConfig
from ddb.models.serialization import load_model
from tests.support.inference import write_smooth_images
from tests.support.saved_models import save_random_model
from tests.support.training import FROZEN, TINY


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [TINY, FROZEN.model_copy(update={"test_zooms": [1, 1.333]})], ids=["cnn", "frozen"]
)
def test_export_has_int8_weights_and_independent_images(ddb, tmp_path, config):
    directory = save_random_model(tmp_path / "model", config)
    paths = write_smooth_images(tmp_path / "images", 10)
    for _ in range(1 + (config is TINY)):  # an int8 export may be overwritten too
        succeeded, output = ddb("export", directory, "--out=model.onnx", "--int8=images")
        assert succeeded and "On 2 of the images" in output, output

    proto = onnx.load("model.onnx")
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    weight_bytes = [
        len(tensor.raw_data)
        for tensor in proto.graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8
    ]
    weight_count = sum(p.numel() for p in load_model(directory).network.parameters())
    assert 0.7 * weight_count < sum(weight_bytes) < 1.1 * weight_count

    session = onnxruntime.InferenceSession("model.onnx")

    def compute_logits(images):
        return session.run(["logits"], {"images": images})[0]

    preprocessor = load_preprocessor(session.get_modelmeta().custom_metadata_map)
    mask = preprocessor.predict_mask(paths[1], compute_logits)
    expected = load(directory, "cpu", precision="fp32")(paths[1])
    assert len(np.unique(expected)) > 1 and (mask == expected).mean() > 0.85
    batch = torch.rand(2, 3, 70, 90).numpy()
    batch[0] *= 0.2
    assert np.allclose(compute_logits(batch)[:1], compute_logits(batch[:1]), atol=1e-5)

    other = load_model(directory)
    other.network.classifier.weight.data = other.network.classifier.weight.data.flip(0)
    with pytest.raises(UserError, match="too inaccurate in int8"):
        measure_int8_agreement(other, Path("model.onnx"), [preprocessor.read_image(paths[0])])


@pytest.mark.parametrize(("image_count", "expected"), [(1, (1, 1)), (2, (1, 1)), (40, (28, 4))])
def test_verification_images_are_held_out(model, tmp_path, image_count, expected):
    write_smooth_images(tmp_path / "images", image_count)
    calibration, verification = read_sample_windows(load(model).preprocessor, tmp_path / "images")
    assert (len(calibration), len(verification)) == expected
    distinct = {window.tobytes() for window in [*calibration, *verification]}
    assert len(distinct) == min(image_count, 32)


def test_calibration_tiles_are_small_and_cover_the_window():
    window = np.tile(np.arange(900, dtype=np.uint16)[:, None], (200, 1, 1))
    batches = list(generate_calibration_batches([window]))
    assert max(max(batch.shape) for batch in batches) <= 384
    assert len(torch.cat([batch.flatten() for batch in batches]).unique()) == 900


def test_invalid_request_writes_nothing(ddb, model, tmp_path):
    write_smooth_images(tmp_path / "images", 1)
    (tmp_path / "empty").mkdir()
    config = ModelConfig(architecture="segformer", encoder="mit_b0")
    segformer = save_random_model(tmp_path / "segformer", config)
    for arguments, message in [
        ([model, "--int8=missing"], "missing"),
        ([model, "--int8=empty"], "empty"),
        ([model, "--target=night"], "apply to the images of --int8"),
        ([segformer, "--int8=images"], "needs a CNN or a plain vision transformer"),
    ]:
        succeeded, output = ddb("export", *arguments, "--out=model.onnx")
        assert not succeeded and message in output, output
        assert not list(tmp_path.glob("*model.onnx*"))
