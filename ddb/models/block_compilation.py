"""Regional compilation: a vision transformer's blocks share the graphs of one block."""

from types import MethodType
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import nn


def compile_transformer_blocks(encoder: nn.Module) -> None:
    """Compile the `forward` of each block in place. Other encoders are unchanged.

    A graph takes its block's weights as inputs, so it serves every block of the same shapes.
    Unlike `nn.Module.compile`, a bound method survives the deep copy that makes an EMA teacher.
    """
    for block in encoder.modules():
        if isinstance(block, Block):
            forward: Any = block.forward
            compiled = torch.compile(forward.__func__, dynamic=False)
            block.forward = MethodType(compiled, block)
