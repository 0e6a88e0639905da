"""labelme's format: a JSON file of polygons beside each image."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ddb.inference.annotation_export.base import UNANNOTATED, AnnotationWriter
from ddb.inference.annotation_export.regions import trace_outlines

FORMAT_VERSION = "5.0.1"  # the earliest release with all of these fields
IGNORE_LABEL, BACKGROUND_LABEL = "__ignore__", "_background_"


class LabelmeWriter(AnnotationWriter):
    """Polygons have no holes, so later shapes cover earlier ones, as in labelme's converters."""

    def start(self) -> None:
        lines = [IGNORE_LABEL, BACKGROUND_LABEL, *self.labels.names[1:]]
        (self.directory / "labels.txt").write_text("\n".join(lines) + "\n", "utf-8")

    def add_annotations(self, file_name: str, mask: np.ndarray) -> np.ndarray:
        names = [BACKGROUND_LABEL if self.labels.has_background else IGNORE_LABEL]
        names += self.labels.names[1:]
        canvas, shapes = Image.new("L", mask.shape[::-1], UNANNOTATED), []
        for label, points, seed in trace_outlines(mask, self.tolerance):
            # Unannotated pixels need a shape only inside another shape.
            if label == UNANNOTATED == canvas.getpixel(seed[::-1]):
                continue
            ImageDraw.Draw(canvas).polygon(points.ravel().tolist(), fill=label, outline=label)
            shapes.append(
                {
                    "label": names[label],
                    "points": points.astype(float).tolist(),
                    "group_id": None,
                    "shape_type": "polygon",
                    "flags": {},
                }
            )
        document = {
            "version": FORMAT_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": file_name,
            "imageData": None,
            "imageHeight": mask.shape[0],
            "imageWidth": mask.shape[1],
        }
        (self.directory / Path(file_name).with_suffix(".json")).write_text(json.dumps(document))
        return np.asarray(canvas)
