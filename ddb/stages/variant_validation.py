"""Reject an experiment that would only repeat its baseline under another name."""

import os
from contextlib import suppress
from typing import Any

from ddb.config.schema import ProjectConfig
from ddb.core.base_config import validate_config
from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.core.params_file import PARAMS_PATH, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.models.segmenter import Segmenter
from ddb.project.unused_keys import find_changed_keys, find_unused_keys
from ddb.tracking.variant import read_committed_params


def validate_variant(paths: ProjectPaths, config: ProjectConfig, network: Segmenter) -> None:
    """Compare with the committed params.yaml, and with that of the last run, which may be newer."""
    changed = _find_changes(config, read_committed_params(paths))
    since_last_run = _find_changes(config, _read_locked_params(paths))
    unused = find_unused_keys(config, network)
    messages = {
        key: f"{key} has no effect, because {unused[key]}" for key in changed if key in unused
    }
    # A key that has returned to its committed value has no message, so it is never rejected.
    for keys in (changed, since_last_run):
        if keys and messages.keys() >= set(keys) and "DVC_EXP_NAME" in os.environ:
            raise UserError(
                "this variant would train the same models as its baseline:\n  "
                + "\n  ".join(messages[key] for key in keys)
                + "\nAlso change the setting that turns the key on. Without --temp or --queue, "
                f"DVC has left the new value in {PARAMS_PATH}"
            )
    for message in messages.values():
        log_info(f"{message}.")


def _find_changes(config: ProjectConfig, baseline_values: Any) -> list[str]:
    try:
        return find_changed_keys(
            config, validate_config(ProjectConfig, baseline_values, PARAMS_PATH)
        )
    except UserError:  # there is no valid baseline
        return []


def _read_locked_params(paths: ProjectPaths) -> Any:
    with suppress(UserError, KeyError):
        return read_yaml(paths.lock)["stages"]["check"]["params"][str(PARAMS_PATH)]
    return None
