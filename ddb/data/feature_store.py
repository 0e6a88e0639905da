"""Crops that a frozen encoder has encoded once, memory-mapped, and samplers of parts of them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig
from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch
from ddb.core.filesystem import fsync_path
from ddb.data.shards import ShardReader, ShardWriter

MAX_CROP_COUNT = 4096


class EncodingConfig(BaseConfig):
    crops: int = Field(256, ge=1, le=MAX_CROP_COUNT)
    seed: int = Field(0, ge=0)


class FeatureConfig(BaseConfig):
    enabled: bool = False
    patches: int = Field(16, ge=2)  # the side of the part of a crop that one sample has
    source: EncodingConfig = EncodingConfig()
    target: EncodingConfig = EncodingConfig(crops=128)


def write_encoded_crops(crops: Iterable[tuple[Tensor, Tensor]], directory: Path) -> None:
    """Store each crop's (h, w, C) encoding as float16, and its (H, W) labels or valid mask."""
    directory.mkdir(parents=True, exist_ok=True)
    with ShardWriter(directory / "features") as features, ShardWriter(directory / "maps") as maps:
        for encoding, label_map in crops:
            features.append(encoding.half().contiguous().cpu().numpy().view(np.uint8))
            maps.append(label_map.cpu().numpy())
    for path in (*directory.iterdir(), directory):
        fsync_path(path)


class EncodedCrops:
    def __init__(self, directory: Path) -> None:
        self.features = ShardReader(directory / "features")
        self.maps = ShardReader(directory / "maps")

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> np.ndarray:
        """(h, w, C) float16."""
        return self.features[index].view(np.float16)

    def get_valid_mask(self, index: int) -> np.ndarray:
        """(H, W) bool, at the size of the labels. Only crops of a target have one."""
        return self.maps[index].astype(bool)


class _FeatureSampler:
    def __init__(self, directory: Path, patches: int) -> None:
        """A sample is a square part of a crop, of up to `patches` patches a side."""
        self.crops = EncodedCrops(directory)
        self.patches = min(patches, *self.crops[0].shape[:2])
        self.grid = len(self.crops.maps[0]) // len(self.crops[0])  # labels per patch side
        self.crop_size = self.grid * self.patches, self.grid * self.patches

    def sample_part(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return a (patches, patches, C) float16 encoding, and its (*crop_size) uint8 map."""
        index = int(rng.integers(len(self.crops)))
        encoding, label_map, side = self.crops[index], self.crops.maps[index], self.patches
        top, left = (rng.integers(length - side + 1) for length in encoding.shape[:2])
        encoding = encoding[top : top + side, left : left + side]
        top, left, side = self.grid * top, self.grid * left, self.grid * side
        label_map = label_map[top : top + side, left : left + side]
        return torch.from_numpy(encoding.copy()), torch.from_numpy(label_map.copy())


class LabeledFeatureSampler(_FeatureSampler):
    def __call__(self, context: SampleContext) -> LabeledBatch:
        return LabeledBatch(*self.sample_part(context.create_rng("source_crop")))


class UnlabeledFeatureSampler(_FeatureSampler):
    def __call__(self, context: SampleContext) -> UnlabeledBatch:
        encoding, valid_mask = self.sample_part(context.create_rng("target_crop"))
        return UnlabeledBatch(encoding, valid_mask.bool())
