"""A stage's record for the report: its MLflow run, its scores and its training previews.

Records are stored apart from the models, so that a new run never makes a later stage stale.
"""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from ddb.core.base_config import BaseConfig
from ddb.core.filesystem import write_atomically
from ddb.core.paths import ProjectPaths
from ddb.evaluation.metrics import Scores, recompute_scores


class StageRecord(BaseConfig):
    run: str | None = None  # the key of its MLflow run
    scores: dict[str, Annotated[Scores, AfterValidator(recompute_scores)]] = {}  # by target
    scored_on: str = ""  # a digest of the targets; the report scores again if they have changed
    samples: dict[str, str] = {}  # the last training batches, as data URIs
    by_class: dict[str, dict[int, list[float | None]]] = {}  # metric -> step -> a value per class

    def save(self, paths: ProjectPaths, name: str) -> None:
        (path := paths.get_record_path(name)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.model_dump_json().encode())


def get_score_path(paths: ProjectPaths, name: str) -> Path:
    """The record of an entry of `scores`. It is separate, because `final` does not wait for it."""
    return paths.outputs / "scores" / f"{name}.json"


def read_record(paths: ProjectPaths, name: str) -> StageRecord:
    return StageRecord.model_validate_json(paths.get_record_path(name).read_bytes())


def find_run_key(paths: ProjectPaths, name: str) -> str | None:
    return read_record(paths, name).run if paths.get_record_path(name).is_file() else None


def has_run(paths: ProjectPaths, name: str) -> bool:
    """False for an optional stage that was disabled or had nothing to do."""
    return read_record(paths, name).run is not None
