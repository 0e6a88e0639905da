"""A frozen vision transformer with a small decoder, which can be trained on cached encodings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddb.core.upsampling import upsample
from ddb.models.band_features import BandDecoder, BandEncoder
from ddb.models.windowed_vit import WindowedEncoder

GRID = 4  # logits per patch, along each axis
PIXEL_CHANNELS = 3 * GRID**2  # the last channels of an encoding: its patch's downscaled pixels
SEMANTIC_CHANNELS, DETAIL_CHANNELS = 32, 12
OUTPUT_CHANNELS = SEMANTIC_CHANNELS + DETAIL_CHANNELS


class FrozenEncoder(WindowedEncoder):
    """An encoding has the tokens of several blocks, each normalized, and then the pixels.

    With bands, their values follow the tokens, and the pixels are those that the transformer sees.
    It has no state that depends on a dataset, so all models of a project share their encodings.
    """

    pooling: Tensor

    def __init__(self, *arguments: Any, blocks: Sequence[int] | None, **options: Any) -> None:
        """`blocks` are numbered from 1. The default is the last block of each quarter."""
        super().__init__(*arguments, **options)
        depth = len(self.model.blocks)
        blocks = blocks or [-(-depth * quarter // 4) for quarter in range(1, 5)]
        if not isinstance(blocks, list) or any(b not in range(1, depth + 1) for b in blocks):
            raise ValueError(f"blocks must be a list of integers from 1 to {depth}")
        self.blocks = sorted(set(map(int, blocks)))
        self.token_channels = len(self.blocks) * self.model.embed_dim
        pooling = F.adaptive_avg_pool1d(torch.eye(self.patch_size), GRID)
        self.register_buffer("pooling", pooling, persistent=False)  # (patch_size, GRID)
        self.band_encoder: BandEncoder | None = None
        self.requires_grad_(False)

    def add_bands(self, band_count: int, has_rgb: bool) -> None:
        self.band_encoder = BandEncoder(band_count, has_rgb, self.patch_size, GRID)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, C, H, W), in multiples of the patch size, to one (B, D, h, w) encoding."""
        if self.band_encoder is None:
            return super().forward(images)
        rgb, band_values = self.band_encoder(images)
        (encoding,) = super().forward(rgb)
        tokens, pixels = encoding.float().split([self.token_channels, PIXEL_CHANNELS], 1)
        return [torch.cat([tokens, band_values, pixels], 1)]

    def encode_windows(self, windows: Tensor) -> Tensor:
        """Map (N, 3, window, window) to (N, n, n, token_channels + PIXEL_CHANNELS)."""
        maps = self.compute_block_tokens(windows, [b - 1 for b in self.blocks])
        tokens = [F.layer_norm(block, block.shape[3:]) for block in maps]
        side = self.window // self.patch_size
        patches = windows.unflatten(3, (side, -1)).unflatten(2, (side, -1))
        pixels = self.pooling.T @ patches.permute(0, 2, 4, 1, 3, 5) @ self.pooling
        return torch.cat([*tokens, pixels.flatten(3)], 3)


def extract_pixels(encodings: Tensor) -> Tensor:
    """Return the normalized (B, 3, GRID h, GRID w) image in (B, C, h, w) encodings."""
    return F.pixel_shuffle(encodings[:, -PIXEL_CHANNELS:], GRID)


def _normalize_local_contrast(pixels: Tensor) -> Tensor:
    """Remove the mean and contrast of each patch's surroundings, which differ between domains."""
    size = pixels.shape[-2:]
    centered = pixels - upsample(F.avg_pool2d(pixels, GRID), size)
    variance = upsample(F.avg_pool2d(centered.square().mean(1, keepdim=True), GRID), size)
    return centered * (variance + 2e-3).rsqrt()


class FrozenDecoder(nn.Module):
    """Tokens say what is in a patch. They and the pixels say where in it, on a GRID x GRID grid.

    It is shallow, as a deeper one fits the source better and transfers worse.
    """

    def __init__(self, token_channels: int, width: int, dropout: float) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.Dropout2d(dropout), nn.Conv2d(token_channels, width, 1), nn.GELU()
        )
        self.context = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, groups=width),
            nn.GELU(),
            nn.Conv2d(width, width, 1),
        )
        self.smooth = nn.Conv2d(width, OUTPUT_CHANNELS, 1)
        self.cells = nn.Conv2d(width, DETAIL_CHANNELS * GRID**2, 1, bias=False)
        nn.init.zeros_(self.cells.weight)
        self.edges = nn.Conv2d(3, DETAIL_CHANNELS, 5, padding=2)
        self.refinement = nn.Sequential(
            nn.GELU(), nn.Conv2d(DETAIL_CHANNELS, DETAIL_CHANNELS, 3, padding=1), nn.GELU()
        )
        self.token_channels, self.width = token_channels, width
        self.band_decoder: BandDecoder | None = None

    def add_bands(self, band_count: int) -> None:
        self.band_decoder = BandDecoder(band_count, GRID, self.width, OUTPUT_CHANNELS)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Map one (B, C, h, w) encoding to (B, OUTPUT_CHANNELS, GRID h, GRID w) features."""
        tokens = self.projection(maps[-1][:, : self.token_channels])
        cell_features = None
        if self.band_decoder is not None:
            band_values = maps[-1][:, self.token_channels : -PIXEL_CHANNELS]
            patch_features, cell_features = self.band_decoder(band_values)
            tokens = tokens + patch_features
        tokens = tokens + self.context(tokens)
        pixels = _normalize_local_contrast(extract_pixels(maps[-1]).float())
        features = F.interpolate(self.smooth(tokens), scale_factor=GRID, mode="bilinear")
        if cell_features is not None:
            features = features + cell_features
        semantics, detail = features.split([SEMANTIC_CHANNELS, DETAIL_CHANNELS], 1)
        detail = detail + F.pixel_shuffle(self.cells(tokens), GRID) + self.edges(pixels)
        return torch.cat([semantics, self.refinement(detail)], 1)
