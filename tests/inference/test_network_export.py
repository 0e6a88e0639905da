"""ONNX exports of OCR, DAFormer and HRDA."""

import numpy as np
import onnxruntime
import pytest
import torch

from ddb.core.upsampling import upsample
from ddb.inference.onnx_export import convert_to_onnx, measure_onnx_agreement, save_onnx
from ddb.models.serialization import load_model
from tests.support.networks import NETWORKS
from tests.support.saved_models import save_random_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "encoder"),
    [("ocr", "tu-hrnet_w18_small"), ("daformer", "mit_b0"), ("hrda", "mit_b0")],
)
def test_onnx_masks_equal_torch_masks(name, encoder, tmp_path):
    config = NETWORKS[name].model_copy(update={"encoder": encoder})
    model = load_model(save_random_model(tmp_path / "model", config))
    images = upsample(torch.rand(2, 3, 9, 11), (100, 150))
    # With the statistics of these images, the predicted class varies between pixels.
    for layer in model.network.list_unfrozen_batch_norms():
        layer.train().momentum = 1
    with torch.no_grad():
        model.network.forward_heads(model.network.pad_images(images))
    model.network.eval()

    save_onnx(convert_to_onnx(model), path := tmp_path / "model.onnx")
    assert measure_onnx_agreement(model, path) >= 0.999
    (mask,) = onnxruntime.InferenceSession(path).run(["mask"], {"images": images.numpy()})
    assert len(np.unique(mask)) > 2
    assert (mask == model.network.predict(images).numpy()).mean() >= 0.999
