"""The report's section on the selection of the final model."""

from collections.abc import Sequence

from ddb.config.registry import get_model_title
from ddb.core.classes import Classes
from ddb.core.model_names import flatten_model_name
from ddb.evaluation.model_selection import SelectionResult
from ddb.report.blocks import Bar, Grid, ReportSection
from ddb.report.class_collapse import CollapseFilter
from ddb.report.score_sections import format_model_label


def build_selection_section(
    selection: SelectionResult,
    classes: Classes,
    collapse_filter: CollapseFilter,
    targets: Sequence[str],
) -> ReportSection:
    best_infomax = max(*selection.information.values(), 1e-9)
    final_model = flatten_model_name(selection.model)
    rows, halved_rows = [], []
    for model, infomax in selection.information.items():
        fractions, name = selection.shares.get(model), flatten_model_name(model)
        halved = {
            classes.names[index]: fractions[index] if fractions else 0
            for index in selection.faded[model]
        }
        bar = Bar(
            f"{infomax:.3f}", max(infomax, 0) / best_infomax, "strong" * (name == final_model)
        )
        collapsed = collapse_filter.select_classes(name, halved, targets)
        rows.append([format_model_label(name, final_model), bar, ", ".join(collapsed)])
        if halved:
            halved_rows.append([get_model_title(name), ", ".join(halved)])
    grids = [Grid(["Model", "InfoMax, in nats", "Possibly collapsed classes"], rows, compact=False)]
    if halved_rows:
        summary = "All classes predicted under half as often as by source-only, rightly or not"
        grids.append(Grid(["Model", "Classes"], halved_rows, summary=summary, compact=False))
    return ReportSection(
        "The candidates",
        f"Computed on {selection.images} of the targets' train images, without labels. InfoMax "
        "is high when predictions are confident and use all classes, even if they are "
        "wrong. A class may have collapsed if a model predicts under half as much of it as "
        "source-only does, and as the sources' labels have. One whose IoU rose is not named.",
        grids,
    )
