"""Band values that bypass a frozen encoder, which sees only three combinations of the bands."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddb.core.input_bands import build_averaging_matrix, build_rgb_projection, mix_channels

MAX_CELL_BANDS = 16  # more bands are averaged into this many groups in each cell
HIDDEN_CHANNELS = 32


def count_band_channels(band_count: int, grid: int) -> int:
    """The number of channels that `BandEncoder` adds to an encoding."""
    if band_count <= MAX_CELL_BANDS:
        return band_count * grid**2
    return MAX_CELL_BANDS * grid**2 + band_count


class BandEncoder(nn.Module):
    """Averages the normalized bands in each of a patch's `grid` x `grid` cells.

    Above MAX_CELL_BANDS, cells hold groups of bands, and each band has its mean over the patch.
    It has no parameters, and runs in float32, since bfloat16 has only 8 significant bits.
    """

    projection: Tensor
    grouping: Tensor
    pooling: Tensor

    def __init__(self, band_count: int, has_rgb: bool, patch_size: int, grid: int) -> None:
        super().__init__()
        self.band_count, self.has_rgb, self.patch_size = band_count, has_rgb, patch_size
        buffers = {
            "projection": build_rgb_projection(band_count, has_rgb),
            "grouping": build_averaging_matrix(band_count, min(band_count, MAX_CELL_BANDS)),
            "pooling": build_averaging_matrix(patch_size, grid),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def extra_repr(self) -> str:
        return f"band_count={self.band_count}, has_rgb={self.has_rgb}"

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, C, H, W) to a (B, 3, H, W) image and (B, count_band_channels, h, w) values."""
        size, is_grouped = self.patch_size, self.band_count > MAX_CELL_BANDS
        with torch.autocast(images.device.type, enabled=False):
            groups = mix_channels(self.grouping, images) if is_grouped else images
            patches = groups.unflatten(3, (-1, size)).unflatten(2, (-1, size))
            cells = self.pooling @ patches.permute(0, 2, 4, 1, 3, 5) @ self.pooling.T
            values = cells.flatten(3).movedim(3, 1)
            if is_grouped:
                values = torch.cat([values, F.avg_pool2d(images, size)], 1)
            return mix_channels(self.projection, images), values


class _Float32Conv(nn.Conv2d):
    """Ignores autocast. As a subclass, it also keeps its float32 weights at inference."""

    def forward(self, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, enabled=False):
            return super().forward(maps.float())


class BandDecoder(nn.Module):
    """Features of the absolute band values: of each patch, and of each of its cells."""

    def __init__(self, band_count: int, grid: int, patch_width: int, cell_width: int) -> None:
        super().__init__()
        self.grid, self.group_count = grid, min(band_count, MAX_CELL_BANDS)
        self.patches = _Float32Conv(band_count, patch_width, 1)
        self.cells = nn.Sequential(
            _Float32Conv(self.group_count, HIDDEN_CHANNELS, 1),
            nn.GELU(),
            nn.Conv2d(HIDDEN_CHANNELS, cell_width, 1),
        )

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Map `BandEncoder`'s values to (B, patch_width, h, w), (B, cell_width, grid h, grid w)."""
        cell_channels = self.group_count * self.grid**2
        cells = F.pixel_shuffle(values[:, :cell_channels], self.grid)
        is_grouped = self.patches.in_channels > self.group_count
        means = values[:, cell_channels:] if is_grouped else F.avg_pool2d(cells, self.grid)
        return self.patches(means), self.cells(cells)
