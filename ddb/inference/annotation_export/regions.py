"""Convert label masks to polygons."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np


class Outline(NamedTuple):
    label: int
    points: np.ndarray  # (N, 2) int32 x, y of pixel centers; N >= 3
    seed: tuple[int, int]  # (row, column) of one pixel of the region


def list_labels(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(np.bincount(mask.ravel())).tolist()


def remove_small_regions(mask: np.ndarray, tolerance: float) -> np.ndarray:
    """Merge each region smaller than a square of side 2 * `tolerance` into its largest neighbor."""
    min_area = min(math.ceil(4 * tolerance**2), mask.size - 1)
    if min_area <= 1:
        return mask
    from rasterio.features import sieve

    return sieve(mask, min_area)


def trace_outlines(mask: np.ndarray, tolerance: float) -> list[Outline]:
    """The outer contour of each region. Filled in this order, they reproduce the (H, W) `mask`.

    Regions are 4-connected, so that one in a hole of another lies entirely inside it, and has the
    smaller bounding box. A polygon with its holes filled may then be drawn before all smaller ones.
    """
    outlines = []
    for label in list_labels(mask):
        _, regions, boxes, _ = cv2.connectedComponentsWithStats(
            (mask == label).view(np.uint8), connectivity=4
        )
        for index, (left, top, width, height, _) in enumerate(boxes.tolist()[1:], start=1):
            region = regions[top : top + height, left : left + width] == index
            (contour,), _ = cv2.findContours(
                region.view(np.uint8),
                cv2.RETR_EXTERNAL,
                cv2.CHAIN_APPROX_SIMPLE,
                offset=(left, top),
            )
            points = _simplify_ring(contour[:, 0], tolerance)
            # labelme needs three points, even for a single pixel or a line.
            points = np.pad(points, ((0, max(0, 3 - len(points))), (0, 0)), "edge")
            seed = (int(contour[0, 0, 1]), int(contour[0, 0, 0]))
            outlines.append((width * height, Outline(label, points, seed)))
    return [outline for _, outline in sorted(outlines, key=lambda pair: -pair[0])]


def trace_polygons(mask: np.ndarray, tolerance: float) -> Iterator[tuple[int, np.ndarray]]:
    """The label and (N, 2) x, y pixel corners of each region of the (H, W) `mask` that is not 0.

    A hole is joined to the outer ring by two coincident edges, since COCO's polygons have none.
    """
    from rasterio.features import shapes

    for geometry, label in shapes(mask, mask=mask != 0):
        outer, *holes = (
            _simplify_ring(np.array(ring[:-1], np.int32), tolerance)
            for ring in geometry["coordinates"]
        )
        detours: dict[int, list[np.ndarray]] = {}
        for hole in holes:
            nearest = int(np.abs(outer - hole[0]).sum(1).argmin())
            detours.setdefault(nearest, []).extend([hole, hole[:1], outer[[nearest]]])
        parts = [part for i in range(len(outer)) for part in (outer[[i]], *detours.get(i, ()))]
        yield int(label), np.concatenate(parts)


def _simplify_ring(points: np.ndarray, tolerance: float) -> np.ndarray:
    """Douglas-Peucker on (N, 2) int32 `points`. A ring that would collapse keeps its points."""
    simplified = cv2.approxPolyDP(points, tolerance, closed=True)[:, 0] if tolerance else points
    return simplified if len(simplified) >= 3 else points
