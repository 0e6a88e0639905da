"""Render a new project's params.yaml from a preset, the user's datasets and overrides."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddb.config.model_validation import validate_models
from ddb.config.schema import validate_project_config
from ddb.core.band_matching import validate_matching_bands
from ddb.core.console import log_info, print_notes
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.params_file import flatten_dict, parse_yaml
from ddb.core.text import make_printable
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.dvcignore import find_dvcignore_problems
from ddb.ingestion.layouts.layout_detection import detect_layout
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import select_role_splits
from ddb.project.autoconfig import Autoconfiguration
from ddb.project.hardware import select_hardware_preset
from ddb.project.template import format_params, load_preset

GENERATED_PATH_PREFIX = "data/generated/"
CONFIG_ORIGIN = "the preset with your settings"


def select_default_preset(has_datasets: bool, overrides: Sequence[str]) -> str:
    if not has_datasets:
        return "demo"
    device = _parse_user_values(overrides).get("runtime.device", "auto")
    preset, reason = select_hardware_preset(str(device))
    log_info(f"The preset is {preset}, because {reason}.")
    return preset


def _parse_user_values(overrides: Sequence[str]) -> dict[str, Any]:
    """The values that `overrides` set, by the dotted key of each leaf."""
    values: dict[str, Any] = {}
    for override in overrides:
        if not override.startswith("~"):
            apply_override(override, values)
    return flatten_dict(values)


def render_params_file(
    root: Path,
    preset: str,
    sources: Sequence[Path],
    targets: Sequence[Path],
    overrides: Sequence[str],
) -> str:
    """The text of params.yaml. Raises if an override is invalid or a dataset cannot be indexed."""
    values = load_preset(preset)
    for role, paths in (("sources", sources), ("targets", targets)):
        if paths:
            values[role] = build_dataset_entries(paths, dict(values[role]), role[:-1])
    used_paths = {
        entry["path"] for role in ("sources", "targets") for entry in values[role].values()
    }
    values["generate"] = {
        k: v for k, v in values["generate"].items() if GENERATED_PATH_PREFIX + k in used_paths
    }
    for override in overrides:
        apply_override(override, values)
    diga = values.get("diga")
    is_generalization = isinstance(diga, dict) and diga.get("mode") == "generalisation"
    for role in ("sources",) if is_generalization else ("sources", "targets"):
        if not values.get(role):
            raise UserError(f"the preset {preset} has no data of its own; give --{role[:-1]} PATH")

    config = validate_project_config(values, CONFIG_ORIGIN)
    values["data"]["scale"] = config.data.scale.dump_params()
    indices: dict[str, DatasetIndex] = {}
    for role, datasets in (("sources", config.sources), ("targets", config.targets)):
        for name, dataset in datasets.items():
            if Path(dataset.path).is_absolute():
                raise_for_problems(find_dvcignore_problems(Path(dataset.path), root), dataset.path)
                key = f"{role}.{name}"
                indices[key] = inspect_dataset(
                    key, dataset.apply_defaults(config.data), values[role][name]
                )
            elif not dataset.path.startswith(GENERATED_PATH_PREFIX):
                values[role][name]["path"] = absolute_path = str(root.resolve() / dataset.path)
                log_info(
                    f"{role}.{name}: put it in {absolute_path}, or change its path in params.yaml."
                )
    validate_matching_bands({key: index.intensity for key, index in indices.items()})
    user_keys = _parse_user_values(overrides)
    if reasons := Autoconfiguration(preset, values, config, user_keys, indices).apply():
        config = validate_project_config(values, CONFIG_ORIGIN)
    validate_models(config)
    for line in reasons:
        log_info(line)
    return format_params(preset, values, reasons)


def build_dataset_entries(
    paths: Sequence[Path], preset_entries: dict[str, Any], role: str
) -> dict[str, Any]:
    """A known benchmark inherits the preset's entry for it, which has the paper's image sizes."""
    entries: dict[str, Any] = {}
    for path in paths:
        layout = detect_layout(path)
        is_known = layout != "folder"
        family = layout.partition("-")[0]
        name = next(
            (k for k, v in preset_entries.items() if is_known and v["layout"].startswith(family)),
            "",
        )
        entry = dict(preset_entries.pop(name, {}))
        name = name or _slugify_dataset_name(path.resolve().name, role)
        while name in entries:
            name += f"_{len(entries) + 1}"
        # Absolute, because DVC runs queued experiments in a copy of the project.
        entries[name] = entry | {"path": make_printable(str(path.resolve())), "layout": "auto"}
    return entries


def _slugify_dataset_name(directory_name: str, role: str) -> str:
    ascii_name = (
        unicodedata.normalize("NFKD", directory_name).encode("ascii", "ignore").decode().lower()
    )
    slug = "_".join(re.findall(r"[a-z0-9]+", ascii_name))[:28]
    return slug if slug[:1].isalpha() else f"{role}_{slug}".rstrip("_")


def apply_override(override: str, values: Any) -> None:
    """KEY=VALUE sets or adds a key, and ~KEY removes one, as with DVC's -S."""
    key, has_value, text = override.partition("=")
    if bool(has_value) == key.startswith("~"):
        raise UserError(f"--set {override}: write KEY=VALUE, or ~KEY to remove a key")
    *sections, leaf_key = key.strip().lstrip("+~").split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"--set {override}: {section} is a value, not a section")
    if has_value:
        values[leaf_key] = parse_yaml(text, f"--set {override}")
    elif leaf_key in values:
        del values[leaf_key]
    else:
        raise UserError(f"--set {override}: there is no such key; allowed: {', '.join(values)}")


def _find_untracked_directories(dataset: DatasetIndex, root: Path) -> list[Path]:
    """The directories of the dataset's files that a symlink leads to, outside `root`."""
    paths = [path for entry in dataset.list_entries() for path in (entry.image, entry.mask)]
    parents = {path.parent for path in paths if isinstance(path, Path)}
    return sorted(path for path in parents if not path.resolve().is_relative_to(root.resolve()))


def inspect_dataset(key: str, dataset: DatasetConfig, entry: dict[str, Any]) -> DatasetIndex:
    """Print a dataset's summary, and write its detected layout into `entry`."""
    dataset_index = select_role_splits(scan_dataset(dataset), dataset)
    raise_for_problems(dataset_index.problems, dataset.path)
    log_info(f"{key}: {dataset_index.format_summary()}")
    if dataset_index.table:
        log_info(f"  classes: {', '.join(dataset_index.table.classes.names)}")
    print_notes({**dataset_index.notes, **dataset_index.unpaired})
    if directories := _find_untracked_directories(dataset_index, Path(dataset.path)):
        role, _, name = key.partition("s.")
        log_info(
            "  DVC does not notice changes behind the symlinks of "
            f"{format_truncated_list(directories, 3)}; after one, run "
            f"`dvc repro --force --single-item prepare_{role}@{name}`"
        )
    entry["layout"] = dataset_index.layout
    if dataset_index.mask_suffix:
        entry["mask_suffix"] = dataset_index.mask_suffix
    return dataset_index
