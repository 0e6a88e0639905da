"""The scores of all models as flat metrics and as tables."""

import csv
from collections.abc import Mapping
from pathlib import Path

from ddb.core.text import escape_spreadsheet_formula
from ddb.evaluation.metrics import (
    ReportConfig,
    Scores,
    compute_mean_miou,
    mean_or_none,
)

ScoresByModel = Mapping[str, Mapping[str, Scores]]  # model -> target -> scores
TableData = tuple[list[str], list[list[object]]]


def compute_summary_metrics(results: ScoresByModel, config: ReportConfig) -> dict[str, float]:
    """Unrounded mIoU by model: the mean over targets and, with several, each target's own."""
    metrics: dict[str, float | None] = {}
    exclusions = {f"_{name}": classes for name, classes in config.means_without.items()}
    for suffix, excluded in {"": [], **exclusions}.items():
        for model, by_target in results.items():
            mious = {
                target: scores.compute_miou_without(excluded)
                for target, scores in by_target.items()
            }
            metrics[f"{model}{suffix}"] = mean_or_none(mious.values())
            if len(mious) > 1:
                metrics |= {f"{model}{suffix}_on_{name}": value for name, value in mious.items()}
    return {key: value for key, value in metrics.items() if value is not None}


def compute_displayed_gain(after: float | None, before: float | None) -> float | None:
    """The difference of the two scores as printed, to one decimal, so that a table adds up."""
    if after is None or before is None:
        return None
    return round(round(after, 1) - round(before, 1), 1)


def build_model_table(results: ScoresByModel) -> TableData:
    baseline = results["source_only"]
    targets = list(baseline) if len(baseline) > 1 else []
    rows: list[list[object]] = []
    for model, by_target in results.items():
        miou = compute_mean_miou(by_target)
        gain = "" if model == "source_only" else _format_gain(miou, compute_mean_miou(baseline))
        rows.append([model, *(by_target[target].miou for target in targets), miou, gain])
    return ["model", *targets, "mean" if targets else next(iter(baseline)), "gain"], rows


def build_class_iou_table(results: ScoresByModel, target: str) -> TableData:
    baseline, final = results["source_only"][target], results["final"][target]
    rows: list[list[object]] = [
        [
            name,
            baseline.iou[name],
            iou,
            final.not_scored.get(name) or _format_gain(iou, baseline.iou[name]),
            dice,
        ]
        for (name, iou), dice in zip(final.iou.items(), final.dice.values(), strict=True)
    ]
    return ["class", "source_only", "final", "gain", "final Dice"], rows


def _format_gain(after: float | None, before: float | None) -> str | None:
    gain = compute_displayed_gain(after, before)
    return None if gain is None else f"{gain:+.1f}"


def write_class_iou_csv(results: ScoresByModel, path: Path) -> None:
    """A row per class and a column per model, so that DVC's plot has one bar for each class."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["class", *results])
        for target, scores in results["final"].items():
            for name in scores.scored_classes:
                values = (by_target[target].iou[name] for by_target in results.values())
                label = name if len(results["final"]) == 1 else f"{name} ({target})"
                writer.writerow(
                    [escape_spreadsheet_formula(label), *(v and round(v, 2) for v in values)]
                )
