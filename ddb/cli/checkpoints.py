"""ddb checkpoints"""

import time
from pathlib import Path

from ddb.core.console import log_info, print_table
from ddb.core.errors import UserError, format_truncated_list
from ddb.engine.checkpoint_directory import (
    FINISHED_NAME,
    is_locked,
    list_checkpoint_directories,
    read_saved_steps,
    remove_checkpoint,
)
from ddb.project.root import find_project_root


def run_checkpoints(names: list[str], remove_all: bool) -> None:
    directories = {path.name: path for path in list_checkpoint_directories(find_project_root())}
    if unknown := [name for name in names if name not in directories]:
        raise UserError(
            f"there is no checkpoint {format_truncated_list(unknown)}; `ddb checkpoints` lists them"
        )
    for name in directories if remove_all else names:
        is_removed = remove_checkpoint(directories[name])
        log_info(f"Removed {name}." if is_removed else f"Kept {name}: its stage is running.")
    if names or remove_all:
        return
    if directories:
        header = ["name", "step", "saved", "MB", "stage"]
        print_table("Checkpoints", header, map(_build_table_row, directories.values()))
    else:
        log_info("There are no checkpoints.")


def _build_table_row(directory: Path) -> list[object]:
    saved_step, total_steps = read_saved_steps(directory)
    step = f"{saved_step} of {total_steps}" if saved_step else "none"
    saved_at = time.strftime("%Y-%m-%d %H:%M", time.localtime(directory.stat().st_mtime))
    byte_count = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    idle_state = "finished" if (directory / FINISHED_NAME).exists() else "stopped"
    state = "running" if is_locked(directory) else idle_state
    return [directory.name, step, saved_at, byte_count / 1e6, state]
