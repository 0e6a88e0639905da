"""The format version of a project's files, which dvc.yaml records in the `check` stage's `meta`."""

import re
from pathlib import Path

from ddb.core.errors import UserError

PROJECT_FORMAT = 4
FORMAT_KEY = "ddb_project_format"
# Every stage reads the marker, and a pattern is far faster than parsing dvc.yaml.
FORMAT_PATTERN = re.compile(rf"""^[^#\n]*\b{FORMAT_KEY}["']?\s*:\s*["']?(\d+)""", re.MULTILINE)


def read_project_format(root: Path) -> int:
    """Return the format that root/dvc.yaml declares; 1 if it has no marker.

    Raises UserError if the format is newer than PROJECT_FORMAT.
    """
    match = FORMAT_PATTERN.search((root / "dvc.yaml").read_text("utf-8", errors="replace"))
    project_format = int(match[1]) if match else 1
    if project_format > PROJECT_FORMAT:
        raise UserError(
            f"dvc.yaml has {FORMAT_KEY} {project_format}, from a newer release of ddb; this "
            f"release supports formats up to {PROJECT_FORMAT}. Install the newer release"
        )
    return project_format


def validate_project_format(root: Path) -> None:
    """Raise UserError if root/dvc.yaml exists and its format is not PROJECT_FORMAT."""
    if (root / "dvc.yaml").is_file() and (found := read_project_format(root)) < PROJECT_FORMAT:
        raise UserError(
            f"this project was created by an earlier release of ddb (project format {found}, "
            f"expected {PROJECT_FORMAT}); run `ddb upgrade` in {root.resolve()}"
        )
