"""The metrics and tags of a variant's summary run."""

from collections.abc import Mapping, Sequence

from ddb.core.model_names import (
    FINAL,
    SOURCE_ONLY,
    TEACHER_PATHS,
    flatten_model_name,
    parse_round_number,
)
from ddb.evaluation.metrics import compute_mean_miou
from ddb.evaluation.model_selection import SelectionResult
from ddb.report.summary import ScoresByModel
from ddb.tracking.run import RunLogger
from ddb.tracking.training_logging import log_scores


def log_summary(
    run: RunLogger,
    results: ScoresByModel,
    summary_metrics: Mapping[str, float],
    rounds: Sequence[str],
    selection: SelectionResult,
) -> None:
    """The step is the round. Source-only is round 0, and DiGA alone counts as round 1.

    MLflow lists and compares the value at a metric's highest step. So if the final model is not
    the last round's, its scores follow at one more step. `round_miou` has the rounds alone.
    """
    final_model = flatten_model_name(selection.model)
    miou = {model: compute_mean_miou(by_target) for model, by_target in results.items()}
    model_by_step = {0: SOURCE_ONLY} | {
        parse_round_number(name): f"{name}_student" for name in rounds
    }
    if "diga" in results and not rounds:
        model_by_step[1] = "diga"
    for step, model in model_by_step.items():
        log_scores(run, results[model], step)
        run.log_metrics({"round_miou": miou[model]}, step)
    if results[FINAL] != results[model_by_step[last_step := max(model_by_step)]]:
        log_scores(run, results[FINAL], last_step + 1)
    for name in rounds:
        teacher_metrics = {f"teacher_miou/{path}": miou[f"{name}_{path}"] for path in TEACHER_PATHS}
        run.log_metrics(teacher_metrics, parse_round_number(name))

    final_miou, baseline_miou = miou[FINAL], miou[SOURCE_ONLY]
    run.log_metrics(
        {
            "gain": None
            if final_miou is None or baseline_miou is None
            else final_miou - baseline_miou
        }
        | {f"summary/{key}": value for key, value in summary_metrics.items()}
        | {
            f"infomax/{flatten_model_name(model)}": value
            for model, value in selection.information.items()
        }
        | {
            f"estimated_miou/{flatten_model_name(model)}": estimate.miou.value
            for model, estimate in selection.estimates.items()
        }
    )
    # Variants with other sources can have other classes; Compare then shows that as a difference.
    scored_classes = "; ".join(
        f"{target}: {len(scores.scored_classes)} of {len(scores.iou)}"
        for target, scores in results[FINAL].items()
    )
    run.set_tags({"final_model": final_model, "scored_classes": scored_classes or "none"})
