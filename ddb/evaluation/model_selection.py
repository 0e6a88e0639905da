"""Unsupervised model selection by InfoMax, and the record of a selection."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.base_config import BaseConfig
from ddb.evaluation.accuracy_estimate import AccuracyEstimate
from ddb.models.segmenter import Segmenter, SegmenterOutput

COLLAPSE_RATIO = 0.5  # of a class's predicted fraction under the baseline


def flatten_probabilities(output: SegmenterOutput, valid_mask: np.ndarray | None) -> Tensor:
    """(K, P) probabilities of one image's cells that have a valid pixel in (H, W) `valid_mask`.

    An image without valid pixels keeps all its cells, so that its statistics are finite.
    """
    probabilities = output.logits[0].float().softmax(0)
    if valid_mask is None or not valid_mask.any():
        return probabilities.flatten(1)
    is_valid = torch.tensor(valid_mask, dtype=torch.float32)[None]
    return probabilities[:, F.adaptive_max_pool2d(is_valid, probabilities.shape[1:])[0].bool()]


@torch.no_grad()
def predict_native_probabilities(
    network: Segmenter, image: Tensor, valid_mask: np.ndarray | None = None
) -> Tensor:
    """(K, P) probabilities at the network's output stride, for a (1, C, H, W) image."""
    return flatten_probabilities(network.forward_padded(image).remove_padding(), valid_mask)


class PredictionStatistics(NamedTuple):
    """The statistics of one image, or their mean over several."""

    mean_probabilities: Tensor  # (K,)
    class_fractions: Tensor  # (K,): the fraction of pixels predicted as each class
    mean_entropy: Tensor  # (): averaged over pixels

    @property
    def infomax(self) -> float:
        """In nats: high when predictions are confident and use all classes."""
        marginal_entropy = torch.special.entr(self.mean_probabilities).sum()
        return float((marginal_entropy - self.mean_entropy).nan_to_num())


def compute_prediction_statistics(probabilities: Tensor) -> PredictionStatistics:
    """`probabilities` is (K, P)."""
    pixel_counts = torch.bincount(probabilities.max(0).indices, minlength=len(probabilities))
    return PredictionStatistics(
        probabilities.mean(1).cpu(),
        (pixel_counts / probabilities.shape[1]).cpu(),
        torch.special.entr(probabilities).sum(0).mean().cpu(),
    )


def average_prediction_statistics(
    statistics: Sequence[PredictionStatistics],
) -> PredictionStatistics:
    return PredictionStatistics(
        *(torch.stack(values).mean(0) for values in zip(*statistics, strict=True))
    )


class SelectionResult(BaseConfig):
    """The model selected as outputs/final, and what was measured on each candidate."""

    model: str
    images: int = 0
    information: dict[str, float] = {}
    faded: dict[str, list[int]] = {}  # collapsed classes, relative to the first candidate
    shares: dict[str, list[float]] = {}  # each class's fraction of the predicted pixels
    estimates: dict[str, AccuracyEstimate] = {}
    criterion: Literal["estimate", "infomax"] = "infomax"  # if `information` is not empty


def select_by_infomax(
    statistics: Mapping[str, PredictionStatistics], image_count: int
) -> SelectionResult:
    """Select the model with the highest InfoMax. A tie goes to the earlier one."""
    baseline = next(iter(statistics.values()))
    infomax = {model: values.infomax for model, values in statistics.items()}
    return SelectionResult(
        model=max(infomax, key=infomax.__getitem__),
        images=image_count,
        information=infomax,
        faded={
            model: find_collapsed_classes(baseline, values) for model, values in statistics.items()
        },
        shares={model: values.class_fractions.tolist() for model, values in statistics.items()},
    )


def select_by_estimate(measured: SelectionResult) -> SelectionResult:
    """Select the model with the highest estimated mIoU. A tie goes to the earlier one."""
    best = max(measured.estimates, key=lambda model: measured.estimates[model].miou.value)
    return measured.model_copy(update={"model": best, "criterion": "estimate"})


def is_collapsed(fraction: Any, baseline_fraction: Any) -> Any:
    """Compare a class's pixel fraction with its baseline, elementwise for arrays and tensors."""
    return fraction < COLLAPSE_RATIO * baseline_fraction


def find_collapsed_classes(
    baseline: PredictionStatistics, candidate: PredictionStatistics
) -> list[int]:
    collapsed = is_collapsed(candidate.class_fractions, baseline.class_fractions)
    return collapsed.nonzero().flatten().tolist()
