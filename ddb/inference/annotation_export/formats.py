"""The annotation formats, by the value of --format."""

from ddb.inference.annotation_export.base import AnnotationWriter
from ddb.inference.annotation_export.coco import CocoWriter
from ddb.inference.annotation_export.cvat import CvatWriter
from ddb.inference.annotation_export.labelme import LabelmeWriter

WRITERS: dict[str, type[AnnotationWriter]] = {
    "cvat": CvatWriter,
    "coco": CocoWriter,
    "labelme": LabelmeWriter,
}
