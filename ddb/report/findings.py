"""The findings at the top of the report, which the stage also prints."""

from collections.abc import Sequence

from ddb.config.registry import get_model_title
from ddb.core.errors import format_truncated_list
from ddb.core.model_names import FINAL, ORACLE, SOURCE_ONLY, flatten_model_name
from ddb.evaluation.metrics import compute_mean_miou
from ddb.evaluation.model_selection import SelectionResult
from ddb.report.summary import ScoresByModel, compute_displayed_gain

MIN_REPORTED_IOU_DROP = 1  # points of IoU


def describe_score(results: ScoresByModel, final_model: str) -> str:
    miou, baseline = (compute_mean_miou(results[model]) for model in (FINAL, SOURCE_ONLY))
    if not results[FINAL]:
        return "No target has labeled val images, so there is no mIoU."
    if (gain := compute_displayed_gain(miou, baseline)) is None:
        return "The val masks have no pixel of a class that the sources have, so there is no mIoU."
    if final_model == SOURCE_ONLY:
        return f"Source-only scores {baseline:.1f} mIoU, and is the final model."
    relation = f"{abs(gain):.1f} {'above' if gain > 0 else 'below'}" if gain else "the same as"
    return f"The final model scores {miou:.1f} mIoU, {relation} source-only ({baseline:.1f})."


def describe_selection(selection: SelectionResult, is_generalization: bool) -> str:
    """With `is_generalization`, neither training nor selection may read the target's images."""
    title = get_model_title(flatten_model_name(selection.model))
    prefix = f"outputs/{FINAL} is a copy of “{title}”"
    if selection.criterion == "estimate":
        return f"{prefix}, which has the highest estimate of {len(selection.estimates)} models."
    if selection.information:
        reason = f"{prefix}, which has the highest InfoMax of {len(selection.information)} models"
        if selection.model == SOURCE_ONLY:
            return f"{reason}. By this label-free measure, adaptation seems not to have helped."
        best, baseline = selection.information[selection.model], selection.information[SOURCE_ONLY]
        return f"{reason}: {best:.3f}, against source-only's {baseline:.3f}."
    if selection.model == SOURCE_ONLY:
        return f"{prefix}: there are no rounds, and DiGA is off."
    if is_generalization:
        return (
            f"{prefix}: with diga.mode: generalisation, no target image is used to compare models."
        )
    return (
        f"{prefix}, because final.choose: last takes the last model without comparing it. "
        "final.choose: estimate compares it with the earlier ones and source-only."
    )


def describe_better_model(results: ScoresByModel, models: Sequence[str]) -> list[str]:
    """Name the best of `models`, directories below outputs/, if it outscores the final model."""
    miou = {model: compute_mean_miou(results[flatten_model_name(model)]) for model in models}
    best = max((model for model in models if model != ORACLE), key=lambda model: miou[model] or 0)
    if (compute_displayed_gain(miou[best], compute_mean_miou(results[FINAL])) or 0) <= 0:
        return []
    return [
        f"“{get_model_title(flatten_model_name(best))}” (outputs/{best}) scores higher, "
        f"{miou[best]:.1f}. "
        "Target labels never choose the final model, so that its score stays unbiased."
    ]


def describe_regressions(results: ScoresByModel, target: str) -> list[str]:
    baseline_iou, final_iou = (results[model][target].iou for model in (SOURCE_ONLY, FINAL))
    gains = sorted(
        (compute_displayed_gain(final_iou[name], baseline_iou[name]) or 0, name)
        for name in final_iou
    )
    regressions = [
        f"{name} ({gain:+.1f})" for gain, name in gains if gain <= -MIN_REPORTED_IOU_DROP
    ]
    sentence = f"Worse than source-only on {target}: {format_truncated_list(regressions)}."
    return [sentence] if regressions else []


def describe_collapse(target: str, class_names: Sequence[str]) -> list[str]:
    sentence = (
        f"Possibly collapsed on {target}: {format_truncated_list(class_names)}. The final model "
        "predicts under half as much of each as source-only does, and as the sources' labels have."
    )
    return [sentence] if class_names else []
