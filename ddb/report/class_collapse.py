"""Class-collapse detection for the report. It is for display, and never selects a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ddb.core.model_names import SOURCE_ONLY
from ddb.evaluation.metrics import NO_GROUND_TRUTH, Scores, mean_or_none
from ddb.evaluation.model_selection import is_collapsed
from ddb.report.summary import ScoresByModel


@dataclass(frozen=True)
class CollapseFilter:
    """A class whose predicted fraction halves has not collapsed if source-only over-predicted it.

    Without labels, the evidence for that is the class's fraction in the sources' labels. With
    labels, it is also an IoU that rose, or a ground truth without the class.
    """

    source_fractions: Mapping[str, float]  # by class name
    results: ScoresByModel

    def select_classes(
        self, model: str, fractions: Mapping[str, float], targets: Sequence[str]
    ) -> list[str]:
        """`fractions` are `model`'s on `targets`, of the classes that fell to under half."""
        return [
            name
            for name, fraction in fractions.items()
            if is_collapsed(fraction, self.source_fractions[name])
            and not self._is_refuted_by_labels(model, name, targets)
        ]

    def _is_refuted_by_labels(self, model: str, name: str, targets: Sequence[str]) -> bool:
        def get_scores(model_name: str) -> list[Scores]:
            return [
                scores for target, scores in self.results[model_name].items() if target in targets
            ]

        model_iou, baseline_iou = (
            mean_or_none(scores.iou[name] for scores in get_scores(compared_model))
            for compared_model in (model, SOURCE_ONLY)
        )
        if model_iou is not None and baseline_iou is not None:
            return model_iou > baseline_iou
        reasons = [scores.not_scored[name] for scores in get_scores(model)]
        return reasons.count(NO_GROUND_TRUTH) == len(targets)
