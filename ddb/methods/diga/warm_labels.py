"""Warm labels and initial centroids: the inputs of self-training."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from ddb.core.batch import to_float_images, to_image_batch
from ddb.core.classes import IGNORE_INDEX
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.methods.diga.centroids import compute_class_means
from ddb.methods.diga.config import CentroidConfig
from ddb.methods.diga.crdomix import SecondView
from ddb.methods.diga.warm_up import WarmUpBatch
from ddb.methods.prototypes import ClassMeans, Prototypes, average_class_means
from ddb.models.cyclegan import Translator
from ddb.models.segmenter import Segmenter, compute_labels

CENTROIDS_NAME = "centroids.safetensors"


class ImageLabels(NamedTuple):
    labels: np.ndarray  # (H, W)
    means: ClassMeans  # of the image's smallest view, on the CPU


def predict_image_labels(
    network: Segmenter, image: np.ndarray, min_cells: int, valid_mask: np.ndarray | None = None
) -> ImageLabels:
    """Predict the warm labels and class means of a whole (H, W, C) image, within `valid_mask`."""
    views = network.forward_views(to_image_batch(image, network.device))
    output = min(views, key=lambda view: view.size[0]).remove_padding()
    labels, valid_labels = compute_labels(views, image.shape[:2])[0].cpu().numpy(), None
    if valid_mask is not None:
        labels[~valid_mask] = IGNORE_INDEX
        is_valid = torch.tensor(valid_mask, device=network.device)[None, None].byte()
        is_valid = F.interpolate(is_valid, output.logits.shape[-2:], mode="nearest-exact")[:, 0]
        valid_labels = output.logits.max(1).indices.byte().where(is_valid.bool(), IGNORE_INDEX)
    means, is_present = compute_class_means(output, valid_labels, min_cells)
    return ImageLabels(labels, ClassMeans(means.cpu(), is_present.cpu()))


@torch.no_grad()
def compute_source_centroids(
    network: Segmenter,
    batches: Iterable[WarmUpBatch],
    second_view: SecondView,
    translator: Translator | None,
    config: CentroidConfig,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Prototypes:
    """Average the correctly predicted cells of source crops, or of their second views."""

    def compute_means(batch: WarmUpBatch) -> ClassMeans:
        images, labels = to_float_images(batch.source.images), batch.source.labels
        if config.images == "crdomix":
            images = second_view(images, labels, batch.view_params, translator, network.bands)
        return compute_class_means(network(images), labels, config.min_cells)

    return average_class_means(map(compute_means, batches), process_group)
