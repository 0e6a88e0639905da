"""Networks for any number of bands."""

import pytest
import torch
from torch.nn import functional as F

from ddb.core.errors import UserError
from ddb.core.intensity import Band, IntensityFields
from ddb.engine.runtime import Runtime
from ddb.models.band_adaptation import compute_band_normalization
from ddb.models.band_stem import list_band_parameters
from ddb.models.config import ModelConfig, Normalization
from ddb.models.frozen_vit import PIXEL_CHANNELS
from ddb.models.pretrained import load_encoder
from ddb.models.serialization import save_weights
from tests.models.test_architectures import MODELS
from tests.support.bands import build_band_network
from tests.support.training import CPU, FROZEN, LIGHT, TINY, build_network

PARALLEL_STEM = ModelConfig(architecture="fpn", encoder="mobileone_s0")
STANDARDIZED_STEM = ModelConfig(architecture="fpn", encoder="tu-test_nfnet")
PADDED_STEM = ModelConfig(architecture="fpn", encoder="efficientnet-b0")


def denormalize(network, values):
    return values * network.std + network.mean


def load_rgb_weights(network, rgb_network, model, directory):
    save_weights(rgb_network.encoder, directory)
    load_encoder(network, model, directory)
    return network.eval()


@pytest.mark.parametrize(
    ("band_count", "has_rgb", "select_rgb"),
    [
        (1, False, lambda bands: bands.repeat(1, 3, 1, 1)),
        (2, False, lambda bands: torch.stack([bands[:, 0], bands.mean(1), bands[:, 1]], 1)),
        (3, False, lambda bands: bands),
        (4, True, lambda bands: bands[:, :3]),
        (12, False, lambda bands: bands.unflatten(1, (3, 4)).mean(2)),
    ],
)
@pytest.mark.parametrize("model", [TINY, LIGHT, FROZEN], ids=lambda model: model.architecture)
def test_loaded_encoder_equals_pretrained_encoder(model, band_count, has_rgb, select_rgb, tmp_path):
    rgb_network, values = build_network(1, model).eval(), torch.randn(1, band_count, 64, 64)
    network = build_band_network(band_count, has_rgb, model)
    load_rgb_weights(network, rgb_network, model, tmp_path)
    actual = network.encode(denormalize(network, values))[-1]
    expected = rgb_network.encode(denormalize(rgb_network, select_rgb(values)))[-1]
    # A frozen encoder's band values follow its tokens.
    torch.testing.assert_close(actual[:, :48], expected[:, :48], atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [*MODELS, STANDARDIZED_STEM, PADDED_STEM],
    ids=lambda model: f"{model.architecture}-{model.encoder}",
)
def test_every_architecture_learns_from_and_predicts_with_further_bands(model, tmp_path):
    network = build_band_network(5, True, model)
    load_rgb_weights(network, build_network(1, model), model, tmp_path)
    images = torch.rand(1, 5, 70, 90)
    expected = network.forward_padded(images).output.logits
    expected.square().sum().backward()
    parameters = list_band_parameters(network.encoder) or network.decoder.band_decoder.parameters()
    assert all(parameter.grad.any() for parameter in parameters)
    actual = CPU.prepare_for_inference(network).forward_padded(images).output.logits
    assert (actual - expected).abs().max() < 1e-3 * expected.abs().max()


def test_every_convolution_of_parallel_stem_is_adapted():
    network = build_band_network(5, True, PARALLEL_STEM).eval()
    assert len(list_band_parameters(network.encoder)) == 2
    assert network.predict(torch.rand(1, 5, 64, 64)).shape == (1, 64, 64)


def test_encoder_without_image_convolution_is_rejected():
    with pytest.raises(UserError, match="cannot take 4 bands"):
        build_band_network(4, True, ModelConfig(architecture="fpn", encoder="tu-tresnet_m"))


@pytest.mark.parametrize(("band_count", "channel_count"), [(1, 16), (13, 208), (200, 456)])
def test_every_band_reaches_frozen_decoder_at_bounded_cost(band_count, channel_count):
    network = build_band_network(band_count, False, FROZEN).eval()
    (encoding,) = network.encode(images := torch.rand(1, band_count, 32, 32))
    token_channels = network.encoder.token_channels
    assert encoding.shape[1] == token_channels + channel_count + PIXEL_CHANNELS
    band_values = encoding[:, token_channels:-PIXEL_CHANNELS]
    patch_features, _ = network.decoder.band_decoder(band_values)
    means = F.avg_pool2d((images - network.mean) / network.std, 8)
    expected = network.decoder.band_decoder.patches(means)
    torch.testing.assert_close(patch_features, expected, atol=1e-4, rtol=0)


def test_cached_band_values_keep_float16_precision_under_bfloat16():
    runtime = Runtime(torch.device("cpu"), torch.bfloat16)
    network = runtime.prepare_for_inference(build_band_network(4, True, FROZEN).eval())
    cells = torch.randn(1, 4, 24, 20).clamp(-2, 2)
    (encoding,) = network.encode(denormalize(network, F.interpolate(cells, scale_factor=2)))
    band_values = encoding.half().float()[:, network.encoder.token_channels : -PIXEL_CHANNELS]
    torch.testing.assert_close(F.pixel_shuffle(band_values, 4), cells, atol=2**-10, rtol=0)
    assert network.decoder.band_decoder.cells[0].weight.dtype == torch.float32
    assert network.decode([encoding]).logits.isfinite().all()


def test_normalization_pools_datasets_and_does_not_amplify_constant_band():
    def build_dataset(*moments):
        bands = [
            Band(index=index, black=0, white=1, mean=mean, std=std)
            for index, (mean, std) in enumerate(moments, start=1)
        ]
        return IntensityFields(bands=bands)

    datasets = [build_dataset((0.2, 0.4), (0.5, 1e-6)), build_dataset((0.8, 0.4), (0.5, 1e-6))]
    normalization = compute_band_normalization(datasets)
    assert normalization.mean == pytest.approx((0.5, 0.5))
    assert normalization.std == pytest.approx((0.5, 1)) and normalization.layout == "no_rgb"
    assert compute_band_normalization([IntensityFields()]) is None
    assert Normalization().model_dump().keys() == {"mean", "std"}
