"""Index georeferenced images whose labels are GeoJSON polygons."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from ddb.core.errors import UserError, format_truncated_list
from ddb.core.subsampling import select_evenly_spaced
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import MASKS_WITHOUT_IMAGE, DatasetIndex, IndexEntry
from ddb.ingestion.decoding.image_decoder import read_size
from ddb.ingestion.layouts.file_discovery import normalize_name, walk_files, walk_input_images
from ddb.ingestion.layouts.geojson_classes import GENERIC_NAME, LabeledLayer, assign_classes
from ddb.ingestion.layouts.image_lookup import (
    EMPTY_NOTE,
    NamedPath,
    add_entries,
    get_directory_split,
)
from ddb.ingestion.layouts.unread_annotations import has_signature
from ddb.ingestion.scenes.polygons import Polygon, PolygonAnnotations, find_overlapping
from ddb.ingestion.scenes.scene_header import get_page_size, is_georeferenced, read_scene_page

SIGNATURE = r'"type"\s*:\s*"FeatureCollection"'
SEPARATOR = re.compile(r"([_\-. ]+)")
# Files that come with imagery, and outline it.
OUTLINE_NAME = re.compile(
    r"(?!.*building)(.*[_\-. ])?(aoi|roi|footprint|extent|bbox|tile[_\-]?index)"
    r"|boundary|bounds|outline|(study|survey|project|site)[_\- ]?(area|boundary)"
)
CLASS_SIGNATURE = r'(?i)"(class|class_?name)"\s*:'
POINT_SIGNATURE, SHAPE_SIGNATURE = r'Point"', r'(Polygon|LineString)"'
MAX_COMPARED_LAYERS = MAX_SAMPLED_IMAGES = 64


def find_geojson_files(root: Path) -> list[NamedPath]:
    return [
        (name, path)
        for name, path in walk_files(root, frozenset([".geojson", ".json"]))
        if (not OUTLINE_NAME.fullmatch(path.stem.lower()) or has_signature([path], CLASS_SIGNATURE))
        and (path.suffix.lower() == ".geojson" or has_signature([path], SIGNATURE))
    ]


def is_geojson_dataset(root: Path) -> bool:
    """Not for a drone's camera positions or flight plan, beside its photographs or mosaic."""
    files = [path for _, path in find_geojson_files(root)]
    if not files or (
        has_signature(files, POINT_SIGNATURE) and not has_signature(files, SHAPE_SIGNATURE)
    ):
        return False
    images = [path for _, path in walk_input_images(root)]
    for index in select_evenly_spaced(len(images), MAX_SAMPLED_IMAGES):
        with suppress(UserError):  # reported when the image is read
            if is_georeferenced(images[index]):
                return True
    return False


def index_geojson_dataset(root: Path, config: DatasetConfig) -> DatasetIndex:
    """A file that is named like an image labels that image. Any other labels all that it covers."""
    from ddb.ingestion.scenes.geojson import read_layer

    dataset = DatasetIndex("geojson")
    images, files = list(walk_input_images(root)), find_geojson_files(root)
    dataset.annotation_files = [path for _, path in files]
    matcher = _NameMatcher(images)
    matches = {path: matcher.match_name(name) for name, path in files}
    layers = [read_layer(path) for path in matches]
    labeled_layers, background = assign_classes(
        root, config, dataset, [(layer, matches[layer.path][1]) for layer in layers]
    )
    own_layers: dict[Path, list[LabeledLayer]] = defaultdict(list)
    shared_layers = []
    for (name, path), layer in zip(files, labeled_layers, strict=True):
        for image in matches[path][0]:
            own_layers[image].append(layer)
        if not matches[path][0]:
            shared_layers.append((get_directory_split(name), layer))
    entries, used_paths = [], set[Path]()
    for name, image in images:
        split = get_directory_split(name)
        shared = [item for s, item in shared_layers if not (s and split) or s == split]
        try:
            mask = _build_annotations(image, own_layers[image], shared, background, used_paths)
        except UserError as error:
            dataset.problems.append(str(error))
            continue
        if mask and not mask.polygons:
            dataset.notes[EMPTY_NOTE].append(str(image))
        entries.append(IndexEntry(name, image, mask))
    unused = [layer.path for layer in layers if layer.polygons and layer.path not in used_paths]
    if unused and not dataset.problems:
        if not used_paths:
            raise UserError(_describe_disjoint(unused[0], f"any image in {root}"))
        dataset.unpaired[MASKS_WITHOUT_IMAGE] += map(str, unused)
    dataset.problems = list(dict.fromkeys(dataset.problems))
    add_entries(dataset, entries, get_directory_split)
    return dataset


class _NameMatcher:
    def __init__(self, images: Sequence[NamedPath]) -> None:
        self.by_stem: dict[str, list[NamedPath]] = defaultdict(list)
        self.by_tail: dict[str, list[NamedPath]] = defaultdict(list)
        for file in images:
            stem = normalize_name(file[1].stem)
            self.by_stem[stem].append(file)
            self.by_tail[stem.partition("_")[2]].append(file)

    def match_name(self, name: str) -> tuple[list[Path], str]:
        """The images that the file `name` is named after, and the rest of its stem.

        The rest is a prefix or suffix, or replaces the image's prefix, as in SpaceNet's
        buildings_AOI_2_img1.geojson for RGB_AOI_2_img1.tif.
        """
        stem = Path(name).stem
        parts = SEPARATOR.split(stem)
        cuts = range(1, len(parts), 2)
        options = [("".join(parts[:cut]), "".join(parts[cut + 1 :])) for cut in cuts]
        options += [(rest, key) for key, rest in options]
        options = [(stem, ""), *sorted(options, key=lambda option: -len(option[0]))]
        prefix, _, tail = stem.partition("_")
        candidates = [(self.by_stem.get(normalize_name(key)), rest) for key, rest in options]
        if "_" in tail:
            candidates.append((self.by_tail.get(normalize_name(tail)), prefix))
        split = get_directory_split(name)
        for files, rest in candidates:
            files = [f for f in files or [] if not split or get_directory_split(f[0]) == split]
            if files:
                return _select_nearest(files, name), rest or GENERIC_NAME
        return [], stem


def _select_nearest(files: list[NamedPath], name: str) -> list[Path]:
    """Those that share most directory names with `name`: 2020/labels/a is for 2020/images/a."""
    directories = set(name.split("/")[:-1])
    counts = [len(directories.intersection(file[0].split("/")[:-1])) for file in files]
    return [file[1] for file, count in zip(files, counts, strict=True) if count == max(counts)]


def _build_annotations(
    image: Path,
    own_layers: list[LabeledLayer],
    shared_layers: list[LabeledLayer],
    background: int,
    used_paths: set[Path],
) -> PolygonAnnotations | None:
    """None if the image has no file of its own, and is outside the extent of all shared ones."""
    from ddb.ingestion.scenes.georeference import read_georeference

    if not own_layers and not shared_layers:
        return None
    georeference = read_georeference(image)
    if not georeference or not georeference.fit_transform():
        raise UserError(
            f"{image} has no geotransform, so GeoJSON polygons cannot be located on it; "
            "georeference or orthorectify it, or move it out of the dataset"
        )
    size = get_page_size(page) if (page := read_scene_page(image)) else read_size(image)
    covering = [
        item
        for item in shared_layers
        if len(
            find_overlapping(
                item.layer.extent, item.layer.compute_footprint(image, georeference, size)
            )
        )
    ]
    polygons: dict[Path, list[Polygon]] = {}
    for item in own_layers + covering:
        projected = item.layer.project_polygons(image, georeference, size)
        if item in own_layers and item.layer.polygons and not projected:
            raise UserError(_describe_disjoint(item.layer.path, image))
        if projected:
            polygons[item.layer.path] = [
                Polygon(item.class_indices[index], rings) for index, rings in projected.items()
            ]
    used_paths.update(polygons)
    _validate_no_copies(polygons)
    if not own_layers and not covering:
        return None
    merged = [polygon for group in polygons.values() for polygon in group]
    return PolygonAnnotations.from_polygons(merged, background)


def _validate_no_copies(polygons: dict[Path, list[Polygon]]) -> None:
    """A backup would bring back the polygons that were deleted or moved since."""
    outlines = {
        path: {polygon.rings[0].tobytes() for polygon in group}
        for path, group in list(polygons.items())[:MAX_COMPARED_LAYERS]
    }
    for first, second in combinations(outlines, 2):
        common_count = len(outlines[first] & outlines[second])
        if 2 * common_count >= max(len(outlines[first]), len(outlines[second])):
            raise UserError(
                f"{format_truncated_list([first, second])} hold the same polygons; keep one, and "
                "move backups out of the dataset"
            )


def _describe_disjoint(path: Path, images: object) -> str:
    return (
        f"no polygon of {path} lies on {images}; check the CRS of both. Without a `crs` member, "
        "GeoJSON coordinates are longitude and then latitude"
    )
