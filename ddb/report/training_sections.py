"""The report's sections on the stages' training batches and pseudo-labels."""

from collections.abc import Mapping

from ddb.config.registry import get_model_title
from ddb.core.classes import Classes
from ddb.evaluation.metrics import mean_or_none
from ddb.evaluation.records import StageRecord
from ddb.report.blocks import Bar, CaptionedImage, Grid, ReportSection
from ddb.report.score_sections import build_swatches

CAPTIONS = {
    "source_translated": "source crops, and below them their translations",
    "target_translated": "target crops, and below them their translations",
    "second_view": "second views of source crops, and their labels",
    "mixed": "source classes on target crops, and their labels; black is ignored",
    "bridged": "bridged crops, and their labels",
    "unbridged": "source crops, as they were trained on, and their labels",
    "taught": "source and target crops mixed, and their labels; black is ignored",
    "distilled": "augmented target crops, and their pseudo-labels",
}


def build_preview_section(records: Mapping[str, StageRecord]) -> ReportSection | None:
    """`records` are by flat name."""
    images = [
        CaptionedImage(
            f"{'Translator' if name == 'translator' else get_model_title(name)}: {CAPTIONS[kind]}",
            uri,
        )
        for name, record in records.items()
        for kind, uri in record.samples.items()
        if kind in CAPTIONS
    ]
    note = "From each stage's last step."
    return ReportSection("Bridged and translated samples", note, images) if images else None


def build_consensus_section(record: StageRecord, classes: Classes) -> ReportSection:
    by_step = record.by_class["consensus_coverage"]
    middle_step = max(by_step) // 2
    halves = [
        [values for step, values in by_step.items() if (step > middle_step) == is_second_half]
        for is_second_half in (False, True)
    ]

    def build_cell(half: list[list[float | None]], index: int) -> Bar | str | None:
        coverage = mean_or_none(values[index] for values in half)
        if coverage is None:
            return "never labeled" if half else None
        return Bar(f"{100 * coverage:.0f}", coverage)

    rows = [
        [swatch, *(build_cell(half, index) for half in halves)]
        for index, swatch in enumerate(build_swatches(classes))
    ]
    return ReportSection(
        "Consensus coverage",
        "DiGA trains on a target pixel only if its nearest centroid agrees with its warm label. "
        "This is the percent of each class's warm labels that passed, during self-training.",
        [Grid(["Class", "First half", "Second half"], rows)],
    )
