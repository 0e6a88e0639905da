"""DiGA's training steps, in the optimized and the reference implementation.

A `method` is one of the two stages, or the architecture that a self-training step runs on.
"""

from dataclasses import replace

import torch
from timm.layers import DropPath

from benchmarks.config import (
    CLASS_COUNT,
    NO_DROPOUT,
    BenchmarkConfig,
    StepRunner,
    build_step_runner,
)
from benchmarks.reference_diga import ReferenceDiga
from ddb.core.batch import PseudoLabeledBatch, to_float_images
from ddb.engine.config import TrainConfig
from ddb.engine.runtime import Runtime
from ddb.methods.diga.config import (
    CentroidConfig,
    DigaSharedConfig,
    SelfTrainingConfig,
    WarmUpConfig,
)
from ddb.methods.diga.crdomix import SecondView
from ddb.methods.diga.self_training import SelfTraining, SelfTrainingBatch
from ddb.methods.diga.symmetric_distillation import SymmetricDistillation
from ddb.methods.diga.warm_up import WarmUp, WarmUpBatch
from ddb.methods.prototypes import Prototypes
from ddb.models.config import ModelConfig
from ddb.models.cyclegan import Translator
from ddb.models.segmenter import Segmenter
from ddb.transforms.photometric import PhotometricConfig

MODEL_CONFIG = ModelConfig(architecture="diga", encoder="tu-resnet101", options=NO_DROPOUT)
ENCODERS = {"ocr": "tu-hrnet_w48", "daformer": "mit_b5", "hrda": "mit_b5"}
NETWORK_BATCH_SIZE = 2  # DAFormer's and HRDA's; the plain step has three times as many crops
NETWORK_CPU_CROP_SIDE = 128  # at most, as their heads run at stride 4
TRAIN_CONFIG = TrainConfig(optimiser="sgd", encoder_lr=7.5e-4, head_lr=2.5e-3, weight_decay=5e-4)
# An identity transform that costs as much as any other.
IDENTITY_AUGMENTATION = PhotometricConfig(blend=0)


def _resolve_config(method: str, config: BenchmarkConfig) -> BenchmarkConfig:
    if method not in ENCODERS:
        return config
    if config.device.type == "cpu":
        config = replace(config, crop_side=min(config.crop_side, NETWORK_CPU_CROP_SIDE))
    model = config.model
    if model is None or model.architecture != method:
        encoder = model.encoder if model else ENCODERS[method]
        values = {"architecture": method, "encoder": encoder, "options": NO_DROPOUT}
        model = ModelConfig.model_validate(values)
    return replace(config, model=model.fit_to_crop(config.crop_size), batch_size=NETWORK_BATCH_SIZE)


def _build_network(config: BenchmarkConfig) -> Segmenter:
    network = config.build_network(MODEL_CONFIG)
    for layer in network.modules():
        if isinstance(layer, DropPath):  # as for NO_DROPOUT
            layer.drop_prob = 0
    return network


def _build_batch(config: BenchmarkConfig) -> SelfTrainingBatch:
    view = SecondView(DigaSharedConfig(), IDENTITY_AUGMENTATION)
    view_params = config.sample_batch(lambda rng: view.sample_params(rng, config.crop_size))
    box_position = config.sample_batch(lambda rng: rng.random(2, dtype="float32"))
    return SelfTrainingBatch(
        config.generate_crops(),
        PseudoLabeledBatch(*config.generate_crops()),
        view_params,
        view_params.photometric_transform,
        view_params.mask_params,
        source_box=box_position,
        mixed_box=box_position,
    )


def _build_centroids(network: Segmenter) -> Prototypes:
    centers = torch.rand(CLASS_COUNT, network.classifier.in_channels)
    return Prototypes(centers, torch.ones(CLASS_COUNT, dtype=torch.int64))


def build_optimized_step(method: str, config: BenchmarkConfig) -> StepRunner:
    config = _resolve_config(method, config)
    batch, network = _build_batch(config), _build_network(config)
    runtime = config.build_runtime()
    stage_config = (WarmUpConfig if method == "diga_warm_up" else SelfTrainingConfig)(
        augment=IDENTITY_AUGMENTATION
    )
    distillation = SymmetricDistillation(
        network, Translator(config.translator), DigaSharedConfig(), stage_config, runtime
    )
    if isinstance(stage_config, WarmUpConfig):
        source_batch = WarmUpBatch(batch.source, batch.view_params, batch.target.images)
        return build_step_runner(
            WarmUp(distillation, stage_config, runtime), source_batch, TRAIN_CONFIG, runtime
        )
    self_training = SelfTraining(
        distillation, _build_centroids(network), CentroidConfig(), stage_config, runtime
    )
    return build_step_runner(self_training, batch, TRAIN_CONFIG, runtime)


def build_reference_step(method: str, config: BenchmarkConfig) -> StepRunner:
    config = _resolve_config(method, config)
    batch = Runtime(config.device).upload_tensors(_build_batch(config))
    network = _build_network(config).to(config.device)
    translator = Translator(config.translator).to(config.device)
    reference = ReferenceDiga(network, translator, box_positions=batch.source_box)
    images, target = to_float_images(batch.source.images), to_float_images(batch.target.images)
    source = images, images, batch.source.labels.long(), batch.view_params.mask_params
    if method == "diga_warm_up":
        return StepRunner(network, lambda _: reference.run_warm_up_step(*source))
    warm_labels = batch.target.pseudo_labels.long()
    centers = _build_centroids(network).centres.to(config.device)
    inputs = source, target, target, warm_labels, batch.mask_params, centers
    return StepRunner(network, lambda _: reference.run_self_training_step(*inputs))
