"""The label-free accuracy estimate, as findings, metrics, tables and a section of the page."""

from ddb.core.classes import Classes
from ddb.core.model_names import SOURCE_ONLY, flatten_model_name
from ddb.evaluation.accuracy_estimate import MIN_CREDIBLE_GAIN, Interval
from ddb.evaluation.model_selection import SelectionResult
from ddb.report.blocks import Bar, Grid, ReportSection
from ddb.report.score_sections import build_swatches, format_model_label
from ddb.report.summary import TableData, compute_displayed_gain


def describe_estimate(selection: SelectionResult) -> list[str]:
    if not selection.estimates:
        return []
    final = selection.estimates[selection.model].miou
    baseline = selection.estimates[SOURCE_ONLY].miou
    sentence = (
        f"Estimated without target labels, the final model scores {final.value:.1f} mIoU, "
        f"probably {final.format_range()}."
    )
    if len(selection.estimates) == 1:
        return [sentence]
    if selection.model == SOURCE_ONLY:
        best = max(e.miou.value for name, e in selection.estimates.items() if name != SOURCE_ONLY)
        comparison = f"The best adapted model's estimate is {best:.1f}."
    else:
        best, comparison = final.value, f"Source-only's estimate is {baseline.value:.1f}."
    if (compute_displayed_gain(best, baseline.value) or 0) < MIN_CREDIBLE_GAIN:
        comparison += " Adaptation is unlikely to have helped."
    return [f"{sentence} {comparison}"]


def describe_missing_estimate(selection: SelectionResult, is_generalization: bool) -> list[str]:
    sentence = (
        "There is no label-free estimate of mIoU, since no source image is held out. It needs "
        "final.holdout_share above 0, such as 0.1, and a source with at least 6 images and, of "
        "volumes or videos, 5 patients or clips."
    )
    return [] if selection.estimates or is_generalization else [sentence]


def compute_estimate_metrics(selection: SelectionResult) -> dict[str, float]:
    if not selection.estimates:
        return {}
    final = selection.estimates[selection.model].miou
    return {
        "estimated_final": final.value,
        "estimated_final_low": final.low,
        "estimated_final_high": final.high,
        "estimated_source_only": selection.estimates[SOURCE_ONLY].miou.value,
    }


def build_estimate_table(selection: SelectionResult) -> TableData:
    baseline, final = selection.estimates[SOURCE_ONLY], selection.estimates[selection.model]
    rows = [(name, baseline.iou[name], interval) for name, interval in final.iou.items()]
    return ["class", "source_only", "final", "probably"], [
        [name, before.value, after.value, after.format_range()]
        for name, before, after in [*rows, ("mIoU", baseline.miou, final.miou)]
    ]


def _build_bar(interval: Interval, is_highlighted: bool) -> Bar:
    return Bar(f"{interval.value:.1f}", interval.value / 100, "strong" * is_highlighted)


def build_estimate_sections(selection: SelectionResult, classes: Classes) -> list[ReportSection]:
    baseline, final = selection.estimates[SOURCE_ONLY], selection.estimates[selection.model]
    final_model = flatten_model_name(selection.model)
    model_rows = [
        [
            format_model_label(flatten_model_name(model), final_model),
            _build_bar(estimate.miou, model == selection.model),
            estimate.miou.format_range(),
        ]
        for model, estimate in selection.estimates.items()
    ]
    class_rows = [
        [
            swatch,
            _build_bar(baseline.iou[swatch.name], is_highlighted=False),
            _build_bar(final.iou[swatch.name], is_highlighted=True),
            final.iou[swatch.name].format_range(),
        ]
        for swatch in build_swatches(classes)
        if swatch.name in final.iou
    ]
    return [
        ReportSection(
            "Estimated mIoU",
            "From each model's confidence on crops of the targets' train images, calibrated on "
            "held-out source images. No target label is used. Errors that a model makes "
            "confidently go unseen, so a very large shift can fall below the range, and a gain "
            "over source-only is usually smaller than estimated.",
            [Grid(["Model", "Estimate", "Probably"], model_rows)],
        ),
        ReportSection(
            "Estimated IoU by class",
            "In percent. A class that is absent from the crops is estimated near 0.",
            [Grid(["Class", "Source-only", "Final", "Probably"], class_rows)],
        ),
    ]
