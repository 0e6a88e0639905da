"""Mixing masks: the source weight of each pixel of a crop that mixes both domains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ddb.core.batch import Size
from ddb.core.classes import IGNORE_INDEX


class MaskGenerator(Protocol):
    def sample_params(self, rng: np.random.Generator, size: Size) -> Any:
        """Sample the random parameters of one crop's mask, on the host."""

    def __call__(self, params: Any, labels: Tensor) -> Tensor:
        """Build a (B, H, W) bool mask (float for a blend) from parameters and source labels."""


def _sample_fraction(rng: np.random.Generator, fixed: float | None, low: float = 0) -> Tensor:
    """Return `fixed`, or sample U(low, 1 - low), which for low = 0 is the papers' Beta(1, 1)."""
    return torch.tensor(fixed or rng.uniform(low, 1 - low), dtype=torch.float32)


@dataclass(frozen=True)
class NoMask:
    """Selects only target pixels: pseudo-labeling without mixing."""

    def sample_params(self, rng: np.random.Generator, size: Size) -> Tensor:
        return torch.tensor(False)

    def __call__(self, params: Tensor, labels: Tensor) -> Tensor:
        return params[:, None, None].expand_as(labels)


@dataclass(frozen=True)
class Mixup:
    """Blends the domains with one weight for all pixels."""

    source_fraction: float | None = None

    def sample_params(self, rng: np.random.Generator, size: Size) -> Tensor:
        return _sample_fraction(rng, self.source_fraction)

    def __call__(self, params: Tensor, labels: Tensor) -> Tensor:
        return params[:, None, None].expand_as(labels)


@dataclass(frozen=True)
class CutMix:
    """Selects one box of fixed area and log-uniform aspect ratio, entirely inside the crop."""

    area_fraction: float = 0.4

    def sample_params(self, rng: np.random.Generator, size: Size) -> Tensor:
        aspect, y, x = rng.random(3)
        height = round(size[0] * self.area_fraction**aspect)
        width = round(size[1] * self.area_fraction ** (1 - aspect))
        top, left = round(y * (size[0] - height)), round(x * (size[1] - width))
        return torch.tensor([top, top + height, left, left + width])

    def __call__(self, params: Tensor, labels: Tensor) -> Tensor:
        top, bottom, left, right = params[:, :, None, None].unbind(1)
        rows = torch.arange(labels.shape[1], device=labels.device)[:, None]
        columns = torch.arange(labels.shape[2], device=labels.device)
        return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))


@dataclass(frozen=True)
class ClassMix:
    """Selects a fraction of the label values in each source crop, counting the ignore index.

    DDB rounds their count up. DiGA rounds it down, and always adds the ignore index.
    """

    class_fraction: float = 0.5
    as_diga: bool = False

    def sample_params(self, rng: np.random.Generator, size: Size) -> Tensor:
        return torch.from_numpy(rng.permutation(256))

    def __call__(self, params: Tensor, labels: Tensor) -> Tensor:
        values = labels.flatten(1).long()
        present = torch.zeros_like(params).scatter(1, values, 1).gather(1, params)
        count = present.sum(1, keepdim=True) * self.class_fraction
        # The epsilon prevents rounding error from turning an exact 3 into 2 or 4.
        quota = (count + 1e-4).floor() if self.as_diga else (count - 1e-4).ceil()
        selected = present.cumsum(1) <= quota
        is_selected = torch.zeros_like(selected).scatter(1, params, selected)
        mask = is_selected.gather(1, values).view_as(labels)
        return mask | (labels == IGNORE_INDEX) if self.as_diga else mask


@dataclass(frozen=True)
class CowMix:
    """Thresholds blurred white noise at the normal quantile of `source_fraction`."""

    source_fraction: float | None = None

    SIGMA_RANGE = (1 / 8, 1 / 2)  # relative to the crop side
    # A grid step of 1/16 of the side suffices at these sigmas; the margin is 3 σ.
    GRID_SIZE, GRID_MARGIN = 65, 1.5

    def sample_params(self, rng: np.random.Generator, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        noise = rng.standard_normal((self.GRID_SIZE, self.GRID_SIZE), np.float32)
        sigma = math.exp(rng.uniform(*np.log(self.SIGMA_RANGE)))
        fraction = _sample_fraction(rng, self.source_fraction, low=0.2)
        return torch.from_numpy(noise), torch.tensor(sigma), fraction

    def __call__(self, params: Sequence[Tensor], labels: Tensor) -> Tensor:
        noise, sigma, fraction = params
        rows, columns = (self._compute_blur_weights(side, sigma) for side in labels.shape[1:])
        field = rows @ noise @ columns.mT
        std, mean = torch.std_mean(field, (1, 2))
        threshold = mean + std * math.sqrt(2) * torch.erfinv(2 * fraction - 1)
        return field <= threshold[:, None, None]

    def _compute_blur_weights(self, side: int, sigma: Tensor) -> Tensor:
        """Return (B, side, GRID_SIZE) Gaussian weights from grid points to pixels."""
        pixels = torch.linspace(0, 1, side, device=sigma.device)[:, None]
        grid = torch.linspace(
            -self.GRID_MARGIN, 1 + self.GRID_MARGIN, self.GRID_SIZE, device=sigma.device
        )
        # The clamp avoids denormal numbers, which are slow on a CPU.
        return (-0.5 * ((pixels - grid) / sigma[:, None, None]).square()).clamp(min=-25).exp()


@dataclass(frozen=True)
class FMix:
    """Selects the top pixels of noise whose spectrum decays with the cube of the frequency."""

    source_fraction: float | None = None

    DECAY_POWER = 3

    def sample_params(self, rng: np.random.Generator, size: Size) -> tuple[Tensor, Tensor]:
        noise = rng.standard_normal((size[0], size[1] // 2 + 1, 2), np.float32)
        return torch.from_numpy(noise), _sample_fraction(rng, self.source_fraction)

    def __call__(self, params: Sequence[Tensor], labels: Tensor) -> Tensor:
        noise, fraction = params
        height, width = labels.shape[1:]
        vertical = torch.fft.fftfreq(height, device=noise.device)[:, None]
        frequency = torch.hypot(vertical, torch.fft.rfftfreq(width, device=noise.device))
        decay = frequency.clamp(min=1 / max(height, width)) ** -self.DECAY_POWER
        field = torch.fft.irfft2(torch.view_as_complex(noise * decay[..., None]), (height, width))
        order = field.flatten(1).argsort(1, descending=True)
        pixel_count = height * width
        is_top = torch.arange(pixel_count, device=noise.device) < fraction[:, None] * pixel_count
        return torch.zeros_like(is_top).scatter(1, order, is_top).view_as(labels)


@dataclass(frozen=True)
class OneOf:
    """Chooses one of several mask generators for each crop, uniformly at random."""

    generators: Sequence[MaskGenerator]

    def sample_params(self, rng: np.random.Generator, size: Size) -> tuple[Tensor, list[Any]]:
        choice = torch.tensor(rng.integers(len(self.generators)))
        return choice, [generator.sample_params(rng, size) for generator in self.generators]

    def __call__(self, params: Sequence[Any], labels: Tensor) -> Tensor:
        choice, all_params = params
        pairs = zip(self.generators, all_params, strict=True)
        chosen, *others = (generator(mask_params, labels) for generator, mask_params in pairs)
        for index, other in enumerate(others, start=1):
            chosen = torch.where(choice[:, None, None] == index, other, chosen)
        return chosen


def mix_images(mask: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Mix (B, C, H, W) images: `first` where the (B, H, W) mask is 1, `second` where it is 0."""
    if mask.dtype == torch.bool:
        return torch.where(mask[:, None], first, second)
    return torch.lerp(second, first, mask[:, None])
