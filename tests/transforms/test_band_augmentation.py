"""Augmentation and style transfer of images with bands other than RGB."""

from functools import partial

import numpy as np
import pytest
import torch

from ddb.core.input_bands import InputBands
from ddb.transforms.appearance import randomize_appearance
from ddb.transforms.color_jitter import (
    apply_color_transform,
    sample_color_jitter,
    sample_photometric_distortion,
)
from ddb.transforms.photometric import (
    PhotometricConfig,
    apply_photometric_transform,
    sample_photometric_transform,
)
from ddb.transforms.strong_augmentation import (
    StrongAugmentationConfig,
    apply_strong_transform,
    sample_strong_transform,
)
from ddb.transforms.style_transfer import apply_reinhard
from tests.support.training import sample_batch

BATCH_SIZE, MEAN, STD = 32, 0.5, 0.1
AUGMENTATIONS = {
    "distortion": (sample_photometric_distortion, apply_color_transform),
    "strong": (
        partial(sample_strong_transform, config=StrongAugmentationConfig()),
        apply_strong_transform,
    ),
    "photometric": (
        partial(sample_photometric_transform, config=PhotometricConfig()),
        partial(apply_photometric_transform, blend=1),
    ),
}


def build_bands(count, has_rgb):
    return InputBands(has_rgb, torch.full((count, 1, 1), MEAN), torch.full((count, 1, 1), STD))


def augment_images(name, images, bands):
    if name == "appearance":
        rngs = map(np.random.default_rng, range(BATCH_SIZE))
        return torch.cat(
            list(map(partial(randomize_appearance, bands=bands), images[:, None], rngs))
        )
    sample, apply = AUGMENTATIONS[name]
    return apply(images, sample_batch(sample, BATCH_SIZE), bands=bands)


@pytest.mark.parametrize("name", [*AUGMENTATIONS, "appearance"])
@pytest.mark.parametrize(("count", "has_rgb"), [(1, False), (3, False), (5, True), (20, False)])
def test_rgb_is_augmented_as_photograph_and_other_bands_keep_their_values(name, count, has_rgb):
    torch.manual_seed(0)
    images = (0.3 + 0.4 * torch.rand(BATCH_SIZE, count, 1, 1)).repeat(1, 1, 12, 12)
    augmented = augment_images(name, images, build_bands(count, has_rgb))
    if has_rgb:
        torch.testing.assert_close(augmented[:, :3], augment_images(name, images[:, :3], None))
    change = (augmented - images)[:, 3 * has_rgb :]
    limit = 0.05 * ((images - MEAN).abs() + STD)[:, 3 * has_rgb :]
    assert (change.abs() <= limit + 1e-6).all()
    assert (change.abs().amax((0, 2, 3)) > 0.02 * STD).all()


@pytest.mark.parametrize(("strength", "probability"), [(0, 1), (0.2, 0)])
def test_disabled_jitter_leaves_bands_unchanged(strength, probability):
    transform = sample_batch(lambda rng: sample_color_jitter(rng, strength, probability))
    images = torch.rand(2, 2, 4, 4)
    assert torch.equal(apply_color_transform(images, transform, build_bands(2, False)), images)


@pytest.mark.parametrize(("count", "has_rgb"), [(1, False), (3, False), (4, True)])
def test_reinhard_matches_moments_of_each_band_other_than_rgb(count, has_rgb):
    images, references = 0.3 * torch.rand(2, 2, count, 16, 16)
    references = 0.4 + references / 2
    styled = apply_reinhard(images, references, build_bands(count, has_rgb))
    if has_rgb:
        torch.testing.assert_close(styled[:, :3], apply_reinhard(images[:, :3], references[:, :3]))
    torch.testing.assert_close(
        *(torch.std_mean(maps[:, 3 * has_rgb :], (2, 3)) for maps in (styled, references))
    )
