"""Batch norm synchronized across processes.

torch's SyncBatchNorm needs a GPU, copies to the host, and synchronizes only in training mode,
whereas the EMA teacher runs in eval mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ddb.core.distributed import ProcessGroup


def _list_reduction_axes(maps: Tensor) -> list[int]:
    return [0, *range(2, maps.ndim)]


class _SyncBatchNormFunction(torch.autograd.Function):
    """Normalizes with global statistics; backward includes the gradient through them."""

    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        process_group: ProcessGroup,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(maps, weight, mean, variance)
        ctx.process_group, ctx.eps = process_group, eps
        return F.batch_norm(maps, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, mean, variance = ctx.saved_tensors
        shape, axes = (-1, *[1] * (maps.ndim - 2)), _list_reduction_axes(maps)
        scale = (variance + ctx.eps).rsqrt()
        normalized, gradient = (maps - mean.view(shape)) * scale.view(shape), gradient.float()
        grad_weight, grad_bias = (gradient * normalized).sum(axes), gradient.sum(axes)
        count = ctx.process_group.world_size * maps.numel() // len(mean)
        slope, offset = ctx.process_group.all_reduce(torch.stack([grad_weight, grad_bias])) / count
        centered = gradient - offset.view(shape) - normalized * slope.view(shape)
        grad_input = (centered * (weight * scale).view(shape)).to(maps.dtype)
        return grad_input, grad_weight, grad_bias, None, None, None, None


class SyncBatchNorm(_BatchNorm):
    process_group: ProcessGroup

    def _check_input_dim(self, input: Tensor) -> None:
        """Any number of axes may follow the channels."""

    def forward(self, maps: Tensor) -> Tensor:
        if self.training or self.running_mean is None:
            mean, variance = self._compute_global_statistics(maps.detach())
            weight = self.weight if self.affine else torch.ones_like(mean)
            bias = self.bias if self.affine else torch.zeros_like(mean)
            maps = _SyncBatchNormFunction.apply(
                maps, weight, bias, mean, variance, self.process_group, self.eps
            )
        else:
            maps = super().forward(maps)
        for layer in self.children():  # timm's batch norms include their activation
            maps = layer(maps)
        return maps

    def _compute_global_statistics(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        local = torch.stack(torch.var_mean(maps.float(), _list_reduction_axes(maps), correction=0))
        variances, means = self.process_group.all_gather(local[None]).unbind(1)
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        if self.running_mean is not None and self.running_var is not None:
            assert self.momentum is not None and self.num_batches_tracked is not None
            count = self.process_group.world_size * maps.numel() // len(mean)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
            self.num_batches_tracked.add_(1)
        return mean, variance


def convert_sync_batch_norm(network: nn.Module, process_group: ProcessGroup) -> None:
    """In place, so that weights keep their names."""
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.__class__ = SyncBatchNorm
            layer.process_group = process_group  # type: ignore[assignment]
