"""OCR, DAFormer and HRDA, against their published sizes and plain versions of their equations."""

from functools import partial

import pytest
import torch
from torch import nn

from benchmarks import reference_networks as reference
from ddb.core.errors import UserError
from ddb.models import hrda
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.ocr import pool_regions
from tests.support.networks import BOX_POSITIONS, NETWORKS
from tests.support.training import CLASSES, build_network


def count_parameters(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def build_hrda(detail_size=32):
    """In eval mode, with an attention that varies from 0 to 1 between cells."""
    model = NETWORKS["hrda"]
    options = model.options | {"detail_size": detail_size}
    network = build_network(model=model.model_copy(update={"options": options}))
    for classifier in (network.classifier, network.decoder.attention[-1]):
        nn.init.normal_(classifier.weight)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        network.forward_heads(torch.rand(2, 3, 128, 128))
    return network.eval().requires_grad_(False)


def assert_maps_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("architecture", "encoder", "head_count", "total_count"),
    [
        ("ocr", "tu-hrnet_w48", 5_047_558, 70_372_678),
        ("daformer", "mit_b5", 3_712_275, 85_155_283),
        ("hrda", "mit_b5", 3_712_275 + 530_707, 85_685_990),
    ],
)
def test_parameter_counts_equal_the_references(
    architecture, encoder, head_count, total_count, monkeypatch
):
    # MiT reads the values of its stochastic depth schedule, and a meta tensor has none.
    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))
    model = ModelConfig(architecture=architecture, encoder=encoder)
    with torch.device("meta"):
        network = build_segmenter(model, 19, Normalization())
    assert count_parameters(network.decoder, network.classifier) == head_count
    assert count_parameters(network) == total_count


def test_regions_are_softmax_weighted_means_of_each_image():
    pixels = torch.tensor([1.0, 5, 10, 20]).view(2, 1, 1, 2)
    logits = torch.tensor([1.0, 3, 1, 1]).log().view(1, 2, 1, 2).expand(2, -1, -1, -1)
    expected = torch.tensor([[4.0, 3], [17.5, 15]])
    torch.testing.assert_close(pool_regions(pixels, logits)[:, 0, :, 0], expected)


def test_object_context_matches_its_equation():
    network = build_network(model=NETWORKS["ocr"])
    pixels, logits = torch.randn(2, 8, 5, 7), 3 * torch.randn(2, CLASSES, 5, 7)
    context = network.decoder.compute_context(pixels, pool_regions(pixels, logits))
    assert_maps_close(context, reference.compute_object_context(network, pixels, logits))


@pytest.mark.parametrize("positions", [BOX_POSITIONS, None], ids=["box", "sliding"])
@pytest.mark.parametrize("name", ["ocr", "hrda"])
def test_training_pass_matches_reference(name, positions):
    network = build_hrda().train() if name == "hrda" else build_network(model=NETWORKS[name])
    images = torch.rand(2, 3, 64, 128)
    output = network.forward_heads(images, positions)
    expected = reference.run_heads(network, images, positions)
    heads = expected.logits, expected.auxiliary_logits, expected.detail_logits
    for head, logits in zip(output.heads, (h for h in heads if h is not None), strict=True):
        assert_maps_close(head.logits, logits)
    assert_maps_close(output.features, expected.features)


def test_box_offsets_are_the_multiples_of_eight_below_the_margin():
    network = build_hrda()
    box = network.compute_box(torch.rand(500, 2, generator=torch.manual_seed(0)), (64, 128))
    assert box.rows[:, 0].unique().tolist() == [0, 8, 16, 24]
    assert box.columns[:, 0].unique().tolist() == list(range(0, 96, 8))
    assert (box.rows.diff() == 1).all() and box.rows.shape == (500, 32)


def test_zero_attention_gives_the_upsampled_context_logits():
    network, images = build_hrda(), torch.rand(2, 3, 64, 64)
    network.decoder.attention[-1].bias.fill_(-1e4)
    expected = reference.resize_maps(network.decode(network.encode(images)).logits, 2)
    assert_maps_close(network(images).logits, expected)
    assert_maps_close(network.forward_heads(images, BOX_POSITIONS).logits, expected)


def test_full_attention_gives_the_averaged_detail_logits():
    network, images = build_hrda(), torch.rand(2, 3, 64, 64)
    network.decoder.attention[-1].bias.fill_(1e4)
    expected = reference.run_sliding_details(network, images).logits
    assert_maps_close(network(images).logits, expected)


def test_hrda_evaluation_is_deterministic():
    model = ModelConfig(architecture="hrda", encoder="tu-test_resnet")  # with dropout
    network, images = build_network(model=model).eval(), torch.rand(1, 3, 64, 64)
    assert torch.equal(network(images).logits, network(images).logits)


def test_sliding_contexts_match_reference_in_any_chunk_size(monkeypatch):
    """The last context of each axis is shifted, by less than the stride of the details."""
    network, images = build_hrda(detail_size=96), torch.rand(1, 3, 256, 320)
    corners = reference.list_windows(images.shape, 192)
    windows = [
        reference.run_heads(network, images[..., top : top + 192, left : left + 192])
        for top, left in corners
    ]
    for max_pixels in (hrda.MAX_CHUNK_PIXELS, 4 * 96**2):
        monkeypatch.setattr(hrda, "MAX_CHUNK_PIXELS", max_pixels)
        for index, maps in enumerate(network(images)):
            expected = [window[index] for window in windows]
            assert_maps_close(maps, reference.average_windows(expected, corners, images))


def test_neighboring_contexts_share_their_details():
    network, window_counts = build_hrda(), []
    network.encoder.register_forward_pre_hook(lambda _, args: window_counts.append(len(args[0])))
    network(torch.rand(1, 3, 64, 128))
    assert window_counts == [3, 3 * 7]


def test_detail_size_defaults_to_half_of_the_crop():
    model = ModelConfig(architecture="hrda")
    assert model.fit_to_crop((1024, 1024)).options == {"detail_size": 512}
    assert model.fit_to_crop((256, 192)).options == {"detail_size": 96}
    assert model.fit_to_crop((160, 160)).options == {"detail_size": 64}
    assert NETWORKS["hrda"].fit_to_crop((256, 256)) == NETWORKS["hrda"]
    assert NETWORKS["ocr"].fit_to_crop((256, 256)) == NETWORKS["ocr"]


@pytest.mark.parametrize(
    ("architecture", "encoder", "options", "message"),
    [
        ("hrda", "tu-test_resnet", {"detail_size": 48}, "detail_size = 48.*multiple of 32"),
        ("hrda", "tu-test_resnet", {"detail_weight": 2}, "detail_weight = 2"),
        ("ocr", "tu-test_resnet", {"decoder_chanels": 8}, "did you mean decoder_channels"),
        ("daformer", "tu-test_resnet", {"decoder_channels": 10**6}, "less than or equal to 4096"),
        ("daformer", "tu-test_vit", {}, "cannot build.*tu-test_vit"),
    ],
)
def test_invalid_option_or_encoder_is_named_in_error(architecture, encoder, options, message):
    model = ModelConfig(architecture=architecture, encoder=encoder, options=options)
    with pytest.raises(UserError, match=message):
        build_network(model=model)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "encoder",
    [
        "mit_b0",
        "resnet18",
        "tu-hrnet_w18_small",
        "tu-convnext_atto",
        "tu-swin_tiny_patch4_window7_224",
    ],
)
def test_encoder_families_give_logits_of_stride_four(name, encoder):
    network = build_network(model=NETWORKS[name].model_copy(update={"encoder": encoder}))
    output = network.forward_heads(torch.rand(2, 3, 64, 128), BOX_POSITIONS)
    assert output.logits.shape == (2, CLASSES, 16, 32)
    assert network.eval().predict(torch.rand(1, 3, 37, 70)).shape == (1, 37, 70)
