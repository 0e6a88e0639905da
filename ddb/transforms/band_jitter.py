"""A random gain and offset for each band that is not red, green or blue.

Such a band is a measurement whose absolute value may define a class, so the change is small.
"""

import numpy as np
import torch
from torch import Tensor

from ddb.core.input_bands import InputBands, count_color_channels

# The largest change of a band's contrast, and the largest offset in units of its std.
MAX_BAND_JITTER = 0.05
BAND_JITTER_SHAPE = (16, 2)  # further bands repeat these values, so a sampler needs no band count


def sample_band_jitter(rng: np.random.Generator, strength: float = MAX_BAND_JITTER) -> Tensor:
    """Return (N, 2) float32: the gain minus 1, and the offset. It does not advance `rng`."""
    limit = min(strength, MAX_BAND_JITTER)
    return torch.from_numpy(rng.spawn(1)[0].uniform(-limit, limit, BAND_JITTER_SHAPE)).float()


def apply_band_jitter(images: Tensor, jitter: Tensor, bands: InputBands) -> Tensor:
    """Apply (B, N, 2) `jitter` to (B, C, H, W) images in [0, 1]. RGB channels are unchanged."""
    channels = torch.arange(images.shape[1], device=images.device)
    amounts = jitter[:, channels % jitter.shape[1]]
    amounts = amounts * (channels >= count_color_channels(bands))[:, None]
    gain, offset = amounts[..., None, None].unbind(2)
    return (images * (1 + gain) + (offset * bands.std - gain * bands.mean)).clamp(0, 1)
