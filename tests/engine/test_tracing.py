"""Code that distinguishes an export from torch.compile. torch 2.11 confuses the two."""

import pytest
import torch
from torch.nn import functional as F

from ddb.methods.label_loss import PLAIN_LOSS
from tests.support.training import LIGHT, build_network


def trace_graph(function, *inputs):
    """Raises on a graph break."""
    graphs = []
    torch.compiler.reset()
    torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(
        *inputs
    )
    return graphs[0].graph


@pytest.mark.gpu
def test_compiled_loss_upsamples_once():
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(3, (2, 16, 16))
    graph = trace_graph(PLAIN_LOSS.compute_head_loss, logits, labels)
    assert [node.target for node in graph.nodes].count(F.interpolate) == 1


@pytest.mark.gpu
def test_windowed_transformer_compiles_without_graph_break_or_padding():
    graph = trace_graph(build_network(model=LIGHT).forward_padded, torch.rand(1, 3, 64, 96))
    assert not any(node.name.startswith("pad") for node in graph.nodes)
