"""Make a network that was built for RGB take a dataset's bands."""

from collections.abc import Sequence

import numpy as np

from ddb.core.intensity import IntensityFields
from ddb.models.band_stem import adapt_stem
from ddb.models.config import Normalization
from ddb.models.frozen_vit import FrozenDecoder, FrozenEncoder
from ddb.models.segmenter import Segmenter

MIN_BAND_STD = 1e-4  # a band with less is constant, and is not rescaled


def compute_band_normalization(datasets: Sequence[IntensityFields]) -> Normalization | None:
    """Each band's mean and std over equally weighted `datasets`; None if all are photographs."""
    with_bands = [dataset for dataset in datasets if dataset.bands]
    if not with_bands:
        return None
    moments = [[(band.mean, band.std) for band in dataset.bands or ()] for dataset in with_bands]
    means, stds = np.array(moments).transpose(2, 0, 1)
    std = np.sqrt(np.square(stds).mean(0) + means.var(0))
    return Normalization(
        mean=means.mean(0).tolist(),
        std=np.where(std < MIN_BAND_STD, 1, std).tolist(),
        layout="rgb_first" if all(dataset.has_rgb for dataset in datasets) else "no_rgb",
    )


def adapt_to_bands(network: Segmenter) -> None:
    """A trainable encoder gets a wider stem. A frozen one passes the bands to its decoder."""
    if (bands := network.bands) is None:
        return
    encoder, decoder, band_count = network.encoder, network.decoder, len(bands.mean)
    if isinstance(encoder, FrozenEncoder) and isinstance(decoder, FrozenDecoder):
        encoder.add_bands(band_count, bands.has_rgb)
        decoder.add_bands(band_count)
    else:
        adapt_stem(encoder, band_count, bands.has_rgb)
