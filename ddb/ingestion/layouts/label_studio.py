"""Index Label Studio's JSON exports, and its PNG exports of brush regions."""

import base64
import binascii
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from ddb.core.classes import normalize_class_name
from ddb.core.errors import UserError, format_truncated_list
from ddb.ingestion.annotations.binary_masks import BinaryMasks
from ddb.ingestion.annotations.json_documents import translate_format_errors
from ddb.ingestion.annotations.label_studio import LabelStudioAnnotations
from ddb.ingestion.annotations.label_studio_schema import (
    FORMAT_NAME,
    Annotation,
    LabeledShape,
    Task,
    collect_shapes,
    list_submitted_annotations,
    read_tasks,
)
from ddb.ingestion.annotations.regions import build_region_table, get_class_index
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import MASKS_WITHOUT_IMAGE, DatasetIndex, IndexEntry
from ddb.ingestion.image_source import Annotations
from ddb.ingestion.layouts.file_discovery import IMAGE_EXTENSIONS, walk_files, walk_input_images
from ddb.ingestion.layouts.image_lookup import (
    EMPTY_NOTE,
    RECTANGLES_NOTE,
    NamedPath,
    PathLookup,
    add_entries,
    get_directory_split,
    list_json_files,
    note_files_without_regions,
)
from ddb.ingestion.layouts.unread_annotations import has_signature

SIGNATURE = r'"(polygon|brush|rectangle|ellipse|bitmask)labels"\s*:|"original_width"\s*:'
TASK_LIST_SIGNATURE = r'(?s:\A\s*\[\s*\{(?=.*"id"\s*:)(?=.*"(data|image)"\s*:))'
# task-TASK-annotation-ID-by-USER-TOOL-LABEL-NUMBER.png
BRUSH_FILE = re.compile(r"task-(\d+)-annotation-(\d+)-by-[^-]*-[^-]+-(.+)-\d+\.png")
UPLOAD_PREFIX = re.compile(r"(?:^|(?<=/))[0-9a-f]{8}-(?=[^/]+$)")


class _LabeledTask(NamedTuple):
    path: Path  # of the JSON file
    shapes: list[LabeledShape]
    brush_files: list[tuple[str, Path]]  # (label, PNG file)


def _list_brush_files(root: Path) -> list[Path]:
    return [path for _, path in walk_files(root) if BRUSH_FILE.fullmatch(path.name)]


def is_label_studio_dataset(root: Path) -> bool:
    paths = [path for _, path in list_json_files(root)]
    pattern = rf'(?s)\A(?=.*"(annotations|completions|annotation_id)"\s*:)(?=.*({SIGNATURE}))'
    has_regions = has_signature(paths, pattern) or has_signature(paths, r'"was_cancelled"\s*:')
    return has_regions or bool(_list_brush_files(root))


def _normalize_file_name(name: str) -> str:
    """An upload loses its spaces and punctuation, and a download gains a hash as a prefix."""
    return re.sub(r"^[0-9a-f]{8}__|[^-\w.]", "", name.replace(" ", "_"))


def _list_paths(url: str) -> list[str]:
    """The file paths that the URL of a task's image may stand for. It is never fetched."""
    location, _, query = url.partition("?")
    parameters = parse_qs(query)
    if "fileuri" in parameters:  # a proxy for cloud storage
        with suppress(binascii.Error, ValueError):
            location = base64.urlsafe_b64decode(parameters["fileuri"][0]).decode()
    elif "local-files" in location and query.startswith("d="):
        location = query.removeprefix("d=")
    paths = [unquote(location), location]
    if "upload/" in location:
        paths += [UPLOAD_PREFIX.sub("", path) for path in paths]
    return [path for path in paths if path.lower().endswith(tuple(IMAGE_EXTENSIONS))]


def _get_image_url(task: Task, annotation: Annotation) -> str:
    """Raises ValueError unless the task's data has one image that the regions belong to."""
    urls = {key: url for key, url in task.data.items() if isinstance(url, str) and _list_paths(url)}
    targets = {result.get("to_name") for result in annotation.get("result") or []}
    if len(set(urls.values())) > 1 and len(targets) == 1:
        urls = {key: url for key, url in urls.items() if key in targets} or urls
    if len(set(urls.values())) != 1:
        raise ValueError(f"`data` must name one image file, but names {len(set(urls.values()))}")
    return next(iter(urls.values()))


def _group_brush_files(paths: list[Path]) -> dict[str, list[tuple[str, Path]]]:
    """Task id -> the (label, file) pairs of its latest annotation."""
    files: dict[str, dict[int, list[tuple[str, Path]]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        if match := BRUSH_FILE.fullmatch(path.name):
            files[match[1]][int(match[2])].append((match[3], path))
    return {task_id: by_id[max(by_id)] for task_id, by_id in files.items()}


class _TaskCollector:
    """Pairs the tasks of all export files with the dataset's images."""

    def __init__(self, images: list[NamedPath], brushes: list[Path], dataset: DatasetIndex) -> None:
        self.lookups = (PathLookup(images), PathLookup(images, _normalize_file_name))
        self.brush_files, self.dataset = _group_brush_files(brushes), dataset
        self.labeled: dict[str, _LabeledTask] = {}  # by the name of the image
        self.repeated: dict[tuple[Path, Path], list[str]] = defaultdict(list)

    def add_task(self, task: Task, path: Path) -> None:
        annotations = list_submitted_annotations(task)
        brush_files = self.brush_files.pop(str(task.id), [])
        if not annotations and (task.annotations or not brush_files):
            return
        annotation = annotations[0] if annotations else Annotation()
        with translate_format_errors(f"task {task.id} of {path}", FORMAT_NAME):
            url, shapes = _get_image_url(task, annotation), collect_shapes(annotation)
        candidates = (
            lookup.find_closest(name) for name in _list_paths(url) for lookup in self.lookups
        )
        matches = next(filter(None, candidates), [])
        if not matches:
            self.dataset.unpaired[MASKS_WITHOUT_IMAGE].append(f"{_list_paths(url)[0]} in {path}")
            return
        if len(matches) > 1:
            raise UserError(
                f"task {task.id} of {path} names {_list_paths(url)[0]}, which could be "
                f"{format_truncated_list([name for name, _ in matches])}; include its directory"
            )
        name, image = matches[0]
        if name in self.labeled:
            self.repeated[self.labeled[name].path, path].append(name)
        self.labeled[name] = _LabeledTask(path, shapes, [] if shapes else brush_files)
        if len(annotations) > 1:
            note = "several annotations: the ground truth, or else the latest, is used"
            self.dataset.notes[note].append(str(image))
        if not shapes and not brush_files:
            self.dataset.notes[EMPTY_NOTE].append(str(image))

    def report_problems(self) -> None:
        for (first, second), names in self.repeated.items():
            files = f"{first} has" if first == second else f"{first} and {second} have"
            self.dataset.problems.append(
                f"{files} several tasks for {format_truncated_list(names, 3)}; keep one for each "
                "image, and move earlier exports out of the dataset"
            )
        if unpaired := [path for files in self.brush_files.values() for _, path in files]:
            self.dataset.problems.append(
                f"{format_truncated_list(unpaired, 3)} name a task, but no image; "
                "add the project's JSON export, which pairs the two"
            )


def index_label_studio_dataset(root: Path, config: DatasetConfig) -> DatasetIndex:
    dataset = DatasetIndex("label-studio")
    brushes = _list_brush_files(root)
    images = [file for file in walk_input_images(root) if not BRUSH_FILE.fullmatch(file[1].name)]
    signature = rf'{SIGNATURE}|"was_cancelled"\s*:|{TASK_LIST_SIGNATURE}'
    paths = [path for _, path in list_json_files(root) if has_signature([path], signature)]
    dataset.annotation_files = paths + brushes
    collector = _TaskCollector(images, brushes, dataset)
    for path in paths:
        for task in read_tasks(path):
            try:
                collector.add_task(task, path)
            except UserError as error:
                dataset.problems.append(str(error))
    collector.report_problems()
    masks = _build_masks(collector.labeled, dataset)
    entries = [IndexEntry(name, path, masks.get(name)) for name, path in images]

    def get_split(name: str) -> str | None:
        """That of the image's directory, or else of its export file, as in val.json."""
        task = collector.labeled.get(name)
        file_name = f"{task.path.relative_to(root).with_suffix('')}/" if task else ""
        return get_directory_split(name) or get_directory_split(file_name)

    add_entries(dataset, entries, get_split)
    return dataset


def _build_masks(tasks: dict[str, _LabeledTask], dataset: DatasetIndex) -> dict[str, Annotations]:
    labels = {label for task in tasks.values() for label, *_ in task.shapes + task.brush_files}
    if not labels:
        dataset.notes.pop(EMPTY_NOTE, None)
        if not (dataset.problems or dataset.unpaired):
            note_files_without_regions(dataset.annotation_files, dataset)
        return {}
    geometries = [shape.geometry for task in tasks.values() for shape in task.shapes]
    if geometries and all(geometry.height for geometry in geometries):
        dataset.notes[RECTANGLES_NOTE] += map(str, dataset.annotation_files)
    names = sorted(labels, key=lambda label: (normalize_class_name(label), label))
    table = dataset.table = build_region_table(names, next(iter(tasks.values())).path)
    indices = {label: get_class_index(table, label) for label in labels}
    return {
        name: BinaryMasks([(indices[label], path) for label, path in task.brush_files])
        if task.brush_files
        else LabelStudioAnnotations(task.path, [(indices[s.label], s) for s in task.shapes])
        for name, task in tasks.items()
    }
