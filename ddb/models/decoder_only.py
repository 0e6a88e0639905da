"""The trainable part of a network whose encoder is frozen."""

from collections.abc import Sequence

from torch import Tensor, nn

from ddb.core.input_bands import build_rgb_projection
from ddb.models.frozen_vit import GRID, FrozenEncoder, extract_pixels
from ddb.models.segmenter import Segmenter, ViewOutput


class DecoderOnlySegmenter(Segmenter):
    """Takes (B, C, h, w) encodings instead of images. It shares its weights with `network`."""

    pixel_mean: Tensor  # (3, 1, 1), of the image that the encoder sees
    pixel_std: Tensor

    def __init__(self, network: Segmenter) -> None:
        super().__init__(nn.Identity(), network.decoder, network.classifier, network.normalization)
        self.mean, self.std, self.precision = network.mean, network.std, network.precision
        has_rgb = network.bands is None or network.bands.has_rgb
        projection = build_rgb_projection(len(self.mean), has_rgb).to(self.device)
        for name, values in (("pixel_mean", self.mean), ("pixel_std", self.std)):
            self.register_buffer(name, (projection @ values[:, 0])[:, None], persistent=False)
        self.train(network.training)

    def encode(self, images: Tensor) -> list[Tensor]:
        return [images]

    def get_label_size(self, inputs: Tensor) -> Sequence[int]:
        return GRID * inputs.shape[2], GRID * inputs.shape[3]

    def forward_padded(self, images: Tensor) -> ViewOutput:
        size = self.get_label_size(images)
        return ViewOutput(self(images), size, size)

    def restore_images(self, encodings: Tensor) -> Tensor:
        """Return (B, 3, GRID h, GRID w) in [0, 1]: the image that the encoder saw."""
        return (extract_pixels(encodings) * self.pixel_std + self.pixel_mean).clamp(0, 1)


def has_frozen_encoder(network: Segmenter) -> bool:
    return isinstance(network.encoder, FrozenEncoder)
