"""Reference implementation of DiGA, in fp32, channels-first and eager. See reference.py."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.reference import IGNORE_INDEX, compute_label_loss, upsample_like
from benchmarks.reference_networks import ReferenceOutput, run_heads
from ddb.models.cyclegan import Translator
from ddb.models.segmenter import Segmenter


def translate_images(
    translator: Translator, images: Tensor, input_domain: str, output_domain: str
) -> Tensor:
    """Translate (B, 3, H, W) RGB in [-1, 1] from `input_domain` to `output_domain`."""
    return translator.decoders[output_domain](translator.encoders[input_domain](images)).tanh()


def build_class_mask(labels: Tensor, orders: Tensor) -> Tensor:
    """(B, H, W) 0 or 1: the first half of each crop's labels by `orders`, plus ignored pixels."""
    mask = torch.zeros_like(labels)
    for image, order in enumerate(orders.tolist()):
        present = sorted(labels[image].unique().tolist(), key=order.index)
        for value in [*present[: len(present) // 2], IGNORE_INDEX]:
            mask[image][labels[image] == value] = 1
    return mask


def mix_images(mask: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return mask[:, None] * first + (1 - mask[:, None]) * second


def compute_soft_cross_entropy(teacher_logits: Tensor, logits: Tensor) -> Tensor:
    return -(teacher_logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def compute_symmetric_distillation(teacher_logits: Tensor, logits: Tensor, like: Tensor) -> Tensor:
    """Of the coarse logits of the clean views, followed by those of the CrDoMix views."""
    teacher_clean, teacher_mixed = upsample_like(teacher_logits, like).chunk(2)
    clean, mixed = upsample_like(logits, like).chunk(2)
    reverse_loss = compute_soft_cross_entropy(teacher_mixed, clean)
    return compute_soft_cross_entropy(teacher_clean, mixed) + 0.5 * reverse_loss


def compute_reference_ohem_loss(
    logits: Tensor, labels: Tensor, threshold: float, min_kept: int
) -> Tensor:
    is_labeled = labels != IGNORE_INDEX
    probabilities = (
        logits.softmax(1).movedim(1, -1)[is_labeled].gather(1, labels[is_labeled][:, None])[:, 0]
    )
    cutoff = max(
        threshold, probabilities.sort().values[min(min_kept, len(probabilities) - 1)].item()
    )
    return -probabilities[probabilities < cutoff].log().mean()


def update_reference_centroids(
    centroids: Tensor, features: Tensor, coarse_logits: Tensor, labels: Tensor, momentum: float
) -> None:
    coarse = F.interpolate(labels[:, None].float(), features.shape[-2:])[:, 0]
    for image in range(len(features)):
        for index in range(len(centroids)):
            cells = (coarse[image] == index) & (coarse_logits[image].argmax(0) == index)
            if cells.sum() >= 5:
                mean = (features[image] * cells).sum((1, 2)) / cells.sum()
                centroids[index] = momentum * centroids[index] + (1 - momentum) * mean


class ReferenceDiga:
    """Inputs are already augmented. `orders` are the class permutations of ClassMix."""

    def __init__(
        self,
        network: Segmenter,
        translator: Translator,
        learning_rates: Sequence[float] = (7.5e-4, 2.5e-3),
        box_positions: Tensor | None = None,
    ) -> None:
        self.network, self.translator = network.train(), translator
        self.box_positions = box_positions  # (B, 2), of HRDA's detail crop in each student pass
        self.teacher = copy.deepcopy(network)
        head = nn.ModuleList([network.decoder, network.classifier])
        self.optimizer = torch.optim.SGD(
            [
                {"params": list(module.parameters()), "lr": lr}
                for module, lr in zip((network.encoder, head), learning_rates, strict=True)
            ],
            momentum=0.9,
            weight_decay=5e-4,
        )
        self.steps = 0

    def _compute_source_losses(
        self, source: Tensor, augmented: Tensor, labels: Tensor, orders: Tensor, weight: float
    ) -> tuple[list[Tensor], ReferenceOutput]:
        """The two losses, and the teacher's output for both views."""
        with torch.no_grad():
            decay = min(1 - 1 / (self.steps + 1), 0.999)
            for old, new in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
                old.copy_(decay * old + (1 - decay) * new)
            translated = (
                translate_images(self.translator, 2 * source - 1, "source", "target") + 1
            ) / 2
            views = torch.cat(
                [source, mix_images(build_class_mask(labels, orders), augmented, translated)]
            )
            teacher = run_heads(self.teacher, views)
        self.steps += 1
        positions = None if self.box_positions is None else self.box_positions.repeat(2, 1)
        student = run_heads(self.network, views, positions)
        distillation = compute_symmetric_distillation(teacher.logits, student.logits, views)
        if teacher.auxiliary_logits is not None and student.auxiliary_logits is not None:
            distillation = distillation + 0.1 * compute_symmetric_distillation(
                teacher.auxiliary_logits, student.auxiliary_logits, views
            )
        return [compute_label_loss(student, labels), weight * distillation], teacher

    def _update_weights(self, losses: list[Tensor]) -> list[float]:
        self.optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        self.optimizer.step()
        return [loss.item() for loss in losses]

    def run_warm_up_step(
        self, source: Tensor, augmented: Tensor, labels: Tensor, orders: Tensor
    ) -> list[float]:
        return self._update_weights(
            self._compute_source_losses(source, augmented, labels, orders, 0.5)[0]
        )

    def run_self_training_step(
        self,
        source: tuple[Tensor, Tensor, Tensor, Tensor],
        target: Tensor,
        augmented_target: Tensor,
        warm_labels: Tensor,
        orders: Tensor,
        centroids: Tensor,
        momentum: float = 0.9999,
    ) -> list[float]:
        """`source` holds the warm-up step's arguments. Updates the (K, C) centroids in place."""
        losses, views = self._compute_source_losses(*source, 0.25)
        images, _, labels, _ = source
        with torch.no_grad():
            logits, features, *_ = run_heads(self.teacher, target)
            distances = [(features - center[:, None, None]).norm(dim=1) for center in centroids]
            nearest = upsample_like((-torch.stack(distances, 1)).softmax(1), target).argmax(1)
            consensus = torch.where(warm_labels == nearest, warm_labels, IGNORE_INDEX)
            update_reference_centroids(centroids, features, logits, consensus, momentum)
            mixed_features, mixed_logits = views.features.chunk(2)[1], views.logits.chunk(2)[1]
            update_reference_centroids(centroids, mixed_features, mixed_logits, labels, momentum)
        mask = build_class_mask(labels, orders)
        mixed = mix_images(mask, images, augmented_target)
        output = run_heads(self.network, mixed, self.box_positions)
        return self._update_weights(
            [*losses, compute_label_loss(output, mask * labels + (1 - mask) * consensus)]
        )
