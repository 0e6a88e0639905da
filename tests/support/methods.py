"""Builds each training method in `METHODS`, with a matching batch."""

from functools import partial

import torch

from ddb.core.batch import to_float_images
from ddb.methods.ckd import Ckd, CkdConfig, Teacher
from ddb.methods.cyclegan import CycleGan, TranslatorBatch, TranslatorConfig
from ddb.methods.dpdb import Bridge, Dpdb, DpdbConfig
from ddb.methods.label_loss import LabelLoss
from ddb.methods.offline_distillation import MASK_GENERATOR, OfflineBatch, OfflineDistillation
from ddb.methods.soft_targets import compress_probabilities
from ddb.methods.supervised import Supervised
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.transforms.bridge_config import MASK_GENERATORS, BridgeConfig
from ddb.transforms.style_transfer import apply_fda, apply_reinhard
from tests.support import diga
from tests.support.training import (
    CLASSES,
    FIXED_MASK_BRIDGE,
    FROZEN,
    MASKING,
    build_network,
    build_teacher,
    build_translator,
    sample_batch,
    sample_ddb_batches,
)

DPDB_BATCH, CKD_BATCH = sample_ddb_batches()
TEACHER_PROBABILITIES = (4 * torch.randn(2, CLASSES, 64, 64)).softmax(1)
OFFLINE_BATCH = OfflineBatch(
    CKD_BATCH.source,
    diga.BATCH.target,
    sample_batch(partial(MASK_GENERATOR.sample_params, size=(64, 64)), seed=2),
    CKD_BATCH.distortion,
    CKD_BATCH.strong_transform,
    torch.stack(
        [compress_probabilities(probabilities, 1) for probabilities in TEACHER_PROBABILITIES]
    ),
)
LOW_THRESHOLD_CONFIG = DpdbConfig(confidence_threshold=0.6)
METHODS = ["supervised", "cutmix", "classmix", "any_mask", "hard", "soft", "translator"]
METHODS += ["warm_up", "adversarial", "self_training", "distillation", "labelled_once", "extras"]
METHODS += ["soft_once", "feature_teacher", "feature_student"]
ALL_OPTIONS_CONFIG = DpdbConfig(
    weighting="class", flip_teacher=True, masking=MASKING, feature_distance=0.1
)


def build_feature_method_and_batch(kind, runtime):
    network = build_network(model=FROZEN).eval()
    source, target = (
        crops._replace(images=network.encode(to_float_images(crops.images))[0].movedim(1, 3).half())
        for crops in DPDB_BATCH[:2]
    )
    source = source._replace(labels=source.labels[:, ::2, ::2])
    target = target._replace(valid_mask=target.valid_mask[:, ::2, ::2])
    decoder = DecoderOnlySegmenter(network)
    loss = LabelLoss(torch.linspace(0.5, 2, CLASSES).to(runtime.device), 1, runtime.process_group)
    if kind == "feature_student":
        teacher, prototypes = build_teacher(1, FROZEN)
        teachers = [Teacher(DecoderOnlySegmenter(teacher), prototypes)]
        batch = CKD_BATCH._replace(source=source, target=target)
        return Ckd(decoder, teachers, CkdConfig(), runtime, loss), batch
    batch = DPDB_BATCH._replace(
        source=source, target=target, mask_params=DPDB_BATCH.mask_params[:, ::2, ::2]
    )
    return Dpdb(
        decoder, FIXED_MASK_BRIDGE, DpdbConfig(weighting="class"), runtime, None, loss
    ), batch


def build_method_and_batch(kind, runtime):
    if kind.startswith("feature_"):
        return build_feature_method_and_batch(kind, runtime)
    if kind == "supervised":
        return Supervised(build_network(), runtime), DPDB_BATCH.source
    if kind in ("hard", "soft"):
        teachers, config = [build_teacher(1), build_teacher(2)], CkdConfig(hard=kind == "hard")
        return Ckd(build_network(), teachers, config, runtime), CKD_BATCH
    if kind in ("labelled_once", "soft_once"):
        config = CkdConfig(hard=kind == "labelled_once", label_once={"source_weight": 0.5})
        return OfflineDistillation(build_network(), config, runtime), OFFLINE_BATCH
    if kind == "extras":
        return Dpdb(
            build_network(),
            FIXED_MASK_BRIDGE,
            ALL_OPTIONS_CONFIG,
            runtime,
            pretrained=build_network(1),
        ), DPDB_BATCH
    if kind == "translator":
        return CycleGan(build_translator(), TranslatorConfig(), runtime), TranslatorBatch(
            *DPDB_BATCH[:2]
        )
    if kind in ("warm_up", "adversarial"):
        return diga.build_warm_up(
            runtime, adversarial_weight=0.1 * (kind != "warm_up")
        ), diga.WARM_UP_BATCH
    if kind == "self_training":
        return diga.build_self_training(runtime, {"hard_examples": {"enabled": True}}), diga.BATCH
    if kind == "distillation":
        return diga.build_distillation(runtime, confidence_threshold=0), diga.DISTILLATION_BATCH
    mask_generator = BridgeConfig(
        mask=list(MASK_GENERATORS) if kind == "any_mask" else kind
    ).build_mask_generator()
    style_transfers = [partial(apply_fda, beta=0.05), apply_reinhard] * (kind == "any_mask")
    batch = DPDB_BATCH._replace(
        mask_params=sample_batch(partial(mask_generator.sample_params, size=(64, 64)))
    )
    return Dpdb(
        build_network(), Bridge(mask_generator, *style_transfers), LOW_THRESHOLD_CONFIG, runtime
    ), batch
