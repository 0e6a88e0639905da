"""Find the project that contains the working directory."""

from pathlib import Path

from ddb.core.errors import UserError


def find_project_root() -> Path:
    working_directory = Path.cwd().resolve()
    for directory in (working_directory, *working_directory.parents):
        if (directory / ".dvc").is_dir():
            return directory
    raise UserError(f"{working_directory} is in no project; go to one, or make one with `ddb init`")
