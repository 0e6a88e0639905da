"""The report's sections that are computed from the scores alone, and so need target labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from ddb.config.registry import get_model_title
from ddb.core.classes import Classes
from ddb.core.console import format_cell
from ddb.core.model_names import FINAL, SOURCE_ONLY
from ddb.evaluation.metrics import Scores, compute_mean_miou
from ddb.report.blocks import Bar, Grid, Matrix, ReportSection, Swatch
from ddb.report.summary import ScoresByModel, compute_displayed_gain


def format_model_label(model: str, final_model: str) -> str:
    return get_model_title(model) + " (final)" * (model == final_model)


def build_swatches(classes: Classes) -> list[Swatch]:
    return [Swatch(*pair) for pair in zip(classes.names, classes.colors, strict=True)]


def _build_score_bar(value: float | None, is_highlighted: bool = False) -> Bar | None:
    return (
        None if value is None else Bar(format_cell(value), value / 100, "strong" * is_highlighted)
    )


def _build_gain_bars(after: list[float | None], before: list[float | None]) -> list[Bar | None]:
    gains = [compute_displayed_gain(*pair) for pair in zip(after, before, strict=True)]
    largest = max([abs(gain) for gain in gains if gain is not None] + [5])
    return [
        None if gain is None else Bar(f"{gain:+.1f}", gain / largest, "change") for gain in gains
    ]


def build_miou_section(
    results: ScoresByModel,
    final_model: str,
    summary_metrics: Mapping[str, float],
    means_without: Mapping[str, Sequence[str]],
) -> ReportSection:
    models = [name for name in results if name not in (FINAL, "diga")]
    labels = [format_model_label(model, final_model) for model in models]
    mious = [compute_mean_miou(results[model]) for model in models]
    gain_bars = ["", *_build_gain_bars(mious[1:], mious[:1] * len(mious[1:]))]
    bars = [
        _build_score_bar(value, model == final_model)
        for model, value in zip(models, mious, strict=True)
    ]
    header = ["Model", "mIoU", "Against source-only"]
    grids = [Grid(header, list(zip(labels, bars, gain_bars, strict=True)))]

    targets = [
        f"{target} ({len(scores.scored_classes)} of {len(scores.iou)} classes)"
        for target, scores in results[FINAL].items()
        if scores.scored_classes
    ]
    note = f"On the labeled val images of {' and '.join(targets)}"
    if len(results[FINAL]) > 1:
        note += ", averaged over the targets"
        rows = [
            [label, *(scores.miou for scores in results[model].values())]
            for label, model in zip(labels, models, strict=True)
        ]
        grids.append(Grid(["Model", *results[FINAL]], rows, compact=False))
    note += ". All models are averaged over the same classes, each with its last weights."
    conditions = {"single_scale": "Predictions combine several scales; at one scale"}
    conditions |= {key: f"Without {', '.join(names)}" for key, names in means_without.items()}
    for suffix, condition in conditions.items():
        if f"{FINAL}_{suffix}" in summary_metrics:
            baseline, final = (summary_metrics[f"{name}_{suffix}"] for name in (SOURCE_ONLY, FINAL))
            note += (
                f" {condition}, source-only scores {baseline:.1f} and the final model {final:.1f}."
            )
    return ReportSection("mIoU by stage", note, grids)


def build_class_iou_section(results: ScoresByModel, target: str, classes: Classes) -> ReportSection:
    baseline, final = results[SOURCE_ONLY][target], results[FINAL][target]
    scored = [swatch for swatch in build_swatches(classes) if swatch.name not in final.not_scored]
    baseline_ious, final_ious = (
        [scores.iou[swatch.name] for swatch in scored] for scores in (baseline, final)
    )
    gain_bars = _build_gain_bars(final_ious, baseline_ious)
    rows: list[list[object]] = [
        [swatch, _build_score_bar(before), _build_score_bar(after, is_highlighted=True), gain]
        for swatch, before, after, gain in zip(
            scored, baseline_ious, final_ious, gain_bars, strict=True
        )
    ]
    for row, swatch in zip(rows, scored, strict=True):
        row.append(final.dice[swatch.name])
    models = [name for name in results if name not in (FINAL, "diga")]
    all_model_rows = [
        [swatch, *(results[model][target].iou[swatch.name] for model in models)]
        for swatch in scored
    ]
    note = f"Over {final.images} image{'s' * (final.images != 1)}, in percent."
    for reason in dict.fromkeys(final.not_scored.values()):
        names = [name for name, class_reason in final.not_scored.items() if class_reason == reason]
        note += f" Not scored ({reason}): {', '.join(names)}."
    return ReportSection(
        "IoU by class",
        note,
        [
            Grid(["Class", "Source-only", "Final", "Change", "Final Dice"], rows),
            Grid(
                ["Class", *map(get_model_title, models)],
                all_model_rows,
                summary="Every model",
                compact=False,
            ),
        ],
    )


def build_confusion_section(results: ScoresByModel, target: str) -> ReportSection:
    def build_matrix(name: str, scores: Scores) -> Matrix:
        counts = np.array(scores.confusion)
        percent = 100 * counts / counts.sum(1, keepdims=True).clip(1)
        return Matrix(name, list(scores.iou), percent.tolist())

    return ReportSection(
        "Confusion",
        "Each row is a true class, and shows what percent of its pixels were predicted as what.",
        [
            build_matrix("Source-only", results[SOURCE_ONLY][target]),
            build_matrix("Final", results[FINAL][target]),
        ],
    )
