"""A model's result for one image, and its assembly from the results for sliding windows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ddb.core.classes import Classes
from ddb.core.visualization import overlay_mask, to_display_image
from ddb.inference.tiling import Region


@dataclass(frozen=True)
class Prediction:
    image: np.ndarray  # (H, W, C) uint8 or uint16; of a scene, (H, W, 3) uint8 for display
    mask: np.ndarray  # (H, W) uint8 class indices; 255 at nodata
    confidence: np.ndarray | None  # (H, W) float32: the probability of that class; 0 at nodata
    classes: Classes
    probabilities: np.ndarray | None = None  # (K, H, W) float32, whose argmax is `mask`
    image_stride: int = 1  # `image` has only every nth row and column of a very large scene

    def overlay(self) -> np.ndarray:
        """(H, W, 3) uint8: the image, blended equally with the class colors."""
        mask = self.mask[:: self.image_stride, :: self.image_stride]
        return overlay_mask(self.image, mask, self.classes)


class ScenePreview:
    """Every nth row and column of a scene, in at most about `max_pixels`."""

    def __init__(self, size: tuple[int, int], max_pixels: int) -> None:
        self.stride = math.ceil(math.sqrt(math.prod(size) / max_pixels))
        self.image = np.zeros((*(math.ceil(side / self.stride) for side in size), 3), np.uint8)

    def add_region(self, region: Region, image: np.ndarray) -> None:
        """`image` is the (h, w, C) pixels of `region`."""
        stride = self.stride
        sample = image[-region[0].start % stride :: stride, -region[1].start % stride :: stride]
        if sample.size:
            rows, columns = (slice(-(-s.start // stride), -(-s.stop // stride)) for s in region)
            self.image[rows, columns] = to_display_image(np.ascontiguousarray(sample))


def merge_predictions(
    image: np.ndarray, size: tuple[int, int], parts: Iterable[tuple[Region, Prediction]]
) -> Prediction:
    """The regions of `parts` partition an image of `size`."""
    arrays: dict[str, np.ndarray] = {}
    for region, part in parts:
        for name in ("mask", "confidence", "probabilities"):
            if (values := getattr(part, name)) is not None:
                if name not in arrays:
                    arrays[name] = np.empty((*values.shape[:-2], *size), values.dtype)
                arrays[name][..., *region] = values
    return Prediction(
        image, arrays["mask"], arrays.get("confidence"), part.classes, arrays.get("probabilities")
    )


def quantize_confidence(confidence: np.ndarray) -> np.ndarray:
    """Probabilities as uint8, from 0 to 255."""
    return (255 * confidence + 0.5).astype(np.uint8)
