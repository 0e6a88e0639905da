"""DVC cannot hash a directory that contains a .dvcignore, so no stage can depend on one."""

import os
from pathlib import Path


def find_dvcignore_problems(dataset: Path, project_root: Path) -> list[str]:
    """Follows DVC's walk: into hidden directories, and not into symbolic links."""
    paths = [
        os.path.abspath(os.path.join(directory, ".dvcignore"))
        for directory, _, names in os.walk(dataset)
        if ".dvcignore" in names
    ]
    if not paths:
        return []
    from dvc.fs import localfs  # slow to import
    from dvc.ignore import DvcIgnoreFilter

    ignore_filter = DvcIgnoreFilter(localfs, os.path.abspath(project_root))
    return [
        f"{path} stops `dvc repro`, since DVC cannot track a directory that holds a .dvcignore; "
        "delete that file, or keep the data in a subdirectory without one and give its path"
        for path in paths
        if not ignore_filter.is_ignored_file(path)
    ]
