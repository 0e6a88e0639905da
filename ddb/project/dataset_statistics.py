"""Image sizes and object sizes, measured on a bounded sample of a dataset's train files."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import median_high
from typing import NamedTuple

import cv2
import numpy as np

from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.core.errors import UserError
from ddb.ingestion.dataset_index import DatasetIndex, shuffle_by_name
from ddb.ingestion.decoding.image_decoder import read_size
from ddb.ingestion.decoding.mask_decoder import read_mask
from ddb.ingestion.image_source import Annotations
from ddb.ingestion.sample_reader import count_class_pixels
from ddb.ingestion.scenes.resolution import get_scene, read_gsd

MAX_SAMPLED_FILES, MAX_SAMPLED_PIXELS = 256, 300_000_000
MAX_GSD_FILES = 32
# A class is measured in at most MAX masks. Sampling goes on until each was found in MIN.
MIN_MASKS_PER_CLASS, MAX_MASKS_PER_CLASS = 3, 32


class ImageShape(NamedTuple):
    """Medians over a dataset's images. A window counts as its whole scene."""

    short_side: int
    aspect_ratio: float  # long side / short side
    gsd: float | None = None  # in meters per pixel, if all images have one


class ClassThickness(NamedTuple):
    """Quantiles of a class's object thickness, as fractions of the image's short side.

    Objects are weighted by area, since occlusion leaves many fragments of a pixel or two.
    """

    name: str
    lower_decile: float
    median: float
    is_rare: bool = False  # found in too few masks for the quantiles to be reliable


def measure_image_shape(dataset: DatasetIndex) -> ImageShape | None:
    """From file headers. None if no sampled image is readable."""
    sizes = []
    gsds: list[float | None] = []
    for entry in shuffle_by_name(dataset.splits["train"])[:MAX_SAMPLED_FILES]:
        with suppress(UserError):  # `prepare` reports it
            size = read_size(entry.image)
            sizes.append(sorted(get_scene(entry.image, size)[1]))
            if len(gsds) < MAX_GSD_FILES and None not in gsds:
                gsds.append(read_gsd(entry.image, size))
    shapes = [(short, long / short) for short, long in sizes if short]
    if not shapes:
        return None
    short_side, aspect_ratio = np.quantile(shapes, 0.5, axis=0, method="higher")
    gsd = median_high(filter(None, gsds)) if gsds and all(gsds) else None
    return ImageShape(int(short_side), float(aspect_ratio), gsd)


def measure_class_thickness(source: DatasetIndex, classes: Classes) -> list[ClassThickness]:
    """For each of `classes` that occurs in the sampled masks of `source`."""
    lookup_table = classes.build_lookup_table(source.table.classes.names if source.table else [])
    class_indices = sorted(set(lookup_table.tolist()) - {IGNORE_INDEX})
    objects: dict[int, list[np.ndarray]] = defaultdict(list)  # a (2, N) array for each mask
    mask_count = 0
    for mask_count, (mask, short_side) in enumerate(_read_sampled_masks(source), 1):
        labels = cv2.LUT(mask, lookup_table)
        for index in np.flatnonzero(count_class_pixels(labels)[:IGNORE_INDEX]).tolist():
            if len(objects[index]) < MAX_MASKS_PER_CLASS:
                thickness, areas = measure_objects(labels == index)
                objects[index].append(np.stack([thickness / short_side, areas / mask.size]))
        if mask_count >= MAX_MASKS_PER_CLASS and all(
            len(objects.get(index, ())) >= MIN_MASKS_PER_CLASS for index in class_indices
        ):
            break
    results = []
    for index, arrays in sorted(objects.items()):
        thickness, areas = np.concatenate(arrays, 1)
        decile, median = np.quantile(thickness, [0.1, 0.5], weights=areas, method="inverted_cdf")
        is_rare = len(arrays) < min(MIN_MASKS_PER_CLASS, mask_count / 2)
        results.append(ClassThickness(classes.names[index], float(decile), float(median), is_rare))
    return results


def measure_objects(is_object: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (N,) thickness and (N,) area of the 8-connected components of an (H, W) bool mask.

    A component's thickness is the side of the largest square that it contains.
    """
    left, top, width, height = cv2.boundingRect(is_object.view(np.uint8))
    mask = np.pad(is_object[top : top + height, left : left + width], 1).view(np.uint8)
    count, labels = cv2.connectedComponents(mask)
    components = np.asarray(labels, np.intp).ravel()
    # A square of odd side is centered on a pixel, and one of even side on a block of 2x2.
    odd_sides = 2 * cv2.distanceTransform(mask, cv2.DIST_C, 3) - 1
    blocks = cv2.erode(mask, np.ones((2, 2), np.uint8))
    sides = np.maximum(odd_sides, 2 * cv2.distanceTransform(blocks, cv2.DIST_C, 3))
    thickness = np.zeros(count, np.float32)
    np.maximum.at(thickness, components, sides.ravel())
    return thickness[1:].astype(float), np.bincount(components)[1:]


def _read_sampled_masks(source: DatasetIndex) -> Iterator[tuple[np.ndarray, int]]:
    """(H, W) uint8 indices into the source's class table, and the short side of their scene."""
    pixel_count = 0
    for entry in shuffle_by_name(source.list_labeled("train"))[:MAX_SAMPLED_FILES]:
        assert entry.mask is not None and source.table
        try:
            if isinstance(entry.mask, Annotations):
                mask = entry.mask.rasterize(entry.image)
            else:
                mask = read_mask(entry.mask, source.table).labels
        except UserError:  # `prepare` reports it
            continue
        yield mask, min(get_scene(entry.image, (mask.shape[0], mask.shape[1]))[1])
        if (pixel_count := pixel_count + mask.size) >= MAX_SAMPLED_PIXELS:
            return
