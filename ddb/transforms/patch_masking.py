"""Patch masking for masked image consistency (MIC, CVPR 2023)."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig
from ddb.core.batch import Size


class MaskingConfig(BaseConfig):
    weight: float = Field(0, ge=0)  # loss weight; 0 disables masking
    share: float = Field(0.7, gt=0, lt=1)  # fraction of the blocks that are masked
    block: int = Field(32, ge=4)  # block side, in pixels


def sample_visible_blocks(rng: np.random.Generator, size: Size, config: MaskingConfig) -> Tensor:
    """Return (rows, columns) bool: True for the blocks of a crop that stay visible."""
    rows, columns = (-(-side // config.block) for side in size)
    return torch.from_numpy(rng.random((rows, columns)) >= config.share)


def mask_blocks(images: Tensor, visible: Tensor, config: MaskingConfig, color: Tensor) -> Tensor:
    """Fill (B, C, H, W) images with the (C, 1, 1) `color` where a block is not `visible`."""
    mask = visible.repeat_interleave(config.block, 1).repeat_interleave(config.block, 2)
    return torch.where(mask[:, None, : images.shape[2], : images.shape[3]], images, color)
