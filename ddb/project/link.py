"""Tell DVC where ddb and its numerical libraries are installed, so that it notices an upgrade.

dvc.yaml depends on `remote://ddb-NAME` aliases, whose paths are machine-local configuration.
"""

import compileall
from pathlib import Path

from configobj import ConfigObj

from ddb.core.paths import PACKAGE_DIRECTORY
from ddb.project.fingerprint import find_library_version_files


def link_package(root: Path) -> None:
    paths = find_library_version_files()
    # DVC hashes bytecode outside the project too; written now, it does not appear as a change.
    # Under PYTHONDONTWRITEBYTECODE, every stage would otherwise compile its modules.
    compileall.compile_dir(PACKAGE_DIRECTORY, quiet=2)
    # A checkout's committed alias for the package is relative, and so follows DVC's copies.
    if (root / "ddb").resolve() != PACKAGE_DIRECTORY:
        paths["package"] = PACKAGE_DIRECTORY
    aliases = {f'remote "ddb-{name}"': {"url": str(path)} for name, path in paths.items()}
    # DVC's own writer empties this file when a path is not ASCII.
    config = ConfigObj(str(root / ".dvc/config.local"), encoding="utf-8")
    if any(config.get(section) != alias for section, alias in aliases.items()):
        config.update(aliases)
        config.write()
