"""Create a git and DVC project."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ddb.core.console import log_info
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.params_file import PARAMS_PATH, parse_yaml
from ddb.data.class_order import CLASS_ORDER_PATH, format_class_order
from ddb.project.link import link_package
from ddb.project.template import TEMPLATE_DIRECTORY

TEMPLATE_FILES = ("dvc.yaml", ".dvc/.gitignore")
# Not in the template, because DVC fails to hash a package that holds a .dvcignore.
DVCIGNORE = "__pycache__/\n*.pyc\n.DS_Store\nThumbs.db\n"
PROJECT_FILES = (
    "params.yaml",
    "dvc.yaml",
    "pipelines",
    ".dvc",
    ".dvcignore",
    CLASS_ORDER_PATH.name,
)


def validate_project_directory(root: Path, datasets: Sequence[Path]) -> None:
    if root.is_file():
        raise UserError(f"{root} is a file; name a directory for the project")
    if existing_names := [
        name for name in (*PROJECT_FILES, "outputs", "reports") if (root / name).exists()
    ]:
        raise UserError(
            f"{root} already has {format_truncated_list(existing_names)}; name a new directory"
        )
    for dataset in datasets:
        if root.resolve().is_relative_to(dataset.resolve()):
            raise UserError(f"{root} is inside the dataset {dataset}; put the project beside it")
    if not shutil.which("git"):
        raise UserError("DVC needs git, which is not installed; install it first")


def create_project(root: Path, params_text: str) -> None:
    (root / ".dvc").mkdir(parents=True)
    (root / "params.yaml").write_text(params_text, "utf-8")
    (root / ".dvcignore").write_text(DVCIGNORE)
    (root / CLASS_ORDER_PATH).write_bytes(format_class_order({}))
    for name in TEMPLATE_FILES:
        shutil.copyfile(TEMPLATE_DIRECTORY / name, root / name)
    shutil.copytree(
        TEMPLATE_DIRECTORY / "pipelines",
        root / "pipelines",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # Until `link_package` has run in a clone, the alias only has to name something that exists.
    config = (
        (TEMPLATE_DIRECTORY / ".dvc/config")
        .read_text()
        .replace("url = ../ddb", "url = ../pipelines")
    )
    (root / ".dvc/config").write_text(config)
    with (root / ".gitignore").open("ab") as gitignore:
        gitignore.write(
            b"\n" * bool(gitignore.tell()) + (TEMPLATE_DIRECTORY / ".gitignore").read_bytes()
        )
        gitignore.write(os.fsencode(format_ignored_inputs(root, params_text)))
    link_package(root)
    _create_initial_commit(root)


def format_ignored_inputs(root: Path, params_text: str) -> str:
    """Lines of .gitignore for the datasets that lie inside the project."""
    values, root = parse_yaml(params_text, PARAMS_PATH), root.resolve()
    entries = [entry for role in ("sources", "targets") for entry in (values[role] or {}).values()]
    paths = {Path(entry["path"]) for entry in entries}
    relative_paths = sorted(path.relative_to(root) for path in paths if path.is_relative_to(root))
    return "".join("/" + re.sub(r"([\\*?\[ ])", r"\\\1", str(p)) + "\n" for p in relative_paths)


def _create_initial_commit(root: Path) -> None:
    files = ["--", *PROJECT_FILES, ".gitignore"]
    for command in (["init"], ["add", *files], ["commit", "-m", "Start a ddb project", *files]):
        process = subprocess.run(
            ["git", *command], cwd=root, capture_output=True, encoding="utf-8", errors="replace"
        )
        if process.returncode and command[0] != "commit":
            raise UserError(f"git {command[0]} failed in {root}: {process.stderr.strip()}")
        if process.returncode:
            log_info(
                "git did not make the first commit, which `dvc exp run` needs. Set user.name and "
                "user.email with `git config`, then run `git commit` in the project."
            )
