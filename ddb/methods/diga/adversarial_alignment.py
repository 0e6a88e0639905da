"""AdaptSegNet's output-space alignment: the warm-up baseline of DiGA's Table 1."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.upsampling import upsample
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.optimizer import build_adam_spec
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import LossIterator, OptimizationPhase
from ddb.models.discriminators import OutputDiscriminator, freeze_parameters
from ddb.models.segmenter import Segmenter

DISCRIMINATOR_LR, ADAM_BETAS = 1e-4, (0.9, 0.99)


class AdversarialAlignment:
    def __init__(self, network: Segmenter, loss_weight: float, runtime: Runtime) -> None:
        self.network, self.loss_weight = network, loss_weight
        self.discriminator = runtime.move_to_device(
            OutputDiscriminator(network.classifier.out_channels)
        )
        self.compute_adversarial_loss = runtime.compile(self._compute_adversarial_loss)
        self.compute_discriminator_loss = runtime.compile(self._compute_discriminator_loss)

    def build_phase(self) -> OptimizationPhase:
        return OptimizationPhase(
            build_adam_spec([self.discriminator], DISCRIMINATOR_LR, ADAM_BETAS),
            self.train_discriminator,
        )

    def align_predictions(
        self, source_logits: Tensor, target: Tensor, box_position: Tensor | None
    ) -> LossIterator:
        """Yield the adversarial loss of the predictions on (B, C, H, W) target crops."""
        with freeze_parameters(self.discriminator):
            loss, target_probabilities = self.compute_adversarial_loss(target, box_position)
            yield {"adversarial": loss}
        self.predictions = source_logits, target_probabilities

    def train_discriminator(
        self, batch: object, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        yield {"critic": self.compute_discriminator_loss(*self.predictions)}

    def _compute_adversarial_loss(
        self, target: Tensor, box_position: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logits = self.network.forward_heads(target, box_position).logits
        target_probabilities = upsample(logits, target.shape[-2:]).softmax(1)
        return self.loss_weight * self._compute_domain_loss(
            target_probabilities, is_source=True
        ), target_probabilities.detach()

    def _compute_discriminator_loss(
        self, source_logits: Tensor, target_probabilities: Tensor
    ) -> Tensor:
        return (
            self._compute_domain_loss(source_logits.softmax(1), True)
            + self._compute_domain_loss(target_probabilities, False)
        ) / 2

    def _compute_domain_loss(self, probabilities: Tensor, is_source: bool) -> Tensor:
        scores = self.discriminator(probabilities)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_source))
