"""HRDA's two levels of sliding windows, as matrices that an export can trace at any image size.

A mosaic is a (B, C, rows * h, columns * w) map of windows side by side. A uniform average of
overlapping windows is separable, so it is one matrix product along each axis of the mosaic.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ddb.models.pyramid import OUTPUT_STRIDE


class AxisWindows(NamedTuple):
    """The windows along one axis. Sizes in cells are pixels / OUTPUT_STRIDE."""

    context_pixels: Tensor  # (N, context size / 2): indices into the half-resolution image
    detail_pixels: Tensor  # (M, detail size)
    detail_average: Tensor  # (N * context cells, M * detail cells): each context's own details
    context_average: Tensor  # (image cells, N * context cells)


def _compute_window_starts(length: int, size: int, stride: int, device: torch.device) -> Tensor:
    """The last window is shifted to end at `length`, which may be symbolic."""
    count = (length - size + stride - 1) // stride + 1
    starts = torch.arange(count, device=device) * stride
    return starts - (starts + size - length).clamp(min=0)


def _expand_starts(starts: Tensor, size: int, stride: int = 1) -> Tensor:
    """The (N, size / stride) indices of the windows in a map that is `stride` times smaller."""
    return starts[:, None] // stride + torch.arange(size // stride, device=starts.device)


def _normalize_rows(is_covered: Tensor) -> Tensor:
    weights = is_covered.float()
    return weights / weights.sum(1, keepdim=True)


def plan_axis_windows(
    length: int, context_size: int, detail_size: int, device: torch.device
) -> AxisWindows:
    """Cover `length` pixels with contexts, and each context with details. Both overlap by half."""
    context_starts = _compute_window_starts(length, context_size, context_size // 2, device)
    offsets = _compute_window_starts(context_size, detail_size, detail_size // 2, device)
    detail_starts = (context_starts[:, None] + offsets).flatten()
    detail_ids = torch.arange(detail_starts.shape[0], device=device)
    # Neighboring contexts share details. Their number depends on values, which a graph cannot.
    if not torch.compiler.is_compiling() and length > context_size:
        detail_starts, detail_ids = detail_starts.unique(return_inverse=True)
    all_ids = torch.arange(detail_starts.shape[0], device=device)
    is_member = (detail_ids.view(-1, offsets.shape[0], 1) == all_ids).sum(1) > 0  # (N, M)

    context_cells = _expand_starts(context_starts, context_size, OUTPUT_STRIDE)
    detail_cells = _expand_starts(detail_starts, detail_size, OUTPUT_STRIDE)
    is_covered = (context_cells[:, :, None, None] == detail_cells) & is_member[:, None, :, None]
    image_cells = torch.arange(length // OUTPUT_STRIDE, device=device)
    return AxisWindows(
        _expand_starts(context_starts, context_size, 2),
        _expand_starts(detail_starts, detail_size),
        _normalize_rows(is_covered.flatten(2).flatten(0, 1)),
        _normalize_rows(image_cells[:, None] == context_cells.flatten()),
    )


def extract_windows(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(B, C, H, W) images and (N, h), (M, w) pixel indices to (B, N, M, C, h, w) windows."""
    return images[:, :, rows][..., columns].permute(0, 2, 4, 1, 3, 5)


def build_mosaic(maps: Tensor, windows: Tensor) -> Tensor:
    """Arrange the (B * N * M, C, h, w) maps of (B, N, M, ...) `windows`, in float32."""
    maps = maps.unflatten(0, windows.shape[:3]).permute(0, 3, 1, 4, 2, 5)
    return maps.flatten(4, 5).flatten(2, 3).float()
