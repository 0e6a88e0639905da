"""3x3 convolutions by Winograd's algorithm F(4x4, 3x3), for CPUs in fp32.

A 4x4 tile of outputs takes 36 multiplications per channel pair instead of 144 (Lavin and Gray,
"Fast Algorithms for Convolutional Neural Networks", 2016). A 2D transform is a matmul with
the Kronecker square of its 1D matrix.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

OUTPUT_SIDE, INPUT_SIDE = 4, 6  # of a tile
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity; the usual 1 and 2 round worse
# Beyond these limits, the transforms or the padding cost more than the multiplications saved.
MIN_CHANNELS, MIN_PIXELS, MAX_PADDED_RATIO = 128, 1024, 1.5
# Tiles times channels in one chunk. Its buffers take 19 MB; above 32 MB, glibc would map each anew.
MAX_CHUNK_SIZE = 2**17


def _build_transforms() -> list[Tensor]:
    """Return the (36, 9) weight, (36, 36) input and (16, 36) output transforms (Toom-Cook)."""

    def build_evaluation_matrix(coefficient_count: int) -> Tensor:
        points = torch.tensor(POINTS, dtype=torch.float64, device="cpu")
        powers = torch.vander(points, coefficient_count, increasing=True)
        return torch.cat([powers, F.pad(powers.new_ones(1, 1), (coefficient_count - 1, 0))])

    weight, inputs, outputs = map(build_evaluation_matrix, (3, INPUT_SIDE, OUTPUT_SIDE))
    matrices = (matrix.contiguous() for matrix in (weight, inputs.inverse().T, outputs.T))
    return [torch.kron(matrix, matrix).float() for matrix in matrices]


WEIGHT_TRANSFORM, INPUT_TRANSFORM, OUTPUT_TRANSFORM = _build_transforms()


def _compute_tiled_side(side: int, dilation: int) -> int:
    return -(-side // (OUTPUT_SIDE * dilation)) * OUTPUT_SIDE * dilation


def is_winograd_faster(maps: Tensor, weight: Tensor, dilation: int) -> bool:
    """For (B, I, H, W) inputs and (O, I, k, k) weights."""
    size = maps.shape[2:]
    padded_area = math.prod(_compute_tiled_side(side, dilation) for side in size)
    return (
        weight.shape[-1] == 3
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and len(maps) * math.prod(size) >= MIN_PIXELS
        and padded_area <= MAX_PADDED_RATIO * math.prod(size)
    )


def _view_tiles(maps: Tensor, side: int, dilation: int) -> Tensor:
    """View (B, C, H, W) as (B, rows, dilation, columns, dilation, side, side, C) tiles."""
    for axis in (3, 2):
        maps = maps.unflatten(axis, (-1, dilation)).unfold(axis, side, OUTPUT_SIDE)
    return maps.permute(0, 2, 3, 4, 5, 7, 6, 1)


def _extract_tiles(maps: Tensor, side: int, dilation: int) -> Tensor:
    """Pad (B, C, H, W), and view it as `_view_tiles` does. Tiles of INPUT_SIDE overlap."""
    margin = dilation * (side - OUTPUT_SIDE) // 2
    bottom, right = (_compute_tiled_side(n, dilation) - n + margin for n in maps.shape[2:])
    if bottom or right:
        maps = F.pad(maps, (margin, right, margin, bottom))
    return _view_tiles(maps, side, dilation)


def _split_tiles(*views: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield corresponding chunks of tile views that differ only in their side and channels."""
    counts = views[0].shape[:-3]
    if math.prod(counts) <= max(MAX_CHUNK_SIZE // max(view.shape[-1] for view in views), 1):
        yield views
        return
    axis = next(axis for axis, count in enumerate(counts) if count > 1)
    for halves in zip(*(view.chunk(2, axis) for view in views), strict=True):
        yield from _split_tiles(*halves)


def _multiply_each(transform: Tensor, matrices: Tensor) -> Tensor:
    """(m, n) @ (N, n, C). Many small products stay in the cache, and are faster than a wide one."""
    return torch.bmm(transform.expand(len(matrices), -1, -1), matrices)


def _transform_tiles(tiles: Tensor, transform: Tensor) -> Tensor:
    """Map (..., side, side, C) tiles or kernels to (36, tile_count, C)."""
    matrices = tiles.reshape(-1, transform.shape[1], tiles.shape[-1])
    return _multiply_each(transform, matrices).transpose(0, 1)


def _write_tiles(tiles: Tensor, products: Tensor) -> None:
    """Fill a tile view with the output transform of (36, tile_count, C) `products`."""
    tiles.copy_(_multiply_each(OUTPUT_TRANSFORM, products.transpose(0, 1)).view(tiles.shape))


def _allocate_tiled_maps(maps: Tensor, channel_count: int, dilation: int) -> Tensor:
    """Uninitialized (B, channel_count, H', W'), in whole tiles that cover (B, C, H, W) `maps`."""
    sides = (_compute_tiled_side(side, dilation) for side in maps.shape[2:])
    shape = len(maps), channel_count, *sides
    return torch.empty(shape, dtype=maps.dtype, device="cpu", memory_format=torch.channels_last)


def _crop_tiled_maps(tiled: Tensor, size: torch.Size) -> Tensor:
    """Map (B, C, H', W') to (B, C, *size). Autograd forbids in-place operations on a view here."""
    if tiled.shape[2:] == size:
        return tiled
    return tiled[..., : size[0], : size[1]].clone(memory_format=torch.channels_last)


class WinogradConvFunction(torch.autograd.Function):
    """F.conv2d of (B, I, H, W) maps and (O, I, 3, 3) weights, with `dilation` as the padding."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, dilation: int
    ) -> Tensor:
        ctx.save_for_backward(maps, weight)  # The transformed ones are 2.25 and 4 times as large.
        ctx.dilation = dilation
        kernels = _transform_tiles(weight.movedim(1, 3), WEIGHT_TRANSFORM).mT
        tiled = _allocate_tiled_maps(maps, len(weight), dilation)
        for input_tiles, output_tiles in _split_tiles(
            _extract_tiles(maps, INPUT_SIDE, dilation), _view_tiles(tiled, OUTPUT_SIDE, dilation)
        ):
            _write_tiles(output_tiles, _transform_tiles(input_tiles, INPUT_TRANSFORM) @ kernels)
        outputs = _crop_tiled_maps(tiled, maps.shape[2:])
        return outputs if bias is None else outputs.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), dilation = ctx.saved_tensors, ctx.dilation
        needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        # Both gradients belong to the convolution of `gradient` with the flipped kernel.
        flipped_transform = WEIGHT_TRANSFORM.flip(1)
        kernels = _transform_tiles(weight.movedim(1, 3), flipped_transform)
        tiled = _allocate_tiled_maps(maps, maps.shape[1], dilation)
        grad_input = grad_weight = products = None
        for gradient_tiles, input_tiles, grad_input_tiles in _split_tiles(
            _extract_tiles(gradient, INPUT_SIDE, dilation),
            _extract_tiles(maps, OUTPUT_SIDE, dilation),
            _view_tiles(tiled, OUTPUT_SIDE, dilation),
        ):
            tiles = _transform_tiles(gradient_tiles, INPUT_TRANSFORM)
            if needs_input:
                _write_tiles(grad_input_tiles, tiles @ kernels)
            if needs_weight:
                factors = tiles.mT, _transform_tiles(input_tiles, OUTPUT_TRANSFORM.T)
                products = torch.bmm(*factors) if products is None else products.baddbmm_(*factors)
        if needs_input:
            grad_input = _crop_tiled_maps(tiled, maps.shape[2:])
        if products is not None:
            rows = _multiply_each(flipped_transform.T, products.transpose(0, 1))
            grad_weight = rows.unflatten(1, (3, 3)).permute(0, 3, 1, 2)
        return grad_input, grad_weight, gradient.sum((0, 2, 3)) if needs_bias else None, None
