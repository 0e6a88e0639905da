import colorsys
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision.transforms.functional import gaussian_blur

from ddb.transforms.blur import blur_images, build_gaussian_kernel, sample_blur_kernel
from ddb.transforms.color_jitter import (
    apply_color_transform,
    build_color_transform,
    sample_color_jitter,
    sample_photometric_distortion,
)


def recolor_pixel(rgb, operations):
    for name, amount in operations:
        hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
        rgb = {
            "brightness": np.add(rgb, amount),
            "contrast": np.multiply(rgb, amount),
            "saturation": colorsys.hsv_to_rgb(hue, min(saturation * amount, 1), value),
            "hue": colorsys.hsv_to_rgb((hue + amount) % 1, saturation, value),
        }[name]
        rgb = np.clip(rgb, 0, 1)
    return rgb


@pytest.mark.parametrize("sign", [-1, 1])
def test_color_transform_matches_colorsys_in_every_operation_order(sign):
    amounts = {"brightness": 0.2 * sign, "contrast": 1.3**sign, "saturation": 1.5**sign}
    orders = list(itertools.permutations([*amounts.items(), ("hue", 0.17 * sign)]))
    rgb_cube_corners = list(itertools.product([0.0, 1.0], repeat=3))
    pixels = np.vstack([np.random.default_rng(0).random((20, 3)), rgb_cube_corners, [[0.5] * 3]])
    images = torch.tensor(pixels.T).float()[None, :, :, None].expand(len(orders), -1, -1, -1)
    result = apply_color_transform(
        images, default_collate([build_color_transform(order) for order in orders])
    )
    expected = [[recolor_pixel(pixel, order) for pixel in pixels] for order in orders]
    np.testing.assert_allclose(result[..., 0].mT, expected, atol=1e-5)


def test_blur_matches_torchvision_with_per_image_sigma():
    images, sigmas = torch.rand(3, 3, 40, 33), (0.15, 0.7, 1.15)
    result = blur_images(images, torch.stack([build_gaussian_kernel(sigma) for sigma in sigmas]))
    expected = [
        gaussian_blur(image, 51, sigma) for image, sigma in zip(images, sigmas, strict=True)
    ]
    torch.testing.assert_close(result, torch.stack(expected), atol=1e-5, rtol=0)


def test_augmentations_are_sampled_with_configured_probabilities():
    rng, identity = np.random.default_rng(0), build_color_transform([])

    def estimate_probability(is_applied):
        return np.mean([bool(is_applied()) for _ in range(1500)])

    def differs_from_identity(transform):
        return not all(map(torch.equal, transform, identity))

    assert estimate_probability(
        lambda: differs_from_identity(sample_color_jitter(rng, 0.2, 0.8))
    ) == pytest.approx(0.8, abs=0.04)
    assert estimate_probability(
        lambda: differs_from_identity(sample_photometric_distortion(rng))
    ) == pytest.approx(15 / 16, abs=0.03)
    assert estimate_probability(lambda: sample_blur_kernel(rng, 0.5)[4] > 0) == pytest.approx(
        0.5, abs=0.04
    )
