"""Target crops for batch norm statistics, which padding would distort."""

import numpy as np
import torch

from ddb.core.batch import SampleContext, UnlabeledBatch
from ddb.data.prepared_dataset import UnlabeledSplit
from ddb.data.samplers import MarginConfig, SamplingConfig, UnlabeledCropSampler


class UnpaddedCropSampler(UnlabeledCropSampler):
    """Crops without scale jitter. An image that is smaller than a crop is mirrored to fill it."""

    def __init__(self, split: UnlabeledSplit, config: SamplingConfig) -> None:
        without_margins = config.model_copy(update={"target_margins": MarginConfig()})
        super().__init__(split, without_margins.copy_without_jitter())

    def __call__(self, context: SampleContext) -> UnlabeledBatch:
        crop = super().__call__(context)
        valid_mask = crop.valid_mask.numpy()
        if valid_mask.all() or not valid_mask.any():
            return crop
        rows, columns = (
            np.pad(
                indices := np.flatnonzero(is_used), (0, len(is_used) - len(indices)), "symmetric"
            )
            for is_used in (valid_mask.any(1), valid_mask.any(0))
        )
        return UnlabeledBatch(*(torch.from_numpy(a.numpy()[np.ix_(rows, columns)]) for a in crop))
