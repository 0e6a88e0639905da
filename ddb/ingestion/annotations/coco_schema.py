"""The schema of the COCO JSON fields in use. pycocotools hangs or crashes on invalid input."""

from collections import Counter
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import numpy as np
from pydantic import (
    AfterValidator,
    ConfigDict,
    FailFast,
    Field,
    TypeAdapter,
    with_config,
)

from ddb.core.errors import format_truncated_list
from ddb.ingestion.annotations.json_documents import (
    Coordinate,
    Length,
    parse_json_file,
    translate_format_errors,
)

MAX_COCO_BYTES = 2 * 2**30
MAX_RUN_CHARACTERS = 7  # of 5 bits each, for a 32-bit run length

Id = int | str


class RunLengths(TypedDict):
    size: tuple[Length, Length]  # (height, width)
    counts: str | Annotated[list[Annotated[int, Field(ge=0)]], FailFast()]


def decode_run_lengths(text: str) -> np.ndarray:
    """COCO's compressed `counts` as (N,) int64.

    Each character, less 48, holds 5 bits of a signed number, lowest first, and a continuation
    bit. From the fourth on, a number is the difference from the run two before it.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    if not codes.size or (codes >> 6).any() or codes[-1] & 32:
        raise ValueError("`counts` is not a compressed run-length encoding")
    ends = np.flatnonzero(codes < 32) + 1
    starts = np.append(0, ends[:-1])
    lengths = ends - starts
    if lengths.max() > MAX_RUN_CHARACTERS:
        raise ValueError("`counts` holds a run length of more than 32 bits")
    shifts = 5 * (np.arange(codes.size) - starts.repeat(lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends - 1] >> 4) << 5 * lengths
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    if runs.min() < 0:
        raise ValueError("`counts` holds a negative run length")
    return runs


def _validate_run_lengths(encoding: RunLengths) -> RunLengths:
    counts, (height, width) = encoding["counts"], encoding["size"]
    total = int(decode_run_lengths(counts).sum()) if isinstance(counts, str) else sum(counts)
    if total != height * width:
        raise ValueError(
            f"the run lengths in `counts` sum to {total}, but `size` has {height * width} pixels"
        )
    return encoding


def _validate_polygon(coordinates: list[float]) -> list[float]:
    if len(coordinates) % 2:
        raise ValueError(f"a polygon needs x, y pairs, but has {len(coordinates)} coordinates")
    return coordinates


Polygon = Annotated[list[Coordinate], FailFast(), AfterValidator(_validate_polygon)]
Segmentation = list[Polygon] | Annotated[RunLengths, AfterValidator(_validate_run_lengths)]


class Annotation(TypedDict):
    image_id: Id
    category_id: Id
    segmentation: NotRequired[Segmentation | None]


class CocoImage(TypedDict):
    id: Id
    file_name: str
    height: NotRequired[Length | None]
    width: NotRequired[Length | None]


@with_config(ConfigDict(coerce_numbers_to_str=True))
class Category(TypedDict):
    id: Id
    name: str
    supercategory: NotRequired[object]


class CocoDocument(TypedDict):
    info: NotRequired[object]
    images: Annotated[list[CocoImage], FailFast()]
    categories: Annotated[list[Category], FailFast()]
    annotations: NotRequired[Annotated[list[Annotation], FailFast()] | None]


_ADAPTER = TypeAdapter(CocoDocument)


def read_coco_document(path: Path) -> CocoDocument:
    with translate_format_errors(path, "COCO JSON"):
        document = parse_json_file(path, _ADAPTER, MAX_COCO_BYTES)
        _validate_ids(document)
        _validate_units(document)
    return document


def _validate_ids(document: CocoDocument) -> None:
    """Annotation ids may repeat, since nothing refers to them."""
    images = [(str(image["id"]), image["file_name"]) for image in document["images"]]
    categories = {(str(category["id"]), category["name"]) for category in document["categories"]}
    for key, entries in (("images", images), ("categories", sorted(categories))):
        for duplicate_id, count in Counter(id_ for id_, _ in entries).most_common(1):
            if count > 1:
                names = [name for id_, name in entries if id_ == duplicate_id]
                raise ValueError(
                    f"the {key} {format_truncated_list(names)} share the id {duplicate_id}"
                )


def _validate_units(document: CocoDocument) -> None:
    maxima = (
        max(polygon)
        for annotation in document.get("annotations") or []
        if isinstance(polygons := annotation.get("segmentation"), list)
        for polygon in polygons
        if polygon
    )
    if 0 < next(maxima, 0) <= 1 and all(maximum <= 1 for maximum in maxima):
        raise ValueError("its coordinates are fractions of the image size, not pixels")
