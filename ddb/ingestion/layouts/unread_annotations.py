"""Find annotation files that no layout reads, and distinguish them from other sidecar files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ddb.core.errors import format_truncated_list
from ddb.core.subsampling import select_evenly_spaced
from ddb.ingestion.dataset_index import UNREAD_ANNOTATIONS, DatasetIndex
from ddb.ingestion.image_source import get_file_path
from ddb.ingestion.layouts.file_discovery import normalize_name, walk_files
from ddb.ingestion.layouts.mask_detection import MASK_WORD

EXCERPT_BYTES = 2**17
MAX_SAMPLED_FILES = 1000
JSON_EXTENSIONS = (".json", ".jsonl", ".ndjson", ".geojson", ".manifest")
# Rows of numbers, so only in a file that is named like an image.
YOLO, YOLO_BOXES = "YOLO text", "YOLO boxes, without polygons"
_NOT_EMPTY = r'"\s*:\s*(\[\s*[\[{]|\{\s*")'
# (format, file types, a pattern in the file's start or end). The first match names the format.
SIGNATURES = [
    ("labelme JSON", JSON_EXTENSIONS, rf'"shapes{_NOT_EMPTY}'),
    ("Label Studio JSON", JSON_EXTENSIONS, r'"(from_name|(polygon|brush|rectangle)labels)"\s*:'),
    ("VIA JSON", JSON_EXTENSIONS, r'"shape_attributes"\s*:'),
    ("COCO JSON", JSON_EXTENSIONS, rf'"segmentation{_NOT_EMPTY}|"(category_id|segments_info)"\s*:'),
    ("GeoJSON", JSON_EXTENSIONS, r'"FeatureCollection"|"objectType"\s*:\s*"annotation"'),
    (
        "JSON",
        JSON_EXTENSIONS,
        rf'"(annotations|polygons?|poly2d|points){_NOT_EMPTY}|"(geometryType|all_points_x)"\s*:',
    ),
    ("XML", (".xml",), r"(?i)<(asap_)?annotations?[\s>]"),
    (YOLO_BOXES, (".txt",), r"\A\s*\d+([ \t]+[\d.]+([eE][+-]?\d+)?){4}[ \t]*(\r?\n|\Z)"),
    (YOLO, (".txt",), r"\A\s*\d+([ \t]+-?[\d.]+([eE][+-]?\d+)?){4,}[ \t]*(\r?\n|\Z)"),
    (
        "CSV",
        (".csv", ".tsv"),
        r"(?i)\A[^\n]*(?<![a-z])(encoded_?pixels|rle|segmentation|polygons?|x_?min"
        r"|region_shape_attributes|annotation_id)(?![a-z])",
    ),
    ("shapefile", (".shp",), ""),
    ("ImageJ ROI", (".roi",), ""),
]
SUPPORTED_FORMATS = ("labelme JSON", "Label Studio JSON", "COCO JSON", "GeoJSON", YOLO)
SKIPPED_NOTE = "skipped: annotations that `layout: auto` reads"
# These could hold anything, so their names decide.
ARRAY_EXTENSIONS = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".nrrd", ".mha", ".nii", ".gz", ".gpkg")
ANNOTATION_EXTENSIONS = frozenset(
    [*ARRAY_EXTENSIONS, ".zip", *(type_ for _, types, _ in SIGNATURES for type_ in types)]
)


def read_excerpt(path: Path) -> str:
    """The ASCII characters at the start and end of a file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(EXCERPT_BYTES)
                file.seek(max(len(start), file.seek(0, os.SEEK_END) - EXCERPT_BYTES))
                # Without the zero bytes, UTF-16 matches the same patterns.
                return (start + file.read()).replace(b"\0", b"").decode("ascii", "ignore")
    return ""


def has_signature(paths: Sequence[Path], pattern: str) -> bool:
    """Whether `pattern` occurs in the excerpt of any file in a bounded sample of `paths`."""
    sample = (paths[index] for index in select_evenly_spaced(len(paths), MAX_SAMPLED_FILES))
    return any(re.search(pattern, read_excerpt(path)) for path in sample)


def _identify_format(name: str, path: Path, has_image: bool) -> str | None:
    extension, excerpt = path.suffix.lower(), None
    for format_name, extensions, pattern in SIGNATURES:
        if extension in extensions:
            excerpt = read_excerpt(path) if excerpt is None else excerpt
            if re.search(pattern, excerpt) and (has_image or format_name not in (YOLO, YOLO_BOXES)):
                return format_name
    if excerpt == "" and re.match(r"project|export|annotation|result", path.name.lower()):
        return "empty, as after a failed export"
    if normalize_name(name).endswith("roiset.zip"):
        return "ImageJ ROI"
    if extension in ARRAY_EXTENSIONS and not name.endswith(".tar.gz"):
        is_named = bool(MASK_WORD.search(normalize_name(name)))
    else:
        directories = normalize_name(name).split("/")[:-1]
        is_named = has_image and bool(excerpt) and any(map(MASK_WORD.fullmatch, directories))
    return f"{extension} files" if is_named else None


def note_unread_annotations(root: Path, dataset: DatasetIndex, is_overridden: bool) -> None:
    """Record them in `dataset.unpaired`, or as a note if masks seem to have been made from them.

    With `is_overridden`, the key `layout` replaces the detected one, which would read them.
    """
    entries = dataset.list_entries()
    has_masks: dict[str, bool] = defaultdict(lambda: True)
    for entry in entries:
        image = get_file_path(entry.image)
        for key in (image.stem, image.name):  # for 1.json and 1.jpg.json
            has_masks[normalize_name(key)] &= entry.mask is not None
    lacks_labels = any(
        entries and not dataset.list_labeled(split) for split, entries in dataset.splits.items()
    )
    groups, read_files = defaultdict(list), set(dataset.annotation_files)
    read_files.update(file for entry in entries for file in entry[1:3] if isinstance(file, Path))
    for name, path in walk_files(root, ANNOTATION_EXTENSIONS):
        has_mask = has_masks.get(normalize_name(path.stem))
        if has_mask or path in read_files:
            continue
        if format_name := _identify_format(name, path, has_image=has_mask is not None):
            groups[format_name, lacks_labels or has_mask is not None].append(path)
    for (format_name, is_problem), paths in groups.items():
        is_skipped = is_overridden and format_name in SUPPORTED_FORMATS
        notes = dataset.unpaired if is_problem and not is_skipped else dataset.notes
        notes[SKIPPED_NOTE if is_skipped else UNREAD_ANNOTATIONS].append(
            f"{format_truncated_list(paths, 3)} ({format_name})"
        )
