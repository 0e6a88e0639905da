"""The layouts whose labels are not one mask file for each image. Earlier rows are tried first."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.layouts.binary_masks import index_binary_masks
from ddb.ingestion.layouts.geojson import index_geojson_dataset, is_geojson_dataset
from ddb.ingestion.layouts.label_studio import index_label_studio_dataset, is_label_studio_dataset
from ddb.ingestion.layouts.labelme import index_labelme_dataset, is_labelme_dataset
from ddb.ingestion.layouts.yolo import index_yolo_dataset, is_yolo_dataset


class AnnotationLayout(NamedTuple):
    matches_directory: Callable[[Path], bool]
    build_index: Callable[[Path, DatasetConfig], DatasetIndex]


ANNOTATION_LAYOUTS = {
    "yolo": AnnotationLayout(is_yolo_dataset, index_yolo_dataset),
    "labelme-json": AnnotationLayout(is_labelme_dataset, index_labelme_dataset),
    "label-studio": AnnotationLayout(is_label_studio_dataset, index_label_studio_dataset),
    "geojson": AnnotationLayout(is_geojson_dataset, index_geojson_dataset),
    # Its directories look like those of `folder`, so the scanner tries it where that fails.
    "binary-masks": AnnotationLayout(lambda _: False, index_binary_masks),
}
