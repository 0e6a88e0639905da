"""COCO's instance format, in the directory layout that CVAT imports and exports."""

import json
import shutil
import tempfile
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ddb.inference.annotation_export.base import UNANNOTATED, AnnotationWriter
from ddb.inference.annotation_export.regions import list_labels, trace_polygons
from ddb.ingestion.annotations.coco import decode_segmentations
from ddb.ingestion.annotations.regions import compose_regions


class CocoWriter(AnnotationWriter):
    """Each class of an image is one RLE mask or, with a tolerance, each region is one polygon."""

    image_directory = "images/default"

    def start(self) -> None:
        (path := self.directory / "annotations/instances_default.json").parent.mkdir()
        self.document = self.open_files.enter_context(path.open("w"))
        # `images` is appended to the document at the end.
        self.images = self.open_files.enter_context(
            tempfile.TemporaryFile("w+", dir=self.directory)  # noqa: SIM115
        )
        self.image_count = self.annotation_count = 0
        categories = [
            {"id": label, "name": name, "supercategory": ""}
            for label, name in enumerate(self.labels.names)
            if label != UNANNOTATED
        ]
        self.document.write(
            '{"info": {"description": "Pre-annotations by ddb"}, "licenses": [],\n'
            f'"categories": {json.dumps(categories)},\n"annotations": ['
        )

    def add_annotations(self, file_name: str, mask: np.ndarray) -> np.ndarray:
        height, width = mask.shape
        self.image_count += 1
        image = {"id": self.image_count, "file_name": file_name, "height": height, "width": width}
        self.images.write("," * (self.image_count > 1) + "\n" + json.dumps(image))
        regions = self._encode_regions(mask)
        for label, segmentation in regions:
            is_run_length = isinstance(segmentation, dict)
            encoding = (
                segmentation
                if is_run_length
                else coco_mask.frPyObjects(segmentation, height, width)[0]
            )
            self.annotation_count += 1
            annotation = {
                "id": self.annotation_count,
                "image_id": self.image_count,
                "category_id": label,
                "segmentation": segmentation,
                "area": int(coco_mask.area(encoding)),
                "bbox": coco_mask.toBbox(encoding).tolist(),
                "iscrowd": int(is_run_length),
            }
            self.document.write("," * (self.annotation_count > 1) + "\n" + json.dumps(annotation))
        if not self.tolerance:
            return mask
        return compose_regions((height, width), decode_segmentations(regions, (height, width)))

    def _encode_regions(self, mask: np.ndarray) -> list[tuple[int, Any]]:
        """(label, segmentation) pairs."""
        if self.tolerance:
            polygons = trace_polygons(mask, self.tolerance)
            return [(label, [points.ravel().tolist()]) for label, points in polygons]
        regions = []
        for label in list_labels(mask):
            if label != UNANNOTATED:
                encoding = coco_mask.encode(np.asfortranarray(mask == label, np.uint8))
                regions.append((label, encoding | {"counts": encoding["counts"].decode()}))
        return regions

    def finish(self) -> None:
        self.document.write('],\n"images": [')
        self.images.seek(0)
        shutil.copyfileobj(self.images, self.document)
        self.document.write("]}\n")
