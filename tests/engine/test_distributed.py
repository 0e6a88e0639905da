"""Two processes on 127.0.0.1, compared with a single process at the same global batch size."""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import timedelta
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import distributed as dist
from torch.utils._pytree import tree_map_only

from ddb.core.batch import to_image_batch
from ddb.core.classes import Classes
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.engine.data_loader import build_data_loader
from ddb.engine.runtime import Runtime
from ddb.evaluation.evaluator import evaluate_network
from ddb.methods.prototypes import compute_prototypes
from ddb.methods.supervised import Supervised
from ddb.models.config import ModelConfig
from tests.support.methods import METHODS, build_method_and_batch
from tests.support.networks import NETWORKS, build_network_method
from tests.support.training import (
    CLASSES,
    CPU,
    FullGraphRuntime,
    build_network,
    sample_ddb_batches,
    train_steps,
)

requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


def _run_rank(rank, device_type, store_path, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank_device = torch.device(device_type, rank if device_type == "cuda" else None)
    if device_type == "cuda":
        torch.cuda.set_device(rank_device)
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store_path}", timedelta(minutes=3), 2, rank)
    try:
        return function(Runtime(rank_device, process_group=ProcessGroup(rank, 2)), *arguments)
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def process_pool():
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        yield executor


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[requires_two_gpus, pytest.mark.gpu])])
def run_on_two_ranks(request, process_pool, tmp_path):
    def run_function(function, *arguments):
        shared_arguments = request.param, tmp_path / "store", function, arguments
        futures = [process_pool.submit(_run_rank, rank, *shared_arguments) for rank in (0, 1)]
        return [future.result() for future in futures]

    run_function.device = request.param
    return run_function


def _select_rank_shard(batch, process_group):
    return tree_map_only(
        torch.Tensor,
        lambda tensor: tensor.chunk(process_group.world_size)[process_group.rank],
        batch,
    )


def _flatten_state(method):
    components = method.get_checkpoint_state().values()
    tensors = [
        tensor
        for item in components
        for tensor in ([item] if torch.is_tensor(item) else item.state_dict().values())
    ]
    return torch.cat([values.flatten().float().cpu() for values in tensors]).numpy()


def _train_method(runtime, kind, traced=False, model=None):
    if traced:
        runtime = FullGraphRuntime(
            runtime.device, process_group=runtime.process_group, recompute=True
        )
    method, batch = (
        build_network_method(kind, model, runtime)
        if model
        else build_method_and_batch(kind, runtime)
    )
    losses = train_steps(
        method,
        _select_rank_shard(batch, runtime.process_group),
        3,
        runtime,
        optimiser="sgd",
        head_lr=0.01,
    )
    return losses, _flatten_state(method)


@pytest.mark.parametrize("kind", METHODS)
def test_two_process_training_matches_single_process(run_on_two_ranks, kind):
    (losses, rank0_state), (_, rank1_state) = run_on_two_ranks(_train_method, kind)
    expected_losses, expected_state = _train_method(CPU, kind)
    np.testing.assert_allclose(losses, expected_losses, rtol=2e-3)
    np.testing.assert_allclose(rank0_state, expected_state, rtol=2e-3, atol=1e-3)
    assert np.array_equal(rank0_state, rank1_state)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpdb", "self_training"])
@pytest.mark.parametrize("name", NETWORKS)
def test_two_process_training_of_each_network_matches_single_process(run_on_two_ranks, name, kind):
    arguments = kind, False, NETWORKS[name]
    (losses, rank0_state), (_, rank1_state) = run_on_two_ranks(_train_method, *arguments)
    expected_losses, expected_state = _train_method(CPU, *arguments)
    np.testing.assert_allclose(losses, expected_losses, rtol=5e-3)
    np.testing.assert_allclose(rank0_state, expected_state, rtol=5e-3, atol=2e-3)
    assert np.array_equal(rank0_state, rank1_state)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classmix", "self_training"])
def test_distributed_step_traces_without_graph_break(run_on_two_ranks, kind):
    (losses, rank0_state), _ = run_on_two_ranks(_train_method, kind, True)
    expected_losses, expected_state = _train_method(CPU, kind)
    np.testing.assert_allclose(losses, expected_losses, rtol=2e-3)
    np.testing.assert_allclose(rank0_state, expected_state, rtol=2e-3, atol=1e-3)


def _compute_gradient(runtime):
    """Return the flat gradient of a network whose batch norms include the activation (timm's)."""
    model = ModelConfig(encoder="tu-test_efficientnet", options={"decoder_dropout": 0})
    method = Supervised(build_network(model=model), runtime)
    batch = runtime.upload_tensors(
        _select_rank_shard(sample_ddb_batches()[0].source, runtime.process_group)
    )
    method.compute_supervised_loss(
        method.network, batch.images.movedim(3, 1) / 255, batch.labels
    ).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in method.network.parameters()])
    runtime.process_group.all_reduce_mean_(gradient)
    return gradient.cpu().numpy()


def test_sync_batch_norm_gradient_matches_torch_batch_norm(run_on_two_ranks):
    expected = _compute_gradient(CPU)
    assert np.linalg.norm(
        run_on_two_ranks(_compute_gradient)[0] - expected
    ) < 0.01 * np.linalg.norm(expected)


def _record_large_all_reduces(runtime):
    method, batch = build_method_and_batch("cutmix", runtime)
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        train_steps(method, _select_rank_shard(batch, runtime.process_group), 3, runtime)
    sizes = [call.args[0].numel() for call in spy.call_args_list]
    parameter_count = sum(weight.numel() for weight in method.network.parameters())
    return [size >= parameter_count for size in sizes if size > 10_000]


def test_gradients_are_all_reduced_once_per_step(run_on_two_ranks):
    assert run_on_two_ranks(_record_large_all_reduces) == [[True] * 3] * 2


def _run_sharded_inference(runtime, image_count):
    rng, process_group = np.random.default_rng(0), runtime.process_group
    images = rng.integers(256, size=(image_count, 40, 72, 3), dtype=np.uint8)
    samples = [(image, image[..., 0] % CLASSES) for image in images]
    classes = Classes(names=list("abcde"), colors=["#000000"] * CLASSES)
    network = runtime.prepare_for_inference(build_network())
    scores = evaluate_network(
        network, classes, classes, process_group.select_shard(samples), process_group
    )
    rank_images = (
        to_image_batch(image, runtime.device) for image in process_group.select_shard(images)
    )
    prototypes = [
        tensor.numpy() for tensor in compute_prototypes(network, rank_images, 1, process_group)
    ]
    return scores, prototypes, list(process_group.map_ordered(abs, range(image_count)))


@pytest.mark.parametrize("image_count", [1, 5])
def test_sharded_inference_counts_each_image_once(run_on_two_ranks, image_count):
    expected, prototypes, _ = _run_sharded_inference(CPU, image_count)
    for scores, (centres, support), ordered_results in run_on_two_ranks(
        _run_sharded_inference, image_count
    ):
        assert scores.images == image_count and ordered_results == list(range(image_count))
        tolerance = 20 * (run_on_two_ranks.device == "cuda")  # CUDA rounds differently
        np.testing.assert_allclose(scores.confusion, expected.confusion, rtol=0, atol=tolerance)
        np.testing.assert_allclose(centres, prototypes[0], atol=1e-5 + tolerance / 1000)
        assert np.array_equal(support, prototypes[1])


def test_rank_shards_concatenate_to_global_batch():
    def load_sample_indices(process_group):
        loader = build_data_loader(
            lambda context: context.sample_index,
            0,
            range(2, 4),
            6,
            replace(CPU, process_group=process_group),
        )
        return torch.stack(list(loader))

    assert torch.equal(
        torch.cat([load_sample_indices(ProcessGroup(rank, 3)) for rank in range(3)], 1),
        load_sample_indices(SINGLE_PROCESS),
    )
