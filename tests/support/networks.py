"""Miniatures of OCR, DAFormer and HRDA, and each training method on them."""

import torch

from ddb.methods.ckd import Ckd, CkdConfig
from ddb.methods.diga.config import (
    CentroidConfig,
    DigaSharedConfig,
    DistillationConfig,
    SelfTrainingConfig,
    WarmUpConfig,
)
from ddb.methods.diga.distillation import Distillation
from ddb.methods.diga.self_training import SelfTraining
from ddb.methods.diga.symmetric_distillation import SymmetricDistillation
from ddb.methods.diga.warm_up import WarmUp
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.label_loss import LabelLoss
from ddb.methods.offline_distillation import OfflineDistillation
from ddb.methods.supervised import Supervised, SupervisedBatch
from ddb.models.config import ModelConfig
from tests.support import diga
from tests.support.methods import CKD_BATCH, DPDB_BATCH, OFFLINE_BATCH
from tests.support.training import (
    CLASSES,
    FIXED_MASK_BRIDGE,
    MASKING,
    build_network,
    build_teacher,
    build_translator,
)

OPTIONS = {"decoder_channels": 8, "decoder_dropout": 0}
NETWORKS = {
    name: ModelConfig(architecture=name, encoder="tu-test_resnet", options=OPTIONS | options)
    for name, options in {
        "ocr": {"decoder_auxiliary_channels": 8},
        "daformer": {},
        "hrda": {"detail_size": 32},
    }.items()
}
BOX_POSITIONS = torch.tensor([[0.3, 0.8], [0.6, 0.0]])
NETWORK_METHODS = ["supervised", "dpdb", "mixup", "hard", "soft", "offline", "offline_soft"]
NETWORK_METHODS += ["warm_up", "adversarial", "self_training", "distillation"]


def add_box_positions(batch):
    return batch._replace(**{name: BOX_POSITIONS for name in batch._fields if name[-4:] == "_box"})


def build_network_method(kind, model, runtime):
    """Return the method `kind` on a network of `model`, and a batch of 64 x 64 crops."""
    network = build_network(model=model)
    loss = LabelLoss(
        torch.linspace(0.5, 2, CLASSES, device=runtime.device), 0.5, runtime.process_group, 0.5
    )
    if kind == "supervised":
        batch = SupervisedBatch(*DPDB_BATCH.source, BOX_POSITIONS)
        return Supervised(network, runtime, loss), batch
    if kind in ("dpdb", "mixup"):
        config = DpdbConfig(
            weighting="class", masking=MASKING, feature_distance=0.1, feature_classes=["b"]
        )
        arguments = config, runtime, build_network(1, model), loss, list("abcde")
        method, batch = Dpdb(network, FIXED_MASK_BRIDGE, *arguments), DPDB_BATCH
        labels = batch.source.labels.clone()
        labels[0, 9:] = 1
        mask = 0.7 * batch.mask_params if kind == "mixup" else batch.mask_params
        batch = batch._replace(source=batch.source._replace(labels=labels), mask_params=mask)
    elif kind in ("hard", "soft"):
        teachers, config = [build_teacher(1, model)], CkdConfig(hard=kind == "hard")
        method, batch = Ckd(network, teachers, config, runtime, loss), CKD_BATCH
    elif kind.startswith("offline"):
        config = CkdConfig(hard=kind == "offline")
        method, batch = OfflineDistillation(network, config, runtime, loss), OFFLINE_BATCH
    elif kind == "distillation":
        teacher, config = build_network(1, model), DistillationConfig(confidence_threshold=0)
        method = Distillation(network, teacher, config, runtime, loss)
        batch = diga.DISTILLATION_BATCH
    else:
        method, batch = build_diga_method(kind, network, runtime, loss)
    return method, add_box_positions(batch)


def build_diga_method(kind, network, runtime, loss):
    config = WarmUpConfig(adversarial_weight=0.1 * (kind == "adversarial"))
    if kind == "self_training":
        config = SelfTrainingConfig()
    distillation = SymmetricDistillation(
        network, build_translator(), DigaSharedConfig(), config, runtime, loss
    )
    if kind != "self_training":
        return WarmUp(distillation, config, runtime), diga.WARM_UP_BATCH
    centroids = build_teacher(1, NETWORKS["daformer"]).prototypes
    centroids = centroids._replace(support=centroids.support.long())
    return SelfTraining(distillation, centroids, CentroidConfig(), config, runtime), diga.BATCH
