"""`runtime.compile: blocks`, against eager training."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch.compilers import nop

from ddb.core.distributed import ProcessGroup
from ddb.engine import runtime as runtime_module
from ddb.engine.config import RuntimeConfig
from ddb.engine.runtime import build_runtime
from ddb.methods.dpdb import Dpdb, DpdbConfig
from tests.support.methods import DPDB_BATCH
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    LIGHT,
    MASKING,
    build_network,
    train_steps,
)

# The passes of the preset `gpu`.
DPDB_CONFIG = DpdbConfig(confidence_threshold=0, flip_teacher=True, masking=MASKING)


@pytest.fixture
def mock_gpu(monkeypatch):
    monkeypatch.setattr(runtime_module, "select_device", lambda *_, **__: torch.device("cuda", 0))
    monkeypatch.setattr(runtime_module, "can_compile", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with (
        dynamo_config.patch(suppress_errors=False),
        functorch_config.patch(force_non_lazy_backward_lowering=False),
    ):
        yield


def train_transformer(runtime):
    method = Dpdb(build_network(model=LIGHT), FIXED_MASK_BRIDGE, DPDB_CONFIG, runtime)
    return train_steps(method, DPDB_BATCH, 3, runtime, optimiser="sgd", encoder_lr=0.01), method


@pytest.mark.parametrize("recompute", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_student_and_teacher_each_compile_one_graph_for_all_blocks(monkeypatch, recompute):
    def compile_graph(graph, _):
        def run_graph(*inputs):
            call_counts[graph] = call_counts.get(graph, 0) + 1
            return graph(*inputs)

        return run_graph

    call_counts = {}
    torch.compiler.reset()
    compile_function = partial(torch.compile, backend=compile_graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_function)
    expected_losses, expected = train_transformer(CPU)
    losses, method = train_transformer(replace(CPU, compiled_blocks=True, recompute=recompute))
    block_count = len(method.network.encoder.model.blocks)
    assert list(call_counts.values()) == [3 * passes * block_count for passes in (3, 2)]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    for name, network in method.get_checkpoint_state().items():
        expected_network = expected.get_checkpoint_state()[name]
        torch.testing.assert_close(network.state_dict(), expected_network.state_dict())


@pytest.mark.parametrize(
    ("steps", "can_compile", "expected"),
    [(999, True, False), (1000, True, "blocks"), (5000, True, True), (1000, False, False)],
)
def test_automatic_compile_mode_depends_on_step_count(
    monkeypatch, mock_gpu, steps, can_compile, expected
):
    monkeypatch.setattr(runtime_module, "can_compile", lambda _: can_compile)
    runtime = build_runtime(RuntimeConfig(), steps)
    assert runtime == build_runtime(RuntimeConfig(compile=expected), steps)
    assert (runtime.compiled, runtime.compiled_blocks) == (expected is True, expected == "blocks")


@pytest.mark.parametrize("failing_pass", ["fw_compiler", "bw_compiler"])
def test_automatic_mode_runs_eagerly_if_compilation_fails(monkeypatch, mock_gpu, failing_pass):
    def fail_compilation(graph, _):
        failed_graphs.append(graph)
        raise RuntimeError("out of resource: shared memory")

    failed_graphs = []
    backend = aot_autograd(
        **{"fw_compiler": nop, "bw_compiler": nop, failing_pass: fail_compilation}
    )
    build_runtime(RuntimeConfig(), 2000)
    torch.compiler.reset()
    values = torch.rand(3, requires_grad=True)
    torch.compile(lambda x: x.sin().sum(), backend=backend)(values).backward()
    assert failed_graphs and torch.equal(values.grad, values.cos())


@pytest.mark.parametrize(
    ("mode", "steps", "world_size", "expected"),
    [
        ("auto", 5000, 1, True),
        ("auto", 5000, 2, False),
        ("auto", 1000, 2, True),
        ("auto", 999, 1, False),
        (True, 5000, 1, False),
    ],
)
def test_fallback_needs_automatic_mode_and_no_compiled_collectives(
    monkeypatch, mock_gpu, mode, steps, world_size, expected
):
    monkeypatch.setattr(ProcessGroup, "all_gather_object", lambda _, value: [value])
    build_runtime(RuntimeConfig(compile=mode), steps, ProcessGroup(0, world_size))
    assert dynamo_config.suppress_errors is expected


def test_cpu_compiles_nothing_by_default():
    runtime = build_runtime(RuntimeConfig(device="cpu"), 2000)
    assert not (runtime.compiled or runtime.compiled_blocks)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_inductor_blocks_match_eager_losses(recompute):
    torch.compiler.reset()
    runtime = build_runtime(RuntimeConfig(compile="blocks", recompute=recompute))
    np.testing.assert_allclose(train_transformer(runtime)[0], train_transformer(CPU)[0], rtol=0.02)
