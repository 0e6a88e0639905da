"""A study's results file, with a line per finished run, and the tables made from it."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from filelock import FileLock
from pydantic import ValidationError

from ddb.core.base_config import BaseConfig
from ddb.core.errors import UserError
from ddb.core.filesystem import write_atomically
from ddb.core.text import read_text
from ddb.evaluation.metrics import mean_or_none
from ddb.report.summary import TableData
from ddb.studies.study import Study


class KeyedResult(BaseConfig):
    key: str  # equal keys mean the same run


class RunResult(KeyedResult):
    row: str
    seed: int
    miou: float | None
    iou: dict[str, dict[str, float | None]]  # by target and class
    settings: list[str]
    experiment: str


class ResultsFile[R: KeyedResult]:
    def __init__(self, path: Path, schema: type[R], lock_path: Path) -> None:
        self.path, self.schema, self.lock_path = path, schema, lock_path

    def _read_lines(self) -> list[str]:
        return read_text(self.path).split("\n") if self.path.is_file() else []

    def read_results(self) -> dict[str, R]:
        """The results by run key."""
        results = {}
        for number, line in enumerate(self._read_lines(), start=1):
            try:
                if line.strip():
                    result = self.schema.model_validate_json(line)
                    results[result.key] = result
            except ValidationError:
                raise UserError(
                    f"line {number} of {self.path} is damaged; delete it, and that run is repeated"
                ) from None
        return results

    def append_result(self, result: R) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.lock_path):
            lines = [*filter(str.strip, self._read_lines()), result.model_dump_json()]
            write_atomically(self.path, ("\n".join(lines) + "\n").encode())


def format_mean_and_std(values: Sequence[float | None]) -> str | None:
    present_values = [value for value in values if value is not None]
    if len(present_values) < 2:
        return f"{present_values[0]:.1f}" if present_values else None
    return f"{statistics.mean(present_values):.1f} ± {statistics.stdev(present_values):.1f}"


def build_miou_table(study: Study, by_row: Mapping[str, Sequence[RunResult]]) -> TableData:
    """Each mIoU is over the classes that all rows score, which rows with other sources may not."""
    scored: dict[str, list[set[str]]] = {}  # by target, a set of class names per result
    for result in chain.from_iterable(by_row.values()):
        for target, iou in result.iou.items():
            scored.setdefault(target, []).append({name for name in iou if iou[name] is not None})
    common = {target: set.intersection(*sets) for target, sets in scored.items()}
    is_restricted = any(names != common[target] for target in scored for names in scored[target])

    def compute_miou(result: RunResult) -> float | None:
        return mean_or_none(
            mean_or_none(value for name, value in iou.items() if name in common[target])
            for target, iou in result.iou.items()
        )

    has_paper_scores = any(row.paper is not None for row in study.rows.values())
    rows: list[list[object]] = [
        [
            label,
            format_mean_and_std([compute_miou(result) for result in results]),
            len(results),
            *[study.rows[label].paper] * has_paper_scores,
        ]
        for label, results in by_row.items()
    ]
    heading = "mIoU over the classes common to all rows" if is_restricted else "mIoU"
    return ["", heading, "runs", *["paper"] * has_paper_scores], rows


def build_class_iou_tables(by_row: Mapping[str, Sequence[RunResult]]) -> dict[str, TableData]:
    """By target: a row per class and a numbered column per study row, to fit a terminal."""
    class_names: dict[str, dict[str, None]] = {}
    for results in by_row.values():
        for result in results:
            for target, iou in result.iou.items():
                class_names.setdefault(target, {}).update(dict.fromkeys(iou))

    def build_row(target: str, name: str) -> list[object]:
        return [
            name,
            *(
                mean_or_none(run.iou.get(target, {}).get(name) for run in row)
                for row in by_row.values()
            ),
        ]

    header = ["class", *(str(number) for number in range(1, len(by_row) + 1))]
    return {
        target: (header, [build_row(target, name) for name in classes])
        for target, classes in class_names.items()
    }
