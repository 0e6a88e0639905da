from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from benchmarks import reference
from benchmarks.reference_diga import build_class_mask
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime
from ddb.methods.dpdb import Bridge, Dpdb, DpdbConfig
from ddb.transforms.bridge_config import MASK_GENERATORS, BridgeConfig
from ddb.transforms.mixing import ClassMix, CowMix, CutMix, FMix, Mixup, NoMask, OneOf
from ddb.transforms.style_transfer import apply_fda, apply_reinhard
from tests.support.training import (
    CPU,
    NO_AUGMENTATION,
    build_network,
    build_translator,
    get_reference_inputs,
    sample_batch,
    sample_ddb_batches,
    train_steps,
)

BATCH = sample_ddb_batches()[0]


def build_cyclegan_style(runtime):
    translator = runtime.move_to_device(build_translator())
    return lambda images, _: translator.transfer_style(images, "source")


STYLE_BUILDERS = {
    "fda": lambda _: partial(apply_fda, beta=0.05),
    "reinhard": lambda _: apply_reinhard,
    "cyclegan": build_cyclegan_style,
}
BRIDGES = [
    *((mask_generator, None, None) for mask_generator in MASK_GENERATORS),
    (["cutmix", "classmix"], None, None),
    (["fmix", "mixup"], None, None),
    *(("none", style, None) for style in STYLE_BUILDERS),
    *(("none", None, style) for style in STYLE_BUILDERS),
    ("classmix", "fda", None),
]


def sample_masks(mask_generator, labels, seed=0):
    return mask_generator(
        sample_batch(
            partial(mask_generator.sample_params, size=labels.shape[1:]), len(labels), seed
        ),
        labels,
    )


@pytest.mark.parametrize(("kind", "source_style", "target_style"), BRIDGES, ids=str)
def test_bridge_masks_styles_and_loss_satisfy_contract(kind, source_style, target_style):
    mask_generator = BridgeConfig(mask=kind).build_mask_generator()

    def build_method(runtime):
        styles = (
            style and STYLE_BUILDERS[style](runtime) for style in (source_style, target_style)
        )
        config = DpdbConfig(confidence_threshold=0.6, augment=NO_AUGMENTATION)
        return Dpdb(build_network(), Bridge(mask_generator, *styles), config, runtime)

    labels = torch.randint(9, (6, 24, 41), dtype=torch.uint8)
    masks = sample_masks(mask_generator, labels)
    assert masks.shape == labels.shape and masks.min() >= 0 and masks.max() <= 1
    assert torch.equal(masks, sample_masks(mask_generator, labels))
    assert torch.equal(masks[:2], sample_masks(mask_generator, labels[:2])), (
        "mask depends on other crops"
    )
    assert torch.equal(masks, sample_masks(mask_generator, labels, seed=1)) == (kind == "none")

    batch = BATCH._replace(
        mask_params=sample_batch(partial(mask_generator.sample_params, size=(64, 64)))
    )
    dpdb, accumulator = build_method(CPU), MetricAccumulator()
    with torch.no_grad():
        losses = {
            name: loss
            for named_losses in dpdb.compute_losses(batch, 0, accumulator)
            for name, loss in named_losses.items()
        }
        source, source_labels, target = get_reference_inputs(batch)
        stylized = dpdb.transfer_styles(batch)
        for before, after, style in zip(
            (source, target), stylized, (source_style, target_style), strict=True
        ):
            assert torch.equal(before, after) == (style is None)
            assert after.min() >= 0 and after.max() <= 1
        mix_mask = mask_generator(batch.mask_params, batch.source.labels).float()
        mixed = mix_mask[:, None] * stylized[0] + (1 - mix_mask[:, None]) * stylized[1]
        confidence, pseudo_labels = (
            reference.run_network(build_network().train(), stylized[1])[0].softmax(1).max(1)
        )
        pseudo_label_weight, logits = (
            (confidence >= 0.6).float().mean(),
            reference.run_network(build_network(), mixed)[0],
        )
    expected = reference.compute_cross_entropy(logits, source_labels, mix_mask)
    expected += reference.compute_cross_entropy(
        logits, pseudo_labels, (1 - mix_mask) * pseudo_label_weight
    )
    assert 0 < pseudo_label_weight < 1
    torch.testing.assert_close(accumulator.previews["bridged"].images, mixed, atol=1e-5, rtol=0)
    assert losses["bridge"] == pytest.approx(expected.item(), rel=1e-3)

    # Meta tensors have no values, so a device-to-host transfer would raise.
    meta_runtime = Runtime(torch.device("meta"))
    meta_losses = list(
        build_method(meta_runtime).compute_losses(
            meta_runtime.upload_tensors(batch), 0, MetricAccumulator()
        )
    )
    assert [list(named_losses) for named_losses in meta_losses] == [["source"], ["bridge"]]


def test_without_self_training_only_stylized_source_loss_is_computed():
    method = Dpdb(build_network(), Bridge(NoMask(), apply_reinhard, None, False), DpdbConfig(), CPU)
    source, labels, target = get_reference_inputs(BATCH)
    expected = reference.compute_cross_entropy(
        reference.run_network(build_network(), apply_reinhard(source, target))[0], labels
    )
    np.testing.assert_allclose(train_steps(method, BATCH), [[expected.item()]], rtol=1e-4)


def test_cutmix_mask_is_one_unclipped_box_of_configured_area():
    boxes = sample_masks(CutMix(0.4), torch.zeros(200, 100, 200))
    heights, widths = boxes.any(2).sum(1), boxes.any(1).sum(1)
    assert torch.equal(boxes.sum((1, 2)), heights * widths)
    assert (heights * widths - 8000).abs().max() <= 140
    assert heights.min() < 45 and heights.max() > 90


@pytest.mark.parametrize("label_values", [[3], [0, 255], [1, 4, 255], [0, 1, 2, 7, 9, 254]])
def test_classmix_selects_half_of_label_values_rounded_up(label_values):
    labels = torch.tensor(label_values, dtype=torch.uint8).repeat(400, 2, 1)
    masks = sample_masks(ClassMix(0.5), labels)
    expected_count = -(-len(label_values) // 2)
    assert torch.equal(masks[:, 0], masks[:, 1])
    assert (masks[:, 0].sum(1) == expected_count).all()
    np.testing.assert_allclose(
        masks[:, 0].float().mean(0), expected_count / len(label_values), atol=0.08
    )


@pytest.mark.parametrize("label_values", [[3], [0, 255], [1, 4, 255], [0, 1, 2, 7, 9]])
def test_diga_classmix_rounds_down_and_selects_ignore_index(label_values):
    labels, mask_generator = torch.tensor(label_values).repeat(30, 2, 1), ClassMix(as_diga=True)
    class_orders = sample_batch(partial(mask_generator.sample_params, size=None), 30)
    assert torch.equal(
        mask_generator(class_orders, labels).long(), build_class_mask(labels, class_orders)
    )


def test_mixup_weight_is_constant_per_crop_and_uniformly_distributed():
    weights = sample_masks(Mixup(), torch.zeros(1000, 2, 2))
    assert (weights == weights[:, :1, :1]).all()
    np.testing.assert_allclose(np.quantile(weights, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.05)
    assert (sample_masks(Mixup(0.25), torch.zeros(3, 2, 2)) == 0.25).all()


def test_cowmix_thresholds_blurred_noise_at_normal_quantile():
    from scipy.ndimage import gaussian_filter
    from scipy.stats import norm

    mask_generator, rng = CowMix(), np.random.default_rng(0)
    # At 17 x 17, each pixel corresponds to one cell of the noise grid.
    mask_params = [mask_generator.sample_params(rng, (17, 17)) for _ in range(40)]
    masks = mask_generator(default_collate(mask_params), torch.zeros(40, 17, 17))
    for mask, (noise, sigma, fraction) in zip(masks, mask_params, strict=True):
        assert 1 / 8 <= sigma <= 1 / 2 and 0.2 <= fraction <= 0.8
        field = gaussian_filter(noise.numpy(), 16 * sigma.item(), mode="constant", truncate=8)
        field = field[24:41, 24:41]
        expected = field <= field.mean() + field.std(ddof=1) * norm.ppf(fraction)
        assert (mask.numpy() != expected).sum() <= 1
    assert sample_masks(CowMix(0.3), torch.zeros(100, 40, 60)).float().mean() == pytest.approx(
        0.3, abs=0.05
    )


def test_fmix_selects_highest_values_of_low_frequency_noise():
    noise, fraction = FMix().sample_params(np.random.default_rng(3), (20, 31))
    frequency = np.hypot(np.fft.fftfreq(20)[:, None], np.fft.rfftfreq(31))
    spectrum = (noise[..., 0] + 1j * noise[..., 1]).numpy() / np.maximum(frequency, 1 / 31) ** 3
    field = np.fft.irfft2(spectrum, (20, 31))
    expected = field >= np.sort(field, axis=None)[-int(np.ceil(fraction.item() * 620))]
    assert np.array_equal(
        FMix()((noise[None], fraction[None]), torch.zeros(1, 20, 31))[0], expected
    )
    assert (sample_masks(FMix(0.25), torch.zeros(5, 20, 20)).sum((1, 2)) == 100).all()


def test_one_of_selects_mask_generators_with_equal_probability():
    areas = sample_masks(OneOf([FMix(0.25), FMix(0.5)]), torch.zeros(400, 8, 8)).sum((1, 2))
    assert set(areas.tolist()) == {16, 32}
    assert (areas == 16).float().mean() == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(("size", "beta"), [((32, 48), 0.1), ((21, 17), 0.2), ((16, 16), 0.01)])
def test_fda_replaces_low_frequency_amplitudes(size, beta):
    images, references = torch.rand(2, 2, 3, *size)
    image_spectrum, reference_spectrum = (
        np.fft.fftshift(np.fft.fft2(x.numpy()), (2, 3)) for x in (images, references)
    )
    radius, amplitude = int(beta * min(size)), np.abs(image_spectrum)
    low_frequencies = (..., *(slice(side // 2 - radius, side // 2 + radius + 1) for side in size))
    amplitude[low_frequencies] = np.abs(reference_spectrum)[low_frequencies]
    expected = np.fft.ifft2(
        np.fft.ifftshift(amplitude * np.exp(1j * np.angle(image_spectrum)), (2, 3))
    ).real
    np.testing.assert_allclose(apply_fda(images, references, beta), expected.clip(0, 1), atol=1e-5)


def test_reinhard_transfers_reference_statistics_in_l_alpha_beta_space():
    def compute_lab_statistics(images):
        red, green, blue = images.double().unbind(1)
        long = (0.3811 * red + 0.5783 * green + 0.0402 * blue).log10()
        medium = (0.1967 * red + 0.7244 * green + 0.0782 * blue).log10()
        short = (0.0241 * red + 0.1288 * green + 0.8444 * blue).log10()
        lab = [(long + medium + short) / 3**0.5, (long + medium - 2 * short) / 6**0.5]
        return torch.std_mean(torch.stack([*lab, (long - medium) / 2**0.5]), (2, 3))

    torch.manual_seed(0)
    images = 0.3 + 0.6 * torch.rand(2, 3, 20, 30)
    references = torch.tensor([0.2, 0.3, 0.45])[:, None, None] + 0.1 * torch.rand(2, 3, 20, 30)
    expected = compute_lab_statistics(references)
    torch.testing.assert_close(
        compute_lab_statistics(apply_reinhard(images, references)), expected, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(apply_reinhard(images, images), images, atol=1e-4, rtol=0)
    constant_result = apply_reinhard(torch.zeros_like(images), references)
    torch.testing.assert_close(
        compute_lab_statistics(constant_result)[1], expected[1], atol=1e-3, rtol=0
    )
