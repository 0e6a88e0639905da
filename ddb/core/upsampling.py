"""The upsampling used everywhere: bilinear, align_corners=False, in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.tracing import is_exporting


def upsample(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (B, C, h, w) to contiguous (B, C, *size) float32."""
    maps = maps.float().contiguous()
    # An export must skip this comparison, or it would specialize on the example's size.
    if not is_exporting() and tuple(maps.shape[-2:]) == tuple(size):
        return maps
    return F.interpolate(maps, size=tuple(size), mode="bilinear", align_corners=False)


def build_interpolation_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the (output_size, input_size) matrix that applies `upsample` along one axis."""
    return upsample(torch.eye(input_size, device=device)[None, None], (output_size, input_size))[
        0, 0
    ]
