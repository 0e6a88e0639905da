"""Time and memory optimizations, compared with the unoptimized results."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ddb.core.inference_pool import compute_stage_concurrency, map_with_replicas
from ddb.engine.config import TrainConfig
from ddb.engine.trainer import Trainer
from ddb.methods.supervised import Supervised, compute_supervised_loss
from ddb.models.config import ModelConfig, Normalization
from ddb.models.segmenter import Segmenter
from tests.support.methods import DPDB_BATCH, METHODS, build_method_and_batch
from tests.support.shallow_network import use_shallow_networks
from tests.support.training import (
    CPU,
    TINY,
    FullGraphRuntime,
    build_network,
    get_reference_inputs,
    train_steps,
)

CHECKPOINTING_RUNTIME = replace(CPU, recompute=True)


def split_batch_in_half(batch):
    return [tree_map_only(torch.Tensor, lambda t, i=i: t.chunk(2)[i], batch) for i in (0, 1)]


@pytest.mark.parametrize(
    ("device", "sides", "expected"),
    [("cpu", [128, 256], 4), ("cpu", [64, 600], 1), ("cuda", [64], 1)],
)
def test_stage_predicts_concurrently_only_small_images_on_a_cpu(device, sides, expected):
    images = [np.empty((side, side, 3), np.uint8) for side in sides]
    assert compute_stage_concurrency(torch.device(device), images) == expected


def test_inference_workers_do_not_share_features_collected_by_hooks(two_threads):
    network = CPU.prepare_for_inference(
        build_network(model=TINY.model_copy(update={"encoder": "tu-xception41"}))
    )
    images = torch.rand(8, 1, 3, 64, 64)
    torch.set_num_threads(1)
    expected = [network(image).logits for image in images]
    torch.set_num_threads(2)
    actual = list(
        map_with_replicas(lambda replica, image: replica(image).logits, network, images, 2)
    )
    assert torch.get_num_threads() == 2
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_fusion_skips_reused_or_parametrized_convolutions():
    class PartlyFusableEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))
            nn.utils.parametrizations.weight_norm(self.convs[1])

        def forward(self, features):
            features = self.norms[0](shared_output := self.convs[0](features)) + shared_output
            features = self.norms[1](self.convs[1](features))
            features = self.convs[2](self.norms[2](self.convs[2](features)))
            return self.norms[3](self.convs[3](features))

    network = Segmenter(PartlyFusableEncoder(), nn.Identity(), nn.Conv2d(3, 2, 1), Normalization())
    network(images := torch.rand(2, 3, 8, 8))
    expected = network.eval()(images).logits
    torch.testing.assert_close(CPU.prepare_for_inference(network)(images).logits, expected)
    assert [isinstance(norm, nn.BatchNorm2d) for norm in network.encoder.norms] == [True] * 3 + [
        False
    ]


@pytest.mark.parametrize("kind", ["cutmix", "self_training"])
@pytest.mark.parametrize(
    "runtime", [CHECKPOINTING_RUNTIME, FullGraphRuntime(CPU.device, recompute=True)]
)
def test_activation_checkpointing_preserves_weights_and_statistics(kind, runtime):
    states = []
    for tested_runtime in (CPU, runtime):
        with nullcontext() if runtime is CHECKPOINTING_RUNTIME else use_shallow_networks():
            method, batch = build_method_and_batch(kind, tested_runtime)
        train_steps(method, batch, 2, tested_runtime, optimiser="sgd")
        states.append(method.network.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=1e-5 * (runtime is not CHECKPOINTING_RUNTIME))


@pytest.mark.parametrize("encoder", ["resnet50", "tu-resnet50", "tu-convnext_atto", "mit_b0"])
def test_activation_checkpointing_reduces_saved_tensor_bytes(encoder):
    def measure_saved_bytes(runtime):
        network = runtime.prepare_for_training(
            build_network(model=TINY.model_copy(update={"encoder": encoder}))
        )
        weight_addresses, saved_tensors = {weight.data_ptr() for weight in network.parameters()}, {}

        def record_tensor(tensor):
            saved_tensors[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            compute_supervised_loss(network, *get_reference_inputs(DPDB_BATCH)[:2])
        return sum(
            tensor.nbytes
            for address, tensor in saved_tensors.items()
            if address not in weight_addresses
        )

    assert measure_saved_bytes(CHECKPOINTING_RUNTIME) < 0.6 * measure_saved_bytes(CPU)


def test_gradient_accumulation_matches_full_batch_without_batch_norm():
    model = ModelConfig(**TINY.model_dump() | {"encoder": "tu-convnext_atto"})
    config = TrainConfig(optimiser="sgd", warmup_share=0, encoder_lr=0.01, head_lr=0.01)
    states = []
    for micro_batches in ([DPDB_BATCH.source], split_batch_in_half(DPDB_BATCH.source)):
        method = Supervised(build_network(model=model), CPU)
        Trainer(method, config, CPU, seed=0).train_step(micro_batches, 0)
        states.append(method.network.state_dict())
    torch.testing.assert_close(*states)
    assert not torch.equal(states[0]["classifier.bias"], build_network(model=model).classifier.bias)


@pytest.mark.parametrize("kind", [kind for kind in METHODS if kind != "translator"])
def test_accumulating_a_batch_twice_gives_same_student_and_teacher_weights(kind):
    weights = []
    for micro_batch_count in (1, 2):
        method, batch = build_method_and_batch(kind, CPU)
        trainer = Trainer(method, TrainConfig(optimiser="sgd", warmup_share=0), CPU, seed=0)
        for step in range(3):
            trainer.train_step([batch] * micro_batch_count, step)
        modules = [
            method.get_checkpoint_state()[name]
            for name in ("network", "teacher")
            if name in method.get_checkpoint_state()
        ]
        weights.append([list(module.parameters()) for module in modules])
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)
