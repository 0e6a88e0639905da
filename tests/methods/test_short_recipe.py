"""Frozen batch norm statistics, and offline distillation from precomputed pseudo-labels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks import reference
from ddb.core.batch import to_image_batch
from ddb.core.distributed import SINGLE_PROCESS
from ddb.methods.ckd import CkdConfig
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.offline_distillation import (
    MASK_GENERATOR,
    OfflineDistillation,
    compute_multiscale_scores,
)
from ddb.methods.pseudo_labels import (
    adjust_for_class_prior,
    compute_class_thresholds,
    filter_by_confidence,
    select_logit_adjustment_tau,
)
from ddb.methods.soft_targets import compress_probabilities, decompress_logits
from ddb.training import offline_labels
from ddb.transforms.color_jitter import apply_color_transform, sample_photometric_distortion
from tests.support.methods import DPDB_BATCH, OFFLINE_BATCH, TEACHER_PROBABILITIES
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    build_network,
    build_teacher,
    get_reference_inputs,
    sample_batch,
    train_steps,
)


def test_class_thresholds_are_confidence_quantiles_capped_at_max_threshold():
    confidence = torch.tensor([0.4, 0.5, 0.6, 0.7, 0.95, 0.91, 0.92, 0.93, 0.99])
    labels = torch.tensor([0, 0, 0, 0, 0, 2, 2, 2, 2], dtype=torch.uint8)
    thresholds = compute_class_thresholds(
        confidence, labels, dropped_fraction=0.3, max_threshold=0.9
    )
    assert thresholds[:3].tolist() == pytest.approx([0.52, 0, 0.9])
    assert filter_by_confidence(confidence, labels, thresholds).tolist() == [
        255,
        255,
        0,
        0,
        0,
        2,
        2,
        2,
        2,
    ]
    assert not compute_class_thresholds(
        confidence, labels, dropped_fraction=0, max_threshold=0.9
    ).any()


def test_class_prior_adjustment_matches_hand_computed_values():
    class_scores, class_prior = torch.tensor([[1.2], [0.6], [0.0]]), torch.tensor([0.9, 0.1, 0])
    assert adjust_for_class_prior(class_scores, class_prior, 0).flatten().tolist() == pytest.approx(
        [2 / 3, 1 / 3, 0]
    )
    assert adjust_for_class_prior(
        class_scores, class_prior, 0.5
    ).flatten().tolist() == pytest.approx([0.4, 0.6, 0])


def test_class_with_zero_prior_gets_zero_probability():
    class_scores, class_prior = torch.tensor([[0.6], [0.2], [0.2]]), torch.tensor([0.5, 0.5, 0])
    assert adjust_for_class_prior(
        class_scores, class_prior, 0.3
    ).flatten().tolist() == pytest.approx([0.75, 0.25, 0])


def test_logit_adjustment_tau_is_limited_by_rare_class_frequency():
    def select_tau(*groups):
        rare_probabilities = torch.cat(
            [torch.full((pixel_count,), probability) for pixel_count, probability in groups]
        )
        return select_logit_adjustment_tau(
            torch.stack([1 - rare_probabilities, rare_probabilities]), torch.tensor([0.9, 0.1]), 0.3
        )

    # The argmax of (0.6, 0.4) changes where 9 ** tau = 1.5, at tau = 0.185.
    # The rare class may cover at most 12.3% of the pixels.
    assert select_tau((2, 0.9), (10, 0.4), (88, 0.01)) == 0.3
    assert select_tau((3, 0.9), (10, 0.4), (87, 0.01)) == pytest.approx(0.18)
    assert select_tau((30, 0.9), (10, 0.4), (60, 0.01)) == 0


@pytest.mark.parametrize(("confident_count", "expected_rare_count"), [(2, 12), (3, 3)])
def test_every_image_is_pseudo_labeled_with_the_selected_tau(
    confident_count, expected_rare_count, monkeypatch
):
    rare_probabilities = torch.tensor(
        [0.9] * confident_count + [0.4] * 10 + [0.01] * (90 - confident_count)
    ).view(10, 10)
    monkeypatch.setattr(
        offline_labels,
        "compute_multiscale_scores",
        lambda *_: torch.stack([1 - rare_probabilities, rare_probabilities]),
    )

    class SplitWithoutNodata(list):
        def get_valid_mask(self, index):
            return None

    pseudo_labels, images = [], SplitWithoutNodata([None] * (offline_labels.SAMPLED_IMAGES + 3))

    def write_target_labels(context, image_count, predict_labels, directory):
        pseudo_labels.extend(predict_labels(index).labels for index in range(image_count))
        return pseudo_labels

    monkeypatch.setattr(offline_labels, "write_target_labels", write_target_labels)
    context = SimpleNamespace(runtime=None, process_group=SINGLE_PROCESS)
    config = CkdConfig(label_once={"dropped_share": 0})
    offline_labels._write_pseudo_labels(context, images, [], torch.tensor([0.9, 0.1]), config, None)
    assert [labels.sum() for labels in pseudo_labels] == [expected_rare_count] * len(images)


@pytest.mark.parametrize("adaptive", [True, False])
def test_multiscale_scores_match_reference_ensemble_with_horizontal_flip(adaptive):
    image = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    reference_teachers = [
        (network, prototypes.centres)
        for network, prototypes in (build_teacher(1), build_teacher(2))
    ]
    teachers, mean = (
        [build_teacher(1, adaptive=adaptive), build_teacher(2, adaptive=adaptive)],
        reference_teachers[0][0].mean,
    )

    def compute_reference_scores(images, pad_right, pad_bottom):
        padded = F.pad(images - mean, (0, pad_right, 0, pad_bottom)) + mean
        return reference.compute_ensemble_scores(reference_teachers, padded, True, adaptive)[
            ..., :-pad_bottom, :-pad_right
        ]

    images_1x = to_image_batch(image, "cpu")
    scores_2x = compute_reference_scores(
        F.interpolate(images_1x, (140, 180), mode="bilinear").flip(3), 12, 20
    ).flip(3)
    expected = compute_reference_scores(images_1x, 6, 26) + F.avg_pool2d(scores_2x, 2)
    class_scores = compute_multiscale_scores(
        teachers, image, CkdConfig(label_once={"zooms": [1, 2]})
    )
    torch.testing.assert_close(class_scores, expected[0], atol=1e-3, rtol=0)


def test_offline_student_is_trained_on_source_and_mixed_crops_in_one_forward_pass():
    source, labels, target = get_reference_inputs(DPDB_BATCH)
    mask = MASK_GENERATOR(OFFLINE_BATCH.mask_params, labels)
    mixed = torch.where(mask[:, None], source, target)
    logits = reference.run_network(build_network(), torch.cat([source, mixed]))[0].detach()
    expected_labels = labels, torch.where(mask, labels, OFFLINE_BATCH.target.pseudo_labels)
    source_loss, mixed_loss = map(reference.compute_cross_entropy, logits.chunk(2), expected_labels)
    assert 0.1 < mask.float().mean() < 0.9
    losses = train_steps(
        OfflineDistillation(build_network(), CkdConfig(label_once={"source_weight": 0.25}), CPU),
        OFFLINE_BATCH,
    )[0]
    np.testing.assert_allclose(losses, [source_loss / 4, mixed_loss], 1e-4)


@pytest.mark.parametrize("temperature", [1, 3])
def test_soft_targets_replace_pseudo_labels_of_confident_target_pixels(temperature):
    source, labels, target = get_reference_inputs(DPDB_BATCH)
    mask = MASK_GENERATOR(OFFLINE_BATCH.mask_params, labels)
    mixed = torch.where(mask[:, None], source, target)
    logits = reference.run_network(build_network(), torch.cat([source, mixed]))[0].detach()[2:]
    softened = F.normalize(TEACHER_PROBABILITIES ** (1 / temperature), p=1)
    divergence = (softened * (softened.log() - (logits / temperature).log_softmax(1))).sum(1)
    is_distilled = ~mask & (OFFLINE_BATCH.target.pseudo_labels != 255)
    source_loss = reference.compute_cross_entropy(logits, torch.where(mask, labels, 255))
    expected = source_loss + 0.5 * temperature**2 * (divergence * is_distilled).mean()
    targets = [
        compress_probabilities(probabilities, temperature)
        for probabilities in TEACHER_PROBABILITIES
    ]
    config = CkdConfig(hard=False, soft_weight=0.5, soft_temperature=temperature)
    batch = OFFLINE_BATCH._replace(soft_targets=torch.stack(targets))
    assert train_steps(OfflineDistillation(build_network(), config, CPU), batch)[
        0, 1
    ] == pytest.approx(expected.item(), 2e-3)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.2, 0.8], [0.2, 0.8]),
        ([0.02, 0.4, 0.06, 0.2, 0.12, 0.2], [0.04, 0.4, 0.04, 0.2, 0.12, 0.2]),
    ],
)
def test_compression_keeps_top_four_probabilities_and_distributes_remainder_uniformly(
    probabilities, expected
):
    compressed = compress_probabilities(torch.tensor(probabilities)[:, None, None], 1)
    logits = decompress_logits(compressed[None], len(expected), 1)
    assert logits.softmax(1).flatten().tolist() == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_batch_norm_statistics_are_constant_and_used_by_ema_teacher(frozen):
    network, images = build_network(), get_reference_inputs(DPDB_BATCH)[0]
    network.frozen_statistics = frozen
    initial_buffers = [buffer.clone() for buffer in network.encoder.buffers()]
    method = Dpdb(network, FIXED_MASK_BRIDGE, DpdbConfig(), CPU)
    train_steps(method, DPDB_BATCH)
    assert all(map(torch.equal, initial_buffers, network.encoder.buffers())) == frozen
    single_logits, batched_logits = (
        method.teacher.network(inputs).logits[0] for inputs in (images[:1], images)
    )
    assert torch.allclose(single_logits, batched_logits, atol=1e-4) == frozen


def test_distort_source_applies_to_source_loss_but_not_to_mixed_crops():
    batch = DPDB_BATCH._replace(distortion=sample_batch(sample_photometric_distortion))
    method, encoder_inputs = (
        Dpdb(build_network(), FIXED_MASK_BRIDGE, DpdbConfig(distort_source=True), CPU),
        [],
    )
    mean, std = method.network.mean, method.network.std
    method.network.encoder.register_forward_pre_hook(
        lambda _, x: encoder_inputs.append(x[0] * std + mean)
    )
    train_steps(method, batch)
    source, _, target = get_reference_inputs(batch)
    expected = [
        apply_color_transform(source, batch.distortion),
        torch.where(batch.mask_params[:, None], source, target),
    ]
    torch.testing.assert_close(encoder_inputs, expected)
    assert (expected[0] - source).abs().mean() > 0.01
