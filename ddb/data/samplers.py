"""Crop samplers: random crops and flips, with a class-ratio limit and rare-class sampling."""

from functools import lru_cache
from typing import Protocol

import numpy as np
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.batch import LabeledBatch, PseudoLabeledBatch, SampleContext, Size, UnlabeledBatch
from ddb.core.classes import IGNORE_INDEX
from ddb.core.image_scale import ScaleFactors
from ddb.data.crop_geometry import CropWindow, sample_crop_window
from ddb.data.prepared_dataset import LabeledSplit, TrainImages, UnlabeledSplit
from ddb.data.shards import ShardReader

MAX_RETRIES = 10


class RareClassConfig(BaseConfig):
    enabled: bool = False
    temperature: float = Field(0.01, gt=0)
    min_image_share: UnitInterval = 0.0015
    min_crop_share: UnitInterval = 0.006


class ZoomConfig(BaseConfig):
    """A crop's scale factor is sampled from its domain's list; `jitter` then shrinks each axis."""

    source: ScaleFactors = [1]
    target: ScaleFactors = [1]
    jitter: float = Field(0, ge=0, le=0.9)

    def sample_scale_factors(
        self, rng: np.random.Generator, choices: ScaleFactors
    ) -> tuple[float, float]:
        factor = rng.choice(choices) if len(choices) > 1 else choices[0]
        vertical, horizontal = rng.uniform(1 - self.jitter, 1, 2) if self.jitter else (1, 1)
        return factor * vertical, factor * horizontal


class MarginConfig(BaseConfig):
    """Fractions of a target image's height and width without pseudo-labels, such as a car hood."""

    top: float = Field(0, ge=0, lt=0.5)
    bottom: float = Field(0, ge=0, lt=0.5)
    sides: float = Field(0, ge=0, lt=0.5)

    def compute_valid_mask(self, window: CropWindow, shape: tuple[int, ...]) -> np.ndarray:
        """Bool, shaped like `window`: False on the margins of an image of the given `shape`."""
        rows, columns = ((np.arange(side) + 0.5) / side for side in shape[:2])
        return np.outer(
            ((rows >= self.top) & (rows <= 1 - self.bottom))[window.rows],
            ((columns >= self.sides) & (columns <= 1 - self.sides))[window.columns],
        )


class SamplingConfig(BaseConfig):
    crop: int = Field(512, ge=16, le=4096)
    crop_width: int | None = Field(None, ge=16, le=4096)  # by default, crops are square
    zoom: ZoomConfig = ZoomConfig()
    max_class_share: float = Field(0.75, gt=0, le=1)  # mmseg's cat_max_ratio; 1 disables it
    rare_classes: RareClassConfig = RareClassConfig()
    equal_sources: bool = False  # sample each dataset equally often, whatever its size
    target_margins: MarginConfig = MarginConfig()

    @property
    def crop_size(self) -> Size:
        return self.crop, self.crop_width or self.crop

    def copy_without_jitter(self) -> "SamplingConfig":
        return self.model_copy(update={"zoom": self.zoom.model_copy(update={"jitter": 0})})


class CropSampler[Crop](Protocol):
    @property
    def crop_size(self) -> Size:
        """Of a crop's labels."""

    def __call__(self, context: SampleContext) -> Crop: ...


@lru_cache(maxsize=16)
def _shuffle_epoch(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 2, epoch]).permutation(count)


def _crop_image(split: TrainImages, index: int, window: CropWindow, flip: bool) -> Tensor:
    image, fill_color = split.get_image(index), split.get_fill_color(index)
    return window.crop_image(image, flip, fill_color, split.get_valid_mask(index))


class UnlabeledCropSampler:
    """Crops of images that are sampled uniformly, with replacement."""

    def __init__(self, split: UnlabeledSplit, config: SamplingConfig) -> None:
        self.split, self.config, self.crop_size = split, config, config.crop_size

    def __call__(self, context: SampleContext) -> UnlabeledBatch:
        index, window, flip = self._sample_crop(context)
        valid_mask = window.fit_labels(self._compute_valid_mask(index, window), flip, False)
        return UnlabeledBatch(_crop_image(self.split, index, window, flip), valid_mask)

    def sample_pseudo_labeled(
        self, context: SampleContext, pseudo_labels: ShardReader
    ) -> PseudoLabeledBatch:
        """`pseudo_labels` holds an (H, W) or (H, W, C) uint8 array for each image of the split."""
        index, window, flip = self._sample_crop(context)
        labels = window.slice_array(pseudo_labels[index]).copy()
        labels[~self._compute_valid_mask(index, window)] = IGNORE_INDEX
        return PseudoLabeledBatch(
            _crop_image(self.split, index, window, flip),
            window.fit_labels(labels, flip, IGNORE_INDEX),
        )

    def _compute_valid_mask(self, index: int, window: CropWindow) -> np.ndarray:
        """Bool, shaped like `window`: False on the margins and at nodata."""
        is_valid = self.config.target_margins.compute_valid_mask(window, self.split[index].shape)
        valid_mask = self.split.get_valid_mask(index)
        return is_valid if valid_mask is None else is_valid & window.slice_array(valid_mask)

    def _sample_crop(self, context: SampleContext) -> tuple[int, CropWindow, bool]:
        rng = context.create_rng("target_crop")
        index, flip = int(rng.integers(len(self.split))), rng.random() < 0.5
        zoom, shape = self.config.zoom, self.split[index].shape
        scale_factors = zoom.sample_scale_factors(context.create_rng("target_zoom"), zoom.target)
        window = sample_crop_window(rng, shape, self.crop_size, scale_factors)
        valid_mask = self.split.get_valid_mask(index)
        if valid_mask is not None and not window.slice_array(valid_mask).any() and valid_mask.any():
            anchor = divmod(rng.choice(np.flatnonzero(valid_mask)), shape[1])
            window = sample_crop_window(rng, shape, self.crop_size, scale_factors, anchor)
        return index, window, flip


class LabeledCropSampler:
    """Crops of every image once per epoch or, with rare-class sampling, of a sampled class."""

    def __init__(self, split: LabeledSplit, config: SamplingConfig) -> None:
        self.split, self.config, self.crop_size = split, config, config.crop_size
        rare_classes = config.rare_classes
        fractions = split.pixel_counts / split.areas[:, None]
        # A class that never reaches the threshold is the rarest: use its highest-fraction images.
        is_eligible = fractions >= np.minimum(rare_classes.min_image_share, fractions.max(0) / 2)
        is_eligible &= fractions > 0
        self.pools_by_class = [self._group_into_pools(column) for column in is_eligible.T]
        self.pools = self._group_into_pools(np.ones(len(split), bool))
        frequency = split.pixel_counts.sum(0) / split.pixel_counts.sum()
        scores = np.where(frequency > 0, -frequency / rare_classes.temperature, -np.inf)
        weights = np.exp(scores - scores.max())
        self.class_probabilities = weights / weights.sum()

    def compute_class_frequencies(self) -> np.ndarray:
        """(K,) fractions of the labeled pixels, with each dataset weighted as it is sampled."""
        counts = [self.split.pixel_counts[pool].sum(0) for pool in self.pools]
        return np.mean([count / count.sum() for count in counts], 0)

    def _group_into_pools(self, is_included: np.ndarray) -> list[np.ndarray]:
        """The indices where (N,) `is_included` is True, in pools that are sampled round-robin."""
        ids = self.split.dataset_indices * self.config.equal_sources
        return [np.flatnonzero(is_included & (ids == id_)) for id_ in np.unique(ids[is_included])]

    def __call__(self, context: SampleContext) -> LabeledBatch:
        rng = context.create_rng("source_crop")
        flip = rng.random() < 0.5
        zoom = self.config.zoom
        scale_factors = zoom.sample_scale_factors(context.create_rng("source_zoom"), zoom.source)
        if self.config.rare_classes.enabled:
            class_index = int(rng.choice(len(self.pools_by_class), p=self.class_probabilities))
            pools = self.pools_by_class[class_index]
            index = rng.choice(pools[context.sample_index % len(pools)])
            _, mask, lookup = self.split[index]
            window = self._sample_class_window(rng, index, class_index, scale_factors)
        else:
            pool_position, pool_index = divmod(context.sample_index, len(self.pools))
            pool = self.pools[pool_index]
            epoch, position = divmod(pool_position, len(pool))
            index = pool[_shuffle_epoch(context.seed, epoch, len(pool))[position]]
            _, mask, lookup = self.split[index]
            window, _ = self._sample_balanced_window(rng, mask, lookup, scale_factors)
        return LabeledBatch(
            _crop_image(self.split, index, window, flip),
            window.fit_labels(lookup[window.slice_array(mask)], flip, IGNORE_INDEX),
        )

    def _sample_class_window(
        self,
        rng: np.random.Generator,
        index: int,
        class_index: int,
        scale_factors: tuple[float, float],
    ) -> CropWindow:
        """A window with `min_crop_share` of the class, or else the attempt with the most of it."""
        _, mask, lookup = self.split[index]
        best_window, best_count = None, 0
        for _ in range(MAX_RETRIES + 1):
            window, counts = self._sample_balanced_window(rng, mask, lookup, scale_factors)
            count = counts[class_index]
            is_complete = count == self.split.pixel_counts[index, class_index]
            if is_complete or count > self.config.rare_classes.min_crop_share * counts.sum():
                return window
            if count > best_count:
                best_window, best_count = window, count
        if best_window:
            return best_window
        pixel = rng.choice(np.flatnonzero((lookup == class_index)[mask]))
        anchor = divmod(pixel, mask.shape[1])
        return sample_crop_window(rng, mask.shape, self.crop_size, scale_factors, anchor)

    def _sample_balanced_window(
        self,
        rng: np.random.Generator,
        mask: np.ndarray,
        lookup: np.ndarray,
        scale_factors: tuple[float, float],
    ) -> tuple[CropWindow, np.ndarray]:
        """A window within `max_class_share` (else the last attempt), and its (256,) counts."""
        for _ in range(MAX_RETRIES + 1):
            window = sample_crop_window(rng, mask.shape, self.crop_size, scale_factors)
            histogram = np.bincount(window.slice_array(mask).ravel(), minlength=256)
            counts = np.bincount(lookup, histogram, 256)
            labeled, max_fraction = counts[:IGNORE_INDEX], self.config.max_class_share
            if max_fraction == 1 or labeled.max() < max_fraction * labeled.sum():
                break
        return window, counts
