"""Recognize the files that hold frames, without the libraries that read them."""

import importlib
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType

from ddb.core.errors import UserError
from ddb.ingestion.decoding.tiff_header import read_tiff_pages

DICOM_EXTENSIONS = frozenset([".dcm", ".dicom", ".ima"])
NIFTI_EXTENSIONS = frozenset([".nii", ".nii.gz"])
TIFF_EXTENSIONS = frozenset([".tif", ".tiff"])
VIDEO_EXTENSIONS = frozenset(
    [".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".m2ts"]
)
SEQUENCE_EXTENSIONS = DICOM_EXTENSIONS | NIFTI_EXTENSIONS | VIDEO_EXTENSIONS
# A DICOM file is often named by a number or a UID, whose last component is no extension.
EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]*)$", re.IGNORECASE)
DICOM_MAGIC_OFFSET = 128
IMAGEJ_PAGE_COUNT = re.compile(rb"ImageJ=[^\n]*\nimages=(?!1\n)")


def remove_extension(name: str) -> str:
    return EXTENSION.sub("", name)


def get_extension(name: str) -> str:
    """In lower case. `.nii.gz` is one extension."""
    return name[len(remove_extension(name)) :].lower()


def is_dicom(path: Path) -> bool:
    """By its extension or, if it has none, by its content."""
    if extension := get_extension(path.name):
        return extension in DICOM_EXTENSIONS
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(DICOM_MAGIC_OFFSET + 4)[DICOM_MAGIC_OFFSET:] == b"DICM"
    return False


def is_nifti(path: Path) -> bool:
    return get_extension(path.name) in NIFTI_EXTENSIONS


def is_video(path: Path) -> bool:
    return get_extension(path.name) in VIDEO_EXTENSIONS


def is_tiff_stack(path: Path) -> bool:
    """Whether a TIFF file has several pages of one size, not counting previews."""
    if get_extension(path.name) not in TIFF_EXTENSIONS or not path.is_file():
        return False
    with suppress(OSError, ValueError), path.open("rb") as file:  # reported when it is decoded
        # Above 4 GB, ImageJ writes the header of the first page only.
        if IMAGEJ_PAGE_COUNT.search(file.read(4096)):
            return True
        first = next(read_tiff_pages(file))
        others = islice(read_tiff_pages(file), 1, None)
        return any(page.size == first.size and not page.is_auxiliary for page in others)
    return False


def is_sequence_file(path: Path) -> bool:
    return is_nifti(path) or is_video(path) or is_dicom(path) or is_tiff_stack(path)


def import_extra(package: str, file_type: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise UserError(
            f"{file_type} files need the package {package}; install it with `pip install {package}`"
        ) from None
