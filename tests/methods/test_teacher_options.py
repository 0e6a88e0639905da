"""Optional DPDB loss terms and weightings from other papers, compared with their equations."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks import reference
from ddb.core.distributed import SINGLE_PROCESS
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.feature_distance import compute_feature_distance
from ddb.methods.pseudo_labels import select_above_class_mean
from ddb.transforms.patch_masking import MaskingConfig, sample_visible_blocks
from tests.support.methods import DPDB_BATCH, build_method_and_batch
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    build_network,
    get_reference_inputs,
    train_steps,
)


def test_class_weighting_thresholds_each_class_at_its_mean_confidence():
    confidence = torch.tensor([0.3, 0.5, 0.7, 0.91, 0.99, 0.85, 0.99])
    labels = torch.tensor([0, 0, 1, 2, 2, 2, 255])
    is_selected = select_above_class_mean(confidence, labels, 0.9, SINGLE_PROCESS)
    assert is_selected[:6].tolist() == [False, True, True, True, True, False]


def test_feature_distance_matches_hand_computed_value():
    features, pretrained_features = (
        torch.tensor(values).view(1, 2, 1, 1) for values in ([3.0, 0], [0, 0.5])
    )
    expected = 0.9 + 0.1 * (2.5 + 0.125) / 2
    assert compute_feature_distance(
        [pretrained_features, features], [pretrained_features]
    ) == pytest.approx(expected)
    assert compute_feature_distance(([features], [None]), ([features], [None])) == pytest.approx(0)


def test_patch_masking_hides_configured_fraction_of_blocks():
    visible_blocks = sample_visible_blocks(
        np.random.default_rng(0), (500, 1000), MaskingConfig(block=16)
    )
    assert visible_blocks.shape == (32, 63) and visible_blocks.float().mean() == pytest.approx(
        0.3, abs=0.03
    )


@torch.no_grad()
def compute_reference_losses():
    source, labels, target = get_reference_inputs(DPDB_BATCH)
    network, pretrained, mask = build_network(), build_network(1).eval(), DPDB_BATCH.mask_params

    def compute_logits(images):
        return reference.run_network(network, images)[0]

    def compute_distance(images):
        features, pretrained_features = (
            model.encoder((images - network.mean) / network.std)[-1]
            for model in (network, pretrained)
        )
        cosine_distance = 1 - F.cosine_similarity(features, pretrained_features).mean()
        return 0.1 * (0.9 * cosine_distance + 0.1 * F.smooth_l1_loss(features, pretrained_features))

    def compute_weighted_loss(images, target_labels, weights):
        return (
            F.cross_entropy(
                compute_logits(images), target_labels, reduction="none", ignore_index=255
            )
            * weights
        ).mean()

    confidence, pseudo_labels = (
        ((compute_logits(target) + compute_logits(target.flip(3)).flip(3)) / 2).softmax(1).max(1)
    )
    weights = torch.zeros_like(confidence)
    for label in pseudo_labels.unique():
        weights[
            (pseudo_labels == label)
            & (confidence >= min(confidence[pseudo_labels == label].mean(), 0.968))
        ] = 1
    mixed = torch.where(mask[:, None], source, target)
    masked = target.clone()
    for image, row, column in (~DPDB_BATCH.visible_blocks).nonzero():
        masked[image, :, 24 * row : 24 * row + 24, 24 * column : 24 * column + 24] = network.mean
    return [
        compute_weighted_loss(source, labels, 1),
        compute_distance(source),
        compute_weighted_loss(
            mixed, torch.where(mask, labels, pseudo_labels), torch.where(mask, 1, weights)
        ),
        compute_distance(mixed),
        0.5 * compute_weighted_loss(masked, pseudo_labels, weights),
    ]


def test_step_with_all_options_matches_reference_losses():
    np.testing.assert_allclose(
        train_steps(*build_method_and_batch("extras", CPU))[0], compute_reference_losses(), 2e-3
    )


def test_losses_are_finite_when_no_target_pixel_is_valid():
    target = DPDB_BATCH.target._replace(valid_mask=torch.zeros_like(DPDB_BATCH.mask_params))
    method = Dpdb(build_network(), FIXED_MASK_BRIDGE, DpdbConfig(), CPU)
    assert np.isfinite(train_steps(method, DPDB_BATCH._replace(target=target))).all()
