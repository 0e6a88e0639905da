"""Decide from a file's header whether it is a scene, which is read in windows."""

import math
from pathlib import Path

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import MAX_PIXELS, translate_errors
from ddb.ingestion.decoding.tiff_header import Tag, TiffPage, is_tiff, read_tiff_pages

Size = tuple[int, int]  # (height, width)
CIELAB = 8  # a value of Tag.PHOTOMETRIC
MAX_SCENE_PIXELS, MAX_SCENE_SIDE = 20 * 10**9, 10**6
# Above these, a TIFF is a scene. One without georeferencing may be a photograph.
MAX_GEOREFERENCED_PIXELS, MAX_GEOREFERENCED_BYTES = 4096**2, 128 * 2**20
MAX_PLAIN_BYTES = 2**30


def read_scene_page(path: Path) -> TiffPage | None:
    """The header of a TIFF that GDAL can read in windows. None for any other file."""
    with translate_errors(path), path.open("rb") as file:
        if not is_tiff(file):
            return None
        page, *others = read_tiff_pages(file)
    is_stack = any(other.size == page.size and not other.is_auxiliary for other in others)
    is_rotated = page.tags.get(Tag.ORIENTATION, 1) in range(2, 9)
    if page.is_auxiliary or is_stack or is_rotated or page.tags.get(Tag.PHOTOMETRIC) == CIELAB:
        return None
    return page


def validate_scene_size(path: Path, page: TiffPage) -> None:
    if math.prod(page.size) > MAX_SCENE_PIXELS or max(page.size) > MAX_SCENE_SIDE:
        raise UserError(
            f"{path} declares {page.size[0]}x{page.size[1]} pixels, and the limits are "
            f"{MAX_SCENE_PIXELS // 10**9} gigapixels and {MAX_SCENE_SIDE:,} pixels a side; if it "
            "is not damaged, cut it into several scenes"
        )


def get_page_size(page: TiffPage) -> Size:
    return page.size[1], page.size[0]


def compute_pixel_bytes(page: TiffPage) -> int:
    """Of all bands, once decoded."""
    return max(1, page.band_count * math.ceil(page.bit_depth / 8))


def is_georeferenced(path: Path) -> bool:
    from ddb.ingestion.scenes.georeference import read_georeference

    return read_georeference(path) is not None


def is_scene(path: Path, page: TiffPage) -> bool:
    """Whether the TIFF with the header `page` is never decoded whole."""
    pixel_count = math.prod(page.size)
    byte_count = pixel_count * compute_pixel_bytes(page)
    if pixel_count > MAX_PIXELS or byte_count > MAX_PLAIN_BYTES:
        return True
    is_large = pixel_count > MAX_GEOREFERENCED_PIXELS or byte_count > MAX_GEOREFERENCED_BYTES
    return is_large and is_georeferenced(path)
