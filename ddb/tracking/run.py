"""One MLflow run per stage."""

import json
import re
import shutil
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from ddb.core.console import log_info
from ddb.core.errors import describe_os_error
from ddb.core.model_names import flatten_model_name
from ddb.core.paths import ProjectPaths
from ddb.evaluation.metrics import Scores, compute_mean_dice, compute_mean_miou
from ddb.evaluation.records import find_run_key
from ddb.tracking.outbox import EntryKind, get_timestamp_ms
from ddb.tracking.upload_worker import UploadWorker
from ddb.tracking.variant import get_variant_tags


def sanitize_names(names: Iterable[str]) -> list[str]:
    """Unique names that are valid in an MLflow key; one invalid key fails a whole batch."""
    sanitized: list[str] = []
    for name in names:
        text = re.sub(r"[^\w\- ]", "_", unicodedata.normalize("NFC", name))[:100]
        while text.lower() in map(str.lower, sanitized):
            text += f"_{len(sanitized)}"
        sanitized.append(text)
    return sanitized


def build_class_metrics(
    prefix: str, class_names: Iterable[str], values: Iterable[float | None]
) -> dict[str, float | None]:
    keys = (f"{prefix}/{name}" for name in sanitize_names(class_names))
    return dict(zip(keys, values, strict=True))


def build_score_metrics(by_target: Mapping[str, Scores]) -> dict[str, float]:
    """The scores by MLflow metric key, without those that are None."""
    metrics = {"miou": compute_mean_miou(by_target), "mean_dice": compute_mean_dice(by_target)}
    for target, scores in by_target.items():
        metrics[f"target_miou/{target}"] = scores.miou
        metrics |= build_class_metrics(f"iou/{target}", scores.iou, scores.iou.values())
        metrics |= build_class_metrics(f"dice/{target}", scores.iou, scores.dice.values())
    return {key: value for key, value in metrics.items() if value is not None}


class RunLogger:
    def __init__(self, upload_worker: UploadWorker, key: str) -> None:
        self.upload_worker, self.outbox, self.key = upload_worker, upload_worker.outbox, key
        self.has_warned = False

    @contextmanager
    def _suppress_os_errors(self) -> Iterator[None]:
        """Warn once and continue, so that a full disk does not abort training."""
        try:
            yield
        except OSError as error:
            if not self.has_warned:
                log_info(f"The MLflow run will have gaps: {describe_os_error(error)}")
            self.has_warned = True

    def add_entries(
        self, kind: EntryKind, values: Iterable[tuple[str, Any]], step: int = 0
    ) -> None:
        with self._suppress_os_errors():
            self.outbox.add_entries(self.key, kind, values, step)

    def log_params(self, values: Mapping[str, Any]) -> None:
        self.add_entries(
            "param", zip(_sanitize_param_keys(values), map(str, values.values()), strict=True)
        )

    def set_tags(self, tags: Mapping[str, str]) -> None:
        """Set tags of the MLflow run. Unlike a param, a tag can be overwritten."""
        self.add_entries("tags", [(uuid.uuid4().hex, dict(tags))])

    def log_metrics(self, values: Mapping[str, float | None], step: int = 0) -> None:
        self.add_entries(
            "metric", ((k, float(v)) for k, v in values.items() if v is not None), step
        )

    def log_class_metrics(
        self, prefix: str, names: Sequence[str], values: Iterable[float | None], step: int = 0
    ) -> None:
        self.log_metrics(build_class_metrics(prefix, names, values), step)

    def log_artifact(self, name: str, write: Callable[[Path], object]) -> None:
        with self._suppress_os_errors(), self.outbox.add_artifacts(self.key) as directory:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            write(directory / name)

    def log_image(self, name: str, image: Image.Image) -> None:
        self.log_artifact(f"{name}.png", lambda path: image.save(path, compress_level=1))

    def log_json(self, name: str, values: dict[str, Any]) -> None:
        self.log_artifact(name, lambda path: path.write_text(json.dumps(values, indent=2)))

    def log_file(self, source: Path) -> None:
        self.log_artifact(source.name, lambda path: shutil.copyfile(source, path))

    def end_run(self, status: str) -> None:
        with self._suppress_os_errors():
            self.outbox.close_run(self.key, status, get_timestamp_ms())
        if not self.upload_worker.flush():
            log_info(
                f"MLflow has not received all of this run ({self.upload_worker.last_error}). "
                "Nothing is lost: the next stage uploads the rest, and so does `ddb sync`."
            )


@contextmanager
def start_run(
    paths: ProjectPaths,
    name: str,
    stage: str,
    params: Mapping[str, Any],
    inputs: Iterable[str] = (),
    round_name: str = "",
    key: str = "",
) -> Iterator[RunLogger]:
    """Open an MLflow run, or resume the one with `key`.

    `inputs` name the records of the stages that this one reads, whether cached or not.
    """
    tags = {"stage": stage, "round": round_name or "none", **get_variant_tags(paths)}
    label = ": ".join(dict.fromkeys(filter(None, (tags["variant"], tags["changes"]))))
    metadata = {
        "title": f"{flatten_model_name(name)} ({label})"[:250],
        "tags": {tag: value for tag, value in tags.items() if value},
        "inputs": {
            flatten_model_name(source): run_key
            for source in inputs
            if (run_key := find_run_key(paths, source))
        },
        "started": get_timestamp_ms(),
    }
    run, status = RunLogger(UploadWorker(paths.root), key or uuid.uuid4().hex), "FAILED"
    with run.outbox.get_run_lock(run.key) as lock:
        run.outbox.open_run(run.key, metadata)
        try:
            run.log_params(params)
            run.upload_worker.flush()
            yield run
            status = "FINISHED"
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            run.end_run(status)
            Path(lock.lock_file).unlink(missing_ok=True)


def _sanitize_param_keys(params: Iterable[str]) -> list[str]:
    """Keys may hold class names, as those of classes.rename do."""
    return [
        key if re.fullmatch(r"\w+(\.\w+)*", key) and len(key) < 200 else sanitized
        for key, sanitized in zip(params, sanitize_names(params), strict=True)
    ]
