"""An ensemble of segmenters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddb.models.segmenter import Segmenter


class Ensemble:
    """Predicts the class with the highest mean probability."""

    def __init__(self, networks: Sequence[Segmenter]) -> None:
        self.networks, self.device = networks, networks[0].device

    @torch.no_grad()
    def predict(self, images: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """(B, *size) uint8 labels for (B, C, H, W) images."""
        scores = torch.zeros((), device=self.device)
        for network in self.networks:
            scores = scores + network.compute_logits(images, size or images.shape[-2:]).softmax(1)
        return scores.max(1).indices.to(torch.uint8)
