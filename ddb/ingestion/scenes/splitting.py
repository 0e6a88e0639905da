"""Replace the large scenes of a dataset's index with their windows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.subsampling import select_evenly_spaced
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry
from ddb.ingestion.decoding.image_decoder import read_orientation, read_size
from ddb.ingestion.image_source import Annotations, ImageSource, MaskSource
from ddb.ingestion.scenes.mask_grid import validate_mask_extent, validate_mask_grid
from ddb.ingestion.scenes.polygons import PolygonAnnotations
from ddb.ingestion.scenes.resolution import compute_resize_factor
from ddb.ingestion.scenes.scene_header import (
    compute_pixel_bytes,
    get_page_size,
    is_scene,
    read_scene_page,
    validate_scene_size,
)
from ddb.ingestion.scenes.windows import CroppedAnnotations, SceneWindow, generate_windows

WINDOW_SIDE, MAX_WHOLE_PIXELS = 1024, 1536**2  # at the network's scale
MAX_WINDOW_SIDE, MAX_WINDOW_BYTES = 4096, 64 * 2**20  # as stored
MAX_MASK_PARTS = 64


def split_scenes(dataset: DatasetIndex, scale: Scale | None) -> None:
    """`scale` is None where no rule is known yet, as in `ddb check` and `ddb init`."""
    for split, entries in dataset.splits.items():
        dataset.splits[split] = []
        for entry in entries:
            try:
                dataset.splits[split] += _split_entry(entry, scale, dataset)
            except UserError as error:
                dataset.problems.append(str(error))


def list_mask_parts(path: Path) -> Sequence[ImageSource]:
    """The file itself or, of a scene, a sample of its windows."""
    if (page := read_scene_page(path)) is None or not is_scene(path, page):
        return [path]
    validate_scene_size(path, page)
    windows = list(generate_windows(path, get_page_size(page), WINDOW_SIDE))
    return [windows[index] for index in select_evenly_spaced(len(windows), MAX_MASK_PARTS)]


def _list_windows(path: Path, scale: Scale | None) -> list[SceneWindow]:
    """Empty for an image that is processed whole, or whose header is invalid."""
    is_native = scale is not None and not scale.short
    try:
        page = read_scene_page(path)
        if page is None and (not is_native or read_orientation(path) != 1):
            return []
        size = get_page_size(page) if page else read_size(path)
        is_too_large = page is not None and is_scene(path, page)
    except UserError:  # reported when it is read
        return []
    if not math.prod(size) or not (is_native or is_too_large):
        return []
    if page:
        validate_scene_size(path, page)
    factor = compute_resize_factor(scale, path, size) if scale else 1
    if not is_too_large and math.prod(size) * factor**2 <= MAX_WHOLE_PIXELS:
        return []
    max_side = math.isqrt(MAX_WINDOW_BYTES // (compute_pixel_bytes(page) if page else 1))
    side = min(math.ceil(WINDOW_SIDE / factor), max_side, MAX_WINDOW_SIDE)
    return list(generate_windows(path, size, side))


def _split_entry(entry: IndexEntry, scale: Scale | None, dataset: DatasetIndex) -> list[IndexEntry]:
    path = entry.image
    if not isinstance(path, Path):
        return [entry]
    if not (windows := _list_windows(path, scale)):
        if isinstance(entry.mask, Path):
            validate_mask_extent(path, entry.mask)
        return [entry]
    size = windows[0].scene_size
    if isinstance(entry.mask, Path):
        validate_mask_grid(path, entry.mask, size)
    if page := read_scene_page(path):
        from ddb.ingestion.scenes.sampling import select_windows_with_data

        window_count, windows = len(windows), select_windows_with_data(path, page, windows)
        if len(windows) < window_count:
            dataset.notes["skipped: windows that hold only nodata"].append(
                f"{path} ({window_count - len(windows)} of {window_count})"
            )
    dataset.notes["scenes, read in windows that count as images"].append(
        f"{path} ({size[1]}x{size[0]}, {len(windows)} windows)"
    )
    name, digits = PurePosixPath(entry.name), len(str(max(size)))
    mask = entry.mask
    if isinstance(mask, Annotations) and not isinstance(mask, PolygonAnnotations):
        mask = CroppedAnnotations(mask)
    return [
        IndexEntry(
            str(name.with_stem(f"{name.stem}_r{window.top:0{digits}}_c{window.left:0{digits}}")),
            window,
            _crop_mask(mask, window),
            entry.group or entry.name,
        )
        for window in windows
    ]


def _crop_mask(mask: MaskSource | None, window: SceneWindow) -> MaskSource | None:
    if isinstance(mask, PolygonAnnotations):
        return mask.select_window(window)
    return replace(window, path=mask) if isinstance(mask, Path) else mask
