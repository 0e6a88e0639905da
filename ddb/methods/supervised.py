"""Supervised training: the source-only baseline and the oracle."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ddb.core.batch import LabeledBatch, SampleContext
from ddb.engine.data_loader import Sampler
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import LossIterator
from ddb.methods.base import SegmenterMethod
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss
from ddb.models.segmenter import Segmenter
from ddb.models.training_output import sample_box_position


class SupervisedBatch(NamedTuple):
    images: Tensor  # (B, H, W, C)
    labels: Tensor  # (B, H, W)
    box_position: Tensor  # (B, 2)


@dataclass(frozen=True)
class SupervisedSampler:
    source: Sampler  # of a LabeledBatch

    def __call__(self, context: SampleContext) -> SupervisedBatch:
        images, labels = self.source(context)
        return SupervisedBatch(images, labels, sample_box_position(context, "source"))


def compute_supervised_loss(
    network: Segmenter,
    inputs: Tensor,
    labels: Tensor,
    label_loss: LabelLoss = PLAIN_LOSS,
    box_position: Tensor | None = None,
) -> Tensor:
    """Forward pass and loss on (B, C, H, W) inputs, as one function to compile."""
    return label_loss(network.forward_heads(inputs, box_position), labels)


class Supervised(SegmenterMethod):
    def __init__(
        self, network: Segmenter, runtime: Runtime, label_loss: LabelLoss = PLAIN_LOSS
    ) -> None:
        super().__init__(network, runtime)
        self.label_loss = label_loss
        self.compute_supervised_loss = runtime.compile(compute_supervised_loss)

    def compute_losses(
        self, batch: SupervisedBatch | LabeledBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        inputs = self.space.load_inputs(batch.images)
        metrics.set_preview("batch", self.space.restore_images(inputs), batch.labels)
        position = batch.box_position if isinstance(batch, SupervisedBatch) else None
        loss = self.compute_supervised_loss(
            self.network, inputs, batch.labels, self.label_loss, position
        )
        yield {"source": loss}
