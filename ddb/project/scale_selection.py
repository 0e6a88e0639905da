"""Choose the size at which each dataset is prepared, from image sizes and object sizes.

Datasets are assumed to have similar fields of view, so all get about the same area. Sizes in
pixels are those of the prepared images.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ddb.models.frozen_vit import GRID
from ddb.project.dataset_statistics import ClassThickness, ImageShape

PATCHES_PER_IMAGE = 1735  # 340,000 pixels in patches of 14
MIN_THICKNESS, LARGE_THICKNESS = 1 / GRID, 4  # in patches
MAX_UPSAMPLING = 3
# Per image. Windows with a side under REFERENCE_WINDOW patches count by their area.
MAX_WINDOWS, REFERENCE_WINDOW = 64, 24
SIDE_STEP = 4  # in patches
MAX_WINDOW_EXCESS = 0.1  # a side this much above a multiple of the window is reduced to it


class SourceStatistics(NamedTuple):
    shape: ImageShape
    classes: Sequence[ClassThickness]


class ScaleSelection(NamedTuple):
    short_sides: dict[str, int]  # by dataset
    reason: str


def select_scales(
    sources: Mapping[str, SourceStatistics],
    targets: Mapping[str, ImageShape],
    window: int,
    patch_size: int,
) -> ScaleSelection:
    """`sources` and `targets` have distinct keys, and there is at least one source."""
    classes = [(key, item) for key, source in sources.items() for item in source.classes]

    def compute_area(key: str, short_side: float) -> float:
        return short_side**2 * sources[key].shape.aspect_ratio

    def compute_min_area(key: str, item: ClassThickness) -> float:
        # A rare class may be a labeling error, so it only has to survive resizing.
        return compute_area(key, (1 if item.is_rare else MIN_THICKNESS * patch_size) / item.median)

    area: float = PATCHES_PER_IMAGE * patch_size**2
    reason = f"about {round(area, -4):,} pixels an image suit the encoder"
    min_area = max((compute_min_area(*pair) for pair in classes), default=0)
    sufficient_area = max(
        (compute_area(key, LARGE_THICKNESS * patch_size / c.lower_decile) for key, c in classes),
        default=area,
    )
    if min_area > area:
        area, reason = min_area, "raised for thin objects"
    elif sufficient_area < area:
        area, reason = sufficient_area, "lowered, as every class has large objects"
    max_area = max(compute_area(k, MAX_UPSAMPLING * s.shape.short_side) for k, s in sources.items())
    area = min(area, max_area)

    shapes = {key: source.shape for key, source in sources.items()} | dict(targets)
    short_sides = {
        key: fit_short_side(shape, area, min(min_area, area), window, patch_size)
        for key, shape in shapes.items()
    }
    if any(short_sides[key] == MAX_UPSAMPLING * shape.short_side for key, shape in shapes.items()):
        reason += f", within the limit of {MAX_UPSAMPLING}x upsampling"
    if classes:
        key, item = max(classes, key=lambda pair: compute_min_area(*pair))
        thickness = item.median * short_sides[key]
        reason += f"; the thinnest class, {item.name!r}, is then {thickness:.1f} px thick"
        if compute_area(key, short_sides[key] + 1) < min_area:
            reason += " and may be lost" * (thickness < MIN_THICKNESS * patch_size)
            if short_sides[key] < MAX_UPSAMPLING * shapes[key].short_side:
                reason += (
                    f". More exceeds the limit of {_compute_max_windows(window, patch_size)} "
                    "windows an image; raise the scale yourself, or cut the images into tiles"
                )
    return ScaleSelection(short_sides, reason)


def count_windows(short_side: int, aspect_ratio: float, window: int) -> int:
    return math.ceil(short_side / window) * math.ceil(round(short_side * aspect_ratio) / window)


def _compute_max_windows(window: int, patch_size: int) -> int:
    return round(MAX_WINDOWS * max(1, REFERENCE_WINDOW * patch_size / window) ** 2)


def fit_short_side(
    shape: ImageShape, area: float, min_area: float, window: int, patch_size: int
) -> int:
    """A short side for about `area` pixels and, within the limits, at least `min_area`."""
    ratio, step = shape.aspect_ratio, SIDE_STEP * patch_size
    min_side = max(window, math.ceil(math.sqrt(min_area / ratio) - 1e-6))
    side = max(step * round(math.sqrt(area / ratio) / step), min_side)
    # The short sides at which the rows or the columns of windows are exactly filled.
    max_windows = _compute_max_windows(window, patch_size)
    multiples = range(window, window * max_windows + 1, window)
    filling_sides = {*multiples, *(math.floor(multiple / ratio + 1e-6) for multiple in multiples)}
    allowed = [s for s in filling_sides if count_windows(s, ratio, window) <= max_windows]
    if min_area >= area:  # thin objects gain from filling the windows that they need anyway
        side = min((s for s in allowed if s >= min_side), default=side)
    side = min(side, max(allowed), MAX_UPSAMPLING * shape.short_side)
    lower_bound = max(min_side, side / (1 + MAX_WINDOW_EXCESS))
    return min((s for s in allowed if lower_bound <= s <= side), default=side)
