"""The disk space that DVC's cache adds to an output."""

import filecmp
import hashlib
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths

MIN_LINKED_BYTES = 2**20


def _open_cache(paths: ProjectPaths) -> Any:
    from dvc.repo import Repo

    with Repo(str(paths.workspace)) as repo:
        return repo.cache.local


def validate_free_space(paths: ProjectPaths, output_directory: Path, byte_count: int) -> int:
    """The bytes that an output of `byte_count` takes with its cached copy. Raises if too many."""
    from dvc_objects.fs.generic import test_links

    cache = _open_cache(paths)
    available = test_links(
        ["reflink", "hardlink"], cache.fs, cache.path, cache.fs, str(output_directory.absolute())
    )
    # On commit, DVC tries a reflink, and a hard link only if that is the first of `cache.type`.
    is_linked = "reflink" in available or cache.cache_types[0] in available
    directories = [output_directory.parent] + [Path(cache.path)] * (not is_linked)
    devices = [directory.stat().st_dev for directory in directories]
    for directory, device in zip(directories, devices, strict=True):
        required, free = byte_count * devices.count(device), shutil.disk_usage(directory).free
        if required > free:
            can_link = "hardlink" in available and not is_linked
            raise UserError(
                f"{output_directory} needs {required / 1e6:,.1f} MB"
                + ", with its copy in DVC's cache," * (not is_linked)
                + f" on the disk of {directory}, which has {free / 1e6:,.1f} MB free; free some "
                "space, or lower data.scale"
                + ". `dvc config cache.type hardlink,copy` avoids the copy"
                * can_link
            )
    return byte_count * len(directories)


def link_cached_files(paths: ProjectPaths, modified_after: float) -> None:
    """Replace each new large file that the cache already holds with a hard link to it.

    DVC links only the files that it adds to the cache, and keeps the others as copies.
    """
    new_files = [
        path
        for directory in (paths.prepared, paths.outputs)
        for path in directory.rglob("*")
        if path.is_file()
        and (status := path.stat()).st_size >= MIN_LINKED_BYTES
        and status.st_mtime >= modified_after
        and status.st_nlink == 1
    ]
    if not new_files or "hardlink" not in (cache := _open_cache(paths)).cache_types:
        return
    for path in new_files:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        cached, link = Path(cache.oid_to_path(digest.hexdigest())), path.with_name(".link")
        with suppress(OSError):  # not cached, or on another file system
            if filecmp.cmp(cached, path, shallow=False):
                link.hardlink_to(cached)
                link.replace(path)
