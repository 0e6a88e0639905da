"""The TIFF tags that rasterio does not report, or that are needed before a file is loaded."""

from collections.abc import Iterator
from enum import IntEnum
from typing import IO, Literal, NamedTuple

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF
INTEGER_SIZES = {1: 1, 3: 2, 4: 4, 8: 2, 9: 4, 16: 8}  # TIFF field type -> bytes
MAX_PAGES, MAX_TAGS = 64, 4096
JPEG_COMPRESSIONS = (6, 7)  # values of Tag.COMPRESSION
SIGNED_INTEGER = 2  # a value of Tag.SAMPLE_FORMAT
# Tie points, a transformation matrix, GeoKeys, and RPC coefficients.
GEOTIFF_TAGS = (33922, 34264, 34735, 50844)


class Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    ORIENTATION = 274
    SAMPLES_PER_PIXEL = 277
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339


class TiffPage(NamedTuple):
    tags: dict[int, int]  # the first value of each integer tag
    value_offsets: dict[int, slice]  # the bytes of that value in the file
    byte_order: Literal["little", "big"]
    has_geotiff_tags: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), like a PIL image's."""
        return self.tags.get(Tag.WIDTH, 0), self.tags.get(Tag.HEIGHT, 0)

    @property
    def bit_depth(self) -> int:
        return self.tags.get(Tag.BITS_PER_SAMPLE, 1)

    @property
    def band_count(self) -> int:
        return self.tags.get(Tag.SAMPLES_PER_PIXEL, 1)

    @property
    def is_auxiliary(self) -> bool:
        """Whether the page is a preview or a transparency mask of another."""
        return bool(self.tags.get(Tag.SUBFILE_TYPE, 0) & 0b101)


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in TIFF_SIGNATURES


def read_tiff_pages(file: IO[bytes]) -> Iterator[TiffPage]:
    """At least one page, and at most MAX_PAGES. Raises ValueError for a truncated header."""
    file.seek(0)
    signature = file.read(4)
    byte_order: Literal["little", "big"] = "little" if signature.startswith(b"II") else "big"
    offset_size, count_size = (8, 8) if b"+" in signature else (4, 2)
    entry_size = 4 + 2 * offset_size

    def read_integer(offset: int, size: int) -> int:
        file.seek(offset)
        if len(content := file.read(size)) < size:
            raise ValueError("its TIFF header is truncated")
        return int.from_bytes(content, byte_order)

    page_offsets = [read_integer(offset_size, offset_size)]
    while len(page_offsets) <= MAX_PAGES:
        page = TiffPage({}, {}, byte_order)
        if (tag_count := read_integer(page_offsets[-1], count_size)) > MAX_TAGS:
            raise ValueError("its TIFF header is damaged")
        entries_end = file.tell() + tag_count * entry_size
        for entry in range(file.tell(), entries_end, entry_size):
            tag, field_type = read_integer(entry, 2), read_integer(entry + 2, 2)
            if tag in GEOTIFF_TAGS:
                page = page._replace(has_geotiff_tags=True)
            if tag in Tag and (value_size := INTEGER_SIZES.get(field_type)):
                value_count, offset = read_integer(entry + 4, offset_size), file.tell()
                if value_count * value_size > offset_size:
                    offset = read_integer(offset, offset_size)
                page.tags[tag] = read_integer(offset, value_size)
                page.value_offsets[tag] = slice(offset, offset + value_size)
        yield page
        if (next_offset := read_integer(entries_end, offset_size)) in (0, *page_offsets):
            return
        page_offsets.append(next_offset)
