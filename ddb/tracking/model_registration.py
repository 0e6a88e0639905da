"""Describe outputs/final, and queue it for MLflow's registry."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ddb.core.base_config import BaseConfig
from ddb.core.errors import UserError
from ddb.core.filesystem import compute_sha256, write_atomically
from ddb.core.model_names import FINAL, flatten_model_name, split_model_name
from ddb.core.paths import ProjectPaths
from ddb.evaluation.metrics import Scores
from ddb.evaluation.records import StageRecord, find_run_key, read_record
from ddb.tracking.model_packaging import (
    METADATA_FILE,
    WEIGHTS_FILE,
    compute_package_digest,
    save_package,
)
from ddb.tracking.outbox import Outbox, get_timestamp_ms
from ddb.tracking.run import build_score_metrics
from ddb.tracking.variant import get_variant_tags

REGISTRATION_FILE = "registered.txt"  # below outputs/
REPAIR_HINT = "run `dvc checkout` or `dvc repro`, then `ddb sync`"


class Registration(BaseConfig):
    """The model that the alias was last set to.

    It is an output that DVC does not cache. So after DVC has restored another final model, it
    differs from dvc.lock and the stage `register` runs again.
    """

    checksum: str  # of METADATA_FILE
    model: str  # r1/student, or FINAL if it is none of the project's models
    run: str  # the key of the training run
    classes: list[str]
    scores: dict[str, Scores] | None  # by target; None if unknown


def _read_class_names(model_directory: Path) -> list[str]:
    """Read the final model's class names, and verify the checksum of its weights."""
    try:
        metadata = json.loads((model_directory / METADATA_FILE).read_bytes())
        if metadata["weights_sha256"] not in (None, compute_sha256(model_directory / WEIGHTS_FILE)):
            raise ValueError(f"{WEIGHTS_FILE} does not match the checksum in {METADATA_FILE}")
        return metadata["classes"]["names"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{model_directory} is damaged ({error}); {REPAIR_HINT}") from None


def _find_selected_model(paths: ProjectPaths, metadata_checksum: str) -> str:
    """After an interrupted pipeline, the selected model and its record may be newer than FINAL."""
    try:
        model = json.loads(paths.selection.read_bytes())["model"]
        is_current = compute_sha256(paths.outputs / model / METADATA_FILE) == metadata_checksum
        return model if is_current and find_run_key(paths, model) else FINAL
    except (OSError, ValueError, KeyError, TypeError):
        return FINAL


def describe_final_model(
    paths: ProjectPaths, get_scores: Callable[[str], dict[str, Scores] | None]
) -> Registration:
    """`get_scores` takes the name of a model below outputs/."""
    classes = _read_class_names(paths.outputs / FINAL)
    metadata_checksum = compute_sha256(paths.outputs / FINAL / METADATA_FILE)
    model = _find_selected_model(paths, metadata_checksum)
    return Registration(
        checksum=metadata_checksum,
        model=model,
        run=find_run_key(paths, model) or metadata_checksum[:32],
        classes=classes,
        scores=get_scores(model),
    )


def read_recorded_scores(paths: ProjectPaths, model: str) -> dict[str, Scores] | None:
    """None if they were computed on labels other than the targets' current ones."""
    record = StageRecord() if model == FINAL else read_record(paths, model)
    is_current = (
        paths.target_labels.is_file() and record.scored_on == paths.target_labels.read_text("utf-8")
    )
    return record.scores if is_current else None


def load_registration(paths: ProjectPaths) -> Registration:
    """Describe outputs/final without scoring it."""
    current = describe_final_model(paths, partial(read_recorded_scores, paths))
    try:
        previous = Registration.model_validate_json(
            (paths.outputs / REGISTRATION_FILE).read_bytes()
        )
    except (OSError, ValueError):
        return current
    return previous if current.scores is None and previous.checksum == current.checksum else current


def _describe_replacement_run(paths: ProjectPaths, model: str) -> dict[str, Any]:
    """Run metadata for a training run that is in neither the store nor the outbox."""
    stage, round_name = split_model_name(model)
    tags = {"stage": stage, "round": round_name or "none"}
    tags |= {
        tag: value for tag, value in get_variant_tags(paths).items() if value and model != FINAL
    }
    title = f"{flatten_model_name(model)} ({tags.get('variant', 'unknown variant')})"[:250]
    return {"title": title, "tags": tags, "inputs": {}, "started": get_timestamp_ms()}


def queue_registration(
    paths: ProjectPaths, outbox: Outbox, registration: Registration, takes_alias: bool
) -> str:
    """Return the digest that the model version will have as a tag."""
    digest, scores = compute_package_digest(paths.outputs / FINAL), registration.scores
    duplicates = [
        entry for entry in outbox.get_pending_versions() if entry.value["digest"] == digest
    ]
    with outbox.create_directory() as directory:
        save_package(paths.outputs / FINAL, registration.classes, directory)
        request = {
            "digest": digest,
            "model": flatten_model_name(registration.model),
            "classes": registration.classes,
            "metrics": None if scores is None else build_score_metrics(scores),
            "takes_alias": takes_alias,
        }
        run_metadata = _describe_replacement_run(paths, registration.model)
        outbox.add_version(registration.run, run_metadata, directory, request)
    if takes_alias:  # so retries while the store is down keep one copy
        outbox.mark_sent(duplicates)
    write_atomically(paths.outputs / REGISTRATION_FILE, registration.model_dump_json().encode())
    return digest
