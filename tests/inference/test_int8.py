"""Prediction with int8 transformer blocks."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from timm.layers import SwiGLU
from timm.models.vision_transformer import Block

from benchmarks.predict import DEFAULT_MODEL
from ddb import evaluate_model, load
from ddb.core.errors import UserError
from ddb.engine.runtime import Runtime
from ddb.inference.int8_blocks import Int8Block
from ddb.inference.int8_graph import build_block_graph, is_supported_block, quantize_weight
from ddb.inference.precision import select_precision
from ddb.project.template import load_preset
from tests.support.inference import write_smooth_images
from tests.support.saved_models import save_random_model
from tests.support.training import FROZEN, LIGHT, TINY

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def build_block(seed=0, **options):
    torch.manual_seed(seed)
    block = Block(48, 3, **options).eval().requires_grad_(False)
    for parameter in block.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return block


def convert_block(block, is_first=False):
    return Int8Block.from_graph(build_block_graph(block, "block", is_first))


def compute_update_error(block, tokens, is_first=False):
    """Each token's error, relative to the norm of what `block` adds to it."""
    expected = block(tokens)
    error = convert_block(block, is_first)(tokens) - expected
    return error.norm(dim=2) / (expected - tokens).norm(dim=2)


@pytest.fixture(scope="module")
def frozen_directory(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("int8") / "model", FROZEN)


def test_weights_are_scaled_by_largest_value_or_pair_sum():
    weight = torch.tensor([[1.27, -1.27, 0.5], [1.0, 1.54, 0.0], [0.0, 0.0, 0.0]])
    values, scale = quantize_weight(weight)
    assert values.tolist() == [[127, -127, 50], [50, 77, 0], [0, 0, 0]]
    assert scale.tolist() == pytest.approx([0.01, 0.02, 1])


@pytest.mark.parametrize("seed", range(5))
def test_no_pair_of_products_exceeds_int16(seed):
    weight = torch.randn(200, 64, generator=torch.Generator().manual_seed(seed))
    pairs = quantize_weight(weight)[0].int().unflatten(1, (-1, 2))
    assert 255 * pairs.clamp(min=0).sum(2).max() <= 2**15 - 1
    assert 255 * pairs.clamp(max=0).sum(2).min() >= -(2**15)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"qkv_bias": True, "init_values": 0.5},
        {"proj_bias": False, "drop_path": 0.1},
        {"act_layer": lambda: torch.nn.GELU("tanh")},
    ],
    ids=["dinov2", "no_bias", "tanh"],
)
def test_block_matches_timm(options, is_first):
    block = build_block(**options)
    assert is_supported_block(block)
    assert 0 < compute_update_error(block, torch.randn(2, 30, 48), is_first).max() < 0.04


def test_products_do_not_saturate_at_largest_activations():
    block = build_block(qkv_bias=True)
    block.norm1.weight.fill_(0.01), block.norm1.bias.fill_(1)  # all quantize to nearly 255
    block.attn.qkv.weight.abs_()
    assert compute_update_error(block, torch.randn(1, 30, 48)).max() < 0.04


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True},
        {"scale_mlp_norm": True},
        {"mlp_layer": SwiGLU},
        {"act_layer": torch.nn.ReLU},
        {"norm_layer": torch.nn.RMSNorm},
    ],
)
def test_block_with_other_layers_is_unsupported(options):
    assert not is_supported_block(build_block(**options))


def test_result_depends_on_neither_batch_nor_thread_count(monkeypatch):
    block, tokens = convert_block(build_block()), torch.randn(5, 30, 48)
    tokens[0, 0, 0] = 1000
    expected = torch.cat([block(sequence[None]) for sequence in tokens])
    for thread_count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        assert torch.equal(block(tokens), expected)


@pytest.mark.parametrize(
    ("config", "runtime", "capability", "expected"),
    [
        (DEFAULT_MODEL, Runtime(CPU), "AVX2", "int8"),
        (DEFAULT_MODEL, Runtime(CPU), "AVX512", "int8"),
        (DEFAULT_MODEL, Runtime(CPU, torch.bfloat16), "AVX512", "bf16"),
        (DEFAULT_MODEL, Runtime(CPU), "DEFAULT", "fp32"),
        (DEFAULT_MODEL, Runtime(GPU), "AVX2", "fp32"),
        (DEFAULT_MODEL.model_copy(update={"architecture": "light"}), Runtime(CPU), "AVX2", "fp32"),
        (FROZEN, Runtime(CPU), "AVX2", "fp32"),
        (TINY, Runtime(GPU, torch.float16), "AVX2", "fp16"),
    ],
)
def test_auto_precision(monkeypatch, config, runtime, capability, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert select_precision("auto", runtime, config) == expected
    assert select_precision("fp32", runtime, config) == "fp32"


def test_benchmark_has_the_model_of_the_cpu_preset():
    assert load_preset("cpu")["model"] | {"pretrained": False} == DEFAULT_MODEL.model_dump()


def test_invalid_precision_is_rejected(model, frozen_directory):
    with pytest.raises(UserError, match="only on a CPU"):
        select_precision("int8", Runtime(GPU), DEFAULT_MODEL)
    with pytest.raises(UserError, match="needs a plain vision transformer"):
        load(model, "cpu", precision="int8")
    with pytest.raises(UserError, match="precision"):
        load(frozen_directory, precision="int4")


@pytest.mark.parametrize("config", [FROZEN, LIGHT], ids=["frozen", "light"])
def test_probabilities_are_close_to_float32(config, tmp_path):
    directory = save_random_model(tmp_path / "model", config)
    (path,) = write_smooth_images(tmp_path / "images", 1)
    expected, actual = (
        load(directory, "cpu", precision=name)(path, probabilities=True)
        for name in ("fp32", "int8")
    )
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.ptp(expected)


def test_copies_of_predictor_give_equal_masks(frozen_directory, tmp_path):
    predictor = load(frozen_directory, "cpu", precision="int8")
    (path,) = write_smooth_images(tmp_path / "images", 1)
    for other in (
        copy.deepcopy(predictor),
        pickle.loads(pickle.dumps(predictor)),
        predictor.copy_with_options(window=512),
    ):
        assert other.precision == "int8"
        assert np.array_equal(other(path, probabilities=True), predictor(path, probabilities=True))


def test_evaluate_scores_the_masks_of_predict(ddb, frozen_directory, tmp_path):
    paths = write_smooth_images(tmp_path / "data/images", 3)
    files = set(frozen_directory.iterdir())
    options = ["--device=cpu", "--precision=int8"]
    assert ddb("predict", frozen_directory, "data/images", "--out=out", *options)[0]
    assert set(frozen_directory.iterdir()) == files

    predictor = load(frozen_directory, "cpu", precision="int8")
    (tmp_path / "data/masks").mkdir()
    for path in paths:
        mask = np.asarray(Image.open(tmp_path / "out/masks" / path.name))
        assert np.array_equal(mask, predictor(path))
        Image.fromarray(mask).save(tmp_path / "data/masks" / path.name)
    rows = "".join(f"{name},{value}\n" for value, name in enumerate(predictor.classes))
    (tmp_path / "data/classes.csv").write_text(f"name,value\n{rows}")
    assert "mIoU 100" in ddb("evaluate", frozen_directory, "data", *options)[1]
    assert evaluate_model(predictor, "data").miou == 100
    assert evaluate_model(frozen_directory, "data", device="cpu", precision="fp32").miou < 100
    with pytest.raises(UserError, match="model runs in int8"):
        evaluate_model(predictor, "data", precision="fp32")
