"""Assemble the report from its sections."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddb.core.classes import Classes
from ddb.core.model_names import FINAL, flatten_model_name
from ddb.data.prepared_dataset import LabeledSplit, PreparedDataset
from ddb.evaluation.model_selection import SelectionResult
from ddb.evaluation.records import StageRecord
from ddb.models.segmenter import Segmenter
from ddb.report.blocks import ReportHeader, ReportSection
from ddb.report.class_collapse import CollapseFilter
from ddb.report.estimate_sections import build_estimate_sections
from ddb.report.findings import describe_collapse, describe_regressions
from ddb.report.image_sections import (
    build_class_distribution_section,
    build_feature_embedding_section,
    build_gallery_section,
    build_teacher_disagreement_section,
    list_collapse_candidates,
)
from ddb.report.inspection import TargetPredictions, analyze_target
from ddb.report.page import write_page
from ddb.report.score_sections import (
    build_class_iou_section,
    build_confusion_section,
    build_miou_section,
)
from ddb.report.selection_sections import build_selection_section
from ddb.report.summary import ScoresByModel
from ddb.report.training_sections import build_consensus_section, build_preview_section


@dataclass(frozen=True)
class ReportBuilder:
    """Models are keyed by their flat names, such as r1_student."""

    classes: Classes
    sources: Sequence[PreparedDataset]
    targets: Sequence[PreparedDataset]
    results: ScoresByModel
    summary_metrics: Mapping[str, float]  # unrounded
    means_without: Mapping[str, Sequence[str]]
    records: Mapping[str, StageRecord]
    networks: Mapping[str, Segmenter]  # source-only, the final model and its teachers
    selection: SelectionResult
    teachers: tuple[str, str] | None

    def write_html(
        self, path: Path, header: ReportHeader, overall_findings: Sequence[str]
    ) -> list[str]:
        """Return the findings in the page's header: `overall_findings`, then each target's."""
        findings = list(overall_findings)
        classes = self.classes
        targets = self.targets
        final_model = flatten_model_name(self.selection.model)
        pixel_counts = LabeledSplit(self.sources, classes).pixel_counts.sum(0)
        source_fractions = pixel_counts / pixel_counts.sum()
        collapse_filter = CollapseFilter(
            dict(zip(classes.names, source_fractions, strict=True)), self.results
        )
        chapters: dict[str, list[ReportSection]] = {}
        if self.selection.estimates:
            chapters["Estimate without labels"] = build_estimate_sections(self.selection, classes)
        if self.summary_metrics:
            chapters["Scores"] = [
                build_miou_section(
                    self.results, final_model, self.summary_metrics, self.means_without
                )
            ]
        if self.selection.information:
            target_names = [target.name for target in targets]
            chapters["Model selection"] = [
                build_selection_section(self.selection, classes, collapse_filter, target_names)
            ]
        for target in targets:
            predictions = TargetPredictions(self.networks, classes, target)
            analysis = analyze_target(predictions, final_model, self.teachers)
            is_scored = target.name in self.results[FINAL]
            sections = [
                build_class_iou_section(self.results, target.name, predictions.classes)
                if is_scored
                else None,
                build_gallery_section(predictions, analysis, final_model),
                build_confusion_section(self.results, target.name) if is_scored else None,
                build_teacher_disagreement_section(predictions, analysis, self.teachers)
                if self.teachers
                else None,
                build_class_distribution_section(
                    predictions, analysis, final_model, source_fractions
                ),
                build_feature_embedding_section(predictions, analysis, final_model),
            ]
            chapters[f"Target {target.name}"] = list(filter(None, sections))
            if is_scored:
                findings += describe_regressions(self.results, target.name)
            class_names = predictions.classes.names
            fractions = dict(zip(class_names, analysis.class_fractions[final_model], strict=True))
            candidates = list_collapse_candidates(predictions, analysis, final_model)
            halved = {name: fractions[name] for name in candidates}
            collapsed = collapse_filter.select_classes(final_model, halved, [target.name])
            findings += describe_collapse(target.name, collapsed)
        self_training = self.records.get("diga_self_training")
        sections = [
            build_consensus_section(self_training, classes) if self_training else None,
            build_preview_section(self.records),
        ]
        if any(sections):
            chapters["Training"] = list(filter(None, sections))
        write_page(header, findings, chapters, path)
        return findings
