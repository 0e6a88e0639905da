"""The smallest network with the layer types of TINY, as tracing takes time for every layer."""

from unittest.mock import patch

from timm.models.resnet import BasicBlock
from torch import nn

from ddb.models.build import build_segmenter
from ddb.models.segmenter import Segmenter
from tests.support.training import TINY

CHANNELS = 8


class ShallowEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 4, stride=4)
        self.blocks = nn.Sequential(BasicBlock(CHANNELS, CHANNELS))

    def forward(self, images):
        return [self.blocks(self.stem(images))]


class ShallowDecoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.GroupNorm(2, CHANNELS))

    def forward(self, maps):
        return super().forward(maps[-1])


def _build_shallow_segmenter(model, class_count, normalization):
    if model is not TINY:
        return build_segmenter(model, class_count, normalization)
    classifier = nn.Conv2d(CHANNELS, class_count, 1)
    return Segmenter(ShallowEncoder(), ShallowDecoder(), classifier, normalization, 4, 4)


def use_shallow_networks():
    """A context manager and decorator, within which `build_network` replaces TINY."""
    return patch("tests.support.training.build_segmenter", _build_shallow_segmenter)
