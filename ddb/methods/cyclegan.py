"""CycleGAN with DiGA's semantic edge loss (DiGA's supplementary, section B)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from ddb.core.base_config import BaseConfig
from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch, to_float_images
from ddb.data.samplers import LabeledCropSampler, UnlabeledCropSampler
from ddb.engine.config import TrainConfig
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.optimizer import build_adam_spec
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import CheckpointState, LossIterator, OptimizationPhase
from ddb.models.cyclegan import DOMAINS, Translator, TranslatorNetworkConfig, get_other_domain
from ddb.models.discriminators import ImageDiscriminator, PerceptualLoss, freeze_parameters

ADAM_BETAS, DECAY_POWER = (0.5, 0.999), 0.9
EDGE_WINDOW = 5

TensorsByDomain = dict[str, Tensor]


class TranslatorLossWeights(BaseConfig):
    adversarial: NonNegativeFloat = 0.5
    cycle: NonNegativeFloat = 10
    edge: NonNegativeFloat = 20
    identity: NonNegativeFloat = 0.001
    perceptual: NonNegativeFloat = 0


class TranslatorConfig(BaseConfig):
    length: float = Field(0.625, gt=0, le=100)  # multiplies train.steps
    batch_size: int = Field(2, ge=1)
    lr: float = Field(1e-4, gt=0, le=1)
    network: TranslatorNetworkConfig = TranslatorNetworkConfig()
    weights: TranslatorLossWeights = TranslatorLossWeights()


class TranslatorBatch(NamedTuple):
    source: LabeledBatch
    target: UnlabeledBatch


@dataclass(frozen=True)
class TranslatorSampler:
    source: LabeledCropSampler
    target: UnlabeledCropSampler

    def __call__(self, context: SampleContext) -> TranslatorBatch:
        return TranslatorBatch(self.source(context), self.target(context))


def find_label_edges(labels: Tensor) -> Tensor:
    """(B, 1, H, W) bool: where the 5x5 window of (B, H, W) labels holds more than one value."""
    values = labels[:, None].float()
    maximum, minimum = (
        sign * F.max_pool2d(sign * values, EDGE_WINDOW, 1, EDGE_WINDOW // 2) for sign in (1, -1)
    )
    return maximum != minimum


def _compute_lsgan_loss(scores: list[Tensor], label: float) -> Tensor:
    return torch.stack([(scale - label).square().mean() for scale in scores]).sum()


def _sum_domains(terms: list[Tensor]) -> Tensor:
    return terms[0] + terms[1]


class CycleGan:
    """Each step translates once, then updates the discriminators, then the translator."""

    def __init__(
        self,
        translator: Translator,
        config: TranslatorConfig,
        runtime: Runtime,
        perceptual_loss: PerceptualLoss | None = None,
    ) -> None:
        self.translator, self.config = runtime.move_to_device(translator).train(), config
        sizes = translator.config.width, translator.channel_count
        self.discriminators = nn.ModuleDict(
            {d: runtime.move_to_device(ImageDiscriminator(*sizes)) for d in DOMAINS}
        )
        self.perceptual_loss = perceptual_loss and runtime.move_to_device(perceptual_loss)
        self.translate_images = runtime.compile(self._translate_images)
        self.compute_discriminator_loss = runtime.compile(self._compute_discriminator_loss)
        self.compute_generator_losses = runtime.compile(self._compute_generator_losses)

    def get_checkpoint_state(self) -> CheckpointState:
        return {"translator": self.translator, "critics": self.discriminators}

    def build_phases(self, config: TrainConfig) -> list[OptimizationPhase]:
        discriminator_spec = build_adam_spec([self.discriminators], self.config.lr, ADAM_BETAS)
        translator_spec = build_adam_spec([self.translator], self.config.lr, ADAM_BETAS)
        return [
            OptimizationPhase(discriminator_spec, self.train_discriminators),
            OptimizationPhase(translator_spec, self.train_translator),
        ]

    def train_discriminators(
        self, batch: TranslatorBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        crops = {"source": batch.source.images, "target": batch.target.images}
        self.real = {domain: 2 * to_float_images(images) - 1 for domain, images in crops.items()}
        self.latents, self.translated = self.translate_images(self.real)
        fakes = {domain: images.detach() for domain, images in self.translated.items()}
        yield {"critics": self.compute_discriminator_loss(self.real, fakes)}
        for domain, fake in fakes.items():
            metrics.set_preview(f"{domain}_translated", (self.real[domain] + 1) / 2, (fake + 1) / 2)

    def train_translator(
        self, batch: TranslatorBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        with freeze_parameters(self.discriminators):
            yield self.compute_generator_losses(
                self.real, self.latents, self.translated, batch.source.labels
            )

    def _translate_images(self, real: TensorsByDomain) -> tuple[TensorsByDomain, TensorsByDomain]:
        """Return latents and translations, keyed by the input's domain."""
        latents = {d: self.translator.encode(real[d], d) for d in DOMAINS}
        return latents, {
            d: self.translator.decode(latents[d], real[d], get_other_domain(d)) for d in DOMAINS
        }

    def _compute_discriminator_loss(
        self, real: TensorsByDomain, translated: TensorsByDomain
    ) -> Tensor:
        terms = []
        for domain in DOMAINS:
            images = torch.cat([real[domain], translated[get_other_domain(domain)]])
            scores = self.discriminators[domain](images)
            real_scores, fake_scores = (
                [scale.chunk(2)[half] for scale in scores] for half in (0, 1)
            )
            terms.append(_compute_lsgan_loss(real_scores, 1) + _compute_lsgan_loss(fake_scores, 0))
        return _sum_domains(terms)

    def _compute_generator_losses(
        self,
        real: TensorsByDomain,
        latents: TensorsByDomain,
        translated: TensorsByDomain,
        labels: Tensor,
    ) -> dict[str, Tensor]:
        weights, translator = self.config.weights, self.translator
        adversarial = [
            _compute_lsgan_loss(self.discriminators[get_other_domain(d)](translated[d]), 1)
            for d in DOMAINS
        ]
        losses = {"adversarial": weights.adversarial * _sum_domains(adversarial)}
        if weights.cycle:
            cycle = [
                F.l1_loss(translator(translated[d], get_other_domain(d)), real[d]) for d in DOMAINS
            ]
            losses["cycle"] = weights.cycle * _sum_domains(cycle)
        if weights.edge:
            difference = find_label_edges(labels) * (translated["source"] - real["source"])
            losses["edge"] = weights.edge * difference.abs().mean()
        if weights.identity:
            identity = [
                F.l1_loss(translator.decode(latents[d], real[d], d), real[d]) for d in DOMAINS
            ]
            losses["identity"] = weights.identity * _sum_domains(identity)
        if self.perceptual_loss is not None:
            perceptual = [self.perceptual_loss(translated[d], real[d]) for d in DOMAINS]
            losses["perceptual"] = weights.perceptual * _sum_domains(perceptual)
        return losses
