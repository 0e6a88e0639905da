"""Operations on sizes that behave alike in eager mode, in torch.compile and in an export."""

from typing import cast

import torch


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` is also True within torch.compile."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def compute_max_size(size: int, minimum: int) -> int:
    """`size` is symbolic in an export. In torch 2.11, `sym_max` of integers breaks a graph."""
    return cast(int, torch.sym_max(size, minimum)) if is_exporting() else max(size, minimum)
