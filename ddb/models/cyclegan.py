"""The CycleGAN generator that translates images between the domains, and its serialization."""

from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn

from ddb.core.base_config import BaseConfig
from ddb.core.input_bands import RGB_CHANNELS
from ddb.models.mixed_precision import MixedPrecisionModule
from ddb.models.serialization import load_weights, save_weights

CONFIG_NAME = "translator.json"
DOMAINS = ("source", "target")
SIZE_DIVISOR, MIN_SIZE = 4, 64  # of a crop; the smallest discriminator halves it six times
BLACK_OFFSET = 0.05  # lets a gain brighten pure black


class TranslatorNetworkConfig(BaseConfig):
    width: int = Field(64, ge=2, le=512)  # channels at full resolution
    blocks: int = Field(4, ge=0, le=32)  # residual blocks of each encoder and decoder
    gain_only: bool = False  # predict a per-pixel gain instead of a new image


class TranslatorMetadata(TranslatorNetworkConfig):
    """The contents of translator.json."""

    channel_count: int = RGB_CHANNELS


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1
) -> list[nn.Module]:
    padding = (kernel - 1) // 2
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel, stride, padding, padding_mode="reflect"
    )
    # One group per channel equals instance norm, which has no channels-last kernel.
    return [convolution, nn.GroupNorm(out_channels, out_channels, affine=False)]


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_build_conv_norm(channels, channels, 3),
            nn.ReLU(inplace=True),
            *_build_conv_norm(channels, channels, 3),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.layers(maps)


def _build_encoder(channel_count: int, width: int, blocks: int) -> nn.Sequential:
    layers = [*_build_conv_norm(channel_count, width, 7), nn.ReLU(inplace=True)]
    for channels in (width, 2 * width):
        layers += [*_build_conv_norm(channels, 2 * channels, 4, stride=2), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *(ResidualBlock(4 * width) for _ in range(blocks)))


def _build_decoder(channel_count: int, width: int, blocks: int) -> nn.Sequential:
    layers: list[nn.Module] = [ResidualBlock(4 * width) for _ in range(blocks)]
    for channels in (2 * width, width):
        upsampling = nn.Upsample(scale_factor=2, mode="nearest")
        layers += [upsampling, *_build_conv_norm(2 * channels, channels, 5), nn.ReLU(inplace=True)]
    return nn.Sequential(
        *layers, nn.Conv2d(width, channel_count, 7, padding=3, padding_mode="reflect")
    )


class Translator(MixedPrecisionModule):
    """An encoder and a decoder for each domain. Images are (B, C, H, W), in [-1, 1]."""

    def __init__(self, config: TranslatorNetworkConfig, channel_count: int = RGB_CHANNELS) -> None:
        super().__init__()
        self.config, self.channel_count = config, channel_count
        self.encoders, self.decoders = (
            nn.ModuleDict(
                {domain: build(channel_count, config.width, config.blocks) for domain in DOMAINS}
            )
            for build in (_build_encoder, _build_decoder)
        )

    def encode(self, images: Tensor, domain: str) -> Tensor:
        with self.autocast(images):
            return self.encoders[domain](images.contiguous(memory_format=torch.channels_last))

    def decode(self, latent: Tensor, images: Tensor, domain: str) -> Tensor:
        """Decode `latent`, the encoding of `images`, in the style of `domain`."""
        with self.autocast(latent):
            decoded = self.decoders[domain](latent)
        decoded = decoded.float().contiguous()
        if self.config.gain_only:
            return ((images + 1 + BLACK_OFFSET) * decoded.exp() - 1 - BLACK_OFFSET).clamp(-1, 1)
        return decoded.tanh()

    def forward(self, images: Tensor, domain: str) -> Tensor:
        """Translate images of `domain` to the style of the other domain."""
        return self.decode(self.encode(images, domain), images, get_other_domain(domain))

    def transfer_style(self, images: Tensor, domain: str) -> Tensor:
        """Like `forward`, for images in [0, 1]."""
        return (self(2 * images - 1, domain) + 1) / 2


def get_other_domain(domain: str) -> str:
    return "target" if domain == "source" else "source"


def save_translator(translator: Translator, directory: Path) -> None:
    save_weights(translator, directory)
    values = translator.config.model_dump() | {"channel_count": translator.channel_count}
    (directory / CONFIG_NAME).write_text(TranslatorMetadata(**values).model_dump_json(), "utf-8")


def load_translator(directory: Path) -> Translator:
    metadata = TranslatorMetadata.model_validate_json((directory / CONFIG_NAME).read_bytes())
    translator = Translator(metadata, metadata.channel_count)
    load_weights(translator, directory)
    return translator.eval().requires_grad_(False)
