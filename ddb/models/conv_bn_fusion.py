"""Fuse a frozen network's batch norms into the preceding convolutions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fuse_conv_bn_weights

from ddb.models.segmenter import Segmenter


@torch.enable_grad()
def _count_node_uses(network: Segmenter) -> Counter[Any]:
    """Count the consumers of each node in the autograd graph of one forward pass."""
    use_counts: Counter[Any] = Counter()
    stack = [network.requires_grad_().probe_layers().grad_fn]
    while stack:
        if node := stack.pop():
            use_counts[node] += 1
            if use_counts[node] == 1:
                stack += [source for source, _ in node.next_functions]
    return use_counts


def _find_conv_bn_pairs(network: Segmenter) -> Iterator[tuple[nn.Conv2d, str]]:
    """Yield each convolution whose only consumer is a batch norm, with that norm's name.

    In arbitrary networks, layer names and order do not reveal the data flow.
    """
    use_counts = _count_node_uses(network)
    layer_names = {weight: name.rpartition(".")[0] for name, weight in network.named_parameters()}

    def get_layer_name(node: Any, operation: str) -> str | None:
        """Return the layer's name, or None unless it runs once, with unmodified weights."""
        if node is None or operation not in node.name():
            return None
        weights = node.next_functions[1][0]
        parameter: Any = getattr(weights, "variable", None)
        return layer_names.get(parameter) if use_counts[weights] == 1 else None

    for node in use_counts:
        if norm := get_layer_name(node, "BatchNormBackward"):
            source = node.next_functions[0][0]
            name = (
                get_layer_name(source, "ConvolutionBackward") if use_counts[source] == 1 else None
            )
            if name and isinstance(convolution := network.get_submodule(name), nn.Conv2d):
                yield convolution, norm


def fuse_batch_norms(network: Segmenter) -> None:
    """Fuse in place, on the CPU in float32. Afterward the network supports only inference."""
    # Finding the pairs needs a forward pass with autograd, which is slow for a large transformer.
    if not any(isinstance(layer, _BatchNorm) for layer in network.eval().modules()):
        return
    for convolution, name in list(_find_conv_bn_pairs(network)):
        norm: Any = network.get_submodule(name)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, *statistics
        )
        # timm's batch norms include their activation.
        network.set_submodule(name, nn.Sequential(*norm.children()))
