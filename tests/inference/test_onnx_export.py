"""The exported files, and the documented program that runs them."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ddb import load, load_preprocessor
from ddb.core.errors import UserError
from ddb.inference import onnx_export
from ddb.models.serialization import load_model, save_model
from tests.support.inference import copy_model, write_every_image_type
from tests.support.saved_models import save_random_model

DOCS = Path(__file__).parents[2] / "docs/models.md"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    return copy_model(
        save_random_model(directory / "8_bit"), directory / "model", black=-200, white=4095
    )


@pytest.fixture(scope="module")
def graph(model_directory):
    return onnx_export.convert_to_onnx(load_model(model_directory))


def test_documented_example_reproduces_predicted_masks_without_torch(
    model_directory, graph, tmp_path, monkeypatch
):
    monkeypatch.setattr("ddb.engine.runtime._select_precision", lambda device: torch.float32)
    onnx_export.save_onnx(graph, tmp_path / "model.onnx")
    paths = write_every_image_type(tmp_path / "images", seed=2)
    (example,) = [
        code
        for code in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
        if "onnxruntime" in code
    ]
    program = (
        "import sys, numpy\n"
        "for path in sys.argv[1:]:\n"
        f"    exec({example!r}.replace('photo.jpg', path))\n"
        "    numpy.save(path + '.npy', mask)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, *paths], cwd=tmp_path, check=True)
    predictor = load(model_directory)
    for path in paths:
        assert (np.load(f"{path}.npy") == predictor(path)).mean() > 0.999, path.name

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    preprocessor = load_preprocessor(session.get_modelmeta().custom_metadata_map, window=64)
    path = tmp_path / "images/panorama.png"
    mask = preprocessor.predict_mask(path, lambda x: session.run(["logits"], {"images": x})[0])
    assert (mask == load(model_directory, window=64)(path)).mean() > 0.999
    assert (mask == predictor(path)).mean() < 0.99


def test_metadata_of_earlier_export_is_accepted_and_other_metadata_is_rejected():
    metadata = {"white": "1020", "scale": json.dumps({"short": 64, "long": None}), "classes": "[]"}
    image = load_preprocessor(metadata).read_image(np.array([[0, 400, 1020]], np.uint16))
    assert image[0, :, 0].tolist() == [0, 100, 255]
    with pytest.raises(UserError, match="scale: missing"):
        load_preprocessor({})


def test_only_cast_to_uint8_is_from_float32(graph, tmp_path):
    onnx_export.save_onnx(graph, tmp_path / "model.onnx")
    proto = onnx.load(tmp_path / "model.onnx").graph
    types = {v.name: v.type.tensor_type.elem_type for v in [*proto.value_info, *proto.output]}
    (node,) = [node for node in proto.node if types.get(node.output[0]) == onnx.TensorProto.UINT8]
    assert (node.op_type, node.output[0]) == ("Cast", "mask")
    assert types[node.input[0]] == onnx.TensorProto.FLOAT


def test_large_weights_use_external_data_file_that_is_replaced_safely(
    ddb, model_directory, graph, monkeypatch
):
    def list_data_files():
        return set(Path("out").glob("*.data"))

    command = importlib.import_module("ddb.cli.export")
    monkeypatch.setattr(command, "convert_to_onnx", lambda model: graph)
    Path("out").mkdir()
    (own_file := Path("out/model.onnx.data")).write_text("the user's")
    with monkeypatch.context() as patch:
        patch.setattr(onnx_export, "MAX_EMBEDDED_WEIGHT_BYTES", 1000)
        succeeded, output = ddb("export", model_directory, "--out", "out/model.onnx")
        (data_file,) = list_data_files() - {own_file}
        assert succeeded and str(data_file) in output

        other = load_model(model_directory)
        other.network.classifier.bias.data[0] += 100
        save_model(other, Path("other"))
        assert "differ from torch's" in ddb("export", "other", "--out", "out/model.onnx")[1]
    assert set(Path("out").iterdir()) == {own_file, data_file, Path("out/model.onnx")}

    monkeypatch.setattr(command, "measure_onnx_agreement", lambda model, path: 1)
    shutil.copy("out/model.onnx", "out/copy.onnx")
    assert ddb("export", model_directory, "--out", "out/model.onnx")[0]
    onnxruntime.InferenceSession("out/copy.onnx")
    Path("out/copy.onnx").replace("out/model.onnx")
    assert ddb("export", model_directory, "--out", "out/model.onnx")[0]
    assert list_data_files() == {own_file} and own_file.read_text() == "the user's"
