"""Activation checkpointing: store each encoder block's input, and recompute it in backward."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _is_block(module: nn.Module) -> bool:
    return not isinstance(module, CONTAINERS) and len(list(module.parameters())) > 2


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the innermost repeated units, such as residual and transformer blocks."""
    for child in module.children():
        if inner := list(find_blocks(child)):
            yield from inner
        elif isinstance(module, CONTAINERS) and _is_block(child):
            yield child


@contextmanager
def _preserve_buffers(block: nn.Module) -> Iterator[None]:
    """Swap in copies of the buffers, so recomputation does not update running statistics twice."""
    originals = [(layer, dict(layer.named_buffers(recurse=False))) for layer in block.modules()]
    for layer, buffers in originals:
        layer._buffers.update({name: values.clone() for name, values in buffers.items()})
    try:
        yield
    finally:
        for layer, buffers in originals:
            layer._buffers.update(buffers)


def _forward_with_checkpointing(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    forward = type(block).forward
    if not torch.is_grad_enabled():
        return forward(block, *inputs, **options)
    if not torch.compiler.is_compiling():  # a compiled graph does not repeat its side effects
        options["context_fn"] = lambda: (nullcontext(), _preserve_buffers(block))
    return checkpoint(forward, block, *inputs, use_reentrant=False, **options)


def enable_activation_checkpointing(encoder: nn.Module) -> None:
    for block in find_blocks(encoder):
        block.forward = MethodType(_forward_with_checkpointing, block)
