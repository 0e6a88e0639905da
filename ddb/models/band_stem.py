"""Adapt an encoder's first convolution, pretrained on RGB, to any number of bands."""

import math
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from ddb.core.input_bands import RGB_CHANNELS, build_rgb_projection

# Adam's step changes a filter's output in proportion to its fan-in, so larger ones are damped.
REFERENCE_FAN_IN = 64


class BandFilters(nn.Module):
    """A parametrization of (O, C, k, k) filters by the pretrained (O, 3, k, k) ones.

    The projection from more than three bands loses information, so those get a `residual` too.
    It starts at zero, and is a separate parameter so that it trains at the head's learning rate.
    """

    projection: Tensor

    def __init__(self, shape: torch.Size, channel_count: int, has_rgb: bool) -> None:
        super().__init__()
        projection = build_rgb_projection(channel_count, has_rgb)
        self.register_buffer("projection", projection, persistent=False)
        self.residual: nn.Parameter | None = None
        self.first_channel = RGB_CHANNELS if has_rgb else 0
        if channel_count > RGB_CHANNELS:
            filters = torch.zeros(shape[0], channel_count - self.first_channel, *shape[2:])
            self.residual = nn.Parameter(filters)
            self.gain = min(1, math.sqrt(REFERENCE_FAN_IN / filters[0].numel()))

    def forward(self, rgb_filters: Tensor) -> Tensor:
        filters = (rgb_filters[:, :, None] * self.projection[..., None, None]).sum(1)
        if self.residual is None:
            return filters
        return filters + F.pad(self.gain * self.residual, (0, 0, 0, 0, self.first_channel, 0))


def adapt_stem(encoder: nn.Module, channel_count: int, has_rgb: bool) -> None:
    """Make `encoder` take `channel_count` channels. A stem may have parallel convolutions."""
    if channel_count == RGB_CHANNELS:
        return
    convolutions = (layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d))
    stem = list(takewhile(lambda layer: (layer.in_channels, layer.groups) == (3, 1), convolutions))
    if not stem:
        raise ValueError(
            f"the encoder does not start with a convolution of the image, so it cannot take "
            f"{channel_count} bands; choose another encoder, or three bands in data.bands"
        )
    for layer in stem:
        filters = BandFilters(layer.weight.shape, channel_count, has_rgb)
        parametrize.register_parametrization(layer, "weight", filters, unsafe=True)
        layer.in_channels = channel_count


def list_band_parameters(encoder: nn.Module) -> list[nn.Parameter]:
    """The parameters of `encoder` that pretraining has not set."""
    stems = (layer for layer in encoder.modules() if isinstance(layer, BandFilters))
    return [parameter for stem in stems for parameter in stem.parameters()]


def adapt_rgb_state(encoder: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the `state` of an RGB encoder to one that the adapted `encoder` loads."""
    adapted = dict(state)
    for name, layer in encoder.named_modules():
        if isinstance(layer, BandFilters):
            parametrization = name.removesuffix(".0")
            rgb_key = parametrization.replace("parametrizations.", "")
            if rgb_key in adapted:
                adapted[f"{parametrization}.original"] = adapted.pop(rgb_key)
            adapted |= layer.state_dict(prefix=f"{name}.")
    return adapted
