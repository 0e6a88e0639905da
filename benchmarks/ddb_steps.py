"""DDB's two training steps, in the optimized and the reference implementation."""

import torch

from benchmarks.config import CLASS_COUNT, BenchmarkConfig, StepRunner, build_step_runner
from benchmarks.reference import ReferenceDdb
from ddb.core.batch import UnlabeledBatch, to_float_images
from ddb.engine.config import TrainConfig
from ddb.engine.runtime import Runtime
from ddb.methods.ckd import Ckd, CkdBatch, CkdConfig, Teacher
from ddb.methods.dpdb import Bridge, Dpdb, DpdbBatch, DpdbConfig
from ddb.methods.prototypes import Prototypes
from ddb.models.segmenter import Segmenter
from ddb.transforms.color_jitter import build_color_transform
from ddb.transforms.mixing import ClassMix
from ddb.transforms.patch_masking import MaskingConfig, sample_visible_blocks
from ddb.transforms.strong_augmentation import StrongAugmentationConfig, sample_strong_transform

MASK_GENERATOR = ClassMix()
# An identity transform that costs as much as any other.
IDENTITY_AUGMENTATION = StrongAugmentationConfig(jitter_probability=0, blur_probability=0)


def _build_teachers(config: BenchmarkConfig) -> list[tuple[Segmenter, Prototypes]]:
    networks = [config.build_network().eval() for _ in range(2)]
    shape, support = (CLASS_COUNT, networks[0].classifier.in_channels), torch.ones(CLASS_COUNT)
    return [(network, Prototypes(torch.rand(shape), support)) for network in networks]


def _build_batch(config: BenchmarkConfig) -> DpdbBatch:
    source = config.generate_crops()
    return DpdbBatch(
        source,
        UnlabeledBatch(
            config.generate_crops().images, torch.ones_like(source.labels, dtype=torch.bool)
        ),
        config.sample_batch(lambda rng: MASK_GENERATOR.sample_params(rng, config.crop_size)),
        config.sample_batch(lambda rng: sample_strong_transform(rng, IDENTITY_AUGMENTATION)),
        config.sample_batch(lambda _: build_color_transform([])),
        config.sample_batch(
            lambda rng: sample_visible_blocks(rng, config.crop_size, MaskingConfig())
        ),
    )


def build_optimized_step(method: str, config: BenchmarkConfig) -> StepRunner:
    batch = _build_batch(config)
    network = config.build_network()
    runtime = config.build_runtime()
    if method == "dpdb":
        dpdb = Dpdb(network, Bridge(MASK_GENERATOR), DpdbConfig(), runtime)
        return build_step_runner(dpdb, batch, TrainConfig(), runtime)
    ckd = Ckd(
        network, [Teacher(*teacher) for teacher in _build_teachers(config)], CkdConfig(), runtime
    )
    return build_step_runner(
        ckd, CkdBatch(*batch[:2], batch.distortion, batch.strong_transform), TrainConfig(), runtime
    )


def build_reference_step(method: str, config: BenchmarkConfig) -> StepRunner:
    source, target, mask_params, *_ = Runtime(config.device).upload_tensors(_build_batch(config))
    inputs = to_float_images(source.images), source.labels.long(), to_float_images(target.images)
    reference = ReferenceDdb(config.build_network().to(config.device))
    if method == "dpdb":
        mask = MASK_GENERATOR(mask_params, source.labels).long()
        return StepRunner(reference.network, lambda _: reference.run_dpdb_step(*inputs, mask))
    teachers = [
        (network.to(config.device), prototypes.centres.to(config.device))
        for network, prototypes in _build_teachers(config)
    ]
    return StepRunner(reference.network, lambda _: reference.run_ckd_step(*inputs, teachers))
