import numpy as np
import pytest
import torch

from benchmarks import reference
from ddb.methods.prototypes import (
    Prototypes,
    compute_affinity,
    compute_distances,
    compute_prototypes,
    sum_features_by_class,
)
from tests.support.training import build_network


def sample_features_and_size(seed):
    torch.manual_seed(seed)
    rows, columns, row_scale, column_scale = np.random.default_rng(seed).integers(1, 7, 4).tolist()
    size = (rows * row_scale + seed % 3, columns * column_scale + seed % 2)
    return torch.randn(2, 6, rows, columns) + 10 * (seed % 2), size


@pytest.mark.parametrize("seed", range(25))
def test_distances_equal_those_of_upsampled_features(seed):
    features, size = sample_features_and_size(seed)
    centres = torch.randn(4, 6) + features.mean()
    expected = reference.compute_distances(features, centres, torch.empty(size))
    torch.testing.assert_close(
        compute_distances(features, centres, size), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("seed", range(25))
def test_class_sums_equal_those_of_upsampled_features(seed):
    features, size = sample_features_and_size(seed)
    height, width = max(1, size[0] - 2), max(1, size[1] - 1)
    labels = torch.randint(3, (2, height, width))
    upsampled = reference.upsample_like(features, torch.empty(size))[..., :height, :width]
    one_hot = torch.nn.functional.one_hot(labels, 3).float()
    sums, pixel_counts = sum_features_by_class(features, labels, 3, size)
    expected = torch.einsum("bchw,bhwk->bkc", upsampled, one_hot)
    torch.testing.assert_close(sums, expected, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(pixel_counts, one_hot.sum((1, 2)), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_prototypes_are_means_of_per_image_means(worker_count, two_threads):
    teacher = build_network().eval()
    images = [torch.rand(1, 3, 64, width) for width in (64, 96, 128)]
    expected = reference.compute_prototypes(teacher, images, min_pixels=40)
    centres, support = compute_prototypes(teacher, images, 40, worker_count=worker_count)
    assert len(expected) > 1
    assert set(support.nonzero().flatten().tolist()) == expected.keys()
    for label, centre in expected.items():
        torch.testing.assert_close(centres[label], centre, atol=1e-4, rtol=1e-4)


def test_class_without_prototype_has_zero_affinity():
    prototypes = Prototypes(torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([0, 5, 5]))
    weights = compute_affinity(torch.zeros(1, 1, 1, 1), prototypes, (2, 2))[0, :, 0, 0]
    assert weights.tolist() == pytest.approx([0, 1 / (1 + np.exp(-2)), 1 / (1 + np.exp(2))])
