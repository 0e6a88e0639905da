"""The report's sections that are computed from a target's images, with or without labels."""

from collections.abc import Sequence

import numpy as np

from ddb.core.classes import IGNORE_INDEX
from ddb.core.model_names import SOURCE_ONLY
from ddb.core.visualization import encode_data_uri, make_thumbnail
from ddb.evaluation.model_selection import is_collapsed
from ddb.report.blocks import Bar, Block, Gallery, Grid, Legend, ReportSection, Scatter, Swatch
from ddb.report.embedding import compute_tsne
from ddb.report.inspection import (
    SamplePredictions,
    TargetAnalysis,
    TargetPredictions,
    compute_teacher_outcomes,
)
from ddb.report.score_sections import build_swatches, format_model_label

WORST_IMAGE_COUNT, DISAGREEMENT_IMAGE_COUNT, CLASS_PAIR_COUNT = 4, 3, 6
TEACHER_OUTCOME_SWATCHES = [
    Swatch("region teacher right", "#2a6fbb"),
    Swatch("class teacher right", "#e8871e"),
    Swatch("neither right", "#222222"),
]
HIGHLIGHT_COLOR, BACKGROUND_COLOR = (214, 39, 40), (240, 240, 240)


def _encode_gallery_row(
    predictions: TargetPredictions,
    sample: SamplePredictions,
    models: Sequence[str],
    *extra_images: np.ndarray,
) -> list[str]:
    masks = [sample.predicted_masks[model] for model in models]
    masks += [] if sample.ground_truth is None else [sample.ground_truth]
    images = [*(predictions.classes.build_palette()[mask] for mask in masks), *extra_images]
    return [
        encode_data_uri(make_thumbnail(sample.image)),
        *(encode_data_uri(make_thumbnail(image), "png") for image in images),
    ]


def _highlight_pixels(mask: np.ndarray) -> np.ndarray:
    return np.array([BACKGROUND_COLOR, HIGHLIGHT_COLOR], np.uint8)[mask.astype(int)]


def list_collapse_candidates(
    predictions: TargetPredictions, analysis: TargetAnalysis, final_model: str
) -> list[str]:
    """The classes that `final_model` predicts under half as often as source-only does."""
    fractions = analysis.class_fractions
    indices = np.flatnonzero(is_collapsed(fractions[final_model], fractions[SOURCE_ONLY]))
    return [predictions.classes.names[index] for index in indices]


def build_class_distribution_section(
    predictions: TargetPredictions,
    analysis: TargetAnalysis,
    final_model: str,
    source_fractions: np.ndarray,
) -> ReportSection:
    """`source_fractions` (K,) is each class's fraction of the sources' labeled pixels."""
    predicted = [analysis.class_fractions[model] for model in (SOURCE_ONLY, final_model)]
    columns = [source_fractions, *predicted]
    largest = max(column.max() for column in columns)
    rows = [
        [swatch, *(Bar(f"{100 * fraction:.2f}", fraction / largest) for fraction in fractions)]
        for swatch, *fractions in zip(build_swatches(predictions.classes), *columns, strict=False)
    ]
    return ReportSection(
        "Predicted share of each class",
        "In percent of the pixels; this needs no target labels. A class may have collapsed if the "
        "final model's share is under half of both other columns. A fall towards the share in the "
        "source labels usually corrects an over-prediction.",
        [Grid(["Class", "Source labels", "Source-only predicts", "Final predicts"], rows)],
    )


def build_gallery_section(
    predictions: TargetPredictions, analysis: TargetAnalysis, final_model: str
) -> ReportSection:
    is_labeled = predictions.masks is not None
    order = np.argsort(analysis.image_scores, kind="stable").tolist()
    lowest, highest = ("Worst", "Best") if is_labeled else ("Least confident", "Most confident")
    median = len(order) // 2
    label_by_index = dict.fromkeys(order[: min(WORST_IMAGE_COUNT, median)], lowest)
    label_by_index[order[median]] = "Median"
    label_by_index[order[-1]] = highest if median else "Only image"
    rows = []
    for index in sorted(label_by_index, key=order.index):
        sample = predictions[image_index := analysis.indices[index]]
        masks = sample.predicted_masks
        reference = masks[SOURCE_ONLY] if sample.ground_truth is None else sample.ground_truth
        errors = _highlight_pixels((masks[final_model] != reference) & (reference != IGNORE_INDEX))
        score_name = "pixel accuracy" if is_labeled else "mean confidence"
        caption = (
            f"{label_by_index[index]}: {predictions.get_image_name(image_index)}, "
            f"{analysis.image_scores[index]:.0%} {score_name}"
        )
        uris = _encode_gallery_row(predictions, sample, [SOURCE_ONLY, final_model], errors)
        rows.append((caption, uris))
    header = [
        "Image",
        "Source-only",
        "Final",
        *(["Ground truth", "Final's errors"] if is_labeled else ["Changed"]),
    ]
    return ReportSection(
        "The worst images",
        f"Ranked by the final model's {'pixel accuracy' if is_labeled else 'confidence'}, among "
        f"{len(order)} {predictions.split} image{'s' * (len(order) != 1)}."
        + " Unlabeled pixels are black."
        * is_labeled,
        [Legend(build_swatches(predictions.classes)), Gallery(header, rows)],
    )


def build_teacher_disagreement_section(
    predictions: TargetPredictions, analysis: TargetAnalysis, teachers: tuple[str, str]
) -> ReportSection:
    swatches, confusion = build_swatches(predictions.classes), analysis.teacher_confusion
    off_diagonal = confusion * (1 - np.eye(len(confusion), dtype=int))
    note = (
        f"The two teachers of round {teachers[0].partition('_')[0][1:]} differ on "
        f"{off_diagonal.sum() / confusion.sum():.1%} of the pixels."
    )
    blocks: list[Block] = []
    if (outcome_counts := analysis.teacher_outcomes[:, 1:].sum(0)).any():
        region_accuracy, class_accuracy, error_rate = outcome_counts / outcome_counts.sum()
        note += (
            f" Of those that have a label, the region teacher gets {region_accuracy:.0%} right, "
            f"the class teacher {class_accuracy:.0%}, and neither {error_rate:.0%}."
        )
        rows = [
            [
                swatch,
                _build_percent_bar(counts[1:].sum(), counts.sum()),
                *(_build_percent_bar(count, counts[1:].sum()) for count in counts[1:]),
            ]
            for swatch, counts in zip(swatches, analysis.teacher_outcomes, strict=True)
            if counts.any()
        ]
        header = ["True class", "Differ on, %", "Of that: region right", "class right", "neither"]
        blocks.append(Grid(header, rows))

    pair_count = min(CLASS_PAIR_COUNT, np.count_nonzero(off_diagonal))
    top_pairs = np.argsort(-off_diagonal, axis=None)[:pair_count]
    rows = [
        [
            swatches[row],
            swatches[column],
            _build_percent_bar(off_diagonal[row, column], off_diagonal.sum()),
        ]
        for row, column in zip(*np.unravel_index(top_pairs, confusion.shape), strict=True)
    ]
    if rows:
        header = ["Region teacher predicts", "Class teacher predicts", "% of differences"]
        blocks.append(Grid(header, rows, compact=False))
    return ReportSection(
        "Where the teachers disagree",
        note,
        [*blocks, *_build_disagreement_gallery(predictions, analysis, teachers)],
    )


def _build_percent_bar(count: int, total: int) -> Bar | None:
    return Bar(f"{100 * count / total:.0f}", count / total) if total else None


def _build_disagreement_gallery(
    predictions: TargetPredictions, analysis: TargetAnalysis, teachers: tuple[str, str]
) -> list[Block]:
    outcome_colors = [list(bytes.fromhex(swatch.color[1:])) for swatch in TEACHER_OUTCOME_SWATCHES]
    colors = np.array([BACKGROUND_COLOR, *outcome_colors], np.uint8)
    rows = []
    for index in np.argsort(-analysis.disagreement, kind="stable")[:DISAGREEMENT_IMAGE_COUNT]:
        sample = predictions[image_index := analysis.indices[index]]
        region_mask, class_mask = (sample.predicted_masks[name] for name in teachers)
        if sample.ground_truth is None:
            outcome_image = _highlight_pixels(region_mask != class_mask)
        else:
            outcomes = compute_teacher_outcomes(region_mask, class_mask, sample.ground_truth)
            outcome_image = colors[outcomes * (sample.ground_truth != IGNORE_INDEX)]
        image_name = predictions.get_image_name(image_index)
        caption = f"{image_name}: they differ on {analysis.disagreement[index]:.0%}"
        rows.append((caption, _encode_gallery_row(predictions, sample, teachers, outcome_image)))
    header = ["Image", "Region teacher", "Class teacher"]
    if predictions.masks is None:
        return [Gallery([*header, "Differences"], rows)]
    return [
        Gallery([*header, "Ground truth", "Who is right"], rows),
        Legend(TEACHER_OUTCOME_SWATCHES),
    ]


def build_feature_embedding_section(
    predictions: TargetPredictions, analysis: TargetAnalysis, final_model: str
) -> ReportSection | None:
    colors = [predictions.classes.colors[index] for index in analysis.feature_classes]
    plots = [
        Scatter(
            format_model_label(model, final_model),
            [(x, y, color) for (x, y), color in zip(points.tolist(), colors, strict=True)],
        )
        for model, features in analysis.features.items()
        if (points := compute_tsne(features)) is not None
    ]
    if not plots:
        return None
    coloring = "the final model's prediction" if predictions.masks is None else "their true class"
    return ReportSection(
        "Target features",
        f"t-SNE of the classifier's input at the same {len(colors)} pixels, colored by "
        f"{coloring}. Classes that overlap here are confused. Each plot is embedded separately.",
        [Legend(build_swatches(predictions.classes)), *plots],
    )
