"""Decode the run-length encoding of Label Studio's brush, which is that of @thi.ng/rle-pack."""

import numpy as np

CHANNEL_COUNT = 4  # RGBA


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self.content, self.position = content, 0

    def read_bits(self, count: int) -> int:
        """An unsigned integer, most significant bit first."""
        start, end = self.position, self.position + count
        if end > 8 * len(self.content):
            raise ValueError("`rle` ends before the last pixel")
        self.position = end
        chunk = int.from_bytes(self.content[start // 8 : (end + 7) // 8])
        return chunk >> -end % 8 & (1 << count) - 1


def decode_brush_opacity(content: bytes, size: tuple[int, int]) -> np.ndarray:
    """The (H, W) uint8 alpha channel. Raises ValueError.

    The header has the value count, the bits of a value, and four bit widths for run lengths. A run
    has a repeat flag, the index of its width, its length less 1, and one value or all of them.
    """
    reader = _BitReader(content)
    value_count, value_bits = reader.read_bits(32), reader.read_bits(5) + 1
    length_bits = [reader.read_bits(4) + 1 for _ in range(4)]
    if value_count != CHANNEL_COUNT * size[0] * size[1] or value_bits > 8:
        raise ValueError(
            f"`rle` holds {value_count} values of {value_bits} bits, not the RGBA bytes of "
            f"{size[1]}x{size[0]} pixels"
        )
    opacity, start = np.zeros(value_count // CHANNEL_COUNT, np.uint8), 0
    while start < value_count:
        is_repeated = reader.read_bits(1)
        end = start + 1 + reader.read_bits(length_bits[reader.read_bits(2)])
        if end > value_count:
            raise ValueError("`rle` continues after the last pixel")
        if not is_repeated:
            values = [reader.read_bits(value_bits) for _ in range(end - start)]
            first_alpha = (-start - 1) % CHANNEL_COUNT
            opacity[start // CHANNEL_COUNT : end // CHANNEL_COUNT] = values[
                first_alpha::CHANNEL_COUNT
            ]
        elif value := reader.read_bits(value_bits):
            opacity[start // CHANNEL_COUNT : end // CHANNEL_COUNT] = value
        start = end
    return opacity.reshape(size)
