"""What a dataset's index refers to: a whole image file, or one part of a larger file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddb.ingestion.pixel_data import PixelData


@dataclass(frozen=True)
class ImagePart(ABC):
    """A frame of a volume or video, or a window of a scene. It is hashable and picklable."""

    path: Path

    @abstractmethod
    def __str__(self) -> str:
        """The path and the part, which identify it in messages and notes."""

    @abstractmethod
    def read_size(self) -> tuple[int, int]:
        """(height, width), without decoding any pixel."""

    @abstractmethod
    def has_high_bit_depth(self) -> bool:
        """Whether the values have a range other than 0-255."""

    @abstractmethod
    def read_pixels(self, is_mask: bool = False) -> PixelData:
        """With `is_mask`, no value is converted for display."""


class Annotations(ABC):
    """The labels of one image, in a form other than a single mask file."""

    @abstractmethod
    def rasterize(self, image: "ImageSource") -> np.ndarray:
        """(H, W) uint8 class indices. Raises UserError if the annotations are invalid."""


ImageSource = Path | ImagePart
MaskSource = ImageSource | Annotations


def get_file_path(source: ImageSource) -> Path:
    return source.path if isinstance(source, ImagePart) else source
