"""The index of each class in a project's models, which stays fixed when its datasets change."""

import io
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from ruamel.yaml import YAML

from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.classes import IGNORE_NAME, MAX_CLASSES, Classes, normalize_class_name
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.filesystem import write_atomically
from ddb.core.model_names import FINAL
from ddb.core.params_file import parse_yaml
from ddb.core.paths import ProjectPaths
from ddb.core.text import read_text

CLASS_ORDER_PATH = Path("class_order.yaml")
HEADER = (
    "# The classes in index order, each with the dataset classes that classes.rename maps to it.\n"
    "# `dvc repro` appends new classes. Commit this file; remove its entries to number them anew.\n"
)
RETIRED_COLOR = "#000000"
ClassOrder = dict[str, list[str]]  # class name -> its aliases


class ClassOrderFile(BaseConfig):
    classes: ClassOrder = Field(max_length=MAX_CLASSES)


class OutputWithClasses(BaseModel):
    classes: Classes


def apply_class_order(
    order: ClassOrder, classes: Classes, dataset_names: Sequence[str]
) -> tuple[Classes, ClassOrder]:
    """Give `classes` the indices of `order`; return them, and `order` with the new ones appended.

    `dataset_names` are the sources' class names before renaming; new classes follow their order.
    A renamed class keeps its index. A class that no source has any more keeps it as `unseen`.
    """
    colors = dict(zip(map(normalize_class_name, classes.names), classes.colors, strict=True))
    aliases: dict[str, list[str]] = {}
    for name in dataset_names:
        if (key := normalize_class_name(classes.apply_rename(name))) in colors:
            aliases.setdefault(key, []).extend([name] * (normalize_class_name(name) != key))
    ordered_keys = set(map(normalize_class_name, order))
    unassigned = {
        normalize_class_name(n): n
        for n in classes.names
        if normalize_class_name(n) not in ordered_keys
    }

    entries = []
    for name, old_aliases in order.items():
        if normalize_class_name(name) in colors:
            name = (
                new
                if normalize_class_name(new := classes.apply_rename(name))
                == normalize_class_name(name)
                else name
            )
        else:
            successors = (
                normalize_class_name(classes.apply_rename(old)) for old in (name, *old_aliases)
            )
            name = next((unassigned.pop(key) for key in successors if key in unassigned), name)
        entries.append((name, aliases.get(normalize_class_name(name), old_aliases)))
    entries += [(unassigned[key], aliases[key]) for key in aliases if key in unassigned]
    if len(entries) > MAX_CLASSES:
        raise UserError(
            f"{CLASS_ORDER_PATH} would hold {len(entries)} classes, and the limit is "
            f"{MAX_CLASSES}; "
            "remove those that no source has any more from it"
        )

    names = [name for name, _ in entries]
    while (
        normalize_class_name(names[-1]) not in colors
    ):  # trailing retired classes need no placeholder
        names.pop()
    seen = colors.keys() - map(normalize_class_name, classes.unseen)
    ordered = Classes(
        names=names,
        colors=[colors.get(normalize_class_name(name), RETIRED_COLOR) for name in names],
        unseen=[name for name in names if normalize_class_name(name) not in seen],
        rename=classes.rename,
    )
    return ordered, {name: sorted(set(members)) for name, members in entries}


def load_class_order(paths: ProjectPaths) -> ClassOrder:
    """Read CLASS_ORDER_PATH or, in a project without that file, the classes in its outputs."""
    # The temporary copy of an experiment lacks the files that git does not track.
    for root in (paths.workspace, paths.root):
        if (path := root / CLASS_ORDER_PATH).is_file():
            return _read_order_file(path)
    for path in (paths.outputs / FINAL / "model.json", paths.catalog):
        with suppress(OSError, ValidationError):
            classes = OutputWithClasses.model_validate_json(path.read_bytes()).classes
            return {
                name: sorted(old for old, new in classes.rename.items() if new == name)
                for name in classes.names
            }
    return {}


def _read_order_file(path: Path) -> ClassOrder:
    values = parse_yaml(read_text(path), path)
    if isinstance(values, list):
        values = dict.fromkeys(map(str, values))
    if isinstance(values, dict):
        values = {name: aliases or [] for name, aliases in values.items()}
    order = validate_config(ClassOrderFile, {"classes": values}, path).classes
    keys = [normalize_class_name(name) for name in order]
    if invalid := [
        name for name in order if [IGNORE_NAME, *keys].count(normalize_class_name(name)) > 1
    ]:
        raise UserError(
            f"{path}: {format_truncated_list(invalid)}: list each class once, and never `ignore`"
        )
    return order


def format_class_order(order: ClassOrder) -> bytes:
    yaml, stream = YAML(), io.BytesIO()
    yaml.default_flow_style, yaml.width = None, 4096
    if order:
        yaml.dump(order, stream)
    return HEADER.encode() + stream.getvalue()


def save_class_order(paths: ProjectPaths, order: ClassOrder) -> None:
    """Write `order`. A DVC experiment keeps the existing file, so its classes reserve no index."""
    path = paths.workspace / CLASS_ORDER_PATH
    recorded = _read_order_file(path) if path.is_file() else None
    is_changed = recorded is None or list(recorded.items()) != list(order.items())
    if is_changed and not (recorded and "DVC_EXP_NAME" in os.environ):
        write_atomically(path, format_class_order(order))
    # The catalog stage depends on this directory, and DVC hashes dependencies after a stage has
    # run. So this copy puts the order into the run cache's key, even if `path` is not written.
    paths.prepared.mkdir(parents=True, exist_ok=True)
    write_atomically(paths.prepared / CLASS_ORDER_PATH, format_class_order(order))


def sort_sources(paths: ProjectPaths, names: Collection[str]) -> list[str]:
    """Sort the previous run's sources first, which keeps its indices if no file records them."""
    lock = paths.lock
    if len(names) < 2 or not lock.is_file():
        return sorted(names)
    stages = (parse_yaml(read_text(lock), lock) or {}).get("stages", {})
    previous = stages.get("catalog", {}).get("params", {}).get("params.yaml", {}).get("sources")
    return sorted(names, key=lambda name: (name not in (previous or ()), name))
