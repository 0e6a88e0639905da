"""Parse labelme's JSON files, and draw their shapes with Pillow, as labelme does."""

import base64
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import numpy as np
from PIL import Image, ImageDraw
from pydantic import AfterValidator, ConfigDict, FailFast, Field, TypeAdapter, with_config

from ddb.core.classes import IGNORE_NAME
from ddb.ingestion.annotations.json_documents import (
    Coordinate,
    Length,
    parse_json_file,
    translate_format_errors,
)
from ddb.ingestion.annotations.regions import (
    BACKGROUND,
    BACKGROUND_NAME,
    Region,
    Size,
    read_upright_size,
    translate_rasterizer_errors,
    validate_geometry,
)
from ddb.ingestion.decoding.image_decoder import (
    PixelData,
    apply_orientation,
    decode_pillow_image,
    read_orientation,
    read_size,
    translate_errors,
)
from ddb.ingestion.image_source import Annotations, ImagePart, ImageSource

RESERVED_LABELS = {"_background_": BACKGROUND_NAME, "__ignore__": IGNORE_NAME}
LINE_WIDTH = 10  # also the diameter of a point
THIN_SHAPE_TYPES = ("line", "linestrip", "point")
# X-AnyLabeling stores all 4 corners of a rectangle.
POINT_COUNTS = {"circle": (2,), "line": (2,), "mask": (2,), "point": (1,), "rectangle": (2, 4)}
MAX_VERTICES = 100_000  # Pillow's time is quadratic in them

ShapeType = Literal[
    "polygon", "rectangle", "oriented_rectangle", "circle", "mask", "line", "linestrip", "point"
]


@with_config(ConfigDict(coerce_numbers_to_str=True))
class Shape(TypedDict):
    label: Annotated[str, Field(pattern=r"\S")]
    points: Annotated[
        list[tuple[Coordinate, Coordinate]],
        FailFast(),
        Field(min_length=1, max_length=MAX_VERTICES),
    ]
    shape_type: NotRequired[ShapeType | None]
    mask: NotRequired[str | None]  # a base64 PNG


def _validate_shape(shape: Shape) -> Shape:
    shape_type, count = shape.get("shape_type") or "polygon", len(shape["points"])
    if count not in (expected := POINT_COUNTS.get(shape_type, (count,))):
        raise ValueError(f"a {shape_type} needs {expected[0]} points, but has {count}")
    if shape_type == "mask" and not shape.get("mask"):
        raise ValueError("a shape of type mask needs the key `mask`")
    return shape


class LabelmeDocument(TypedDict):
    shapes: Annotated[list[Annotated[Shape, AfterValidator(_validate_shape)]], FailFast()]
    imagePath: NotRequired[str | None]
    imageData: NotRequired[str | None]
    imageHeight: NotRequired[Length | None]
    imageWidth: NotRequired[Length | None]


_ADAPTER = TypeAdapter(LabelmeDocument)


def read_labelme_document(path: Path) -> LabelmeDocument:
    with translate_format_errors(path, "labelme JSON"):
        return parse_json_file(path, _ADAPTER)


def open_base64_image(text: str) -> Image.Image:
    """Only the header is decoded. Call it within `translate_errors`."""
    return Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG", "JPEG", "BMP", "WEBP"])


@dataclass(frozen=True)
class EmbeddedImage(ImagePart):
    """The `imageData` of the labelme file at `path`."""

    def __str__(self) -> str:
        return f"{self.path} (imageData)"

    def _open_image(self) -> Image.Image:
        with translate_errors(self):
            image = open_base64_image(read_labelme_document(self.path).get("imageData") or "")
            validate_geometry(image.size[::-1])
            return image

    def read_size(self) -> Size:
        return self._open_image().size[::-1]

    def has_high_bit_depth(self) -> bool:
        return self._open_image().mode[0] in "IF"

    def read_pixels(self, is_mask: bool = False) -> PixelData:
        image = self._open_image()
        with translate_errors(self):
            image.load()
            image.getexif().clear()  # labelme shows the embedded pixels as they are stored
            return decode_pillow_image(image)._replace(is_depth_unknown=False)


@dataclass(frozen=True, eq=False)
class LabelmeAnnotations(Annotations):
    path: Path
    size: Size | None  # of the image that labelme showed
    shapes: list[tuple[int, Shape]]  # (class index, shape), in drawing order

    def rasterize(self, image: ImageSource) -> np.ndarray:
        upright_size = read_upright_size(image)
        size = self.size or upright_size
        with translate_rasterizer_errors(self.path):
            validate_geometry(size, [_get_outline(shape) for _, shape in self.shapes])
            canvas = Image.new("L", size[::-1], BACKGROUND)
            for class_index, shape in self.shapes:
                if shape.get("shape_type") == "mask":
                    _paste_mask(canvas, shape, class_index, self.path)
                else:
                    _draw_shape(ImageDraw.Draw(canvas), shape, class_index)
        labels = np.array(canvas)
        if size != upright_size and size == read_size(image):
            # labelme ignores the EXIF orientation of some file types, and then records this size.
            return np.ascontiguousarray(apply_orientation(labels, read_orientation(image)))
        return labels


def _get_outline(shape: Shape) -> np.ndarray:
    """(N, 2) x, y: the vertices, or two opposite corners of the bounding box."""
    points = np.array(shape["points"])
    match shape.get("shape_type"):
        case "circle":
            return points[0] + np.array([[-1], [1]]) * math.dist(*shape["points"])
        case "point":
            return points[0] + np.array([[-1], [1]]) * LINE_WIDTH / 2
        case "rectangle":
            return np.stack([points.min(axis=0), points.max(axis=0)])
    return points


def _draw_shape(draw: ImageDraw.ImageDraw, shape: Shape, class_index: int) -> None:
    coordinates = _get_outline(shape).ravel().tolist()
    match shape.get("shape_type"):
        case "circle" | "point":
            draw.ellipse(coordinates, class_index)
        case "rectangle":
            draw.rectangle(coordinates, class_index)
        case "line" | "linestrip":
            draw.line(shape["points"], class_index, LINE_WIDTH, joint="curve")
        case _ if len(shape["points"]) >= 3:  # fewer enclose no area
            draw.polygon(coordinates, class_index)


def _paste_mask(canvas: Image.Image, shape: Shape, class_index: int, path: Path) -> None:
    """The points are the first and last pixel. After a drag they are fractional, and inexact."""
    corners = np.array(shape["points"])
    (left, top), (right, bottom) = corners.round().astype(int).tolist()
    with translate_errors(f"the mask of the shape {shape['label']!r} in {path}"):
        patch = open_base64_image(shape.get("mask") or "")
        if patch.width > 2 * canvas.width or patch.height > 2 * canvas.height:
            raise ValueError(f"it is {patch.width}x{patch.height}, and larger than the image")
        if len(patch.getbands()) > 1:
            raise ValueError(f"it has the channels {patch.mode}, not one")
        pixels = np.asarray(patch) != 0
    if (corners % 1 == 0).all():
        pixels = pixels[: max(bottom - top + 1, 0), : max(right - left + 1, 0)]
    (rows, columns), pixels = Region(class_index, pixels, top, left).clip_to_image(
        canvas.size[::-1]
    )
    if pixels.size:
        canvas.paste(class_index, (columns.start, rows.start), Image.fromarray(pixels))
