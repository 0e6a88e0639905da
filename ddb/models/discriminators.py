"""Discriminators and the perceptual loss, which are used only during training."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddb.core.errors import UserError
from ddb.core.input_bands import RGB_CHANNELS, build_rgb_projection, mix_channels
from ddb.models.config import Normalization
from ddb.models.mixed_precision import MixedPrecisionModule
from ddb.models.weight_files import format_download_hint

SCALE_COUNT = 3
VGG_NAME = "vgg19.tv_in1k"
VGG_LAYER_WEIGHTS = {1: 1 / 32, 6: 1 / 16, 11: 1 / 8, 20: 1 / 4, 29: 1.0}  # relu1_1 to relu5_1


def _build_downsampling_layers(channels: int, width: int, bias: bool) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((channels, width, 2 * width, 4 * width, 8 * width)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 4, 2, 1, bias=bias),
            nn.LeakyReLU(0.2, inplace=True),
        ]
    return layers


class ImageDiscriminator(MixedPrecisionModule):
    """Multi-scale PatchGAN: scores (B, C, H, W) images at full, half and quarter resolution."""

    def __init__(self, width: int, channel_count: int = RGB_CHANNELS) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            nn.Sequential(
                *_build_downsampling_layers(channel_count, width, bias=False),
                nn.Conv2d(8 * width, 1, 1),
            )
            for _ in range(SCALE_COUNT)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        images = images.contiguous(memory_format=torch.channels_last)
        scores = []
        for index, layers in enumerate(self.scales):
            if index:
                images = F.avg_pool2d(images, 3, 2, 1, count_include_pad=False)
            with self.autocast(images):
                scores.append(layers(images).float())
        return scores


class OutputDiscriminator(MixedPrecisionModule):
    """AdaptSegNet's discriminator: logits that (B, K, H, W) probabilities are the source's."""

    MIN_SIZE = 32

    def __init__(self, class_count: int, width: int = 64) -> None:
        super().__init__()
        last = nn.Conv2d(8 * width, 1, 4, 2, 1)
        self.layers = nn.Sequential(
            *_build_downsampling_layers(class_count, width, bias=True), last
        )

    def forward(self, probabilities: Tensor) -> Tensor:
        with self.autocast(probabilities):
            return self.layers(probabilities.contiguous(memory_format=torch.channels_last)).float()


class PerceptualLoss(MixedPrecisionModule):
    """The weighted L1 distance of VGG-19's activations, for (B, C, H, W) images in [-1, 1].

    VGG-19 sees the three combinations of the bands that a pretrained encoder starts with.
    """

    projection: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        pretrained: bool = True,
        file: Path | None = None,
        channel_count: int = RGB_CHANNELS,
        has_rgb: bool = True,
    ) -> None:
        super().__init__()
        try:
            layers = timm.create_model(
                VGG_NAME, pretrained, pretrained_cfg_overlay={"file": file and str(file)}
            ).features
        except Exception as error:  # the hub clients raise many exception types
            raise UserError(
                f"the weights of {VGG_NAME} did not load; {format_download_hint('perceptual')}, "
                f"or set "
                f"translator.weights.perceptual to 0 ({str(error)[:300]})"
            ) from None
        self.layers = layers[: max(VGG_LAYER_WEIGHTS) + 1].requires_grad_(False)
        self.register_buffer("projection", build_rgb_projection(channel_count, has_rgb))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(Normalization(), name))[:, None, None])

    def forward(self, images: Tensor, originals: Tensor) -> Tensor:
        features, reference = (
            ((mix_channels(self.projection, bands) + 1) / 2 - self.mean) / self.std
            for bands in (images, originals)
        )
        distance = images.new_zeros(())
        with self.autocast(images):
            for index, layer in enumerate(self.layers):
                features, reference = layer(features), layer(reference)
                if index in VGG_LAYER_WEIGHTS:
                    distance = distance + VGG_LAYER_WEIGHTS[index] * F.l1_loss(features, reference)
        return distance


@contextmanager
def freeze_parameters(module: nn.Module) -> Iterator[None]:
    """Let gradients flow through `module` without accumulating in its parameters."""
    module.requires_grad_(False)
    try:
        yield
    finally:
        module.requires_grad_(True)
