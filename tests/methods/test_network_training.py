"""OCR, DAFormer and HRDA under every method."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.config import BenchmarkConfig
from benchmarks.steps import build_workload
from ddb.core.batch import SampleContext
from ddb.engine.config import RuntimeConfig
from ddb.methods.diga.config import DistillationConfig
from ddb.methods.diga.distillation import Distillation
from ddb.methods.label_loss import LabelLoss
from ddb.methods.supervised import SupervisedSampler
from ddb.models.training_output import sample_box_position
from tests.support import diga
from tests.support.networks import (
    NETWORK_METHODS,
    NETWORKS,
    add_box_positions,
    build_diga_method,
    build_network_method,
)
from tests.support.training import (
    CPU,
    FullGraphRuntime,
    build_network,
    build_translator,
    train_steps,
)


@pytest.mark.parametrize("name", [pytest.param("daformer", marks=pytest.mark.slow), "ocr", "hrda"])
def test_self_training_losses_and_gradient_match_the_plain_implementation(name):
    config = BenchmarkConfig(
        2,
        64,
        warmup_calls=0,
        round_count=1,
        runtime_config=RuntimeConfig(precision="fp32", compile=False),
        model=NETWORKS[name],
        translator=build_translator().config,
    )
    results = []
    for is_optimized in (False, True):
        torch.manual_seed(0)
        results.append(build_workload(name, is_optimized, config)(0))
    (expected_losses, expected_gradient), (losses, gradient) = results
    np.testing.assert_allclose(losses, expected_losses, rtol=2e-3)
    assert np.linalg.norm(gradient - expected_gradient) < 0.05 * np.linalg.norm(expected_gradient)


@pytest.mark.parametrize("kind", NETWORK_METHODS)
@pytest.mark.parametrize("name", ["ocr", "hrda"])
def test_step_updates_every_layer_of_the_head(name, kind):
    method, batch = build_network_method(kind, NETWORKS[name], CPU)
    weights = {k: v for k, v in method.network.decoder.named_parameters() if v.ndim == 4}
    initial = {key: weight.clone() for key, weight in weights.items()}
    assert np.isfinite(train_steps(method, batch, weight_decay=0)).all()
    assert [key for key in weights if torch.equal(weights[key], initial[key])] == []


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kind", ["self_training", pytest.param("dpdb", marks=pytest.mark.slow)])
def test_bfloat16_step_and_prediction_match_float32(name, kind):
    losses, logits = [], []
    for runtime in (CPU, replace(CPU, precision=torch.bfloat16)):
        method, batch = build_network_method(kind, NETWORKS[name], runtime)
        losses.append(train_steps(method, batch, 1, runtime))
        network = runtime.prepare_for_inference(build_network(model=NETWORKS[name]))
        logits.append(network.compute_logits(torch.rand(1, 3, 40, 70), (40, 70)))
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.05)
    assert (logits[1] - logits[0]).norm() < 0.05 * logits[0].norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpdb", "hard", "offline_soft", "self_training"])
@pytest.mark.parametrize("name", ["ocr", "hrda"])
def test_step_traces_without_graph_break(name, kind):
    losses = [
        train_steps(*build_network_method(kind, NETWORKS[name], runtime), 1, runtime)
        for runtime in (CPU, FullGraphRuntime(CPU.device))
    ]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_box_position_depends_only_on_seed_sample_and_pass():
    sampler = SupervisedSampler(lambda context: (None, None))
    first, repeated, next_sample, other_seed = (
        sampler(SampleContext(*key)).box_position for key in ((0, 0), (0, 0), (0, 1), (1, 0))
    )
    other_pass = sample_box_position(SampleContext(0, 0), "mixed")
    assert torch.equal(first, repeated)
    assert all((first != other).all() for other in (next_sample, other_seed, other_pass))


def test_diga_applies_the_label_loss_to_true_labels_and_not_to_distillation():
    losses = []
    for weight in (1.0, 3.0):
        loss = LabelLoss(torch.full((5,), weight))
        method, batch = build_diga_method("warm_up", build_network(), CPU, loss)
        losses.append(train_steps(method, batch)[0])
    np.testing.assert_allclose(losses[1] / losses[0], [3, 1], rtol=1e-5)


def test_hrda_student_is_distilled_on_crops_that_need_padding():
    model = NETWORKS["hrda"]
    student = build_network(
        model=model.model_copy(update={"options": model.options | {"detail_size": 64}})
    )
    method = Distillation(
        student, build_network(1), DistillationConfig(confidence_threshold=0), CPU
    )
    assert (train_steps(method, add_box_positions(diga.DISTILLATION_BATCH)) > 0).all()
