"""Training on cached encodings: the store, the input space and the class-balanced loss."""

import math

import numpy as np
import pytest
import torch

from ddb.core.batch import SampleContext
from ddb.data.feature_store import LabeledFeatureSampler, write_encoded_crops
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.input_space import FeatureSpace
from ddb.methods.label_loss import LabelLoss, compute_class_weights, compute_soft_overlap
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.transforms.appearance import randomize_appearance
from tests.support.methods import DPDB_BATCH
from tests.support.training import (
    CLASSES,
    CPU,
    FIXED_MASK_BRIDGE,
    FROZEN,
    build_network,
    train_steps,
)


@pytest.mark.parametrize(("patches", "side"), [(2, 2), (3, 3), (99, 5)])
def test_sampled_parts_align_encodings_with_labels(tmp_path, patches, side):
    patch_ids = torch.arange(3 * 5 * 6, dtype=torch.uint8).view(3, 5, 6)
    labels = patch_ids.repeat_interleave(4, 1).repeat_interleave(4, 2)
    write_encoded_crops(
        zip(patch_ids[..., None].expand(-1, -1, -1, 7), labels, strict=True), tmp_path
    )
    sampler, sampled_ids = LabeledFeatureSampler(tmp_path, patches), set()
    for index in range(400):
        encoding, label_map = sampler(SampleContext(0, index))
        assert encoding.shape == (side, side, 7)
        assert label_map.shape == sampler.crop_size == (4 * side, 4 * side)
        assert torch.equal(encoding[..., 6].byte(), label_map[3::4, ::4])
        sampled_ids |= set(label_map.unique().tolist())
    assert len(sampled_ids) == patch_ids.numel()


def test_a_patch_is_mixed_whole_from_the_domain_with_most_of_it():
    space = FeatureSpace(DecoderOnlySegmenter(build_network(model=FROZEN)))
    source, target = torch.ones(1, 2, 1, 3), torch.zeros(1, 2, 1, 3)
    mask = (torch.arange(12) < 5).expand(1, 4, 12)
    mixed, aligned_mask = space.mix_inputs(mask, source, target)
    assert mixed[0, 1].tolist() == [[1, 0, 0]]
    assert torch.equal(aligned_mask, (torch.arange(12) < 4).expand(1, 4, 12))
    blended, _ = space.mix_inputs(torch.full((1, 4, 12), 0.25), source, target)
    assert blended.unique().tolist() == [0.25]


def test_pasted_source_pixels_have_their_class_weights():
    def compute_bridge_loss(label_loss):
        method = Dpdb(build_network(), FIXED_MASK_BRIDGE, DpdbConfig(), CPU, None, label_loss)
        batch = DPDB_BATCH._replace(mask_params=torch.ones_like(DPDB_BATCH.mask_params))
        return train_steps(method, batch)[0, 1]

    weighted = compute_bridge_loss(LabelLoss(torch.full((CLASSES,), 3.0)))
    assert weighted == pytest.approx(3 * compute_bridge_loss(LabelLoss()), rel=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_appearance_is_fixed_by_the_seed_and_stays_in_range(seed):
    images = torch.rand(1, 3, 16, 16)
    first, second = (randomize_appearance(images, np.random.default_rng(seed)) for _ in range(2))
    assert torch.equal(first, second) and first.shape == images.shape
    assert 0 <= first.min() < first.max() <= 1


def test_balanced_loss_matches_hand_computed_value():
    weights = compute_class_weights(torch.tensor([0.8, 0.2]), 1)
    assert weights.tolist() == pytest.approx([0.625, 2.5])
    probabilities = torch.tensor([[0.9, 0.6, 0.5, 0.1], [0.1, 0.4, 0.5, 0.9]]).view(1, 2, 1, 4)
    labels = torch.tensor([[[0, 0, 1, 255]]], dtype=torch.uint8)
    cross_entropy = -(0.625 * math.log(0.9 * 0.6) + 2.5 * math.log(0.5)) / 4
    iou_loss = 1 - (1.5 / (2.5 + 1) + 0.5 / (1.5 + 1)) / 2  # each union is smoothed by 1
    loss = LabelLoss(weights, 2).compute_head_loss(probabilities.log(), labels)
    assert loss.item() == pytest.approx(cross_entropy + 2 * iou_loss)


def test_soft_iou_loss_is_zero_without_labeled_pixels():
    labels = torch.full((1, 3, 3), 255, dtype=torch.uint8)
    assert compute_soft_overlap(torch.rand(1, 2, 3, 3), labels).compute_iou_loss() == 0
