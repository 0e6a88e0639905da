import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import functional as vision

from benchmarks import reference
from benchmarks.reference_diga import (
    ReferenceDiga,
    build_class_mask,
    compute_reference_ohem_loss,
    compute_soft_cross_entropy,
    update_reference_centroids,
)
from ddb.core.batch import to_float_images
from ddb.data.pseudo_label_store import read_pseudo_labels, write_pseudo_labels
from ddb.engine.config import TrainConfig
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.trainer import Trainer
from ddb.methods.diga.centroids import (
    compute_class_means,
    predict_nearest_centroid,
    update_centroids,
)
from ddb.methods.diga.config import CentroidConfig, DigaSharedConfig
from ddb.methods.diga.crdomix import SecondView
from ddb.methods.diga.warm_labels import compute_source_centroids, predict_image_labels
from ddb.methods.ema import EmaTeacher
from ddb.methods.losses import compute_ohem_loss
from ddb.methods.prototypes import ClassMeans, Prototypes, average_class_means
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.segmenter import SegmenterOutput
from ddb.transforms.color_jitter import apply_color_transform
from ddb.transforms.photometric import (
    PhotometricConfig,
    apply_photometric_transform,
    sample_photometric_transform,
)
from tests.support.diga import (
    BATCH,
    DISTILLATION_BATCH,
    WARM_UP_BATCH,
    build_centroids,
    build_distillation,
    build_self_training,
    build_warm_up,
)
from tests.support.training import (
    CLASSES,
    CPU,
    build_network,
    build_translator,
    sample_batch,
    train_steps,
)

SGD_OVERRIDES = {"optimiser": "sgd", "encoder_lr": 0.01, "head_lr": 0.03, "weight_decay": 5e-4}
SOURCE, TARGET = to_float_images(BATCH.source.images), to_float_images(BATCH.target.images)
SOURCE_LABELS = BATCH.source.labels.long()


def build_source_inputs(blend):
    augmented = apply_photometric_transform(SOURCE, BATCH.view_params.photometric_transform, blend)
    return SOURCE, augmented, SOURCE_LABELS, BATCH.view_params.mask_params


def compute_named_losses(method, batch):
    return {
        name: loss.item()
        for losses in method.compute_losses(batch, 0, MetricAccumulator())
        for name, loss in losses.items()
    }


def test_warm_up_matches_reference_implementation():
    reference_diga = ReferenceDiga(build_network(), build_translator(), (0.01, 0.03))
    expected = [reference_diga.run_warm_up_step(*build_source_inputs(0.4)) for _ in range(5)]
    np.testing.assert_allclose(
        train_steps(build_warm_up(), WARM_UP_BATCH, 5, **SGD_OVERRIDES), expected, rtol=2e-3
    )


def test_self_training_matches_reference_implementation():
    reference_diga, centres = (
        ReferenceDiga(build_network(), build_translator(), (0.01, 0.03)),
        build_centroids().centres,
    )
    target = (
        TARGET,
        apply_photometric_transform(TARGET, BATCH.target_transform, 0.3),
        BATCH.target.pseudo_labels.long(),
    )
    expected = [
        reference_diga.run_self_training_step(
            build_source_inputs(0.3), *target, BATCH.mask_params, centres, 0.9
        )
        for _ in range(4)
    ]
    method = build_self_training(centroid_momentum=0.9)
    np.testing.assert_allclose(train_steps(method, BATCH, 4, **SGD_OVERRIDES), expected, rtol=3e-3)
    assert (centres - build_centroids().centres).abs().max() > 0.1
    torch.testing.assert_close(method.centroids.centres, centres, atol=0.02, rtol=0)


@pytest.mark.parametrize("option", ["clean", "supervised", "none", "box", "plain", "hard"])
def test_warm_up_options_match_their_equations(option):
    shared_overrides = {
        "box": {"mix_mask": "box"},
        "hard": {"hard_examples": {"enabled": True, "threshold": 0.1, "min_share": 0.25}},
    }.get(option, {})
    warm_up_overrides = {
        "clean": {"reverse_teacher_view": "clean"},
        "supervised": {"second_view_loss": "supervised"},
        "none": {"second_view_loss": "none"},
    }.get(option, {})
    method = build_warm_up(
        shared=shared_overrides, use_translator=option != "plain", **warm_up_overrides
    )
    batch, (_, augmented, _, class_orders) = WARM_UP_BATCH, build_source_inputs(0.4)
    mix_mask = build_class_mask(SOURCE_LABELS, class_orders).bool() | (option == "plain")
    if option == "box":
        batch = batch._replace(
            view_params=batch.view_params._replace(mask_params=torch.tensor([[8, 40, 0, 64]] * 2))
        )
        mix_mask = torch.ones_like(mix_mask).index_fill(1, torch.arange(8, 40), False)
    second_view = torch.where(
        mix_mask[:, None], augmented, build_translator().transfer_style(SOURCE, "source")
    )
    images = SOURCE if option == "none" else torch.cat([SOURCE, second_view])
    clean_logits, *view_logits = reference.run_network(build_network(), images)[0].split(2)

    ohem_loss = compute_reference_ohem_loss(
        clean_logits, SOURCE_LABELS, 0.1, SOURCE_LABELS.numel() // 4
    )
    expected = {
        "source": ohem_loss
        if option == "hard"
        else reference.compute_cross_entropy(clean_logits, SOURCE_LABELS)
    }
    if option == "supervised":
        expected["second_view"] = reference.compute_cross_entropy(view_logits[0], SOURCE_LABELS)
    elif option != "none":
        reverse_loss = compute_soft_cross_entropy(
            clean_logits if option == "clean" else view_logits[0], clean_logits
        )
        expected["distillation"] = 0.5 * (
            compute_soft_cross_entropy(clean_logits, view_logits[0]) + 0.5 * reverse_loss
        )
    assert compute_named_losses(method, batch) == pytest.approx(
        {name: loss.item() for name, loss in expected.items()}, rel=1e-4
    )


def test_discriminator_and_segmenter_are_each_updated_only_by_their_own_loss():
    method = build_warm_up(adversarial_weight=0.1, second_view_loss="none")
    network, discriminator = copy.deepcopy((method.network, method.alignment.discriminator))
    network_optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), 1e-4, betas=(0.9, 0.99))
    expected = []
    for _ in range(4):
        source_logits, target_logits = (
            reference.run_network(network, images)[0] for images in (SOURCE, TARGET)
        )
        losses = [reference.compute_cross_entropy(source_logits, SOURCE_LABELS)]
        losses.append(-0.1 * F.logsigmoid(discriminator(target_logits.softmax(1))).mean())
        network_optimizer.zero_grad()
        sum(losses).backward()
        network_optimizer.step()
        real, fake = (
            discriminator(logits.detach().softmax(1)) for logits in (source_logits, target_logits)
        )
        losses.append(-(F.logsigmoid(real).mean() + F.logsigmoid(-fake).mean()) / 2)
        discriminator_optimizer.zero_grad()
        losses[-1].backward()
        discriminator_optimizer.step()
        expected.append([loss.item() for loss in losses])
    overrides = {"optimiser": "sgd", "encoder_lr": 0.01, "head_lr": 0.01, "weight_decay": 0}
    np.testing.assert_allclose(
        train_steps(method, WARM_UP_BATCH, 4, **overrides), expected, rtol=1e-3
    )
    torch.testing.assert_close(
        method.alignment.discriminator.state_dict(), discriminator.state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("enabled", [True, False])
def test_final_warm_up_steps_update_batch_norm_statistics_on_target_images(enabled):
    method = build_warm_up(target_statistics=enabled, second_view_loss="none")
    trainer, network_inputs = Trainer(method, TrainConfig(steps=100), CPU, seed=0), []
    network = method.network
    network.encoder.register_forward_pre_hook(
        lambda _, inputs: network_inputs.append(inputs[0] * network.std + network.mean)
    )
    trainer.train_step([WARM_UP_BATCH], 69)
    trainer.train_step([WARM_UP_BATCH], 70)
    torch.testing.assert_close(network_inputs, [SOURCE, SOURCE, *[TARGET] * enabled])
    assert method.network.training


@pytest.mark.parametrize("dropout", [True, False])
def test_ema_teacher_is_stochastic_only_with_dropout_enabled(dropout):
    teacher = EmaTeacher(
        build_network(model=ModelConfig(architecture="diga", encoder="tu-test_resnet")),
        0.9,
        dropout,
    )
    assert torch.equal(teacher.network(SOURCE).logits, teacher.network(SOURCE).logits) != dropout


def test_refresh_every_step_uses_ema_teacher_predictions_as_warm_labels():
    method = build_self_training(refresh="every_step")
    pseudo_labels = BATCH.target.pseudo_labels.clone().index_fill(2, torch.arange(50, 64), 255)
    batch = BATCH._replace(target=BATCH.target._replace(pseudo_labels=pseudo_labels))
    views = method.distillation.build_views(batch.source, batch.view_params, True)
    warm_labels, teacher_logits = (
        method.build_mixed_batch(batch, views, build_centroids()).warm_labels,
        reference.run_network(build_network(), TARGET)[0],
    )
    assert (warm_labels[..., 50:] == 255).all()
    assert (warm_labels == teacher_logits.argmax(1))[..., :50].float().mean() > 0.999


@pytest.mark.parametrize("images", ["source", "crdomix", "target"])
def test_centroids_are_updated_only_from_configured_images(images):
    method, expected = (
        build_self_training(images=images, centroid_momentum=0.5),
        build_centroids().centres,
    )
    views = method.distillation.build_views(BATCH.source, BATCH.view_params, True)
    mixed = method.build_mixed_batch(BATCH, views, build_centroids())
    teacher = method.distillation.teacher.network
    output = teacher(TARGET) if images == "target" else views.teacher_output
    logits, features = output.logits, output.features
    view_slice = slice(2, 4) if images == "crdomix" else slice(2)
    labels = mixed.consensus_labels if images == "target" else SOURCE_LABELS
    update_reference_centroids(expected, features[view_slice], logits[view_slice], labels, 0.5)
    assert not torch.equal(expected, build_centroids().centres)
    torch.testing.assert_close(mixed.centroids.centres, expected)


def test_class_without_centroid_is_not_predicted_until_first_observed():
    initial = Prototypes(torch.tensor([[4.0], [0.0], [0.0]]), torch.tensor([9, 0, 0]))
    assert predict_nearest_centroid(torch.zeros(1, 1, 2, 2), initial, (4, 4)).unique().tolist() == [
        0
    ]
    means = torch.tensor([[8.0, 7.0, 5.0], [0.0, 2.0, 5.0], [2.0, 6.0, 5.0]])[..., None]
    is_valid = torch.tensor([[True, False, False], [False, True, False], [True, True, False]])
    updated = update_centroids(initial, ClassMeans(means, is_valid), momentum=0.75)
    assert updated.centres.flatten().tolist() == pytest.approx([4.25, 3, 0])
    assert updated.support.tolist() == [11, 2, 0]


def test_class_mean_requires_min_cells_per_image():
    logits = F.one_hot(torch.tensor([[[0, 0, 0, 1, 1]]])).movedim(-1, 1).float()
    output = SegmenterOutput(logits, torch.tensor([1.0, 2, 6, 5, 7]).view(1, 1, 1, 5))
    means, is_valid = compute_class_means(output, None, min_cells=3)
    assert means.flatten().tolist() == [3, 6] and is_valid.tolist() == [[True, False]]


def test_consensus_coverage_matches_hand_computed_values():
    warm_labels = torch.tensor([0, 0, 0, 0, 1, 255]).repeat_interleave(4).view(1, 1, -1)
    accumulator = MetricAccumulator()
    accumulator.add_consensus(
        warm_labels, warm_labels.index_fill(2, torch.arange(4), 255), class_count=3
    )
    metrics = accumulator.flush_means()
    assert metrics["consensus_coverage"] == pytest.approx([0.75, 1, math.nan], nan_ok=True)
    assert metrics["pseudo_label/consensus_coverage"] == pytest.approx(0.8)


@pytest.mark.parametrize(("threshold", "min_fraction"), [(0.7, 0.01), (0.05, 0.3), (0.05, 0.95)])
def test_ohem_loss_matches_reference_that_sorts_all_pixels(threshold, min_fraction):
    logits = 3 * torch.randn(2, CLASSES, 64, 64, generator=torch.Generator().manual_seed(0))
    expected = compute_reference_ohem_loss(
        logits, SOURCE_LABELS, threshold, int(min_fraction * SOURCE_LABELS.numel())
    )
    assert compute_ohem_loss(logits, SOURCE_LABELS, threshold, min_fraction) == pytest.approx(
        expected.item(), rel=1e-4
    )
    assert (
        compute_ohem_loss(logits, torch.full_like(SOURCE_LABELS, 255), threshold, min_fraction) == 0
    )


def test_photometric_transform_matches_torchvision():
    config = PhotometricConfig(grey_probability=0.5, blur_probability=0.5, smooth_probability=0.5)
    images, transform = (
        torch.rand(16, 3, 12, 17),
        sample_batch(lambda rng: sample_photometric_transform(rng, config), 16),
    )
    kernel = torch.tensor([[1, 1, 1], [1, 5, 1], [1, 1, 1]]).expand(3, 1, 3, 3) / 13
    expected = []
    for image, is_grayscale, blur_kernel, smoothing in zip(
        apply_color_transform(images, transform.color_transform), *transform[1:], strict=True
    ):
        image = vision.rgb_to_grayscale(image, 3) if is_grayscale else image
        image = vision.gaussian_blur(image, 3, 2.0) if blur_kernel[0] else image.clone()
        image[:, 1:-1, 1:-1] += smoothing * (
            F.conv2d(image, kernel, groups=3) - image[:, 1:-1, 1:-1]
        )
        expected.append(image)
    assert (
        0 < transform.is_grayscale.sum() < 16
        and 0.5 < transform.smoothing[transform.smoothing > 0].min() < 1
    )
    result = apply_photometric_transform(images, transform, blend=0.4)
    torch.testing.assert_close(
        result, 0.4 * torch.stack(expected) + 0.6 * images, atol=1e-4, rtol=0
    )


def test_photometric_operations_are_sampled_with_configured_probabilities():
    transform = sample_batch(
        lambda rng: sample_photometric_transform(rng, PhotometricConfig()), 1500
    )
    applied_flags = (
        transform.color_transform.hsv[:, :, 1].any(1),
        transform.is_grayscale,
        transform.blur_kernel[:, 0] > 0,
        transform.smoothing > 0,
    )
    assert [flags.float().mean() for flags in applied_flags] == pytest.approx(
        [0.5, 0.3, 0.8, 0.3], abs=0.04
    )
    assert transform.color_transform.hsv[:, :, 1].abs().max() == pytest.approx(0.1, abs=0.005)


def test_warm_labels_use_max_logit_over_scales_and_centroids_use_smaller_scale(tmp_path):
    network, means = build_network().eval(), [[] for _ in range(CLASSES)]
    network.scale_factors = [1, 0.5]
    images = np.random.default_rng(0).integers(256, size=(3, 128, 256, 3), dtype=np.uint8)
    predictions = write_pseudo_labels(
        (predict_image_labels(network, image, min_cells=5) for image in images), tmp_path
    )
    centroids = average_class_means(image.means for image in predictions)
    for index, image in enumerate(to_float_images(torch.tensor(images)).split(1)):
        with torch.no_grad():
            half_scale_logits, features = reference.run_network(network, F.avg_pool2d(image, 2))
            logits = torch.maximum(
                reference.run_network(network, image)[0],
                reference.upsample_like(half_scale_logits, image),
            )
            cell_labels = network.classifier(features)[0].argmax(0)
        assert (read_pseudo_labels(tmp_path)[index] == logits[0].argmax(0).numpy()).mean() > 0.999
        for label in cell_labels.unique():
            means[label] += [features[0][:, cell_labels == label].mean(1)] * (
                (cell_labels == label).sum() >= 5
            )
    assert centroids.support.tolist() == [len(class_means) for class_means in means]
    for centre, class_means in zip(centroids.centres, means, strict=True):
        torch.testing.assert_close(
            centre,
            sum(class_means) / len(class_means) if class_means else 0 * centre,
            atol=1e-4,
            rtol=0,
        )


def test_source_centroids_average_only_correctly_predicted_cells():
    network, view = build_network().eval(), SecondView(DigaSharedConfig(), PhotometricConfig())
    centroids = {
        images: compute_source_centroids(
            network, [WARM_UP_BATCH], view, build_translator(), CentroidConfig(images=images)
        )
        for images in ("source", "crdomix")
    }
    logits, features = network(SOURCE)
    label = centroids["source"].support.argmax()
    is_correct = (logits.argmax(1) == label) & (SOURCE_LABELS[:, ::4, ::4] == label)
    means = [
        image_features[:, cell_mask].mean(1)
        for image_features, cell_mask in zip(features, is_correct, strict=True)
    ]
    torch.testing.assert_close(centroids["source"].centres[label], sum(means) / 2)
    assert not torch.allclose(centroids["source"].centres, centroids["crdomix"].centres)


def test_final_distillation_losses_match_their_equations():
    teacher, student = build_network(1).eval(), build_network()
    unflipped_logits, flipped_logits = (
        reference.run_network(teacher, x)[0] for x in (TARGET, TARGET.flip(3))
    )
    confidence, labels = (
        (unflipped_logits.softmax(1) + flipped_logits.softmax(1).flip(3)) / 2
    ).max(1)
    threshold = confidence.median().item() + 1e-6
    method = build_distillation(confidence_threshold=threshold, soft_weight=2)
    augmented = method.run_teacher(*DISTILLATION_BATCH[1:3]).images
    assert (augmented - TARGET).abs().mean() > 0.02
    logits, teacher_logits = (
        reference.run_network(network, augmented)[0] for network in (student, teacher)
    )
    expected = {
        "source": reference.compute_cross_entropy(
            reference.run_network(student, SOURCE)[0], SOURCE_LABELS
        ).item(),
        "target": reference.compute_cross_entropy(logits, labels, confidence >= threshold).item(),
        "distillation": 2
        * (
            compute_soft_cross_entropy(teacher_logits, logits)
            - compute_soft_cross_entropy(teacher_logits, teacher_logits)
        ).item(),
    }
    assert compute_named_losses(method, DISTILLATION_BATCH) == pytest.approx(expected, rel=2e-3)


def test_diga_network_has_published_parameter_count_and_frozen_batch_norm_scales():
    with torch.device("meta"):
        network = build_segmenter(
            ModelConfig(architecture="diga", encoder="tu-resnet101"), 19, Normalization()
        )
        logits, features = network(torch.zeros(2, 3, 512, 896))
    parameter_millions = [
        sum(weight.numel() for weight in module.parameters()) / 1e6
        for module in (network.encoder, network.decoder)
    ]
    assert parameter_millions == pytest.approx([42.5, 22.6], abs=0.05)
    assert logits.shape == (2, 19, 64, 112) and features.shape[1] == 256
    batch_norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert all(layer.training and not layer.weight.requires_grad for layer in batch_norms)
