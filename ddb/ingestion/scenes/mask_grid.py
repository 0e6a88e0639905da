"""Check that a georeferenced raster mask covers the same ground as its image."""

import math
from itertools import product
from pathlib import Path

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import read_size
from ddb.ingestion.scenes.scene_header import Size, get_page_size, read_scene_page

# Between the corners of an image and those of its mask, in the coarser of their pixels. A tile
# is often cut or resampled separately from its mask, and its corners are then rounded.
MAX_SCENE_OFFSET, MAX_TILE_OFFSET = 0.5, 1.5
REMEDY = "resample it to the image's grid, as with `rio warp MASK OUT --like IMAGE`"


def validate_mask_grid(path: Path, mask_path: Path, size: Size) -> None:
    """For a scene, whose windows are read at the same pixel coordinates from both files."""
    page = read_scene_page(mask_path)
    if (mask_size := get_page_size(page) if page else read_size(mask_path)) != size:
        raise UserError(
            f"{path} is {size[1]}x{size[0]} but its mask {mask_path} is "
            f"{mask_size[1]}x{mask_size[0]}; {REMEDY}"
        )
    _validate_corners(path, mask_path, size, size, MAX_SCENE_OFFSET)


def validate_mask_extent(path: Path, mask_path: Path) -> None:
    """For an image that is read whole, whose mask is resized to it."""
    if mask_path.suffix.lower() not in (".tif", ".tiff"):
        return
    try:
        if not (page := read_scene_page(mask_path)) or not page.has_geotiff_tags:
            return
        size, mask_size = read_size(path), get_page_size(page)
    except UserError:  # reported when the sample is read
        return
    if min(*size, *mask_size):
        max_offset = MAX_TILE_OFFSET * max(1, size[0] / mask_size[0])
        _validate_corners(path, mask_path, size, mask_size, max_offset)


def _validate_corners(
    path: Path, mask_path: Path, size: Size, mask_size: Size, max_offset: float
) -> None:
    """`max_offset` is in the image's pixels."""
    from ddb.ingestion.scenes.georeference import read_georeference

    image, mask = read_georeference(path), read_georeference(mask_path)
    if not (image and mask and image.transform and mask.transform) or image.transform.is_degenerate:
        return
    to_image = ~image.transform @ mask.transform
    for x, y in product((0, 1), repeat=2):
        corner = to_image @ (x * mask_size[1], y * mask_size[0])
        if math.dist(corner, (x * size[1], y * size[0])) > max_offset:
            raise UserError(
                f"{mask_path} has another geotransform than {path}; {REMEDY}. If only its "
                "georeferencing is wrong, run `rio edit-info MASK --like IMAGE --transform like`"
            )
