"""What DDB's stages train on: pixels or, with `features.enabled`, cached encodings."""

import torch

from ddb.core.batch import LabeledBatch, UnlabeledBatch
from ddb.core.model_names import SOURCE_FEATURES, TARGET_FEATURES
from ddb.data.catalog import DatasetRole
from ddb.data.feature_store import LabeledFeatureSampler, UnlabeledFeatureSampler
from ddb.data.samplers import CropSampler
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss, LossConfig, compute_class_weights
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.models.segmenter import Segmenter
from ddb.training.context import TrainingContext, build_labeled_sampler, build_target_sampler


class TrainingInputs:
    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.uses_features = context.config.read("features.enabled", bool)
        self.patches = context.config.read("features.patches", int)

    def select_trained_part(self, network: Segmenter) -> Segmenter:
        """The part of `network` that takes these inputs. Training it updates `network`."""
        return DecoderOnlySegmenter(network) if self.uses_features else network

    def build_source_sampler(self) -> CropSampler[LabeledBatch]:
        if not self.uses_features:
            return build_labeled_sampler(self.context)
        directory = self.context.paths.outputs / SOURCE_FEATURES
        return LabeledFeatureSampler(directory, self.patches)

    def build_target_sampler(self) -> CropSampler[UnlabeledBatch]:
        if not self.uses_features:
            return build_target_sampler(self.context)
        directory = self.context.paths.outputs / TARGET_FEATURES
        return UnlabeledFeatureSampler(directory, self.patches)

    def list_directories(self, *names: str) -> list[str]:
        """Those of the feature directories `names` that training reads."""
        return list(names) if self.uses_features else []


def build_label_loss(context: TrainingContext, role: DatasetRole = "sources") -> LabelLoss:
    """The loss of the section `loss`, for the labels of `role`."""
    config = context.config.read("loss", LossConfig)
    if config == LossConfig():
        return PLAIN_LOSS
    frequencies = torch.tensor(build_labeled_sampler(context, role).compute_class_frequencies())
    weights = compute_class_weights(frequencies, config.class_weight_power)
    return LabelLoss(
        weights.to(context.runtime.device),
        config.iou_weight,
        context.process_group,
        config.dice_weight,
    )
