"""Case-insensitive search for directories and image files."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ddb.core.errors import UserError
from ddb.core.text import make_printable
from ddb.ingestion.frames.file_types import (
    SEQUENCE_EXTENSIONS,
    get_extension,
    is_dicom,
    remove_extension,
)
from ddb.ingestion.generated_files import exclude_generated
from ddb.ingestion.layouts.mask_detection import find_named_masks

IMAGE_EXTENSIONS = frozenset(
    [
        ".png",
        ".jpg",
        ".jpeg",
        ".jfif",
        ".jpe",
        ".tif",
        ".tiff",
        ".gif",
        ".bmp",
        ".ppm",
        ".pgm",
        ".pbm",
        ".webp",
        *SEQUENCE_EXTENSIONS,
    ]
)
# Reported as errors, so that they are not skipped silently.
UNSUPPORTED_EXTENSIONS = frozenset(
    [
        ".heic",
        ".heif",
        ".avif",
        ".jp2",
        ".jxl",
        ".exr",
        ".dng",
        ".cr2",
        ".cr3",
        ".nef",
        ".arw",
        ".npy",
    ]
)


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_children(directory: Path) -> list[Path]:
    if not directory.is_dir():
        return []
    return sorted(path for path in directory.iterdir() if not is_system_file(path.name))


def find_paths(root: Path, pattern: str, subset: str | None = None) -> list[tuple[str, Path]]:
    """(prefix, path) below `root` whose components match the regular expressions in `pattern`.

    A component in parentheses lists the subsets. Its match is returned as `prefix`, to prepend to
    the names of the files under `path`.
    """
    matches = [("", root)]
    for part in filter(None, pattern.split("/")):
        is_subset = part.startswith("(") and part.endswith(")")
        matches = [
            (f"{path.name}/" if is_subset else prefix, path)
            for prefix, directory in matches
            for path in list_children(directory)
            if re.fullmatch(part, path.name, re.IGNORECASE)
            and not (is_subset and subset and subset.lower() != path.name.lower())
        ]
    return matches


def walk_files(
    directory: Path, extensions: frozenset[str] = IMAGE_EXTENSIONS
) -> Iterator[tuple[str, Path]]:
    """(relative name, path) of each file with one of `extensions`, recursively and sorted."""
    visited = set()
    for parent, directories, files in os.walk(directory, followlinks=True, onerror=_raise_error):
        if (real_path := os.path.realpath(parent)) in visited:
            directories.clear()
            continue
        visited.add(real_path)
        directories[:] = sorted(name for name in directories if not is_system_file(name))
        relative_directory = Path(parent).relative_to(directory).as_posix()
        for file in sorted(files):
            if not is_system_file(file) and _has_extension(parent, file, extensions):
                name = file if relative_directory == "." else f"{relative_directory}/{file}"
                yield make_printable(name), Path(parent, file)


def _has_extension(directory: str, name: str, extensions: frozenset[str]) -> bool:
    """A DICOM file without an extension counts as `.dcm`."""
    if extension := get_extension(name):
        return extension in extensions or os.path.splitext(name)[1].lower() in extensions
    return ".dcm" in extensions and is_dicom(Path(directory, name))


def walk_input_images(
    directory: Path, extensions: frozenset[str] = IMAGE_EXTENSIONS
) -> Iterator[tuple[str, Path]]:
    """`walk_files`, without the output of `ddb predict` and `ddb check`."""
    return exclude_generated(walk_files(directory, extensions))


def list_image_files(directory: Path) -> list[Path]:
    """List the input images, including unsupported formats so that they get reported."""
    if not directory.is_dir():
        raise UserError(f"{directory} does not exist; check the path")
    files = list(walk_input_images(directory, IMAGE_EXTENSIONS | UNSUPPORTED_EXTENSIONS))
    masks = set(find_named_masks(files, directory))
    if images := [path for _, path in files if path not in masks]:
        return images
    content = (
        "only masks, by their names and content" if masks else describe_missing_images(directory)
    )
    raise UserError(f"{directory} holds {content}; check the path")


def describe_missing_images(directory: Path) -> str:
    if any(walk_files(directory)) and not any(walk_input_images(directory)):
        return "no image that is not an earlier prediction or a contact sheet"
    return "no images"


def _raise_error(error: OSError) -> None:
    raise error


def normalize_stem(name: str) -> str:
    """The key that pairs an image and its mask: the normalized name without its extension."""
    return normalize_name(remove_extension(name))


def normalize_name(text: str) -> str:
    return unicodedata.normalize("NFC", make_printable(text)).lower()
