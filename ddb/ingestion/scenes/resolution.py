"""Apply a scale rule to an image: the factor by which it is resized for the network."""

from pathlib import Path

from ddb.core.errors import UserError
from ddb.core.image_scale import MAX_FACTOR, Scale
from ddb.ingestion.decoding.image_decoder import translate_errors
from ddb.ingestion.export_record import ExportedImage
from ddb.ingestion.image_source import ImageSource
from ddb.ingestion.scenes.scene_header import Size, is_georeferenced
from ddb.ingestion.scenes.windows import SceneWindow

# An input is far larger than the training images if a short side shrinks it this much more.
MAX_RELATIVE_REDUCTION = 2
MAX_REDUCTION = 4  # the same limit, for a model that does not record the size of those images
RESIZE_OPTION = "--resize FACTOR (in Python, resize=FACTOR)"
DATASET_REMEDY = "set scale.image_gsd to its meters per pixel, or use scale.factor"


def get_scene(source: ImageSource | None, size: Size) -> tuple[Path | None, Size]:
    """The file and size of the whole image that `source` is, or is a window of."""
    if isinstance(source, SceneWindow):
        return source.path, source.scene_size
    if isinstance(source, ExportedImage):
        return None, source.record.scene_size or size
    return (source if isinstance(source, Path) else None), size


def read_gsd(source: ImageSource | None, size: Size) -> float | None:
    """In meters per pixel. None for an image without georeferencing, or without a CRS."""
    from ddb.ingestion.scenes.georeference import read_georeference

    if isinstance(source, ExportedImage):
        return source.record.gsd
    path, size = get_scene(source, size)
    if path is None or (georeference := read_georeference(path)) is None:
        return None
    with translate_errors(f"the georeferencing of {path}"):
        return georeference.compute_gsd(*size)


def compute_resize_factor(
    scale: Scale, source: ImageSource | None, size: Size, remedy: str = DATASET_REMEDY
) -> float:
    """For an image of `size`. `source` is None for an array. A window has its scene's factor."""
    path, scene_size = get_scene(source, size)
    if not scale.gsd:
        return scale.compute_factor(*scene_size)
    origin = path or source or "the image"
    if not (gsd := read_gsd(source, size) or scale.image_gsd):
        raise UserError(
            f"{origin} has no georeferencing with a CRS, so it cannot be resized to "
            f"{scale.describe_rule()}; {remedy}"
        )
    if (factor := scale.compute_factor(*scene_size, gsd)) > MAX_FACTOR:
        raise UserError(
            f"{origin} has {gsd:.3g} m per pixel, over {MAX_FACTOR} times the scale's gsd of "
            f"{scale.gsd:g} m; check its CRS, or {remedy.rpartition(', or ')[2]}"
        )
    return factor


def select_inference_factor(
    scale: Scale, original_size: Size | None, source: ImageSource | None, size: Size
) -> tuple[float, tuple[str, ...]]:
    """The resize factor of a model's input, and notes for the user.

    `original_size` is that of the largest training image, before it was resized. A larger
    photograph has the same field of view, so it is shrunk. A larger orthoimage covers more ground.
    """
    if scale.gsd and source is None and not scale.image_gsd:
        return 1, (
            f"has no georeferencing in memory, so it is taken to have {scale.describe_rule()}; "
            f"if it has another, pass its file, or set {RESIZE_OPTION}",
        )
    factor = compute_resize_factor(scale, source, size, f"set {RESIZE_OPTION}")
    training_factor = scale.compute_factor(*original_size) if original_size and scale.short else 0
    limit = training_factor / MAX_RELATIVE_REDUCTION or 1 / MAX_REDUCTION
    if not scale.short or factor >= limit:
        return factor, ()
    if original_size is None:
        return factor, (
            f"shrunk over {MAX_REDUCTION} times, to {scale.describe_rule()} as in training; for a "
            f"mosaic, set {RESIZE_OPTION}",
        )
    comparison = "much larger than the training images (up to {1}x{0})".format(*original_size)
    if (path := get_scene(source, size)[0]) and is_georeferenced(path):
        return training_factor, (
            f"georeferenced and {comparison}, so resized by their factor of {training_factor:.3g} "
            f"and not to {scale.describe_rule()}; for another factor, set {RESIZE_OPTION}",
        )
    option = RESIZE_OPTION.replace("FACTOR", f"{training_factor:.3g}")
    return factor, (
        f"{comparison}, and shrunk to {scale.describe_rule()} like a photograph of the same field "
        f"of view; for a mosaic, set {option}",
    )
