"""The head that DDB's published models were trained with."""

import torch
from torch import Tensor, nn

WIDTH = 256
DILATIONS = (6, 12)


def _build_conv_block(in_channels: int, out_channels: int, dilation: int) -> nn.Sequential:
    convolution = nn.Conv2d(
        in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class PaperDecoder(nn.Module):
    """Two dilated branches on the encoder's last map, fused by a 3x3 convolution."""

    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        branches = [
            _build_conv_block(channels, WIDTH // len(DILATIONS), rate) for rate in DILATIONS
        ]
        self.branches = nn.ModuleList(branches)
        self.fuse = _build_conv_block(WIDTH, WIDTH, 1)
        self.dropout = nn.Dropout2d(dropout)
        for branch in branches:
            nn.init.normal_(branch.get_parameter("0.weight"), std=0.01)
        nn.init.kaiming_normal_(
            self.fuse.get_parameter("0.weight"), mode="fan_out", nonlinearity="relu"
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Map the last (B, channels, h, w) feature map to (B, 256, h, w)."""
        features = torch.cat([branch(maps[-1]) for branch in self.branches], dim=1)
        return self.dropout(self.fuse(features))
