import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.reference_diga import translate_images
from ddb.methods.cyclegan import (
    CycleGan,
    TranslatorBatch,
    TranslatorConfig,
    TranslatorLossWeights,
    find_label_edges,
)
from ddb.models.cyclegan import (
    Translator,
    TranslatorNetworkConfig,
    load_translator,
    save_translator,
)
from ddb.models.discriminators import ImageDiscriminator, PerceptualLoss
from tests.support.training import (
    CPU,
    build_translator,
    get_reference_inputs,
    sample_ddb_batches,
    train_steps,
)

BATCH = sample_ddb_batches()[0]
BATCH.source.labels[:, 20:] = 1


def count_million_parameters(module):
    return sum(weight.numel() for weight in module.parameters()) / 1e6


def test_default_networks_have_published_parameter_counts_and_output_shapes():
    with torch.device("meta"):
        translator, discriminator = Translator(TranslatorNetworkConfig()), ImageDiscriminator(64)
        scores = discriminator(torch.zeros(1, 3, 512, 896))
    assert count_million_parameters(translator.encoders["source"]) == pytest.approx(5.4, abs=0.05)
    assert count_million_parameters(translator.decoders["target"]) == pytest.approx(5.75, abs=0.01)
    assert [tuple(scale.shape[1:]) for scale in scores] == [(1, 32, 56), (1, 16, 28), (1, 8, 14)]


def test_label_edges_span_two_pixels_on_each_side_for_any_class_indices():
    labels = torch.tensor([4] * 5 + [3] * 6 + [255] * 3, dtype=torch.uint8).repeat(1, 3, 1)
    assert find_label_edges(labels)[0, 0, 1].int().tolist() == [
        0,
        0,
        0,
        1,
        1,
        1,
        1,
        0,
        0,
        1,
        1,
        1,
        1,
        0,
    ]


def test_perceptual_loss_uses_first_relu_of_each_vgg_block():
    torch.manual_seed(0)
    perceptual_loss, (first, second) = (
        PerceptualLoss(pretrained=False),
        2 * torch.rand(2, 1, 3, 32, 32) - 1,
    )
    layers = perceptual_loss.layers
    pool_indices = [-1] + [i for i, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
    first_normalized, second_normalized = (
        ((x + 1) / 2 - perceptual_loss.mean) / perceptual_loss.std for x in (first, second)
    )
    expected = sum(
        weight
        * (layers[: pool + 3](first_normalized) - layers[: pool + 3](second_normalized))
        .abs()
        .mean()
        for pool, weight in zip(pool_indices, (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1), strict=True)
    )
    assert perceptual_loss(first, second) == pytest.approx(expected.item(), rel=1e-5)


def test_cyclegan_step_matches_reference_losses():
    config = TranslatorConfig(lr=1e-3, weights=TranslatorLossWeights(identity=0.5, perceptual=0.1))
    method = CycleGan(build_translator(), config, CPU, PerceptualLoss(pretrained=False))
    generators, discriminators = copy.deepcopy((method.translator, method.discriminators))
    generator_optimizer, discriminator_optimizer = (
        torch.optim.Adam(module.parameters(), 1e-3, betas=(0.5, 0.999))
        for module in (generators, discriminators)
    )
    source, labels, target = get_reference_inputs(BATCH)
    source, target = 2 * source - 1, 2 * target - 1

    def compute_lsgan_loss(domain, images, label):
        return sum(((scale - label) ** 2).mean() for scale in discriminators[domain](images))

    def apply_optimizer_step(optimizer, losses):
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        return [loss.item() for loss in losses]

    def run_reference_step():
        fake_target = translate_images(generators, source, "source", "target")
        fake_source = translate_images(generators, target, "target", "source")
        real_loss = compute_lsgan_loss("source", source, 1) + compute_lsgan_loss(
            "target", target, 1
        )
        fake_loss = compute_lsgan_loss("source", fake_source.detach(), 0) + compute_lsgan_loss(
            "target", fake_target.detach(), 0
        )
        discriminator_losses = apply_optimizer_step(
            discriminator_optimizer, [real_loss + fake_loss]
        )
        cycle_loss = F.l1_loss(
            translate_images(generators, fake_target, "target", "source"), source
        )
        cycle_loss += F.l1_loss(
            translate_images(generators, fake_source, "source", "target"), target
        )
        identity_loss = F.l1_loss(translate_images(generators, source, "source", "source"), source)
        identity_loss += F.l1_loss(translate_images(generators, target, "target", "target"), target)
        losses = [
            0.5
            * (
                compute_lsgan_loss("target", fake_target, 1)
                + compute_lsgan_loss("source", fake_source, 1)
            ),
            10 * cycle_loss,
            20 * (find_label_edges(labels) * (fake_target - source)).abs().mean(),
            0.5 * identity_loss,
            0.1
            * (
                method.perceptual_loss(fake_target, source)
                + method.perceptual_loss(fake_source, target)
            ),
        ]
        return discriminator_losses + apply_optimizer_step(generator_optimizer, losses)

    expected = [run_reference_step() for _ in range(3)]
    losses = train_steps(method, TranslatorBatch(BATCH.source, BATCH.target), steps=3)
    np.testing.assert_allclose(losses, expected, rtol=5e-3)


def test_gain_only_translator_scales_pixels_after_save_and_load(tmp_path):
    translator = Translator(TranslatorNetworkConfig(width=2, blocks=0, gain_only=True))
    output_layer = translator.decoders["target"][-1]
    nn.init.zeros_(output_layer.weight)
    nn.init.constant_(output_layer.bias, np.log(0.5))
    save_translator(translator, tmp_path)
    images = torch.rand(1, 3, 8, 12)
    expected = ((images + 0.025) / 2 - 0.025).clamp(min=0)
    torch.testing.assert_close(load_translator(tmp_path).transfer_style(images, "source"), expected)
