"""Charts of scores."""

import io
import warnings
from collections.abc import Mapping

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from ddb.evaluation.metrics import Scores


def _render_figure(figure: Figure) -> Image.Image:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        # bbox_inches="tight" would draw the figure twice.
        figure.set_dpi(90)
        bounds = figure.get_tightbbox(FigureCanvasAgg(figure).get_renderer()).padded(0.1)
        figure.savefig(
            buffer, format="png", dpi=90, bbox_inches=bounds, pil_kwargs={"compress_level": 0}
        )
    return Image.open(buffer).convert("RGB")


def plot_confusion_matrix(scores: Scores) -> Image.Image:
    counts = np.array(scores.confusion)
    side_inches = min(2 + 0.3 * len(counts), 24)
    figure = Figure(figsize=(side_inches + 1, side_inches))
    axes = figure.subplots()
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    figure.colorbar(
        axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100), label="% of the true class"
    )
    ticks, names = range(len(counts)), [name[:30] for name in scores.iou]
    axes.set_xticks(ticks, names, rotation=90, parse_math=False)
    axes.set_yticks(ticks, names, parse_math=False)
    axes.set(xlabel="prediction", ylabel="truth")
    return _render_figure(figure)


def plot_miou(by_model: Mapping[str, float]) -> Image.Image:
    figure = Figure(figsize=(7, 0.6 + 0.32 * len(by_model)))
    axes = figure.subplots()
    colors = ["#2a6fbb" if name.endswith("student") else "#a9b8c9" for name in by_model]
    bars = axes.barh(list(by_model), list(by_model.values()), color=colors)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("target mIoU (%)")
    axes.spines[["top", "right"]].set_visible(False)
    return _render_figure(figure)
