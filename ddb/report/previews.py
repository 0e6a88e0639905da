"""Image grids of training batches and of predictions."""

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image

from ddb.core.classes import Classes
from ddb.core.visualization import make_thumbnail, render_image_grid
from ddb.data.prepared_dataset import PreparedDataset
from ddb.engine.metric_accumulator import ImagePreview
from ddb.models.segmenter import Segmenter
from ddb.report.inspection import TargetPredictions

PREVIEW_IMAGE_COUNT = 4


def render_batch_preview(preview: ImagePreview, classes: Classes) -> Image.Image:
    """A row of training images, above their labels or their translations."""

    def to_uint8_arrays(batch: torch.Tensor) -> np.ndarray:
        if batch.ndim == 3:
            return classes.build_palette()[batch.cpu().numpy()]
        return (batch * 255).round().to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()

    rows = [
        [make_thumbnail(image) for image in to_uint8_arrays(batch[:PREVIEW_IMAGE_COUNT])]
        for batch in preview
    ]
    return render_image_grid(rows, classes if preview.comparison.ndim == 3 else Classes())


def render_prediction_preview(
    networks: Mapping[str, Segmenter], classes: Classes, target: PreparedDataset
) -> Image.Image:
    """Target images, each network's prediction, and the ground truth if val is labeled."""
    predictions = TargetPredictions(networks, classes, target)
    palette, rows = predictions.classes.build_palette(), []
    for sample in (predictions[index] for index in predictions.select_indices(PREVIEW_IMAGE_COUNT)):
        masks = [
            *sample.predicted_masks.values(),
            *[sample.ground_truth] * (sample.ground_truth is not None),
        ]
        rows.append(
            [make_thumbnail(sample.image), *(make_thumbnail(palette[mask]) for mask in masks)]
        )
    return render_image_grid(
        rows,
        predictions.classes,
        ["image", *networks, *["truth"] * (predictions.masks is not None)],
    )
