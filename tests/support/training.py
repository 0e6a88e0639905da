from functools import partial

import numpy as np
import torch
from torch.utils.data import default_collate

from ddb.core.batch import LabeledBatch, UnlabeledBatch, to_float_images
from ddb.engine.config import TrainConfig
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import Trainer
from ddb.methods.ckd import CkdBatch, Teacher
from ddb.methods.dpdb import Bridge, DpdbBatch
from ddb.methods.prototypes import Prototypes
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.cyclegan import Translator, TranslatorNetworkConfig
from ddb.transforms.color_jitter import build_color_transform
from ddb.transforms.patch_masking import MaskingConfig, sample_visible_blocks
from ddb.transforms.strong_augmentation import StrongAugmentationConfig, sample_strong_transform

CPU = Runtime(torch.device("cpu"))
CLASSES = 5
FIXED_MASK_BRIDGE = Bridge(lambda mask_params, labels: mask_params)
MASKING = MaskingConfig(weight=0.5, block=24)
NO_AUGMENTATION = StrongAugmentationConfig(jitter_probability=0, blur_probability=0)
TINY = ModelConfig(
    architecture="fpn",
    encoder="tu-test_resnet",
    options={
        "decoder_pyramid_channels": 32,
        "decoder_segmentation_channels": 32,
        "decoder_dropout": 0.0,
    },
)
LIGHT = ModelConfig(
    architecture="light",
    encoder="tu-test_vit",
    options={"window": 64, "patch_size": 8, "decoder_channels": 8},
)
FROZEN = ModelConfig(
    architecture="frozen",
    encoder="tu-test_vit",
    options={
        "window": 32,
        "patch_size": 8,
        "blocks": [2, 6],
        "decoder_channels": 8,
        "decoder_dropout": 0.0,
    },
)


class FullGraphRuntime(Runtime):
    """Traces the functions that a compiled run compiles, and raises on a graph break."""

    def compile(self, function):
        torch.compiler.reset()
        return torch.compile(
            function,
            fullgraph=True,
            dynamic=False,
            backend="aot_eager" if self.recompute else "eager",
        )


def build_network(seed=0, model=TINY):
    torch.manual_seed(seed)
    return build_segmenter(model, CLASSES, Normalization())


def build_teacher(seed, model=TINY, adaptive=True):
    network = build_network(seed, model).eval()
    centres = torch.rand(CLASSES, network.classifier.in_channels)
    return Teacher(network, Prototypes(centres, torch.ones(CLASSES)) if adaptive else None)


def build_translator():
    torch.manual_seed(0)
    return Translator(TranslatorNetworkConfig(width=4, blocks=1))


def sample_batch(sample_params, batch_size=2, seed=0):
    rng = np.random.default_rng(seed)
    return default_collate([sample_params(rng) for _ in range(batch_size)])


def build_ddb_batches(source, labels, target, mask):
    """Return a DPDB batch and a CKD batch whose augmentations are the identity."""
    identity_transforms = [
        (
            build_color_transform([]),
            sample_strong_transform(np.random.default_rng(0), NO_AUGMENTATION),
        )
        for _ in source
    ]
    distortion, strong_transform = default_collate(identity_transforms)
    crops = (
        LabeledBatch(source, labels.to(torch.uint8)),
        UnlabeledBatch(target, torch.ones_like(mask)),
    )
    visible_blocks = sample_batch(
        partial(sample_visible_blocks, size=mask.shape[1:], config=MASKING), len(source)
    )
    dpdb_batch = DpdbBatch(*crops, mask, strong_transform, distortion, visible_blocks)
    return dpdb_batch, CkdBatch(*crops, distortion, strong_transform)


def sample_ddb_batches(size=64):
    torch.manual_seed(0)
    source, target = torch.randint(256, (2, 2, size, size, 3), dtype=torch.uint8)
    labels = torch.randint(CLASSES, (2, size, size))
    labels[:, :9] = 255
    return build_ddb_batches(source, labels, target, torch.rand(2, size, size) < 0.4)


def get_reference_inputs(batch):
    return (
        to_float_images(batch.source.images),
        batch.source.labels.long(),
        to_float_images(batch.target.images),
    )


def train_steps(method, batch, steps=1, runtime=CPU, **overrides):
    """Return the losses, of shape (steps, loss count), at constant learning rates."""
    trainer = Trainer(
        method, TrainConfig(steps=10**12, warmup_share=0, **overrides), runtime, seed=0
    )
    losses = []
    for step in range(steps):
        trainer.train_step([batch], step)
        trainer.synchronize_metrics()
        losses.append(
            [
                value
                for name, value in trainer.metrics.flush_means().items()
                if name.startswith("loss/")
            ]
        )
    return np.array(losses)
