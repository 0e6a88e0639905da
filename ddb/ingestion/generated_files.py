"""Detect the files that `ddb predict` and `ddb check` write, which are never input images."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

PREDICT_STAMP, CHECK_STAMP = "made by ddb predict", "made by ddb check"
LEGEND_NAME = "legend.csv"
PREDICTION_DIRECTORIES = ("masks", "overlays", "confidence")
CHECK_DIRECTORY = "ddb-check"
# Other libraries write these files, so their stamp is in a trailer that is appended afterwards.
STREAMED_SUFFIXES = (".tif", ".nii.gz", ".mp4")
RESULT_SUFFIXES = (".png", ".jpg", *STREAMED_SUFFIXES)
TRAILER_BYTES = 256  # enough for the stamp and the record that follows it


def _read_header(path: Path) -> bytes:
    with suppress(OSError):  # reported when the file is decoded
        if path.is_file():
            with path.open("rb") as file:
                return file.read(128)
    return b""


def read_trailer(path: Path) -> bytes:
    """The end of a file of a streamed type, and b"" for any other."""
    with suppress(OSError):  # reported when the file is decoded
        if path.name.lower().endswith((*STREAMED_SUFFIXES, ".tiff")) and path.is_file():
            with path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - TRAILER_BYTES))
                return file.read()
    return b""


def has_stamp(path: Path) -> bool:
    header = _read_header(path) + read_trailer(path)
    return PREDICT_STAMP.encode() in header or CHECK_STAMP.encode() in header


def is_legend(path: Path) -> bool:
    """Also True after a spreadsheet has changed the delimiter, quotes or byte order mark."""
    return b"predicted value" in _read_header(path).lower()


def is_prediction_directory(directory: Path) -> bool:
    return directory.name in PREDICTION_DIRECTORIES and is_legend(directory.parent / LEGEND_NAME)


def exclude_generated(files: Iterable[tuple[str, Path]]) -> Iterator[tuple[str, Path]]:
    """Filter (relative name, path) pairs. An edited mask has no stamp, but is next to a legend."""

    @cache
    def is_in_prediction_directory(directory: Path) -> bool:
        return any(map(is_prediction_directory, (directory, *directory.parents)))

    for name, path in files:
        is_contact_sheet = CHECK_DIRECTORY in name.split("/")
        if not (is_contact_sheet or is_in_prediction_directory(path.parent) or has_stamp(path)):
            yield name, path
