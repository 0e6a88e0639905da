"""Mask overlays, thumbnails and image grids."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ddb.core.classes import Classes

TILE_HEIGHT = 192
TILE_GAP = 4
CONTACT_SHEET_COLUMNS = 4


def to_display_image(image: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 from (H, W, C) uint8 or uint16: the first three channels, else the first."""
    image = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    if image.dtype == np.uint16:
        image = ((image.astype(np.uint32) + 128) // 257).astype(np.uint8)
    return np.ascontiguousarray(image)


def overlay_mask(image: np.ndarray, mask: np.ndarray, classes: Classes) -> np.ndarray:
    """(H, W, 3) uint8: an (H, W, C) image blended equally with the class colors of its mask."""
    blended = (classes.build_palette() // 2).take(mask, axis=0)
    blended += to_display_image(image) // 2
    return blended


def make_thumbnail(image: np.ndarray) -> Image.Image:
    """Resize an (H, W, C) image to TILE_HEIGHT, the height of a grid's row."""
    height, width = image.shape[:2]
    size = (min(max(1, round(width * TILE_HEIGHT / height)), 4 * TILE_HEIGHT), TILE_HEIGHT)
    resampling = Image.Resampling.BOX if height > TILE_HEIGHT else Image.Resampling.NEAREST
    return Image.fromarray(to_display_image(image)).resize(size, resampling)


def render_image_grid(
    rows: Sequence[Sequence[Image.Image]], classes: Classes, headings: Sequence[str] = ()
) -> Image.Image:
    """Arrange thumbnails in a grid, under column headings and above a class legend."""
    line_height = 20
    font = ImageFont.load_default(14)
    column_width = max(thumbnail.width for row in rows for thumbnail in row) + TILE_GAP
    width = column_width * max(len(row) for row in rows)
    top = line_height * bool(headings)
    x, y = 0.0, top + len(rows) * (TILE_HEIGHT + TILE_GAP)
    legend_positions = []
    for name in classes.names:
        entry_width = font.getlength(name) + 2 * line_height
        if x and x + entry_width > width:
            x, y = 0, y + line_height
        legend_positions.append((x, y))
        x += entry_width

    canvas = Image.new("RGB", (width, y + line_height * bool(legend_positions)), "white")
    draw = ImageDraw.Draw(canvas)
    for index, heading in enumerate(headings):
        draw.text((index * column_width + TILE_GAP, 1), heading, "black", font)
    for row_index, row in enumerate(rows):
        for column_index, thumbnail in enumerate(row):
            canvas.paste(
                thumbnail, (column_index * column_width, top + row_index * (TILE_HEIGHT + TILE_GAP))
            )
    for name, color, (x, y) in zip(classes.names, classes.colors, legend_positions, strict=True):
        draw.rectangle((x + 2, y + 2, x + line_height - 4, y + line_height - 4), color)
        draw.text((x + line_height, y), name, "black", font)
    return canvas


def render_contact_sheet(thumbnails: Sequence[Image.Image], classes: Classes) -> Image.Image:
    starts = range(0, len(thumbnails), CONTACT_SHEET_COLUMNS)
    return render_image_grid(
        [thumbnails[start : start + CONTACT_SHEET_COLUMNS] for start in starts], classes
    )


def encode_data_uri(image: Image.Image, image_format: str = "jpeg") -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
