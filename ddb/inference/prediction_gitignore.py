"""The .gitignore files in the output directory of `ddb predict`."""

from collections.abc import Collection
from pathlib import Path

from ddb.core.filesystem import write_atomically
from ddb.ingestion.generated_files import LEGEND_NAME, RESULT_SUFFIXES

GITIGNORE_HEADER = "# Written by ddb predict.\n/.gitignore\n.*.draft\n"


def write_gitignore_files(output_directory: Path, kinds: Collection[str]) -> None:
    """Ignore the result file types in the subdirectories `kinds`. No existing line is changed."""
    path = output_directory / ".gitignore"
    if _is_generated_gitignore(path) or not (path.exists() or (output_directory / ".git").exists()):
        results = [f"/{kind}/**/*{suffix}" for kind in kinds for suffix in RESULT_SUFFIXES]
        patterns = {output_directory: [f"/{LEGEND_NAME}", *results]}
    else:  # that .gitignore is the user's
        results = [f"*{suffix}" for suffix in RESULT_SUFFIXES]
        patterns = {output_directory / kind: results for kind in kinds}
    for directory, lines in patterns.items():
        path = directory / ".gitignore"
        if path.exists() and not _is_generated_gitignore(path):
            continue
        content = path.read_bytes() if path.exists() else GITIGNORE_HEADER.encode()
        rows = content.splitlines()
        if missing := [line.encode() for line in lines if line.encode() not in rows]:
            directory.mkdir(exist_ok=True)
            # In front of the existing patterns, so that a user's negation still applies.
            header, rest = content[: len(GITIGNORE_HEADER)], content[len(GITIGNORE_HEADER) :]
            write_atomically(path, header + b"\n".join([*missing, rest]), concurrent=True)


def _is_generated_gitignore(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(GITIGNORE_HEADER.encode())
