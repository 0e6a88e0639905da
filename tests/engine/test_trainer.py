import copy
import math
import multiprocessing

import pytest
import torch

from ddb.core.batch import LabeledBatch
from ddb.core.errors import UserError
from ddb.engine.config import RuntimeConfig, TrainConfig
from ddb.engine.data_loader import build_data_loader
from ddb.engine.optimizer import (
    OPTIMIZERS,
    FlatOptimizer,
    OptimizerSpec,
    ParameterGroup,
    build_segmenter_optimizer_spec,
    compute_lr_factor,
)
from ddb.engine.runtime import Runtime, build_runtime, can_compile
from ddb.engine.trainer import Trainer
from ddb.methods.losses import compute_distillation_loss, compute_pixel_loss
from ddb.methods.supervised import Supervised
from tests.support.training import CPU, build_network


def sample_noise_crop(context):
    image = torch.from_numpy(
        context.create_rng("noise").integers(256, size=(32, 32, 3), dtype="uint8")
    )
    return LabeledBatch(image, image[..., 0] // 64)


def test_lr_schedule_matches_ddb_and_diga_papers():
    lr_factors = [compute_lr_factor(step, TrainConfig()) for step in (0, 750, 1500, 20_000, 39_999)]
    assert lr_factors == pytest.approx([1e-6, 0.490625, 0.9625, 0.5, 2.5e-5], rel=1e-5)
    diga_config = TrainConfig(steps=100, warmup_share=0, decay_power=0.9)
    assert [compute_lr_factor(step, diga_config) for step in (0, 50)] == pytest.approx(
        [1, 0.535887]
    )


def test_pixel_loss_denominator_includes_ignored_pixels():
    logits, labels = torch.zeros(1, 2, 1, 1), torch.tensor([[[0, 1], [255, 255]]])
    assert compute_pixel_loss(logits, labels) == pytest.approx(math.log(2) / 2)
    weights = torch.tensor([[[1, 0.5], [1, 1]]])
    assert compute_pixel_loss(logits, labels, weights) == pytest.approx(1.5 * math.log(2) / 4)


def test_distillation_loss_matches_hand_computed_value():
    teacher_logits = torch.tensor([2 * math.log(3), 0]).view(1, 2, 1, 1).expand(1, 2, 1, 2)
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    loss = compute_distillation_loss(
        torch.zeros(1, 2, 1, 1), teacher_logits, torch.tensor([[[True, False]]]), 2
    )
    assert loss == pytest.approx(4 * divergence / 2, rel=1e-5)


def test_flat_adamw_matches_torch_adamw():
    network, config = CPU.move_to_device(build_network()), TrainConfig(encoder_lr=0.01, head_lr=0.1)
    reference_network = copy.deepcopy(network)
    optimizer = FlatOptimizer(build_segmenter_optimizer_spec(network, config), CPU)
    groups = [
        {"params": group.parameters, "lr": group.lr / 2}
        for group in build_segmenter_optimizer_spec(reference_network, config).groups
    ]
    reference_optimizer = torch.optim.AdamW(groups, weight_decay=0.01)
    for _ in range(3):
        for weight, reference_weight in zip(
            network.parameters(), reference_network.parameters(), strict=True
        ):
            reference_weight.grad = torch.randn_like(reference_weight)
            weight.grad += reference_weight.grad
        optimizer.step(0.5)
        reference_optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_batch_depends_only_on_seed_and_step():
    def load_images(seed, steps, runtime=CPU):
        return torch.stack(
            [
                batch.images
                for batch in build_data_loader(sample_noise_crop, seed, steps, 2, runtime)
            ]
        )

    all_steps = load_images(1, range(5))
    assert torch.equal(all_steps[3:], load_images(1, range(3, 5)))
    assert torch.equal(all_steps, load_images(1, range(5), Runtime(CPU.device, worker_count=2)))
    assert not torch.equal(all_steps, load_images(2, range(5)))


def test_data_loader_workers_share_sampler_memory():
    address = (pixels := torch.zeros(9).numpy()).ctypes.data
    runtime = Runtime(CPU.device, worker_count=1)
    (worker_addresses,) = build_data_loader(lambda _: pixels.ctypes.data, 0, range(1), 1, runtime)
    assert worker_addresses.tolist() == [address]


def test_failed_step_ends_the_loader_workers_while_its_traceback_is_alive():
    runtime, earlier_children = (
        Runtime(CPU.device, worker_count=1),
        multiprocessing.active_children(),
    )
    trainer = Trainer(Supervised(build_network(), CPU), TrainConfig(batch_size=2), runtime, seed=0)
    trainer.train_step = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError) as error:
        next(trainer.run_steps(sample_noise_crop, 3, range(7)))
    assert error.traceback and set(multiprocessing.active_children()) <= set(earlier_children)


def test_metric_snapshots_cover_all_steps_and_non_finite_loss_raises():
    method = Supervised(build_network(), CPU)
    trainer = Trainer(method, TrainConfig(steps=7, batch_size=2), CPU, seed=0)
    assert [
        snapshot.step for snapshot in trainer.run_steps(sample_noise_crop, 3, range(7)) if snapshot
    ] == [3, 6, 7]
    method.network.classifier.bias.data.fill_(math.nan)
    with pytest.raises(UserError, match="loss/source was not finite at step 1,"):
        list(trainer.run_steps(sample_noise_crop, 3, range(7)))


@pytest.mark.parametrize(
    ("capability", "precision", "compiled"),
    [((9, 0), torch.bfloat16, True), ((7, 5), torch.float16, True), ((6, 1), torch.float32, False)],
)
def test_precision_and_compilation_depend_on_compute_capability(
    monkeypatch, capability, precision, compiled
):
    monkeypatch.setattr("ddb.engine.runtime.can_compile", lambda device: True)
    monkeypatch.setattr("ddb.engine.runtime.enable_eager_fallback", lambda: None)
    monkeypatch.setattr("ddb.engine.runtime.find_gpu_problem", lambda index: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    runtime = build_runtime(RuntimeConfig(), steps=40_000)
    assert runtime == Runtime(torch.device("cuda", 0), precision, compiled, worker_count=4)
    assert not build_runtime(RuntimeConfig(), steps=100).compiled


def test_missing_gpu_is_named_in_error():
    with pytest.raises(UserError, match=r"runtime\.device = 'cuda:99'"):
        build_runtime(RuntimeConfig(device="cuda:99"))


def test_can_compile_warns_when_compilation_fails(monkeypatch):
    def fail_compilation(function):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", fail_compilation)
    with pytest.warns(UserWarning, match="no C compiler"):
        assert not can_compile(CPU.device)


def test_sgd_momentum_starts_at_zero_when_first_step_overflows():
    weights = torch.nn.Parameter(torch.ones(4096))
    runtime = Runtime(CPU.device, torch.float16)
    optimizer = FlatOptimizer(
        OptimizerSpec([ParameterGroup([weights], 0.1)], OPTIMIZERS["sgd"]), runtime
    )
    torch.full((4096,), 7.0)  # Leave nonzero values in the memory of the next allocation.
    for gradient in (math.inf, 1):
        optimizer.backward((gradient * weights).sum())
        optimizer.step(1)
    torch.testing.assert_close(weights.data, torch.full((4096,), 0.9))
