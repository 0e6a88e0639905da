"""Record existing outputs in dvc.lock as the results of the installed code.

`dvc commit --force` would do that for every stage, including one whose params or data have changed
since it ran, and fails in a partly trained project. This commits only stages whose code changed.
"""

import json
from collections.abc import Sequence
from contextlib import chdir, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from dvc.dependency import loads_from
from dvc.exceptions import DvcException
from dvc.repo import Repo, lock_repo

from ddb.core.base_config import validate_config
from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.core.filesystem import compute_sha256, write_atomically
from ddb.core.params_file import flatten_dict, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.prepared_comparison import find_changed_image
from ddb.project.dvc_cache import link_cached_files
from ddb.project.upgrade import create_backup_directory, fill_missing_keys

FINGERPRINT_PREFIX, SWITCH_PREFIX = "outputs/code/", "outputs/switches/"
# `check` rewrites these, and they hold no result. The params `weights` cover outputs/weights.
IGNORED_DEPENDENCIES = (
    FINGERPRINT_PREFIX,
    *(f"outputs/{name}" for name in ("weights", "styles/none", "styles/fda", "styles/reinhard")),
)
ALWAYS_RERUN = ("register", "report")  # they train nothing
ROLE_BY_STAGE = {"prepare_source": "sources", "prepare_target": "targets"}
CATALOG_VALIDATION_KEYS = ("oracle", "report")  # the catalog's content does not depend on them


def _has_same_value(key: str, recorded: Any, values: dict[str, Any]) -> bool:
    """Whether `key` is `recorded` in `values`, once defaults replace the keys that it omits."""

    def replace(section: Any, names: list[str]) -> Any:
        return section | {names[0]: replace(section[names[0]], names[1:])} if names else recorded

    with suppress(KeyError, TypeError, UserError):
        if (candidate := replace(values, key.split("."))) != values:
            fill_missing_keys(candidate := json.loads(json.dumps(candidate)))
        return flatten_dict(candidate) == flatten_dict(values)
    return False


def _is_unchanged(stage: Any, recorded: dict[str, Any], values: dict[str, Any]) -> bool:
    """Whether the stage's command, params, inputs and outputs are those in its dvc.lock entry."""
    inputs = [e for e in recorded.get("deps", []) if not e["path"].startswith(IGNORED_DEPENDENCIES)]
    for entry in inputs + recorded.get("outs", []):
        (file,) = loads_from(stage, [entry["path"]])
        if not file.exists or file.get_hash().value != entry.get("md5"):
            return False
    for path, params in recorded.get("params", {}).items():
        for key, value in params.items():
            if path != "params.yaml":
                is_same = not any(d.status() for d in stage.params if d.def_path == path)
            else:
                is_ignored = stage.name == "catalog" and key in CATALOG_VALIDATION_KEYS
                is_same = is_ignored or _has_same_value(key, value, values)
            if not is_same:
                return False
    return bool(recorded.get("cmd") == stage.cmd)


def find_edited_new_keys(lock: dict[str, Any], values: dict[str, Any]) -> set[str]:
    """The dotted keys that differ from their default, in sections that no stage has recorded.

    The default of a section that a release added is what the existing outputs were made with.
    """
    recorded = {
        key.partition(".")[0]
        for name, entry in lock.items()
        if name != "check"  # which records every key
        for key in entry.get("params", {}).get("params.yaml", {})
    }
    edited: set[str] = set()
    for section in values.keys() - recorded:
        defaults = deepcopy({name: value for name, value in values.items() if name != section})
        with suppress(UserError):  # the section has no default
            fill_missing_keys(defaults)
            expected = flatten_dict(defaults)
            edited |= {k for k, v in flatten_dict(values).items() if expected.get(k, ...) != v}
    return edited


def has_changed_decoding(stage_name: str, values: dict[str, Any]) -> bool:
    """Whether `stage_name` prepared images that this release decodes otherwise. It logs which.

    Kept beside a dataset that is prepared later, they would add a domain shift of their own.
    """
    group, _, name = stage_name.partition("@")
    if (role := ROLE_BY_STAGE.get(group)) is None:
        return False
    with suppress(UserError):  # the stage reports it when it next runs
        schema = TargetConfig if role == "targets" else DatasetConfig
        config = validate_config(schema, values[role][name], "params.yaml")
        data_config = validate_config(DataConfig, values["data"], "params.yaml")
        directory = ProjectPaths(Path(), Path()).prepared / role / name
        if image := find_changed_image(config, data_config, directory):
            log_info(
                f"{stage_name} is not kept, because this release decodes {image} differently (see "
                "docs/images.md). `dvc repro` retrains; to keep outputs/final, copy it first."
            )
            return True
    return False


def _is_disabled(stage: Any) -> bool:
    switches = [Path(d.def_path) for d in stage.deps if d.def_path.startswith(SWITCH_PREFIX)]
    return any(path.is_file() and path.read_text() == "off" for path in switches)


def _has_outputs(stage: Any) -> bool:
    return all(output.exists for output in stage.outs)


def _find_reusable_stages(repo: Repo) -> list[str]:
    """Return the stages of ddb that are stale only through code, as are all their ancestors.

    That includes a disabled stage that has never run, such as one that the release added. Each
    stage follows its ancestors.
    """
    lock, values = read_yaml(Path("dvc.lock"))["stages"], read_yaml(Path("params.yaml"))
    if all(
        entry["path"] != "class_order.yaml" for entry in lock.get("catalog", {}).get("deps", [])
    ):
        # In format 1 the hash of data/prepared lacks this copy. The catalog stage rewrites it.
        Path("data/prepared/class_order.yaml").unlink(missing_ok=True)
    graph = repo.index.graph  # an edge points to the stage that produces an input

    def has_fingerprint(stage: Any) -> bool:
        return any(dependency.def_path.startswith(FINGERPRINT_PREFIX) for dependency in stage.deps)

    edited_keys = find_edited_new_keys(lock, values)

    def is_reusable(stage: Any) -> bool:
        if stage.name not in lock:
            return _is_disabled(stage)
        prefixes = tuple(f"{key}." for dependency in stage.params for key in dependency.params)
        if any(f"{key}.".startswith(prefixes) for key in edited_keys):
            return False
        is_complete = stage.name == "catalog" or _has_outputs(stage)  # the catalog runs again
        is_unchanged = is_complete and _is_unchanged(stage, lock[stage.name], values)
        return is_unchanged and not has_changed_decoding(stage.name, values)

    is_current: dict[Any, bool] = {}

    def visit(stage: Any) -> bool:
        if stage not in is_current:
            has_current_inputs = all(map(visit, graph.successors(stage)))
            is_current[stage] = has_current_inputs and (
                not has_fingerprint(stage) or is_reusable(stage)
            )
        return is_current[stage]

    current = set(filter(visit, graph))
    stages = [stage for stage in is_current if stage in current and has_fingerprint(stage)]
    return [stage.name for stage in stages if stage.name not in ALWAYS_RERUN]


def _commit_stages(repo: Repo, names: Sequence[str]) -> None:
    """`dvc commit --force`, with one write of dvc.lock. New disabled stages run first."""
    with lock_repo(repo):
        missing = {stage.addressing for stage in repo.index.stages if not _has_outputs(stage)}
    for name in filter(missing.__contains__, names):
        repo.reproduce([name], single_item=True)
    with lock_repo(repo):
        by_name = {stage.addressing: stage for stage in repo.index.stages}
        stages = [by_name[name] for name in names]
        for stage in stages:
            stage.save()
            stage.commit()
        if stages:
            stages[0].dvcfile.dump_stages(stages, update_pipeline=False)


def _load_training_inputs() -> list[Any]:
    catalog = json.loads(Path("data/catalog.json").read_bytes())
    return [
        catalog["classes"]["names"],
        *({k: v for k, v in catalog.get(key, {}).items() if v} for key in ("excluded", "holdout")),
    ]


def _reuse_outputs(repo: Repo, state_path: Path) -> list[str]:
    repo.reproduce(["check"], single_item=True)
    with lock_repo(repo):
        reusable = _find_reusable_stages(repo)
    # Rerunning the catalog changes its hash, which makes every later stage look stale. A call that
    # follows an interrupted one reuses its result, provided that params and data are the same.
    lock = read_yaml(Path("dvc.lock"))["stages"]
    prepared = {name: lock[name]["outs"] for name in reusable if name.startswith("prepare_")}
    key = [compute_sha256(Path("params.yaml")), prepared]
    state = json.loads(state_path.read_bytes()) if state_path.is_file() else {}
    if state.get("key") != key:
        inputs = _load_training_inputs() if "catalog" in reusable else None
        state = {"key": key, "stages": reusable, "inputs": inputs}
        write_atomically(state_path, json.dumps(state).encode())
    names: list[str] = state["stages"]
    if "catalog" in names:
        with lock_repo(repo):
            dependent = {"catalog"}
            edges = [
                (stage.addressing, other.addressing) for stage, other in repo.index.graph.edges
            ]
        while added := {name for name, producer in edges if producer in dependent} - dependent:
            dependent |= added
        independent = [name for name in names if name not in dependent]
        _commit_stages(repo, independent)
        repo.reproduce(["catalog"], single_item=True)  # a release may add outputs to it
        if _load_training_inputs() != state["inputs"]:  # e.g. it now excludes a leaked image
            names = [*independent, "catalog"]
    _commit_stages(repo, names)
    state_path.unlink()
    return names


def reuse_outputs(root: Path) -> list[str]:
    """Mark each stage that is stale only through ddb's code as up to date. Return their names."""
    if not (root / "dvc.lock").is_file():
        return []
    try:
        with chdir(root), Repo(".") as repo:
            names = _reuse_outputs(repo, create_backup_directory(root) / "reusable_stages.json")
            link_cached_files(ProjectPaths(root, root), modified_after=0)
    except DvcException as error:
        raise UserError(f"{error}. Correct that, then run `ddb upgrade --keep-outputs`") from None
    return names
