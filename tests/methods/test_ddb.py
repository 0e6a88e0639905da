from contextlib import nullcontext

import numpy as np
import pytest
import torch

from benchmarks.reference import ReferenceDdb
from ddb.core.batch import UnlabeledBatch
from ddb.engine.config import RuntimeConfig, TrainConfig
from ddb.engine.data_loader import build_data_loader
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime, build_runtime
from ddb.engine.trainer import Trainer
from ddb.methods.ckd import Ckd, CkdConfig, CkdSampler
from ddb.methods.dpdb import Bridge, Dpdb, DpdbConfig, DpdbSampler
from ddb.methods.ema import EmaTeacher
from ddb.stages.teacher import resolve_train_config
from ddb.transforms.blur import blur_images
from ddb.transforms.color_jitter import apply_color_transform
from ddb.transforms.mixing import CutMix
from ddb.transforms.strong_augmentation import StrongAugmentationConfig, apply_strong_transform
from tests.support.methods import (
    CKD_BATCH,
    DPDB_BATCH,
    LOW_THRESHOLD_CONFIG,
    METHODS,
    build_method_and_batch,
)
from tests.support.shallow_network import use_shallow_networks
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    FullGraphRuntime,
    build_network,
    build_teacher,
    get_reference_inputs,
    train_steps,
)

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compute_training_losses(kind, runtime, steps=3):
    return train_steps(*build_method_and_batch(kind, runtime), steps, runtime)


def test_dpdb_matches_reference_implementation():
    reference_ddb, mask = ReferenceDdb(build_network()), DPDB_BATCH.mask_params.long()
    expected = [
        reference_ddb.run_dpdb_step(*get_reference_inputs(DPDB_BATCH), mask, 0.6) for _ in range(6)
    ]
    losses = train_steps(
        Dpdb(build_network(), FIXED_MASK_BRIDGE, LOW_THRESHOLD_CONFIG, CPU), DPDB_BATCH, steps=6
    )
    np.testing.assert_allclose(losses, expected, rtol=3e-3)


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("adaptive", [True, False])
def test_ckd_matches_reference_implementation(hard, adaptive):
    reference_teachers = [
        (network, prototypes.centres)
        for network, prototypes in (build_teacher(1), build_teacher(2))
    ]
    reference_ddb = ReferenceDdb(build_network())
    expected = [
        reference_ddb.run_ckd_step(
            *get_reference_inputs(CKD_BATCH), reference_teachers, hard, adaptive
        )
        for _ in range(4)
    ]
    method = Ckd(
        build_network(),
        [build_teacher(1, adaptive=adaptive), build_teacher(2, adaptive=adaptive)],
        CkdConfig(hard=hard),
        CPU,
    )
    np.testing.assert_allclose(train_steps(method, CKD_BATCH, steps=4), expected, rtol=3e-3)


def test_ema_teacher_averages_parameters_uniformly_until_momentum_is_reached():
    student = build_network()
    ema = EmaTeacher(student, momentum=0.75)
    teacher_biases = []
    for step, value in enumerate([4.0, 8.0, 0.0, 8.0, 1.0]):
        student.classifier.bias.data.fill_(value)
        ema.update(step)
        teacher_biases.append(ema.network.classifier.bias[0].item())
    assert teacher_biases == pytest.approx([4, 6, 4, 5, 4])


def test_teacher_initialized_from_student_uses_one_tenth_of_learning_rate():
    method = Dpdb(build_network(), FIXED_MASK_BRIDGE, DpdbConfig(), CPU)
    train_config = resolve_train_config(TrainConfig(), DpdbConfig(), "r1/student")
    learning_rates = [
        group.lr for group in method.build_phases(train_config)[0].optimizer_spec.groups
    ]
    assert learning_rates == pytest.approx([6e-6, 6e-5])


def test_padding_gets_no_pseudo_label_and_is_excluded_from_confident_fraction():
    valid_mask = torch.ones(2, 64, 64, dtype=torch.bool)
    valid_mask[:, 40:] = False
    target = UnlabeledBatch(DPDB_BATCH.target.images, valid_mask)
    batch = DPDB_BATCH._replace(target=target, mask_params=torch.zeros_like(valid_mask))
    dpdb = Dpdb(build_network(), FIXED_MASK_BRIDGE, DpdbConfig(confidence_threshold=0), CPU)
    ckd = build_method_and_batch("hard", CPU)[0]
    accumulator = MetricAccumulator()
    list(dpdb.compute_losses(batch, 0, accumulator))
    list(ckd.compute_losses(CKD_BATCH._replace(target=target), 0, accumulator))
    for name in ("bridged", "distilled"):
        assert torch.equal(accumulator.previews[name].comparison == 255, ~valid_mask)
    metrics = accumulator.flush_means()
    assert metrics["pseudo_label/confident_share"] == 1
    assert sum(metrics["pseudo_label_share"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kind", METHODS)
def test_step_has_no_device_to_host_transfer(kind, monkeypatch):
    """Meta tensors have no values, so a host transfer or a data-dependent shape raises."""
    for optimizer_class in (torch.optim.AdamW, torch.optim.Adam):
        monkeypatch.setattr(optimizer_class, "step", lambda self: None)  # has no meta kernel
    runtime = Runtime(torch.device("meta"))
    method, batch = build_method_and_batch(kind, runtime)
    trainer = Trainer(method, TrainConfig(), runtime, seed=0)
    trainer.train_step([batch], 0)
    assert {total.is_meta for total in trainer.metrics.sums.values()} == {True}


@pytest.mark.parametrize("kind", METHODS)
@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_losses_are_close_to_fp32(kind, precision):
    runtime = Runtime(build_runtime(RuntimeConfig()).device, precision)
    np.testing.assert_allclose(
        compute_training_losses(kind, runtime, 1), compute_training_losses(kind, CPU, 1), rtol=0.05
    )


@pytest.mark.parametrize("kind", METHODS)
@use_shallow_networks()
def test_step_compiles_all_forward_passes_without_graph_breaks_or_recompilation(kind):
    assert_step_compiles(kind)


def test_step_of_a_timm_encoder_and_an_smp_decoder_compiles():
    assert_step_compiles("supervised")


def assert_step_compiles(kind):
    runtime = FullGraphRuntime(CPU.device)
    method, batch = build_method_and_batch(kind, runtime)
    trainer = Trainer(method, TrainConfig(), runtime, seed=0)
    eager_layers = []

    def record_eager_layer(layer, *_):
        if not torch.compiler.is_compiling():
            eager_layers.append(layer)

    for component in method.get_checkpoint_state().values():
        for layer in component.modules() if isinstance(component, torch.nn.Module) else []:
            layer.register_forward_pre_hook(record_eager_layer)
    trainer.train_step([batch], 0)
    losses = [
        value for name, value in trainer.metrics.flush_means().items() if name.startswith("loss/")
    ]
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.train_step([batch], 1)
    assert not eager_layers
    np.testing.assert_allclose(losses, compute_training_losses(kind, CPU, 1)[0], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["supervised", "classmix", "hard", "self_training"])
def test_compiled_losses_match_eager_losses(kind):
    """The supervised step compiles a whole encoder and decoder, and the others their method."""
    torch.compiler.reset()
    runtime = build_runtime(RuntimeConfig(precision="fp32", compile=True))
    with nullcontext() if kind == "supervised" else use_shallow_networks():
        np.testing.assert_allclose(
            compute_training_losses(kind, runtime), compute_training_losses(kind, CPU), rtol=0.01
        )


@requires_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("kind", METHODS)
def test_cuda_step_matches_cpu_without_host_synchronization(kind):
    runtime = build_runtime(RuntimeConfig(precision="fp32"))
    np.testing.assert_allclose(
        compute_training_losses(kind, runtime), compute_training_losses(kind, CPU), rtol=0.01
    )
    method, batch = build_method_and_batch(kind, runtime)
    trainer = Trainer(method, TrainConfig(), runtime, seed=0)
    trainer.train_step([batch], 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step([batch], 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@requires_gpu
@pytest.mark.gpu
def test_cuda_graph_losses_match_eager_losses():
    torch.compiler.reset()
    runtime = build_runtime(RuntimeConfig(precision="fp32", compile="cuda_graphs"))
    np.testing.assert_allclose(
        compute_training_losses("hard", runtime, 6),
        compute_training_losses("hard", CPU, 6),
        rtol=0.02,
    )


def test_teacher_inputs_are_unaugmented_and_student_inputs_are_augmented():
    augmentation = StrongAugmentationConfig(jitter_probability=1, blur_probability=1)

    def build_crop_sampler(batch):
        def sample_crop(context):
            return type(batch)(*(field[context.sample_index] for field in batch))

        sample_crop.crop_size = (64, 64)
        return sample_crop

    def load_first_batch(sampler, *arguments):
        sampler = sampler(
            build_crop_sampler(DPDB_BATCH.source), build_crop_sampler(DPDB_BATCH.target), *arguments
        )
        return next(iter(build_data_loader(sampler, 0, range(1), 2, CPU)))

    def record_encoder_inputs(method, batch, teacher_network):
        encoder_inputs = {method.network: [], teacher_network: []}
        for network, images in encoder_inputs.items():
            network.encoder.register_forward_pre_hook(
                lambda _, inputs, network=network, recorded=images: recorded.append(
                    inputs[0] * network.std + network.mean
                )
            )
        train_steps(method, batch)
        return encoder_inputs.values()

    source, labels, target = get_reference_inputs(DPDB_BATCH)
    mask_generator, config = CutMix(0.4), DpdbConfig(augment=augmentation)
    batch, dpdb = (
        load_first_batch(DpdbSampler, mask_generator, config),
        Dpdb(build_network(), Bridge(mask_generator), config, CPU),
    )
    student_inputs, teacher_inputs = record_encoder_inputs(dpdb, batch, dpdb.teacher.network)
    mixed = torch.where(mask_generator(batch.mask_params, labels)[:, None], source, target)
    expected = blur_images(
        apply_color_transform(mixed, batch.strong_transform.color_transform),
        batch.strong_transform.blur_kernel,
    )
    torch.testing.assert_close((student_inputs, teacher_inputs), ([source, expected], [target]))
    assert (expected - mixed).abs().mean() > 0.05

    config = CkdConfig(augment=augmentation)
    batch, ckd = (
        load_first_batch(CkdSampler, config),
        Ckd(build_network(), [build_teacher(1)], config, CPU),
    )
    student_inputs, teacher_inputs = record_encoder_inputs(ckd, batch, ckd.teachers[0].network)
    expected = [
        apply_color_transform(source, batch.distortion),
        apply_strong_transform(target, batch.strong_transform),
    ]
    torch.testing.assert_close((student_inputs, teacher_inputs), (expected, [target]))
    assert (expected[0] - source).abs().mean() > 0.01 < (expected[1] - target).abs().mean()
