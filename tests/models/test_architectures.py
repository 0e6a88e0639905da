"""Contract tests that every architecture must pass."""

import json
from typing import get_args

import pytest
import segmentation_models_pytorch as smp
import torch

from benchmarks import reference
from ddb.core.batch import to_float_images
from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.methods.ckd import Ckd, CkdConfig
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.prototypes import compute_prototypes
from ddb.models.config import Architecture, ModelConfig, Normalization
from ddb.models.serialization import ModelBundle, ModelMetadata, load_model, save_model
from tests.support.networks import NETWORKS
from tests.support.training import (
    CLASSES,
    CPU,
    FIXED_MASK_BRIDGE,
    FROZEN,
    LIGHT,
    TINY,
    build_network,
    build_teacher,
    sample_ddb_batches,
    train_steps,
)

DPT_OPTIONS = {"decoder_intermediate_channels": [8, 8, 8, 8], "decoder_fusion_channels": 16}
MODELS = [
    TINY,
    FROZEN,
    LIGHT,
    *(
        ModelConfig(architecture=name, encoder="tu-test_resnet")
        for name in get_args(Architecture)
        if name not in ("dpt", "light", "frozen", *NETWORKS)
    ),
    *NETWORKS.values(),
    ModelConfig(architecture="dpt", encoder="tu-test_vit", options=DPT_OPTIONS),
    ModelConfig(architecture="unet", encoder="resnet18"),
    ModelConfig(architecture="segformer", encoder="mit_b0"),
    ModelConfig(architecture="fpn", encoder="tu-swin_tiny_patch4_window7_224"),
]
parametrize_models = pytest.mark.parametrize(
    "model", MODELS, ids=lambda m: f"{m.architecture}-{m.encoder}"
)


def test_every_smp_architecture_is_supported():
    assert set(get_args(Architecture)) == {
        "paper",
        "diga",
        "light",
        "frozen",
        "ocr",
        "daformer",
        "hrda",
        *smp.MODEL_ARCHITECTURES_MAPPING,
    }


@parametrize_models
def test_prepare_for_inference_preserves_logits_and_fuses_batch_norm(model):
    network, images = build_network(model=model), torch.rand(2, 3, 128, 128)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                values.data.uniform_(0.5, 1.5)
    expected = network.eval().forward_padded(images).output.logits
    actual = CPU.prepare_for_inference(network).forward_padded(images).output.logits
    assert (actual - expected).abs().max() < 1e-3 * expected.abs().max()
    if "resnet" in model.encoder:
        assert not any(
            isinstance(layer, torch.nn.BatchNorm2d) for layer in network.encoder.modules()
        )


@parametrize_models
def test_prediction_and_prototypes_support_any_image_size(model):
    network = build_network(model=model).eval()
    for size in ((1, 1), (37, 90), (131, 65)):
        image = torch.rand(1, 3, *size)
        assert network.predict(image).shape == (1, *size)
        assert compute_prototypes(network, [image], 1).support.sum() >= 1


@parametrize_models
def test_adaptive_ensemble_matches_reference_and_ckd_and_dpdb_train(model):
    teachers = [build_teacher(1, model), build_teacher(2, model)]
    dpdb_batch, ckd_batch = sample_ddb_batches(teachers[0].network.compute_padded_side(64))
    reference_teachers = [(network, prototypes.centres) for network, prototypes in teachers]
    expected = reference.compute_ensemble_scores(
        reference_teachers, to_float_images(ckd_batch.target.images), hard=True, adaptive=True
    )
    ckd = Ckd(build_network(0, model), teachers, CkdConfig(), CPU)
    scores = ckd.compute_targets(ckd_batch.target, ckd_batch.strong_transform).class_scores
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=1e-3)
    assert (train_steps(ckd, ckd_batch) > 0).all()
    assert (
        train_steps(Dpdb(ckd.network, FIXED_MASK_BRIDGE, DpdbConfig(), CPU), dpdb_batch) > 0
    ).all()


def test_predictions_are_the_argmax_of_logits_upsampled_twice():
    network, image = build_network().eval(), torch.rand(2, 3, 64, 96)
    logits = reference.upsample_like(
        reference.run_network(network, image)[0], torch.empty(150, 200)
    )
    assert logits.argmax(1).unique().numel() > 1
    assert (network.predict(image, (150, 200)) == logits.argmax(1)).float().mean() > 0.9999


def test_padding_uses_mean_color_and_does_not_shift_prediction():
    network, image = build_network().eval(), torch.rand(1, 3, 50, 70)
    assert (network.pad_images(image)[..., 50:, :] == network.mean).all()
    assert torch.equal(
        network.predict(image), network.predict(network.pad_images(image))[:, :50, :70]
    )


@pytest.mark.parametrize(
    "model",
    [
        ModelConfig(architecture="unet", encoder="nonesuch"),
        ModelConfig(architecture="unet", encoder="tu-nonesuch"),
        ModelConfig(architecture="unet", encoder="resnet18", options={"nonesuch": 1}),
        ModelConfig(architecture="unet", encoder="tu-resnet18", options={"nonesuch": 1}),
        ModelConfig(encoder="tu-resnet18", options={"nonesuch": 1}),
    ],
)
def test_unknown_encoder_or_option_is_named_in_error(model):
    with pytest.raises(UserError, match="nonesuch"):
        build_network(model=model)


@pytest.fixture
def saved_model(tmp_path):
    metadata = ModelMetadata(
        model=TINY,
        classes=Classes(names=list("abcdé"), colors=["#000000"] * CLASSES),
        normalisation=Normalization(),
        scale=Scale(short=64),
    )
    method = Dpdb(build_network(), FIXED_MASK_BRIDGE, DpdbConfig(), CPU)
    train_steps(method, sample_ddb_batches()[0])
    model = ModelBundle(method.network.eval(), metadata)
    save_model(model, tmp_path)
    return model


def test_trained_model_round_trips_through_save_and_load(saved_model, tmp_path):
    loaded, image = load_model(tmp_path), torch.rand(1, 3, 64, 64)
    assert loaded.metadata.model_copy(update={"weights_sha256": None}) == saved_model.metadata
    assert torch.equal(
        CPU.move_to_device(loaded.network)(image).logits, saved_model.network(image).logits
    )


def test_load_model_rejects_corrupt_weights_and_newer_format_version(saved_model, tmp_path):
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is missing, damaged"):
        load_model(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        load_model(tmp_path)
