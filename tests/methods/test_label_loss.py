"""The label loss and the thing-class feature distance, against their equations."""

import math

import pytest
import torch

from ddb.core.errors import UserError
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.feature_distance import compute_thing_feature_distance, find_thing_classes
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss, compute_soft_overlap
from ddb.models.training_output import CropBox, HeadOutput, TrainingOutput
from tests.support.networks import NETWORKS, add_box_positions
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    build_network,
    get_reference_inputs,
    sample_ddb_batches,
)

PROBABILITIES = torch.tensor([[0.8, 0.4, 0.5], [0.2, 0.6, 0.5]]).view(1, 2, 1, 3)
LABELS = torch.tensor([[[0, 1, 255]]], dtype=torch.uint8)


def test_dice_term_matches_hand_computed_value():
    cross_entropy = -(math.log(0.8) + math.log(0.6)) / 3
    dice = (2 * 0.8 / (1.2 + 1 + 1) + 2 * 0.6 / (0.8 + 1 + 1)) / 2
    loss = LabelLoss(dice_weight=3).compute_head_loss(PROBABILITIES.log(), LABELS)
    assert loss.item() == pytest.approx(cross_entropy + 3 * (1 - dice))


@pytest.mark.parametrize("seed", range(5))
def test_dice_loss_and_gradient_match_the_equation_over_present_classes(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(2, 5, 6, 7, requires_grad=True), torch.randint(4, (2, 6, 7))
    labels[labels == seed] = 255
    pixels, targets = logits.softmax(1).movedim(1, 3)[labels != 255], labels[labels != 255]
    scores = [
        2 * pixels[targets == k, k].sum() / (pixels[:, k].sum() + (targets == k).sum() + 1)
        for k in targets.unique()
    ]
    expected = 1 - sum(scores) / len(scores)
    actual = compute_soft_overlap(logits.softmax(1), labels).compute_dice_loss()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (actual, expected)))


def test_dice_loss_is_zero_without_labeled_pixels():
    assert compute_soft_overlap(PROBABILITIES, torch.full((1, 1, 3), 255)).compute_dice_loss() == 0


def test_class_weights_scale_hard_examples_without_changing_their_selection():
    loss = LabelLoss(torch.tensor([5.0, 2]), ohem=(0.7, 0))
    value = loss.compute_head_loss(PROBABILITIES.log(), LABELS)
    assert value.item() == pytest.approx(-2 * math.log(0.6))


def test_detail_loss_crops_labels_and_pixel_weights_alike():
    labels, logits = torch.tensor([[[0, 1, 1], [1, 0, 255]]]), torch.zeros(1, 2, 2, 3)
    box = CropBox(torch.tensor([[1]]), torch.tensor([[0, 1, 2]]))
    heads = HeadOutput(logits, 0.9), HeadOutput(PROBABILITIES.log(), 0.1, box)
    source_mask = torch.tensor([[[True, True, True], [False, True, True]]])
    loss = PLAIN_LOSS.compute_mixed_loss(TrainingOutput(heads, logits), labels, source_mask, 0.5)
    detail_loss = -(0.5 * math.log(0.2) + math.log(0.4)) / 3
    assert loss.item() == pytest.approx(0.9 * 4.5 * math.log(2) / 6 + 0.1 * detail_loss)


def test_thing_distance_averages_the_cells_that_one_thing_class_dominates():
    # 2 x 2 cells: all of class 1; 3/4 of class 2; two thing classes; half ignored; class 0.
    labels = torch.tensor([[[1, 1, 2, 2, 1, 1, 1, 1, 0, 0], [1, 1, 2, 0, 2, 2, 255, 255, 0, 0]]])
    features = torch.tensor([[3.0, 6, 50, 50, 50], [4, 8, 50, 50, 50]]).view(1, 2, 1, 5)
    encodings = [features], [torch.zeros_like(features)]
    assert compute_thing_feature_distance(*encodings, labels, torch.tensor([1, 2])) == 7.5
    assert compute_thing_feature_distance(*encodings, labels, torch.tensor([3])) == 0


def test_thing_distance_has_a_finite_gradient_at_the_pretrained_features():
    features, labels = torch.ones(1, 2, 1, 1, requires_grad=True), torch.ones(1, 2, 2)
    encodings = [features], [features.detach()]
    compute_thing_feature_distance(*encodings, labels, torch.tensor([1])).backward()
    assert (features.grad == 0).all()


def test_thing_classes_are_found_by_name():
    assert find_thing_classes(["Traffic_Sign", "car"], ["car", "road", "traffic sign"]) == [0, 2]
    with pytest.raises(UserError, match=r"dpdb\.feature_classes names \['truck'\]"):
        find_thing_classes(["truck"], ["car"])


def test_hrda_thing_distance_uses_the_context_of_source_crops_only():
    network, pretrained = (build_network(seed, NETWORKS["hrda"]) for seed in (0, 1))
    batch = add_box_positions(sample_ddb_batches(128)[0])
    batch.source.labels[0, :64, 64:] = 1  # exactly one cell of the context's deepest map
    source = get_reference_inputs(batch)[0]
    context = (torch.nn.functional.avg_pool2d(source, 2) - network.mean) / network.std
    difference = network.encoder(context)[-1] - pretrained.eval().encoder(context)[-1]
    config = DpdbConfig(feature_distance=0.5, feature_classes=["car"])
    method = Dpdb(network, FIXED_MASK_BRIDGE, config, CPU, pretrained, class_names=["road", "car"])
    losses = method.compute_source_losses(source, batch.source.labels, batch.source_box)
    expected = 0.5 * difference[0, :, 0, 1].norm()
    assert losses["source_features"].item() == pytest.approx(expected.item(), rel=1e-3)
    mixed = method.build_bridged_batch(source, source, batch)
    assert list(method.compute_bridge_losses(mixed, batch.source.labels, batch.mixed_box)) == [
        "bridge"
    ]
