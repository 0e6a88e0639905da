"""Read Label Studio's JSON and JSON-MIN exports as a list of tasks."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    FailFast,
    Tag,
    TypeAdapter,
)

from ddb.ingestion.annotations.json_documents import (
    Coordinate,
    Length,
    parse_json_file,
    translate_format_errors,
)

FORMAT_NAME = "Label Studio JSON"
LABEL_KEYS = tuple(
    f"{tool}labels" for tool in ("", "polygon", "brush", "rectangle", "ellipse", "bitmask")
)
UNSUPPORTED_KEYS = ("sequence", "vertices")  # video tracks and vector paths


class Geometry(BaseModel):
    """The `value` of a result. Coordinates are percentages of the upright image's size."""

    model_config = ConfigDict(extra="allow")

    points: Annotated[list[tuple[Coordinate, Coordinate]], FailFast()] | None = None
    rle: Annotated[list[int], FailFast(), AfterValidator(bytes)] | None = None
    imageDataURL: str | None = None
    x: Coordinate = 0
    y: Coordinate = 0
    width: Coordinate | None = None
    height: Coordinate | None = None
    radiusX: Coordinate | None = None
    radiusY: Coordinate | None = None
    rotation: Coordinate = 0

    def has_area(self) -> bool:
        """A keypoint has a `width` alone."""
        return bool(
            self.points
            or self.rle is not None
            or self.imageDataURL
            or (self.width and self.height)
            or (self.radiusX and self.radiusY)
        )


class Result(TypedDict, total=False):
    id: str | int | None
    to_name: str
    original_width: Length | None
    original_height: Length | None
    value: Geometry


class Annotation(TypedDict, total=False):
    id: int | None
    result: Annotated[list[Result], FailFast()] | None
    was_cancelled: bool | None
    skipped: bool | None
    ground_truth: bool | None
    created_at: str | int | None
    updated_at: str | int | None


class Task(BaseModel):
    id: int | str | None = None
    data: dict[str, Any]
    annotations: Annotated[list[Annotation], FailFast()] | None = None
    completions: Annotated[list[Annotation], FailFast()] | None = None  # before version 1.0


class LabeledShape(NamedTuple):
    label: str
    geometry: Geometry
    size: tuple[int, int] | None  # (height, width) of the image in the browser


def _get_row_kind(row: Any) -> str:
    return "Task" if isinstance(row, dict) and "data" in row else "Flat"


Row = Annotated[
    Annotated[Task, Tag("Task")] | Annotated[dict[str, Any], Tag("Flat")],
    Discriminator(_get_row_kind),
]
_ADAPTER: TypeAdapter[Any] = TypeAdapter(Annotated[list[Row], FailFast()] | Task)


def read_tasks(path: Path) -> list[Task]:
    with translate_format_errors(path, FORMAT_NAME):
        document = parse_json_file(path, _ADAPTER)
        rows = document if isinstance(document, list) else [document]
        tasks = [row for row in rows if isinstance(row, Task)]
        return tasks + _convert_flat_rows([row for row in rows if isinstance(row, dict)])


def _convert_flat_rows(rows: list[dict[str, Any]]) -> list[Task]:
    """JSON-MIN has a row for each annotation, with the task's data and a list for each tool."""
    tasks: dict[object, dict[str, Any]] = {}
    for position, row in enumerate(rows):
        data = {key: value for key, value in row.items() if isinstance(value, str)}
        task: dict[str, Any] = {"id": row.get("id"), "data": data, "annotations": []}
        task = tasks.setdefault(str(row.get("id", f"row {position}")), task)
        results = [
            {"value": value}
            | {key: value.get(key) for key in ("original_width", "original_height")}
            for values in row.values()
            if isinstance(values, list)
            for value in values
            if isinstance(value, dict)
        ]
        if results or row.get("annotation_id"):
            annotation = {"id": row.get("annotation_id"), "updated_at": row.get("updated_at")}
            task["annotations"].append(annotation | {"result": results})
    return [Task.model_validate(task) for task in tasks.values()]


def list_submitted_annotations(task: Task) -> list[Annotation]:
    """Those that were not cancelled, the preferred one first: ground truth, then the latest."""
    submitted = [
        annotation
        for annotation in task.annotations or task.completions or []
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    return sorted(
        submitted,
        key=lambda annotation: (
            bool(annotation.get("ground_truth")),
            str(annotation.get("updated_at") or annotation.get("created_at") or ""),
            annotation.get("id") or 0,
        ),
    )[::-1]


def collect_shapes(annotation: Annotation) -> list[LabeledShape]:
    """The regions that have an area. Raises ValueError.

    A region's label may be in another result with the same id, as with `<Polygon>` and `<Labels>`.
    """
    results_by_id: dict[object, list[Result]] = defaultdict(list)
    for position, result in enumerate(annotation.get("result") or []):
        if "value" in result:
            results_by_id[result.get("id") or (position,)].append(result)
    shapes = []
    for results in results_by_id.values():
        shared_labels = {label for result in results for label in _list_labels(result["value"])}
        for result in results:
            if key := next((k for k in UNSUPPORTED_KEYS if hasattr(result["value"], k)), None):
                raise ValueError(f"a region has `{key}`, which ddb does not read")
            if not result["value"].has_area():
                continue
            labels = set(_list_labels(result["value"])) or shared_labels
            if len(labels) != 1:
                raise ValueError(f"a region needs one label, but has {sorted(labels)}")
            height, width = result.get("original_height"), result.get("original_width")
            size = (height, width) if height and width else None
            shapes.append(LabeledShape(next(iter(labels)), result["value"], size))
    return shapes


def _list_labels(value: Geometry) -> list[str]:
    lists = (getattr(value, key, None) for key in LABEL_KEYS)
    return [str(label) for labels in lists if isinstance(labels, list) for label in labels]
