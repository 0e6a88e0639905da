"""The head that DiGA's published models were trained with, which is ProDA's."""

import torch
from torch import Tensor, nn

WIDTH = 256
DILATIONS = (6, 12, 18, 24)
NORM_GROUPS, SQUEEZE_RATIO = 32, 16


def _build_branch(channels: int, kernel: int, dilation: int) -> nn.Sequential:
    padding = dilation * (kernel // 2)
    convolution = nn.Conv2d(channels, WIDTH, kernel, padding=padding, dilation=dilation)
    return nn.Sequential(convolution, nn.GroupNorm(NORM_GROUPS, WIDTH), nn.ReLU(inplace=True))


class ProdaDecoder(nn.Module):
    """Five parallel branches, weighted by squeeze-excitation and fused by a 3x3 convolution."""

    def __init__(self, channels: int, dropout: float, input_norm: bool) -> None:
        super().__init__()
        self.input_norm = nn.BatchNorm2d(channels) if input_norm else nn.Identity()
        self.branches = nn.ModuleList(
            [
                _build_branch(channels, 1, 1),
                *(_build_branch(channels, 3, rate) for rate in DILATIONS),
            ]
        )
        total_width = WIDTH * len(self.branches)
        self.excite = nn.Sequential(
            nn.Linear(total_width, total_width // SQUEEZE_RATIO),
            nn.ReLU(inplace=True),
            nn.Linear(total_width // SQUEEZE_RATIO, total_width),
            nn.Sigmoid(),
        )
        self.fuse = nn.Sequential(
            nn.Conv2d(total_width, WIDTH, 3, padding=1), nn.GroupNorm(NORM_GROUPS, WIDTH)
        )
        self.dropout = nn.Dropout2d(dropout)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.normal_(layer.weight, std=0.01)
        nn.init.zeros_(self.fuse.get_parameter("0.bias"))

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Map the last (B, channels, h, w) feature map to (B, 256, h, w)."""
        last = self.input_norm(maps[-1])
        features = torch.cat([branch(last) for branch in self.branches], dim=1)
        gates = self.excite(features.mean((2, 3)))
        return self.dropout(self.fuse(features * gates[:, :, None, None]))
