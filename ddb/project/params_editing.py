"""Change the datasets and settings in the params.yaml of an existing project."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ddb.config.model_validation import validate_models
from ddb.config.schema import validate_project_config
from ddb.core.console import log_info
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.filesystem import write_atomically
from ddb.core.params_file import PARAMS_PATH, flatten_dict, read_yaml
from ddb.core.text import read_text
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.dvcignore import find_dvcignore_problems
from ddb.project.configure import (
    GENERATED_PATH_PREFIX,
    apply_override,
    build_dataset_entries,
    inspect_dataset,
)
from ddb.project.create import format_ignored_inputs
from ddb.project.format import validate_project_format
from ddb.project.yaml_editing import update_yaml_text

BENCHMARK_KEYS = ("layout", "scale", "val_scale", "val_mask_scale")


def edit_project_params(
    root: Path,
    datasets: Mapping[str, list[Path] | None],
    settings: list[str],
    caller: str,
    dataset_keys: Mapping[Path, Mapping[str, object]] | None = None,
) -> None:
    """Write the arguments of `caller` to params.yaml, keeping its comments, if the result is valid.

    `datasets` has all paths of `sources` and `targets`, or None for a role that stays as it is.
    `dataset_keys` has further keys for the entry of a new dataset, by its path.
    """
    validate_project_format(root)
    path = root / PARAMS_PATH
    old_values, values, old_text = read_yaml(path), read_yaml(path), read_text(path)
    for role, paths in datasets.items():
        if paths is not None:
            _replace_datasets(values, role, paths, root, dataset_keys or {})
    for setting in settings:
        if not _is_completed_removal(setting, values):
            apply_override(setting, values)
    if values == old_values:
        return

    config = validate_project_config(values, f"{path} with the arguments of {caller}")
    validate_models(config)
    for role, entries in (("sources", config.sources), ("targets", config.targets)):
        for name, dataset in entries.items():
            is_changed = values[role][name] != (old_values.get(role) or {}).get(name)
            if is_changed and Path(dataset.path).is_absolute():
                if root.is_relative_to(dataset.path):
                    raise UserError(f"{root} is inside the dataset {dataset.path}; move it out")
                raise_for_problems(find_dvcignore_problems(Path(dataset.path), root), dataset.path)
                inspect_dataset(f"{role}.{name}", dataset, values[role][name])
    text = update_yaml_text(old_text, values)
    with (root / ".gitignore").open("a+b") as gitignore:
        gitignore.seek(0)
        existing_lines = gitignore.read().splitlines()
        for line in os.fsencode(format_ignored_inputs(root, text)).splitlines():
            if line not in existing_lines:
                gitignore.write(b"\n" + line + b"\n")
    write_atomically(path, text.encode())
    before, after = flatten_dict(old_values), flatten_dict(values)
    if keys := [key for key in before | after if before.get(key, ...) != after.get(key, ...)]:
        log_info(f"Changed {format_truncated_list(keys)} in {path}.")


def _replace_datasets(
    values: dict[str, Any],
    role: str,
    paths: list[Path],
    root: Path,
    dataset_keys: Mapping[Path, Mapping[str, object]],
) -> None:
    """Make `paths` the datasets of `role`. One that is already there keeps its name and keys."""
    old_entries = values.get(role) or {}
    old_paths = {
        name: (root / str(entry.get("path"))).resolve() if isinstance(entry, dict) else None
        for name, entry in old_entries.items()
    }
    entries = {name: old_entries[name] for name, path in old_paths.items() if path in paths}
    removed = {
        name: entry for name, entry in old_entries.items() if old_paths[name] not in (*paths, None)
    }
    # A benchmark at a new path keeps its image sizes.
    benchmarks = {
        name: {key: entry[key] for key in BENCHMARK_KEYS if key in entry}
        for name, entry in removed.items()
        if "layout" in entry
    }
    new_paths = [path for path in paths if path not in old_paths.values()]
    for name, entry in build_dataset_entries(new_paths, benchmarks, role[:-1]).items():
        while name in entries:
            name += f"_{len(entries) + 1}"
        entries[name] = entry | copy.deepcopy(dict(dataset_keys.get(Path(entry["path"]), {})))
    values[role] = entries
    for entry in removed.values():
        if (path := str(entry.get("path"))).startswith(GENERATED_PATH_PREFIX):
            (values.get("generate") or {}).pop(path.removeprefix(GENERATED_PATH_PREFIX), None)


def _is_completed_removal(setting: str, values: Any) -> bool:
    """Whether `setting` removes a key that its section lacks, as when a call is repeated."""
    if not setting.startswith("~"):
        return False
    *section_names, key = setting[1:].split(".")
    for name in section_names:
        values = values.get(name) if isinstance(values, dict) else None
    return isinstance(values, dict) and key not in values


def format_setting(key: str, value: object) -> str:
    """The argument of `ddb init --set` for one item of `overrides`. JSON is valid YAML."""

    def convert_to_json(item: object) -> object:
        if isinstance(item, os.PathLike):
            return str(Path(item).expanduser().resolve())
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        raise UserError(f"overrides[{key!r}]: params.yaml cannot hold a {type(item).__name__}")

    if not isinstance(key, str) or "=" in key:
        raise UserError(f"overrides has the key {key!r}; expected a dotted key like 'train.steps'")
    if key.startswith("~"):
        return key
    return f"{key}={json.dumps(value, ensure_ascii=False, default=convert_to_json)}"
