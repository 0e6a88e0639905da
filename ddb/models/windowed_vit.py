"""A plain vision transformer, such as DINOv2, run on sliding windows, with a four-layer decoder."""

import re
from typing import Any

import timm
import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from ddb.core.tracing import compute_max_size


def compute_window_indices(length: int, size: int, stride: int, device: torch.device) -> Tensor:
    """Return the (count, size) indices of evenly spaced windows that cover range(`length`).

    They are the fewest that are at most `stride` apart. `length` may be symbolic, in an export.
    """
    gap_count = (length - size + stride - 1) // stride
    offsets = torch.arange(gap_count + 1, device=device) * (length - size)
    starts = offsets // compute_max_size(gap_count, 1)
    return starts[:, None] + torch.arange(size, device=device)


def build_merge_matrix(indices: Tensor, length: int) -> Tensor:
    """Return (length, count * size) weights that cross-fade linearly where windows overlap."""
    ramp = torch.arange(indices.shape[1], device=indices.device) + 0.5
    is_covered = torch.arange(length, device=indices.device)[:, None, None] == indices
    weights = (is_covered * torch.minimum(ramp, ramp.flip(0))).flatten(1)
    return weights / weights.sum(1, keepdim=True)


class WindowedEncoder(nn.Module):
    """Runs the transformer on square windows of its training size.

    The position embedding is never interpolated, and the cost of attention is linear in the area.
    """

    def __init__(
        self, name: str, weights: Any, window: int, patch_size: int, stride: int, **options: Any
    ) -> None:
        """Neighboring windows are at most `stride` pixels apart."""
        super().__init__()
        if not re.match(r"tu-(test_)?vit", name):
            raise ValueError("the encoder must be one of timm's vision transformers, tu-vit_...")
        if min(window, patch_size) < 1 or window % (2 * patch_size):
            raise ValueError("window must be a positive multiple of twice the patch_size")
        self.model: Any = timm.create_model(
            name.removeprefix("tu-"),
            pretrained=bool(weights),
            num_classes=0,
            img_size=window,
            patch_size=patch_size,
            **options,
        )
        self.window, self.patch_size, self.stride = window, patch_size, stride

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, C, H, W), in multiples of the patch size, to one (B, D, h, w) feature map."""
        patch_size = self.patch_size
        lengths = [side // patch_size for side in images.shape[-2:]]
        rows, columns = (
            compute_window_indices(
                length, self.window // patch_size, self.stride // patch_size, images.device
            )
            for length in lengths
        )
        pixels = torch.arange(self.window, device=images.device)
        windows = images[:, :, patch_size * rows[:, :1] + pixels]
        windows = windows[..., patch_size * columns[:, :1] + pixels]
        windows = windows.permute(0, 2, 4, 1, 3, 5)  # (B, rows, columns, C, side, side)
        # Channels stay last, as in the transformer: transposing them takes longer than merging.
        tokens = self.encode_windows(windows.flatten(0, 2)).unflatten(0, windows.shape[:3])
        tokens = tokens.transpose(2, 3).flatten(3, 4).flatten(1, 2)  # (B, rows n, columns n, D)
        vertical, horizontal = map(build_merge_matrix, (rows, columns), lengths)
        tokens = (vertical[None] @ tokens.flatten(2)).unflatten(2, tokens.shape[2:])
        return [(horizontal[None, None] @ tokens).movedim(3, 1)]

    def encode_windows(self, windows: Tensor) -> Tensor:
        """Map (N, C, window, window) to (N, n, n, D) tokens."""
        return self.compute_block_tokens(windows, [-1])[0]

    def compute_block_tokens(self, windows: Tensor, indices: list[int]) -> list[Tensor]:
        """The normalized (N, n, n, D) patch tokens after each of the blocks at `indices`."""
        sequences = self.model.forward_intermediates(
            windows, indices=indices, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return [tokens.unflatten(1, self.model.patch_embed.grid_size) for tokens in sequences]


class LightDecoder(nn.Sequential):
    """Upsamples 4x, as in VFM-UDA. Normalization is per pixel, so no statistic shifts by domain."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(
            nn.ConvTranspose2d(channels, 2 * width, 2, stride=2),
            LayerNorm2d(2 * width),
            nn.GELU(),
            nn.ConvTranspose2d(2 * width, width, 2, stride=2),
            nn.GELU(),
            nn.Conv2d(width, width, 3, padding=1),
            LayerNorm2d(width),
            nn.GELU(),
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        return super().forward(maps[-1])
