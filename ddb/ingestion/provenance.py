"""Encode `ddb predict`'s images with a record of their source and a checksum of their bytes.

The record is a PNG text chunk or a JPEG comment, so one atomic write stores file and record.
A streamed result has it in a trailer, which the readers of its format skip.
"""

import gzip
import hashlib
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from ddb.core.filesystem import compute_sha256
from ddb.ingestion.generated_files import PREDICT_STAMP, read_trailer

HEADER_BYTES = 512  # enough for the stamp and the record that follows it
DIGEST_LENGTH = 32
RECORD_PATTERN = re.compile(rb"source_path=(\w{32}) source_content=(\w{32}) checksum=\w{32}")
MAX_JPEG_SIDE = 65_000  # about the most that the format holds


class SourceIdentity(NamedTuple):
    """Digests of an input image. The path matches it after an edit, the content after a move."""

    path_digest: str
    content_digest: str


def identify_source(image_path: Path) -> SourceIdentity:
    return SourceIdentity(_hash_path(image_path), compute_sha256(image_path)[:DIGEST_LENGTH])


def matches_source(source: SourceIdentity, image_path: Path) -> bool:
    return (
        source.path_digest == _hash_path(image_path)
        or source.content_digest == identify_source(image_path).content_digest
    )


def _hash_path(path: Path) -> str:
    return _hash_bytes(os.fsencode(path.resolve()))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def encode_output(values: np.ndarray, suffix: str, source: SourceIdentity) -> bytes:
    """The ".png" or ".jpg" file of (H, W) or (H, W, 3) uint8 `values`."""
    image, buffer = Image.fromarray(values), io.BytesIO()
    if suffix == ".png":
        (metadata := PngImagePlugin.PngInfo()).add_text("Software", PREDICT_STAMP)
        image.save(buffer, "png", pnginfo=metadata, compress_level=1)
    else:
        image.thumbnail((MAX_JPEG_SIDE, MAX_JPEG_SIDE))
        image.save(buffer, "jpeg", comment=PREDICT_STAMP, quality=90)
    content = buffer.getvalue()
    offset = _find_record_offset(content)
    return content[:offset] + _encode_record(content, source) + content[offset:]


def _find_record_offset(content: bytes) -> int:
    """The end of the stamp's segment. A PNG chunk ends in a 4-byte CRC."""
    return (
        content.find(PREDICT_STAMP.encode())
        + len(PREDICT_STAMP)
        + 4 * content.startswith(b"\x89PNG")
    )


def _encode_record(content: bytes, source: SourceIdentity) -> bytes:
    """The segment to insert into the file `content`."""
    text = _format_record(source, _hash_bytes(content))
    if not content.startswith(b"\x89PNG"):
        return b"\xff\xfe" + (len(text) + 2).to_bytes(2) + text
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", b"Comment\0", text)
    return chunk.getvalue()


def _format_record(source: SourceIdentity, checksum: str) -> bytes:
    return (
        f"source_path={source.path_digest} source_content={source.content_digest} "
        f"checksum={checksum}"
    ).encode()


def add_trailer(content: bytes, suffix: str, source: SourceIdentity) -> bytes:
    """`append_trailer` for a file in memory."""
    return content + _encode_trailer(suffix, source, _hash_bytes(content))


def append_trailer(path: Path, source: SourceIdentity) -> None:
    """Stamp a complete file of one of STREAMED_SUFFIXES."""
    trailer = _encode_trailer(path.suffix, source, compute_sha256(path)[:DIGEST_LENGTH])
    with path.open("ab") as file:
        file.write(trailer)


def _encode_trailer(suffix: str, source: SourceIdentity, checksum: str) -> bytes:
    """An empty gzip member that is named by the text, or a `free` box of MP4. TIFF skips either."""
    text = f"{PREDICT_STAMP} ".encode() + _format_record(source, checksum)
    if suffix != ".gz":
        return (len(text) + 8).to_bytes(4) + b"free" + text
    gzip.GzipFile(text, "wb", fileobj=(member := io.BytesIO()), mtime=0).close()
    return member.getvalue()


def _has_valid_trailer(path: Path, source: SourceIdentity) -> bool:
    digest = hashlib.sha256()
    remaining = path.stat().st_size - len(_encode_trailer(path.suffix, source, "0" * DIGEST_LENGTH))
    with path.open("rb") as file:
        while remaining > 0 and (chunk := file.read(min(remaining, 2**20))):
            digest.update(chunk)
            remaining -= len(chunk)
        return file.read() == _encode_trailer(
            path.suffix, source, digest.hexdigest()[:DIGEST_LENGTH]
        )


def read_source(path: Path) -> SourceIdentity | None:
    """None if `path` is missing or has no record."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        match = RECORD_PATTERN.search(file.read(HEADER_BYTES) + read_trailer(path))
    return SourceIdentity(match[1].decode(), match[2].decode()) if match else None


def is_unmodified(path: Path) -> bool:
    """Whether `path` has exactly the bytes that `encode_output` returned, or that were stamped."""
    if not (source := read_source(path)):
        return False
    if RECORD_PATTERN.search(read_trailer(path)):
        return _has_valid_trailer(path, source)
    content = path.read_bytes()
    start = _find_record_offset(content)
    end = start + len(_encode_record(content[:HEADER_BYTES], source))
    return content[start:end] == _encode_record(content[:start] + content[end:], source)


def has_equal_pixels(path: Path, content: bytes) -> bool:
    """Whether the file at `path` decodes to the same image as the file `content`."""
    try:
        with Image.open(path) as stored, Image.open(io.BytesIO(content)) as encoded:
            is_comparable = (stored.mode, stored.size) == (encoded.mode, encoded.size)
            return is_comparable and stored.tobytes() == encoded.tobytes()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False
