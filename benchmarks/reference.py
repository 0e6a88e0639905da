"""Reference implementation: DDB's equations at full resolution, in fp32, channels-first, eager.

It is the baseline of the benchmarks and the oracle of the tests, and shares only the network's
layers with ddb. Inputs are already augmented, because the authors' data loader does that.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.reference_networks import ReferenceOutput, crop_boxes, run_heads
from ddb.models.segmenter import Segmenter

IGNORE_INDEX = 255


def upsample_like(maps: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(maps, like.shape[-2:], mode="bilinear", align_corners=False)


def run_network(network: Segmenter, images: Tensor) -> tuple[Tensor, Tensor]:
    """Full-size logits (B, K, H, W) and coarse features of (B, 3, H, W) images in [0, 1]."""
    output = run_heads(network, images)
    return upsample_like(output.logits, images), output.features


def compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    return (
        F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="none") * weights
    ).mean()


def compute_label_loss(output: ReferenceOutput, labels: Tensor) -> Tensor:
    """Cross-entropy against the labels of the first images, with OCR's and HRDA's second term."""

    def compute_term(logits: Tensor, targets: Tensor) -> Tensor:
        return compute_cross_entropy(upsample_like(logits[: len(labels)], targets), targets)

    loss = compute_term(output.logits, labels)
    if output.auxiliary_logits is not None:
        return loss + 0.1 * compute_term(output.auxiliary_logits, labels)
    if output.detail_logits is not None:
        detail_labels = crop_boxes(labels, output.boxes[: len(labels)])
        return 0.9 * loss + 0.1 * compute_term(output.detail_logits, detail_labels)
    return loss


def compute_distances(features: Tensor, centers: Tensor, like: Tensor) -> Tensor:
    upsampled = upsample_like(features, like)
    return torch.stack(
        [(upsampled - center[:, None, None]).norm(dim=1) for center in centers], dim=1
    )


@torch.no_grad()
def compute_prototypes(
    network: Segmenter, batches: Sequence[Tensor], min_pixels: int
) -> dict[int, Tensor]:
    """The mean of per-image means of each predicted class, over (B, 3, H, W) batches."""
    means: dict[int, list[Tensor]] = {}
    for images in batches:
        logits, features = run_network(network, images)
        for labels, upsampled in zip(
            logits.argmax(1), upsample_like(features, images), strict=True
        ):
            for label in labels.unique().tolist():
                if (labels == label).sum() >= min_pixels:
                    means.setdefault(label, []).append(upsampled[:, labels == label].mean(1))
    return {label: torch.stack(class_means).mean(0) for label, class_means in means.items()}


@torch.no_grad()
def compute_confusion_matrix(network: Segmenter, image: Tensor, mask: Tensor) -> Tensor:
    """(K * K,) pixel counts, for a (1, 3, h, w) image and its (H, W) mask on the CPU."""
    probabilities = upsample_like(run_network(network, image)[0], mask).softmax(1)
    class_count = probabilities.shape[1]
    pairs = mask.long() * class_count + probabilities.argmax(1)[0].cpu()
    return torch.bincount(pairs[mask != IGNORE_INDEX], minlength=class_count**2)


@torch.no_grad()
def compute_ensemble_scores(
    teachers: Sequence[tuple[Segmenter, Tensor]], images: Tensor, hard: bool, adaptive: bool
) -> Tensor:
    """Mean probabilities (hard) or logits (soft) of teachers, each with its (K, C) prototypes."""
    scores = []
    for network, centers in teachers:
        logits, features = run_network(network, images)
        weights = (-compute_distances(features, centers, images)).softmax(1) if adaptive else 1
        scores.append(weights * (logits.softmax(1) if hard else logits))
    return torch.stack(scores).mean(0)


class ReferenceDdb:
    def __init__(self, network: Segmenter, encoder_lr: float = 6e-5, head_lr: float = 6e-4) -> None:
        self.network = network.train()
        head = [*network.decoder.parameters(), *network.classifier.parameters()]
        self.optimizer = torch.optim.AdamW(
            [
                {"params": list(network.encoder.parameters()), "lr": encoder_lr},
                {"params": head, "lr": head_lr},
            ],
            weight_decay=0.01,
        )
        self.teacher: Segmenter | None = None
        self.steps = 0

    def _backpropagate(
        self, images: Tensor, labels: Tensor, weights: Tensor | float = 1.0
    ) -> float:
        loss = compute_cross_entropy(run_network(self.network, images)[0], labels, weights)
        loss.backward()
        return loss.item()

    @torch.no_grad()
    def _update_teacher(self) -> Segmenter:
        self.teacher = self.teacher or copy.deepcopy(self.network)
        for module in self.teacher.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        decay = min(self.steps / (self.steps + 1), 0.99)
        for old, new in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
            old.copy_(decay * old + (1 - decay) * new)
        self.steps += 1
        return self.teacher

    def run_dpdb_step(
        self, source: Tensor, labels: Tensor, target: Tensor, mask: Tensor, threshold: float = 0.968
    ) -> tuple[float, float]:
        """The source and bridge losses. `mask` (B, H, W) is 1 on source pixels."""
        self.optimizer.zero_grad()
        teacher = self._update_teacher()
        source_loss = self._backpropagate(source, labels)
        with torch.no_grad():
            confidence, pseudo_labels = run_network(teacher, target)[0].softmax(1).max(1)
        confident_fraction = (confidence >= threshold).sum().item() / confidence.numel()
        mixed = mask[:, None] * source + (1 - mask[:, None]) * target
        weights = mask + (1 - mask) * confident_fraction
        bridge_loss = self._backpropagate(
            mixed, mask * labels + (1 - mask) * pseudo_labels, weights
        )
        self.optimizer.step()
        return source_loss, bridge_loss

    def run_ckd_step(
        self,
        source: Tensor,
        labels: Tensor,
        target: Tensor,
        teachers: Sequence[tuple[Segmenter, Tensor]],
        hard: bool = True,
        adaptive: bool = True,
    ) -> tuple[float, float]:
        """The source and distillation losses."""
        self.optimizer.zero_grad()
        source_loss = self._backpropagate(source, labels)
        scores = compute_ensemble_scores(teachers, target, hard, adaptive)
        if hard:
            loss = compute_cross_entropy(run_network(self.network, target)[0], scores.argmax(1))
        else:
            log_ratio = scores.log_softmax(1) - run_network(self.network, target)[0].log_softmax(1)
            loss = 0.1 * (scores.softmax(1) * log_ratio).sum(1).mean()
        loss.backward()
        self.optimizer.step()
        return source_loss, loss.item()
