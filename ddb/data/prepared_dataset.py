"""A prepared dataset on disk, and its labeled and unlabeled views for training."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np

from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.intensity import IntensityFields
from ddb.core.subsampling import select_evenly_spaced
from ddb.data.image_signatures import SignatureIndex
from ddb.data.shards import ShardReader, has_shards

SplitName = Literal["train", "val"]
MANIFEST_NAME = "manifest.json"


class Manifest(IntensityFields):
    classes: Classes
    scale: Scale
    original_size: tuple[int, int] | None = None  # of the largest train image or scene
    names: dict[SplitName, list[str]]
    originals: dict[SplitName, list[str]] = {}  # a digest of each image before it was resized
    groups: list[int | None] = []  # of each train image: its patient, clip or scene
    held_out: bool = False  # whether the val images were taken from train
    near_val: list[str] = []  # train images skipped as copies or neighbors of val images
    notes: dict[str, list[str]]  # repair or reason for skipping -> the affected files
    train_images_digest: str = ""
    rest_digest: str = ""  # of the masks and the val images


class ValidMasks:
    """The nodata masks of a split's images. A split without nodata has no shards for them."""

    def __init__(self, stem: Path) -> None:
        self.shards = ShardReader(stem) if has_shards(stem) else None

    def __getitem__(self, position: int) -> np.ndarray | None:
        """(H, W) bool at the stored image's size, False at nodata; None if there is none."""
        if self.shards is None or not (mask := self.shards[position]).size:
            return None
        return mask.view(bool)


class PreparedDataset:
    def __init__(
        self, root: Path, excluded: Sequence[int] = (), holdout: Sequence[int] = ()
    ) -> None:
        """Of the train images, `excluded` count as unlabeled, and `holdout` are not trained on."""
        if not (root / MANIFEST_NAME).is_file():
            raise UserError(f"{root} is not prepared; run `dvc repro` first")
        self.root, self.name, self.excluded = root, root.name, list(excluded)
        self.holdout = list(holdout)
        self.manifest = Manifest.model_validate_json((root / MANIFEST_NAME).read_bytes())

    def open_images(self, split: SplitName) -> ShardReader:
        return ShardReader(self.root / f"{split}-images")

    def open_valid_masks(self, split: SplitName) -> ValidMasks:
        return ValidMasks(self.root / f"{split}-valid")

    def open_masks(self, split: SplitName) -> ShardReader:
        """In this dataset's own class indices. Only those of `list_labeled_indices` can be read."""
        return ShardReader(self.root / f"{split}-masks")

    def load_pixel_counts(self, split: SplitName) -> np.ndarray:
        """(N, classes) pixel counts; a row of zeros where an image has no labels."""
        pixel_counts = np.load(self.root / f"{split}-pixels.npy")
        if split == "train":
            pixel_counts[self.excluded] = 0
        return pixel_counts

    def load_signatures(self, split: SplitName) -> np.ndarray | None:
        """(N,) SIGNATURE_DTYPE, memory-mapped; None if the dataset has only `originals`."""
        path = self.root / f"{split}-signatures.npy"
        return np.load(path, mmap_mode="r") if path.is_file() else None

    def list_labeled_indices(self, split: SplitName) -> list[int]:
        return np.flatnonzero(self.load_pixel_counts(split).sum(1)).tolist()


class TrainImages:
    """The (dataset index, position) `locations` among the train images of several datasets."""

    def __init__(
        self, datasets: Sequence[PreparedDataset], locations: Sequence[tuple[int, int]]
    ) -> None:
        self.datasets, self.locations = list(datasets), locations
        self._images = [dataset.open_images("train") for dataset in datasets]
        self._valid_masks = [dataset.open_valid_masks("train") for dataset in datasets]
        bit_depth = max((dataset.manifest.bit_depth for dataset in datasets), default=8)
        self._fill_colors = [
            dataset.manifest.model_copy(update={"bit_depth": bit_depth}).compute_fill_color()
            for dataset in datasets
        ]

    def __len__(self) -> int:
        return len(self.locations)

    def get_image(self, index: int) -> np.ndarray:
        """(H, W, C) uint8 or uint16."""
        dataset_index, position = self.locations[index]
        return self._images[dataset_index][position]

    def get_valid_mask(self, index: int) -> np.ndarray | None:
        """(H, W) bool, False at nodata; None if the image has none."""
        dataset_index, position = self.locations[index]
        return self._valid_masks[dataset_index][position]

    def get_fill_color(self, index: int) -> np.ndarray:
        """(C,) for nodata and padding, in the dtype that holds the images of all datasets."""
        return self._fill_colors[self.locations[index][0]]


class UnlabeledSplit(TrainImages):
    """The training images of several datasets. It never opens a file of labels."""

    def __init__(self, datasets: Sequence[PreparedDataset], limit: int | None = None) -> None:
        """With more than `limit` images, keep `limit` evenly spaced ones."""
        counts = [len(dataset.open_images("train")) for dataset in datasets]
        locations = [(i, position) for i, count in enumerate(counts) for position in range(count)]
        indices = select_evenly_spaced(len(locations), limit or len(locations))
        super().__init__(datasets, [locations[index] for index in indices])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.get_image(index)


class LabeledSplit(TrainImages):
    """The labeled training images of several datasets, in the indices of `classes`."""

    def __init__(
        self, datasets: Sequence[PreparedDataset], classes: Classes, holdout: bool = False
    ) -> None:
        """With `holdout`, the held-out images instead of the others."""
        self._labels: list[tuple[ShardReader, np.ndarray]] = []  # masks and their lookup table
        pixel_counts, areas, locations = [], [], []
        for dataset_index, dataset in enumerate(datasets):
            images = dataset.open_images("train")
            dataset_names = dataset.manifest.classes.names
            lookup = classes.build_lookup_table(dataset_names)
            merge_matrix = lookup[: len(dataset_names), None] == np.arange(len(classes.names))
            counts = dataset.load_pixel_counts("train") @ merge_matrix
            is_held_out = np.isin(np.arange(len(counts)), dataset.holdout)
            labeled = np.flatnonzero(counts.any(1) & (is_held_out == holdout))
            self._labels.append((dataset.open_masks("train"), lookup))
            locations += [(dataset_index, position) for position in labeled.tolist()]
            pixel_counts.append(counts[labeled])
            areas.append(images.index[labeled, 2] * images.index[labeled, 3])
        super().__init__(datasets, locations)
        self.pixel_counts = np.concatenate(pixel_counts)  # (N, K)
        self.areas = np.concatenate(areas)  # (N,)
        self.dataset_indices = np.array([index for index, _ in locations])  # (N,), into `datasets`

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The (H, W, C) image, its (H, W) mask, and the (256,) lookup table for mask values."""
        dataset_index, position = self.locations[index]
        masks, lookup = self._labels[dataset_index]
        return self.get_image(index), masks[position], lookup


def find_shared_images(
    source: PreparedDataset, target: PreparedDataset, split: SplitName
) -> list[int]:
    """Indices of the images in `split` of `target` that `source` trains on, even if resized."""
    is_labeled = source.load_pixel_counts("train").any(1)
    trained_digests = set(compress(source.manifest.originals.get("train", []), is_labeled))
    target_digests = target.manifest.originals.get(split, [])
    shared = {i for i, digest in enumerate(target_digests) if digest in trained_digests}
    references, queries = source.load_signatures("train"), target.load_signatures(split)
    if references is not None and queries is not None:
        index = SignatureIndex(references)
        shared |= {i for i, q in enumerate(queries) if index.find_copy(q, is_labeled) is not None}
    return sorted(shared)


def collect_source_classes(sources: Sequence[PreparedDataset], rename: dict[str, str]) -> Classes:
    """The model's classes: the union of all sources' by name, in order of first occurrence."""
    classes = Classes(rename=rename).merge_classes(dataset.manifest.classes for dataset in sources)
    totals = LabeledSplit(sources, classes).pixel_counts.sum(0)
    unseen = [name for name, total in zip(classes.names, totals, strict=True) if not total]
    if len(classes.names) - len(unseen) < 2:
        raise UserError(
            f"the sources' masks hold fewer than two classes (listed: {classes.names}, without "
            f"pixels: {unseen}); check their class tables and classes.rename. In 0/255 masks, "
            f"name the value {IGNORE_INDEX} as a class"
        )
    return classes.model_copy(update={"unseen": unseen})
