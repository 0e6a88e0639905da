from functools import partial

import torch

from ddb.core.batch import PseudoLabeledBatch, to_float_images
from ddb.methods.diga.config import (
    CentroidConfig,
    DigaSharedConfig,
    DistillationConfig,
    SelfTrainingConfig,
    WarmUpConfig,
)
from ddb.methods.diga.crdomix import CLASS_MIX as CLASS_MASK
from ddb.methods.diga.crdomix import SecondView
from ddb.methods.diga.distillation import Distillation, DistillationBatch
from ddb.methods.diga.self_training import SelfTraining, SelfTrainingBatch
from ddb.methods.diga.symmetric_distillation import SymmetricDistillation
from ddb.methods.diga.warm_up import WarmUp, WarmUpBatch
from ddb.methods.prototypes import Prototypes
from ddb.transforms.photometric import PhotometricConfig, sample_photometric_transform
from ddb.transforms.strong_augmentation import StrongAugmentationConfig, sample_strong_transform
from tests.support.training import (
    CLASSES,
    CPU,
    build_network,
    build_translator,
    sample_batch,
    sample_ddb_batches,
)

_CROPS = sample_ddb_batches()[0]
BATCH = SelfTrainingBatch(
    _CROPS.source,
    PseudoLabeledBatch(_CROPS.target.images, _CROPS.source.labels.flip(1) % CLASSES),
    sample_batch(
        partial(SecondView(DigaSharedConfig(), PhotometricConfig()).sample_params, size=(64, 64))
    ),
    sample_batch(partial(sample_photometric_transform, config=PhotometricConfig()), seed=1),
    sample_batch(partial(CLASS_MASK.sample_params, size=(64, 64)), seed=2),
)
WARM_UP_BATCH = WarmUpBatch(BATCH.source, BATCH.view_params, BATCH.target.images)
DISTILLATION_BATCH = DistillationBatch(
    _CROPS.source,
    _CROPS.target,
    sample_batch(partial(sample_strong_transform, config=StrongAugmentationConfig())),
)


@torch.no_grad()
def build_centroids():
    """Return centroids such that each class is the nearest centroid of some feature vectors."""
    logits, features = build_network()(to_float_images(BATCH.target.images))
    feature_vectors, labels = features.movedim(1, -1), logits.argmax(1)
    centres = [feature_vectors[labels == label].mean(0).nan_to_num(9) for label in range(CLASSES)]
    return Prototypes(torch.stack(centres), torch.ones(CLASSES, dtype=torch.int64))


def _build_symmetric_distillation(config, runtime, shared=None, use_translator=True):
    translator = build_translator() if use_translator else None
    return SymmetricDistillation(
        build_network(), translator, DigaSharedConfig(**shared or {}), config, runtime
    )


def build_warm_up(runtime=CPU, shared=None, use_translator=True, **overrides):
    config = WarmUpConfig(**overrides)
    return WarmUp(
        _build_symmetric_distillation(config, runtime, shared, use_translator), config, runtime
    )


def build_self_training(runtime=CPU, shared=None, images="crdomix_and_target", **overrides):
    config, centroid_config = SelfTrainingConfig(**overrides), CentroidConfig(images=images)
    return SelfTraining(
        _build_symmetric_distillation(config, runtime, shared),
        build_centroids(),
        centroid_config,
        config,
        runtime,
    )


def build_distillation(runtime=CPU, **overrides):
    return Distillation(build_network(), build_network(1), DistillationConfig(**overrides), runtime)
