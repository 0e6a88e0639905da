"""Class probabilities of whole images, compressed to a size that does not grow with K."""

import torch
from torch import Tensor

TOP_K = 4  # classes per pixel that keep their own probability


def compress_probabilities(probabilities: Tensor, temperature: float) -> Tensor:
    """(K, H, W) to (H, W, 2k) uint8: the k top classes, then their probabilities in 1/255.

    `temperature` applies first, because it amplifies what the quantization would round to zero.
    """
    softened = (probabilities.clamp(min=1e-30).log() / temperature).softmax(0)
    values, indices = softened.topk(min(TOP_K, len(softened)), dim=0)
    return torch.cat([indices, (255 * values).round()]).to(torch.uint8).permute(1, 2, 0)


def decompress_logits(compressed: Tensor, class_count: int, temperature: float) -> Tensor:
    """(B, H, W, 2k) uint8 to (B, K, H, W) logits. The other classes share the remaining mass."""
    indices, values = compressed.permute(0, 3, 1, 2).chunk(2, dim=1)
    values = values / 255
    remainder = (1 - values.sum(1, keepdim=True)) / max(class_count - values.shape[1], 1)
    # Padding holds the index 255, and has no loss.
    indices = indices.long().clamp(max=class_count - 1)
    probabilities = remainder.expand(-1, class_count, -1, -1).scatter(1, indices, values)
    return temperature * probabilities.clamp(min=1e-6).log()
