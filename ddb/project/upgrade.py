"""Migrate a project's files to PROJECT_FORMAT: plan every change in memory, then write them.

To add a format, increment PROJECT_FORMAT and the marker in dvc.yaml, store the template's previous
files in formats/<previous format>/, and add to MIGRATIONS what the template cannot express.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from ddb.config.schema import ProjectConfig
from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.errors import UserError
from ddb.core.filesystem import write_atomically
from ddb.core.params_file import OPTIONAL_KEY_PREFIXES, parse_yaml, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.core.text import read_text
from ddb.data.class_order import CLASS_ORDER_PATH, format_class_order, load_class_order
from ddb.project.create import format_ignored_inputs
from ddb.project.fingerprint import find_library_version_files
from ddb.project.format import FORMAT_KEY, PROJECT_FORMAT, read_project_format
from ddb.project.template import TEMPLATE_DIRECTORY
from ddb.project.yaml_editing import update_yaml_text

BACKUP_DIRECTORY = Path(".ddb-upgrade")
PIPELINE = "dvc.yaml"
ABSENT: Any = object()


@dataclass
class UpgradePlan:
    root: Path
    project_format: int  # before the upgrade
    contents: dict[str, bytes | None] = field(default_factory=dict)  # by path; None deletes
    summaries: dict[str, str] = field(default_factory=dict)  # by path
    notes: list[str] = field(default_factory=list)  # what the user has to review

    def read_bytes(self, name: str) -> bytes | None:
        """Return the file's content after the steps so far; None if it does not exist."""
        path = self.root / name
        return self.contents.get(name, path.read_bytes() if path.is_file() else None)

    def read_text(self, name: str) -> str:
        content = self.read_bytes(name) or b""
        return content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")

    def read_old_template(self, name: str) -> str:
        return read_text(Path(__file__).with_name("formats") / str(self.project_format) / name)

    def set_bytes(self, name: str, content: bytes | None, summary: str) -> None:
        if content != self.read_bytes(name):
            self.contents[name] = content
            self.summaries[name] = "; ".join(filter(None, [self.summaries.get(name), summary]))

    def set_text(self, name: str, text: str, summary: str) -> None:
        """Keeps the file's line endings."""
        if text != self.read_text(name):
            newline = "\r\n" if b"\r\n" in (self.read_bytes(name) or b"") else "\n"
            self.set_bytes(
                name, text.replace("\n", newline).encode(errors="surrogateescape"), summary
            )

    def set_values(self, name: str, values: dict[str, Any], summary: str) -> None:
        """Edit the YAML file `name` in place."""
        text = update_yaml_text(old_text := self.read_text(name), values)
        self.set_text(name, text, summary)
        if any(comment not in text for comment in re.findall(r"(?m)(?:^| )(#.*)", old_text)):
            self.notes.append(
                f"{name}: some comments could not be kept (e.g. because of a YAML anchor). "
                f"They are in its backup in {BACKUP_DIRECTORY}/."
            )


def fill_missing_keys(values: dict[str, Any]) -> list[str]:
    """Add the schema's default for each key that `values` omits. Return the dotted keys."""

    def fill(validated: object, section: Any, prefix: str) -> list[str]:
        is_mapping = isinstance(validated, BaseConfig | dict) and isinstance(section, dict)
        if not is_mapping or prefix.startswith(OPTIONAL_KEY_PREFIXES):
            return []
        keys = []
        for name, child in dict(validated).items():  # type: ignore[call-overload]
            if isinstance(validated, BaseConfig) and name not in section:
                section[name] = validated.model_dump(mode="json")[name]
                keys.append(prefix + name)
            else:
                keys += fill(child, section.get(name), f"{prefix}{name}.")
        return keys

    return fill(validate_config(ProjectConfig, values, "params.yaml"), values, "")


def _complete_params(plan: UpgradePlan) -> None:
    """A new key's default is the earlier behavior. In format 1, any key could be omitted."""
    values = parse_yaml(plan.read_text("params.yaml"), "params.yaml")
    if keys := fill_missing_keys(values):
        summary = f"added {', '.join(keys)}, with the defaults that were in effect"
        plan.set_values("params.yaml", values, summary)


def _note_old_soft_weight(plan: UpgradePlan) -> None:
    if parse_yaml(plan.read_text("params.yaml"), "params.yaml")["ckd"]["soft_weight"] == 0.1:
        plan.notes.append(
            "params.yaml keeps ckd.soft_weight: 0.1. The presets now use 1.0, the weight of the "
            "hard loss, so that ckd.hard=false changes only the type of the targets."
        )


def _keep_online_soft_targets(plan: UpgradePlan) -> None:
    """In format 1, `ckd.hard: false` also disabled `ckd.label_once`."""
    values = parse_yaml(plan.read_text("params.yaml"), "params.yaml")
    ckd = validate_config(ProjectConfig, values, "params.yaml").ckd
    if ckd.label_once.enabled and not ckd.hard:
        values["ckd"]["label_once"]["enabled"] = False
        summary = "set ckd.label_once.enabled to false, which ckd.hard: false used to imply"
        plan.set_values("params.yaml", values, summary)


def _note_label_loss_in_diga(plan: UpgradePlan) -> None:
    values = parse_yaml(plan.read_text("params.yaml"), "params.yaml")
    if values["diga"]["enabled"] and any(values["loss"].values()):
        plan.notes.append(
            "DiGA now trains with the section `loss` of params.yaml, as its source-only baseline "
            "already did, so its stages will retrain."
        )


def _record_class_order(plan: UpgradePlan) -> None:
    if plan.read_bytes(CLASS_ORDER_PATH.name) is None:
        content = format_class_order(load_class_order(ProjectPaths(plan.root, plan.root)))
        plan.set_bytes(CLASS_ORDER_PATH.name, content, "created; it fixes the index of each class")


def _prefer_hard_links(plan: UpgradePlan) -> None:
    """DVC creates hard links only if that type is the first, and otherwise copies each output."""
    pattern = r"(?m)^([ \t]*type *= *)\"?reflink,hardlink,copy\"?$"
    text = re.sub(pattern, r'\1"hardlink,copy"', plan.read_text(".dvc/config"))
    plan.set_text(".dvc/config", text, "set cache.type to hardlink,copy")


def _add_library_aliases(plan: UpgradePlan) -> None:
    """Placeholders for a clone, until `link_package` has run in it."""
    text = plan.read_text(".dvc/config")
    sections = (f"""['remote "ddb-{name}"']""" for name in find_library_version_files())
    if added := [
        f"{section}\n    url = ../pipelines\n" for section in sections if section not in text
    ]:
        summary = "added aliases for the versions of torch, timm and smp"
        plan.set_text(".dvc/config", text.rstrip("\n") + "\n" + "".join(added), summary)


def _update_gitignore(plan: UpgradePlan) -> None:
    text = plan.read_text(".gitignore")
    known = {*text.splitlines(), *plan.read_old_template("gitignore.txt").splitlines()}
    datasets = format_ignored_inputs(plan.root, plan.read_text("params.yaml"))
    lines = (read_text(TEMPLATE_DIRECTORY / ".gitignore") + datasets).splitlines()
    if added := [line for line in lines if line not in known]:
        # The last matching pattern decides, so the user's `!` patterns stay in effect.
        summary = "added patterns for generated files and datasets"
        plan.set_text(".gitignore", "\n".join([*added, "", text]), summary)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace_scripts(plan: UpgradePlan) -> None:
    """An edited script is kept if the release has not changed it."""
    lines = plan.read_old_template("scripts.sha256").splitlines()
    old_checksums = {name: checksum for checksum, name in map(str.split, lines)}
    scripts = {
        path.name: path.read_bytes() for path in (TEMPLATE_DIRECTORY / "pipelines").glob("*.py")
    }
    for name in sorted({*scripts, *(path.name for path in plan.root.glob("pipelines/*.py"))}):
        path, content = f"pipelines/{name}", scripts.get(name)
        text = plan.read_text(path)
        checksum = _hash_bytes(text.encode(errors="surrogateescape"))
        if plan.read_bytes(path) is None or checksum == old_checksums.get(name):
            plan.set_bytes(path, content, "removed" if content is None else "updated")
        elif content is None:
            if re.search(r"(?m)^\s*(from|import) ddb\.", text):
                plan.notes.append(
                    f"{path} is yours, and is unchanged. It imports internal modules of ddb, "
                    "which may have been renamed."
                )
        elif text != content.decode() and _hash_bytes(content) != old_checksums.get(name):
            plan.set_bytes(path, content, "replaced")
            plan.notes.append(
                f"{path} had your edits, and was replaced because ddb's internal modules have "
                f"changed. Reapply them from its backup in {BACKUP_DIRECTORY}/."
            )


def merge_values(base: Any, user: Any, new: Any, key: str, conflicts: list[str]) -> Any:
    """Three-way merge. Where both sides changed a value, keep `user` and append to `conflicts`."""
    if user == base:
        return new
    if new in (base, user):
        return user
    if isinstance(user, dict) and isinstance(new, dict):
        base = base if isinstance(base, dict) else {}
        merged = {
            name: merge_values(
                base.get(name, ABSENT),
                user.get(name, ABSENT),
                new.get(name, ABSENT),
                f"{key}.{name}".lstrip("."),
                conflicts,
            )
            for name in user | new
        }
        return {name: value for name, value in merged.items() if value is not ABSENT}
    if isinstance(user, list) and isinstance(new, list):
        base = base if isinstance(base, list) else []
        kept = [item for item in user if item in new or item not in base]
        return kept + [item for item in new if item not in base and item not in user]
    conflicts.append(key)
    return user


def _merge_pipeline(plan: UpgradePlan) -> None:
    texts = [plan.read_old_template("pipeline.yaml"), plan.read_text(PIPELINE)]
    texts.append(read_text(TEMPLATE_DIRECTORY / PIPELINE))
    if texts[0] == texts[1]:
        plan.set_text(PIPELINE, texts[2], "updated")
        return
    base, user, new = (parse_yaml(text, PIPELINE) for text in texts)
    conflicts: list[str] = []
    merged = merge_values(base, user, new, "", conflicts)
    check = merged["stages"]["check"]
    if not isinstance(meta := check.get("meta", {}), dict):
        meta = {"description": meta}
        conflicts.remove("stages.check.meta")
    marker = {FORMAT_KEY: PROJECT_FORMAT}
    check["meta"] = marker | meta | marker  # first, as FORMAT_PATTERN stops at a `#` in a value
    plan.set_values(PIPELINE, merged, "merged with your edits")
    plan.notes += [
        f"{PIPELINE}: both you and this release changed {key}. Yours is kept; compare it with "
        f"{TEMPLATE_DIRECTORY / PIPELINE}."
        for key in conflicts
    ]


Migration = Callable[[UpgradePlan], None]
# By the format that they produce. Each must change nothing in its own result.
MIGRATIONS: dict[int, list[Migration]] = {
    2: [
        _note_old_soft_weight,
        _keep_online_soft_targets,
        _record_class_order,
        _prefer_hard_links,
        _add_library_aliases,
    ],
    4: [_note_label_loss_in_diga],
}
# These go from any earlier format directly to the installed template.
TEMPLATE_MIGRATIONS: list[Migration] = [_update_gitignore, _replace_scripts, _merge_pipeline]


def plan_upgrade(root: Path) -> UpgradePlan:
    """Return the changes that the project `root` needs, without writing any."""
    stages = read_yaml(root / PIPELINE).get("stages")
    if not isinstance(stages, dict) or not isinstance(stages.get("check"), dict):
        raise UserError(f"{root / PIPELINE} has no stage `check`, so it is not a ddb pipeline")
    plan = UpgradePlan(root, read_project_format(root))
    if plan.project_format < PROJECT_FORMAT:
        read_yaml(root / "params.yaml")  # for its errors
        formats = range(plan.project_format + 1, PROJECT_FORMAT + 1)
        migrations = [migration for number in formats for migration in MIGRATIONS.get(number, [])]
        for migration in [_complete_params, *migrations, *TEMPLATE_MIGRATIONS]:
            migration(plan)
    return plan


def create_backup_directory(root: Path) -> Path:
    (directory := root / BACKUP_DIRECTORY).mkdir(exist_ok=True)
    write_atomically(directory / ".gitignore", b"*\n")
    return directory


def _back_up_file(root: Path, name: str) -> None:
    """Never overwrites the backup of another version of the file."""
    content, directory = (root / name).read_bytes(), create_backup_directory(root)
    backups = (directory / f"{name}.{number}.bak" for number in count(1))
    backup = next(path for path in backups if not path.exists() or path.read_bytes() == content)
    backup.parent.mkdir(exist_ok=True)
    write_atomically(backup, content)


def apply_upgrade(plan: UpgradePlan) -> None:
    """Write the plan. dvc.yaml holds the format and is last, so an interrupted upgrade reruns."""
    for name in sorted(plan.contents, key=lambda name: name == PIPELINE):
        path, content = plan.root / name, plan.contents[name]
        if path.is_file():
            _back_up_file(plan.root, name)
        if content is None:
            path.unlink()
        else:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path.resolve(), content)
