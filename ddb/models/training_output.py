"""What a training pass returns: the logits of each head that has a loss."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddb.core.batch import SampleContext
from ddb.core.upsampling import upsample


def sample_box_position(context: SampleContext, forward_pass: str) -> Tensor:
    """Return (2,) values in [0, 1] that position HRDA's detail crop. Other networks ignore them."""
    return torch.tensor(context.create_rng(f"{forward_pass}_box").random(2), dtype=torch.float32)


class CropBox(NamedTuple):
    """One rectangle in each image. It is made of tensors, so a compiled step serves every box."""

    rows: Tensor  # (B, height) int64
    columns: Tensor  # (B, width) int64

    def crop_maps(self, maps: Tensor) -> Tensor:
        """Crop (B, ..., H, W) to (B, ..., height, width)."""
        leading = len(maps), *[1] * (maps.ndim - 3)
        maps = maps.take_along_dim(self.rows.view(*leading, -1, 1), -2)
        return maps.take_along_dim(self.columns.view(*leading, 1, -1), -1)


class HeadOutput(NamedTuple):
    logits: Tensor  # (B, K, h, w)
    loss_weight: float = 1
    box: CropBox | None = None  # the input pixels that the logits cover; None: all

    def crop_target[Target: Tensor | float](self, target: Target) -> Target:
        """Crop (B, ..., H, W) labels or weights to the box. A scalar is returned as it is."""
        if self.box is None or not isinstance(target, Tensor) or target.ndim == 0:
            return target
        return self.box.crop_maps(target)  # type: ignore[return-value]

    def select_samples(self, samples: slice) -> "HeadOutput":
        box = self.box and CropBox(self.box.rows[samples], self.box.columns[samples])
        return self._replace(logits=self.logits[samples], box=box)


class TrainingOutput(NamedTuple):
    heads: tuple[HeadOutput, ...]  # the prediction, then any auxiliary or detail head
    features: Tensor  # (B, C, h, w): the classifier's input
    encoded: Any = None  # the result of `Segmenter.encode`

    @property
    def logits(self) -> Tensor:
        return self.heads[0].logits

    def sum_losses(self, compute_loss: Callable[..., Tensor], *targets: Tensor | float) -> Tensor:
        """The weighted sum over the heads of `compute_loss(logits, *targets)`.

        Each of the `targets` is a scalar or (B, ..., H, W), and is cropped to the head's box.
        """
        losses = (
            head.loss_weight * compute_loss(head.logits, *map(head.crop_target, targets))
            for head in self.heads
        )
        return reduce(torch.add, losses)

    def split_batch(self, batch_size: int) -> list["TrainingOutput"]:
        """Split a pass over concatenated batches. The parts have no `encoded`."""
        starts = range(0, len(self.features), batch_size)
        return [
            TrainingOutput(
                tuple(head.select_samples(samples) for head in self.heads), self.features[samples]
            )
            for samples in (slice(start, start + batch_size) for start in starts)
        ]

    def map_logits(self, transform: Callable[[Tensor], Tensor]) -> "TrainingOutput":
        """Transform the logits of the heads that cover the whole input."""
        heads = (
            head if head.box else head._replace(logits=transform(head.logits))
            for head in self.heads
        )
        return self._replace(heads=tuple(heads))

    def upsample_logits(self, size: Sequence[int]) -> "TrainingOutput":
        """Upsample once, for several losses."""
        return self.map_logits(lambda logits: upsample(logits, size))
