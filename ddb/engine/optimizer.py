"""Fused optimizers over flat parameter buffers, and the learning rate schedule."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddb.engine.config import TrainConfig
from ddb.engine.runtime import Runtime
from ddb.models.activation_checkpointing import find_blocks
from ddb.models.band_stem import list_band_parameters
from ddb.models.segmenter import Segmenter

ALIGNMENT = 64  # in elements; vectorized kernels expect aligned parameters
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


class ParameterGroup(NamedTuple):
    parameters: list[nn.Parameter]
    lr: float
    has_weight_decay: bool = True


class OptimizerSpec(NamedTuple):
    """Parameter groups, and the optimizer that updates them."""

    groups: list[ParameterGroup]
    optimizer_factory: Callable[..., torch.optim.Optimizer]
    learning_rate_keys: str = "train.encoder_lr and train.head_lr"  # to lower on divergence


def _list_trainable_parameters(*modules: nn.Module) -> list[nn.Parameter]:
    return [weight for module in modules for weight in module.parameters() if weight.requires_grad]


def _group_parameters_by_block(encoder: nn.Module) -> list[list[nn.Parameter]]:
    """Group parameters by stem and block. Those between blocks join the preceding group."""
    block_of = {weight: block for block in find_blocks(encoder) for weight in block.parameters()}
    layers: dict[nn.Module, list[nn.Parameter]] = {}
    block = encoder
    for weight in _list_trainable_parameters(encoder):
        block = block_of.get(weight, block)
        layers.setdefault(block, []).append(weight)
    return list(layers.values())


def _collect_norm_parameters(encoder: nn.Module) -> set[nn.Parameter]:
    """By class name, since the norm layers of torch, timm and smp share no base class."""
    norms = [layer for layer in encoder.modules() if "Norm" in type(layer).__name__]
    return {weight for layer in norms for weight in layer.parameters(recurse=False)}


def build_segmenter_optimizer_spec(network: Segmenter, config: TrainConfig) -> OptimizerSpec:
    encoder, decay = network.encoder, config.layer_decay
    layers = (
        _group_parameters_by_block(encoder) if decay < 1 else [_list_trainable_parameters(encoder)]
    )
    band_parameters = list_band_parameters(encoder)  # not pretrained, so trained like the head
    in_head = set(band_parameters)
    layers = [[weight for weight in layer if weight not in in_head] for layer in layers]
    exempt = set() if config.decay_encoder_norms else _collect_norm_parameters(encoder)
    groups = [
        ParameterGroup(weights, config.encoder_lr * decay**depth, has_decay)
        for depth, layer in enumerate(reversed(layers))
        for has_decay in (True, False)
        if (weights := [weight for weight in layer if (weight not in exempt) == has_decay])
    ]
    head = _list_trainable_parameters(network.decoder, network.classifier)
    groups.append(ParameterGroup([*head, *band_parameters], config.head_lr))
    return OptimizerSpec(
        groups, partial(OPTIMIZERS[config.optimiser], weight_decay=config.weight_decay)
    )


def build_adam_spec(
    modules: Iterable[nn.Module], lr: float, betas: tuple[float, float]
) -> OptimizerSpec:
    groups = [ParameterGroup(_list_trainable_parameters(*modules), lr)]
    return OptimizerSpec(groups, partial(torch.optim.Adam, betas=betas), "translator.lr")


def compute_lr_factor(step: int, config: TrainConfig) -> float:
    """Return the learning rate factor: polynomial decay to 0, times a linear warm-up from 1e-6."""
    warmup_steps = config.warmup_share * config.steps
    warmup_factor = 1 - (1 - step / warmup_steps) * (1 - 1e-6) if step < warmup_steps else 1
    return (1 - step / config.steps) ** config.decay_power * warmup_factor


class FlatOptimizer:
    def __init__(self, spec: OptimizerSpec, runtime: Runtime) -> None:
        self.base_learning_rates = [group.lr for group in spec.groups]
        self.process_group = runtime.process_group
        groups = [group.parameters for group in spec.groups]
        sizes = [sum(map(_compute_aligned_size, group)) for group in groups]
        self.gradients = groups[0][0].new_zeros(sum(sizes))
        slices = zip(groups, self.gradients.split(sizes), strict=True)
        flat = [{"params": [_flatten_parameters(group, gradients)]} for group, gradients in slices]
        self.torch_optimizer = spec.optimizer_factory(flat, fused=True)
        for group, group_spec in zip(self.torch_optimizer.param_groups, spec.groups, strict=True):
            if not group_spec.has_weight_decay:
                group["weight_decay"] = 0
            # Fused SGD leaves this buffer uninitialized if the loss scaler skips the first step.
            if group.get("momentum"):
                (weights,) = group["params"]
                self.torch_optimizer.state[weights]["momentum_buffer"] = torch.zeros_like(weights)
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, enabled=runtime.precision == torch.float16
        )

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, lr_factor: float) -> None:
        for group, base_lr in zip(
            self.torch_optimizer.param_groups, self.base_learning_rates, strict=True
        ):
            group["lr"] = base_lr * lr_factor
        self.process_group.all_reduce_mean_(self.gradients)
        self.scaler.step(self.torch_optimizer)
        self.scaler.update()
        self.gradients.zero_()


def _compute_aligned_size(parameter: nn.Parameter) -> int:
    return -(-parameter.numel() // ALIGNMENT) * ALIGNMENT


def _flatten_parameters(parameters: Sequence[nn.Parameter], gradients: Tensor) -> nn.Parameter:
    """Move parameters and gradients into one flat buffer each, preserving their strides.

    On a CPU, fused AdamW copies every channels-last tensor twice per step, but not a flat one.
    """
    flat = nn.Parameter(torch.zeros_like(gradients))
    flat.grad = gradients
    sizes = [_compute_aligned_size(parameter) for parameter in parameters]
    views = zip(parameters, flat.data.split(sizes), gradients.split(sizes), strict=True)
    for parameter, weights, gradient in views:
        layout = (parameter.shape, parameter.stride())
        parameter.data = weights.as_strided(*layout).copy_(parameter.data)
        parameter.grad = gradient.as_strided(*layout)
    return flat
