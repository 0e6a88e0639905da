"""Decode, validate and resize a dataset once, and write it as a prepared dataset."""

import hashlib
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from ddb.core.classes import Classes
from ddb.core.console import track_progress
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale, compute_scaled_size
from ddb.core.text import make_printable
from ddb.core.visualization import to_display_image
from ddb.data.image_signatures import SIGNATURE_DTYPE, SignatureIndex
from ddb.data.prepared_dataset import MANIFEST_NAME, Manifest, SplitName
from ddb.data.shards import ShardWriter, delete_shards
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry
from ddb.ingestion.decoding.image_conversion import (
    resize_image,
    resize_mask,
)
from ddb.ingestion.decoding.image_decoder import MAX_PIXELS, read_size, read_tiff_band_count
from ddb.ingestion.diagnostics import DatasetDiagnostics, raise_for_problems
from ddb.ingestion.exported_images import UNCORRECTED_NOTE
from ddb.ingestion.image_source import ImageSource, get_file_path
from ddb.ingestion.intensity_estimation import estimate_intensity
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.provenance import is_unmodified
from ddb.ingestion.sample_reader import (
    DecodedSample,
    SampleDiagnostics,
    SampleReader,
    count_class_pixels,
    map_entries,
)
from ddb.ingestion.scenes.resolution import Size, compute_resize_factor, get_scene
from ddb.ingestion.splits.duplicates import compute_image_digest, compute_signature
from ddb.ingestion.splits.groups import number_groups
from ddb.ingestion.splits.holdout import NEAR_VAL_NOTE, hold_out_val_split, needs_val_split
from ddb.ingestion.splits.subset import select_train_subset

NO_MASK = np.empty((0, 0), np.uint8)
NO_SIGNATURE = np.zeros((), SIGNATURE_DTYPE)  # that of a blank image, which matches no other
# Partly used file system blocks; an image's entries in the shard indices and the manifest.
DATASET_OVERHEAD_BYTES, ENTRY_OVERHEAD_BYTES = 2**16, 512


@dataclass(frozen=True)
class ResizingReader:
    """Reads a sample at the size at which it is stored or evaluated."""

    reader: SampleReader
    scale: Scale
    mask_scale: float | None = None  # of a mask's own size; None: the size of the resized image

    def compute_sizes(self, source: ImageSource, size: Size) -> tuple[Size, Size]:
        """Of the resized image and mask. Raises UserError if the scale cannot be applied."""
        image_size = compute_scaled_size(*size, compute_resize_factor(self.scale, source, size))
        if math.prod(image_size) * self.reader.intensity.channel_count > 3 * MAX_PIXELS:
            remedy = "set a smaller scale" if self.scale.short is None else "set scale.long"
            reason = "too large" if self.scale.short is None else "too long and narrow"
            raise UserError(f"{source} is {reason} to resize; cut it, or {remedy}")
        if self.mask_scale is None:
            return image_size, image_size
        height, width = (math.ceil(side * self.mask_scale) for side in size)
        return image_size, (height, width)

    def __call__(self, entry: IndexEntry) -> tuple[DecodedSample, np.ndarray]:
        """The resized sample, and the signature of its image."""
        image, mask, diagnostics, valid_mask = sample = self.reader(entry)
        if image is None:
            return sample, NO_SIGNATURE
        try:
            image_size, mask_size = self.compute_sizes(entry.image, diagnostics.size)
        except UserError as error:
            return DecodedSample(None, None, SampleDiagnostics(problems=[str(error)])), NO_SIGNATURE
        if valid_mask is not None and not valid_mask.any():
            return DecodedSample(None, None, diagnostics), NO_SIGNATURE
        diagnostics.image_digest = compute_image_digest(image, entry)
        resized = DecodedSample(
            resize_image(image, image_size, valid_mask),
            None if mask is None else resize_mask(mask, mask_size),
            diagnostics,
            None if valid_mask is None else resize_mask(valid_mask, image_size),
        )
        return resized, _compute_image_signature(image)


def _compute_image_signature(image: np.ndarray) -> np.ndarray:
    """Of the mean of all bands, unless they are three, since any band may tell images apart."""
    if image.shape[2] != 3:
        image = image.mean(2, np.float32, keepdims=True).round().astype(image.dtype)
    return compute_signature(to_display_image(image))


def _read_signature(reader: SampleReader, entry: IndexEntry) -> np.ndarray:
    image = reader(entry._replace(mask=None)).image
    return NO_SIGNATURE if image is None else _compute_image_signature(image)


def select_role_splits(
    dataset: DatasetIndex, config: DatasetConfig, compare_images: bool = False
) -> DatasetIndex:
    """Keep only a source's labeled train images, or hold out a target's val split.

    Without `compare_images`, that split is an estimate from file names alone.
    """
    train_count = len(dataset.splits["train"])
    if isinstance(config, TargetConfig):
        _drop_predicted_masks(dataset)
        entries = dataset.splits["train"]
        if needs_val_split(dataset, config.val_share):
            signatures = None
            has_ungrouped = any(entry.group is None for entry in entries)
            if compare_images and has_ungrouped and not dataset.problems:
                read = partial(_read_signature, SampleReader.from_index(dataset))
                results = map_entries(read, entries, entries)
                signatures = np.stack([*track_progress(results, "comparing images", len(entries))])
            hold_out_val_split(dataset, config.val_share, signatures)
        remaining = {entry.image for entry in dataset.splits["train"]}
        removed = {entry.image for entry in entries} - remaining
        selected = select_train_subset(entries, config, removed)
        dataset.splits["train"] = [entry for entry in entries if entry.image in selected]
        if not dataset.splits["train"] and not dataset.problems:
            raise UserError(f"the target {config.path} has no train images; add some")
    else:
        if not dataset.list_labeled("train") and not dataset.problems:
            raise UserError(
                f"the source {config.path} has no train images with masks "
                f"({dataset.format_summary()}); a source needs images, masks and a classes.csv"
            )
        labeled = dataset.list_labeled("train")
        selected = select_train_subset(labeled, config)
        entries = [entry for entry in labeled if entry.image in selected]
        dataset.splits = {"train": entries, "val": []}
    # Again, so that no held-out or unused image affects the mapping.
    if 0 < len(images := [entry.image for entry in dataset.splits["train"]]) < train_count:
        dataset.intensity = estimate_intensity(images, config.bands, config.intensity_window)
    return dataset


def _drop_predicted_masks(dataset: DatasetIndex) -> None:
    """An uncorrected output of `ddb predict` is not ground truth to evaluate a model against."""
    is_prediction = cache(is_unmodified)  # it hashes the file, which many windows share
    uncorrected = set(dataset.notes.get(UNCORRECTED_NOTE, ()))
    for entries in dataset.splits.values():
        for index, entry in enumerate(entries):
            is_predicted = isinstance(entry.mask, ImageSource) and is_prediction(
                get_file_path(entry.mask)
            )
            if is_predicted or str(get_file_path(entry.image)) in uncorrected:
                entries[index] = entry._replace(mask=None)


class DatasetWriter:
    def __init__(self, config: DatasetConfig, data_config: DataConfig) -> None:
        config = config.apply_defaults(data_config)
        dataset = scan_dataset(config)
        self.names_by_path = {str(entry.image): entry.name for entry in dataset.splits["train"]}
        self.config = config
        self.dataset_index = select_role_splits(dataset, config, compare_images=True)
        raise_for_problems(self.dataset_index.problems, config.path)
        scale = config.scale or data_config.scale
        val_scale, mask_scale = scale, 1.0
        if isinstance(config, TargetConfig):
            val_scale, mask_scale = config.val_scale or scale, config.val_mask_scale
        reader = SampleReader.from_index(self.dataset_index)
        self.readers: dict[SplitName, ResizingReader] = {
            "train": ResizingReader(reader, scale),
            "val": ResizingReader(reader, val_scale, mask_scale),
        }

    def __len__(self) -> int:
        return len(self.dataset_index.list_entries())

    def estimate_byte_count(self) -> int:
        """An upper bound on the prepared dataset's size on disk, from file headers."""
        class_count = len(self.dataset_index.table.classes.names) if self.dataset_index.table else 0
        byte_count, intensity = DATASET_OVERHEAD_BYTES, self.dataset_index.intensity
        pixel_bytes = intensity.channel_count * intensity.image_dtype.itemsize
        for split, entries in self.dataset_index.splits.items():
            for entry in entries:
                byte_count += SIGNATURE_DTYPE.itemsize + 8 * class_count + ENTRY_OVERHEAD_BYTES
                with suppress(UserError):  # `write` reports it, with all the others
                    image, mask = self.readers[split].compute_sizes(
                        entry.image, read_size(entry.image)
                    )
                    may_have_nodata = intensity.bit_depth == 16 or bool(
                        read_tiff_band_count(get_file_path(entry.image))
                    )
                    byte_count += (pixel_bytes + may_have_nodata) * math.prod(image)
                    byte_count += (entry.mask is not None) * math.prod(mask)
        return byte_count

    def write(self, directory: Path, on_progress: Callable[[], None] = lambda: None) -> Manifest:
        dataset = self.dataset_index
        classes = dataset.table.classes if dataset.table else Classes()
        diagnostics, image_dtype = DatasetDiagnostics(dataset), dataset.intensity.image_dtype
        digests = {"train_images": hashlib.sha256(), "rest": hashlib.sha256()}
        names: dict[SplitName, list[str]] = {"train": [], "val": []}
        originals: dict[SplitName, list[str]] = {"train": [], "val": []}
        train_entries: list[IndexEntry] = []
        scene_sizes: list[Size] = []  # of those entries
        val_index = SignatureIndex(np.empty(0, SIGNATURE_DTYPE))
        # Files of an earlier run may be hard links into DVC's cache, so none is overwritten.
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True, exist_ok=True)
        for split in ("val", "train"):  # val first, so that its copies in train can be skipped
            entries = dataset.splits[split]
            pixel_counts = np.zeros((len(entries), len(classes.names)), np.int64)
            signatures, has_nodata = np.zeros(len(entries), SIGNATURE_DTYPE), False
            with (
                ShardWriter(directory / f"{split}-images", dtype=image_dtype) as images,
                ShardWriter(directory / f"{split}-valid") as valid_masks,
                ShardWriter(directory / f"{split}-masks") as masks,
            ):
                results = map_entries(self.readers[split], entries, entries)
                for entry, (sample, signature) in zip(entries, results, strict=True):
                    on_progress()
                    diagnostics.add_sample(entry, sample.diagnostics)
                    if diagnostics.problems or sample.image is None:
                        continue
                    if val_index.find_copy(signature) is not None:
                        diagnostics.notes[NEAR_VAL_NOTE].append(str(entry.image))
                        continue
                    mask = NO_MASK if sample.mask is None else sample.mask
                    images.append(sample.image)
                    masks.append(mask)
                    valid_masks.append(NO_MASK if sample.valid_mask is None else sample.valid_mask)
                    if split == "train":
                        train_entries.append(entry)
                        scene_sizes.append(get_scene(entry.image, sample.diagnostics.size)[1])
                    signatures[len(names[split])] = signature
                    pixel_counts[len(names[split])] = count_class_pixels(mask)[: len(classes.names)]
                    names[split].append(entry.name)
                    originals[split].append(sample.diagnostics.image_digest)
                    image_part = "train_images" if split == "train" else "rest"
                    for part, array in ((image_part, sample.image), ("rest", mask)):
                        digests[part].update(str(array.shape).encode() + array.tobytes())
                    if sample.valid_mask is not None:
                        has_nodata = True
                        digests[image_part].update(sample.valid_mask.tobytes())
            if not has_nodata:
                delete_shards(valid_masks.stem)
            np.save(directory / f"{split}-pixels.npy", pixel_counts[: len(names[split])])
            np.save(directory / f"{split}-signatures.npy", signatures[: len(names[split])])
            if split == "val":
                val_index = SignatureIndex(signatures)
        raise_for_problems(sorted(diagnostics.finalize_problems()), self.config.path)
        if not names["train"] and NEAR_VAL_NOTE not in diagnostics.notes:
            raise UserError(
                f"every train image of {self.config.path} is entirely nodata; check the files' "
                "nodata value and alpha band"
            )
        if not names["train"]:
            raise UserError(
                f"every train image of the target {self.config.path} is a copy of a val image; "
                "add train images that are not in val"
            )

        root = f"{Path(self.config.path)}/"  # stripped, so that moving the data changes nothing
        manifest = Manifest(
            classes=classes,
            scale=self.readers["train"].scale,
            original_size=max(scene_sizes, key=min),
            **dataset.intensity.dump_intensity(),
            groups=number_groups(train_entries),
            held_out=dataset.held_out,
            near_val=[
                self.names_by_path[path] for path in diagnostics.notes.get(NEAR_VAL_NOTE, [])
            ],
            names=names,
            originals=originals,
            notes={
                note: [make_printable(file.replace(root, "", 1)) for file in files]
                for note, files in {**diagnostics.notes, **dataset.unpaired}.items()
            },
            train_images_digest=digests["train_images"].hexdigest(),
            rest_digest=digests["rest"].hexdigest(),
        )
        (directory / MANIFEST_NAME).write_text(manifest.model_dump_json(indent=1), "utf-8")
        return manifest
