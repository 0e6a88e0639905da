"""Separable Gaussian blur with a different sigma for each image of a batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SIGMA_RANGE = (0.15, 1.15)
KERNEL_RADIUS = 5  # at these sigmas, the truncated weights are below 1e-6


def build_gaussian_kernel(sigma: float, radius: int = KERNEL_RADIUS) -> Tensor:
    """Return (2 radius + 1,) float32 weights that sum to 1."""
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights[weights < 1e-12] = 0  # denormal arithmetic is slow on a CPU
    return torch.from_numpy(weights / weights.sum()).float()


def sample_blur_kernel(rng: np.random.Generator, probability: float) -> Tensor:
    sigma = rng.uniform(*SIGMA_RANGE)
    return build_gaussian_kernel(sigma if rng.random() < probability else 1e-3)


def blur_images(images: Tensor, kernels: Tensor) -> Tensor:
    """Blur (B, C, H, W) images with (B, kernel_size) kernels and reflection padding."""
    height, width = images.shape[-2:]
    weights = kernels[:, :, None, None, None].unbind(1)
    padded = F.pad(images, [len(weights) // 2] * 4, mode="reflect")
    vertical = weights[0] * padded[..., :height, :]
    for shift in range(1, len(weights)):
        vertical.addcmul_(weights[shift], padded[..., shift : shift + height, :])
    blurred = weights[0] * vertical[..., :width]
    for shift in range(1, len(weights)):
        blurred.addcmul_(weights[shift], vertical[..., shift : shift + width])
    return blurred
