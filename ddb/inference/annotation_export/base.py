"""The interface of an annotation format, and the labels that all formats share."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ddb.core.classes import Classes, normalize_class_name
from ddb.ingestion.annotations.regions import BACKGROUND_NAME

UNANNOTATED = 0  # the label of background and nodata pixels


class ExportLabels:
    """A model's classes as annotation tools have them: numbered from 1, without the background."""

    def __init__(self, classes: Classes) -> None:
        drawn = [
            index
            for index, name in enumerate(classes.names)
            if normalize_class_name(name) != BACKGROUND_NAME
        ]
        self.has_background = len(drawn) < len(classes.names)
        # Class lists have one name on each line.
        self.names = [BACKGROUND_NAME, *(" ".join(classes.names[i].split()) for i in drawn)]
        self.colors = [0]  # 0xRRGGBB, all distinct, since CVAT's masks identify classes by color
        for index in drawn:
            color = int(classes.colors[index][1:], 16)
            while color in self.colors:
                color = (color + 0x3F1F5F) % 2**24
            self.colors.append(color)
        self.lookup_table = np.full(256, UNANNOTATED, np.uint8)  # class index -> label
        self.lookup_table[drawn] = np.arange(1, len(drawn) + 1)


class AnnotationWriter(ABC):
    """Writes each image's annotations at once, so that memory does not grow with their number."""

    image_directory = ""  # below `directory`

    def __init__(
        self, directory: Path, labels: ExportLabels, tolerance: float, open_files: ExitStack
    ) -> None:
        """`tolerance` is the error allowed in a polygon, in pixels. 0 keeps every pixel."""
        self.directory, self.labels, self.tolerance = directory, labels, tolerance
        self.open_files = open_files
        (directory / self.image_directory).mkdir(parents=True, exist_ok=True)
        self.start()

    @abstractmethod
    def start(self) -> None:
        """Write the class list, and open the files that all images share."""

    @abstractmethod
    def add_annotations(self, file_name: str, mask: np.ndarray) -> np.ndarray:
        """Write the (H, W) uint8 labels of an image. Return them as a reader will see them."""

    def finish(self) -> None:  # noqa: B027
        """Complete the files that all images share."""
