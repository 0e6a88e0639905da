"""Choose a scale for scenes and georeferenced tiles, which have no common field of view."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.scenes.scene_header import is_georeferenced
from ddb.ingestion.scenes.windows import SceneWindow
from ddb.project.dataset_statistics import ImageShape, measure_class_thickness, measure_image_shape

MAX_UPSAMPLING, UPSAMPLING_STEP = 2, 0.5
# So few images of this size are mosaics, unless they are JPEG files, as from a camera.
MAX_MOSAIC_COUNT, MIN_MOSAIC_PIXELS = 4, 2048**2
CAMERA_SUFFIXES = (".jpg", ".jpeg")


class SceneScale(NamedTuple):
    scale: Scale
    reasons: list[str]


def select_scene_scale(
    datasets: Mapping[str, DatasetIndex], classes: Classes, min_thickness: float
) -> SceneScale | None:
    """One rule for `datasets`, by `ROLE.NAME`. None if all of them are photographs.

    Source objects thinner than `min_thickness` pixels are a reason to upsample.
    """
    shapes = {key: shape for key, item in datasets.items() if (shape := measure_image_shape(item))}
    scene_keys = [key for key, shape in shapes.items() if _holds_scenes(datasets[key], shape)]
    if not scene_keys:
        return None
    without_gsd = [key for key, shape in shapes.items() if not shape.gsd]
    if without_gsd:
        scale = Scale(factor=1)
        reason = f"{scene_keys[0]} holds scenes or georeferenced tiles, which keep their resolution"
    else:
        scale = Scale(gsd=_round_gsd(max(shape.gsd or 0 for shape in shapes.values())))
        reason = "all datasets are georeferenced, and none has coarser pixels"
    thinnest = min(
        (
            (item.median * _compute_factor(scale, shape) * shape.short_side, item.name)
            for key, shape in shapes.items()
            if key.startswith("sources.") and min_thickness
            for item in measure_class_thickness(datasets[key], classes)
            if not item.is_rare
        ),
        default=None,
    )
    if thinnest and thinnest[0] < min_thickness:
        steps = math.ceil(min_thickness / thinnest[0] / UPSAMPLING_STEP)
        multiplier = min(MAX_UPSAMPLING, steps * UPSAMPLING_STEP)
        scale = (
            Scale(gsd=_round_gsd(scale.gsd / multiplier)) if scale.gsd else Scale(factor=multiplier)
        )
        reason += (
            f"; then upsampled {multiplier:g} times, as the class {thinnest[1]!r} is only "
            f"{thinnest[0]:.1f} px thick"
        )
    header = f"data.scale.{scale.rule} = {getattr(scale, scale.rule):g}: {reason}."
    return SceneScale(scale, [header, *_describe_datasets(scale, shapes, without_gsd)])


def _round_gsd(gsd: float) -> float:
    return float(f"{gsd:.3g}")


def _compute_factor(scale: Scale, shape: ImageShape) -> float:
    return scale.compute_factor(shape.short_side, shape.short_side, shape.gsd)


def _holds_scenes(dataset: DatasetIndex, shape: ImageShape) -> bool:
    images = [entry.image for entry in dataset.splits["train"]]
    if shape.gsd or any(isinstance(image, SceneWindow) for image in images):
        return True
    if not isinstance(images[0], Path):
        return False
    with suppress(UserError):  # `prepare` reports it
        if is_georeferenced(images[0]):
            return True
    is_large = shape.short_side**2 * shape.aspect_ratio > MIN_MOSAIC_PIXELS
    is_from_camera = images[0].suffix.lower() in CAMERA_SUFFIXES
    return is_large and len(images) <= MAX_MOSAIC_COUNT and not is_from_camera


def _describe_datasets(
    scale: Scale, shapes: Mapping[str, ImageShape], without_gsd: Sequence[str]
) -> Iterator[str]:
    for key, shape in shapes.items():
        resolution = f"has {shape.gsd:.3g} m per pixel" if shape.gsd else "has no known GSD"
        yield f"  {key} {resolution}, and is resized by {_compute_factor(scale, shape):.3g}."
    if without_gsd and len(shapes) > 1:
        yield (
            "  If their ground sample distances differ, set data.scale to {gsd: METERS, "
            "image_gsd: METERS}, where image_gsd is that of the images without georeferencing."
        )
