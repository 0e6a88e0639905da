"""Teacher training with data loading, on synthetic images of GTA5's and Cityscapes' sizes."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.config import CLASS_COUNT, BenchmarkConfig, Workload
from benchmarks.paired_timing import compare_timings, summarize_timings
from benchmarks.reference import ReferenceDdb
from ddb.core.classes import Classes
from ddb.core.image_scale import Scale
from ddb.data.prepared_dataset import (
    MANIFEST_NAME,
    LabeledSplit,
    Manifest,
    PreparedDataset,
    UnlabeledSplit,
)
from ddb.data.samplers import LabeledCropSampler, SamplingConfig, UnlabeledCropSampler
from ddb.data.shards import ShardWriter
from ddb.engine.config import TrainConfig
from ddb.engine.trainer import Trainer
from ddb.methods.dpdb import Bridge, Dpdb, DpdbConfig, DpdbSampler
from ddb.transforms.mixing import ClassMix

IMAGE_COUNT, WORKER_COUNT = 4, 4
# (width, height) on disk, and in training.
SIZES = {"source": ((1914, 1052), (1280, 720)), "target": ((2048, 1024), (1024, 512))}
CLASS_TABLE = Classes(names=list(map(str, range(CLASS_COUNT))), colors=["#000000"] * CLASS_COUNT)


def _read_resized(directory: Path, index: int) -> tuple[np.ndarray, np.ndarray]:
    size = SIZES[directory.name][1]
    image = Image.open(directory / f"{index}.png").resize(size, Image.Resampling.BILINEAR)
    mask = Image.open(directory / f"{index}_mask.png").resize(size, Image.Resampling.NEAREST)
    return np.array(image), np.array(mask)


def _write_dataset(directory: Path) -> None:
    """Write PNG files for the reference implementation, and a prepared dataset for ddb."""
    directory.mkdir()
    rng, size, pixels = np.random.default_rng(0), SIZES[directory.name][0], []
    with (
        ShardWriter(directory / "train-images") as images,
        ShardWriter(directory / "train-masks") as masks,
    ):
        for index in range(IMAGE_COUNT):
            blobs = Image.fromarray(rng.integers(250, size=(90, 160, 3), dtype=np.uint8))
            noise = rng.integers(3, size=(*size[::-1], 3), dtype=np.uint8)
            noisy = np.asarray(blobs.resize(size, Image.Resampling.BILINEAR)) + noise
            Image.fromarray(noisy).save(directory / f"{index}.png", compress_level=1)
            cells = Image.fromarray(rng.integers(CLASS_COUNT, size=(9, 16), dtype=np.uint8))
            cells.resize(size, Image.Resampling.NEAREST).save(directory / f"{index}_mask.png")
            image, mask = _read_resized(directory, index)
            images.append(image)
            masks.append(mask)
            pixels.append(np.bincount(mask.ravel(), minlength=CLASS_COUNT))
    np.save(directory / "train-pixels.npy", pixels)
    manifest = Manifest(classes=CLASS_TABLE, scale=Scale(short=512), names={}, notes={})
    (directory / MANIFEST_NAME).write_text(manifest.model_dump_json())


class _ReferenceDataset(Dataset[list[Tensor]]):
    """The authors' data loader, without its augmentation and crop resampling."""

    def __init__(self, root: Path, crop: int) -> None:
        self.root, self.crop = root, crop

    def __getitem__(self, index: int) -> list[Tensor]:
        crops = []
        for domain in SIZES:
            image, mask = _read_resized(self.root / domain, index % IMAGE_COUNT)
            stacked = transforms.RandomCrop(self.crop)(torch.tensor(np.dstack([image, mask]).T))
            crops += [stacked[:3].mT / 255, stacked[3].T.long()]
        return crops[:3]


def _build_reference_workload(root: Path, config: BenchmarkConfig) -> Workload:
    reference = ReferenceDdb(config.build_network().to(config.device))
    files = _ReferenceDataset(root, config.crop_side)
    loader = iter(
        DataLoader(files, config.batch_size, sampler=range(10**9), num_workers=WORKER_COUNT)
    )

    def run_step(_: int) -> None:
        source, labels, target = (tensor.to(config.device) for tensor in next(loader))
        reference.run_dpdb_step(source, labels, target, labels % 2)

    return run_step


def _build_optimized_workload(root: Path, config: BenchmarkConfig) -> Workload:
    """The workload returns the seconds spent waiting for data since the warm-up."""
    runtime = config.build_runtime()
    sampling = SamplingConfig(crop=config.crop_side)
    dpdb_config = DpdbConfig()
    source = LabeledCropSampler(
        LabeledSplit([PreparedDataset(root / "source")], CLASS_TABLE), sampling
    )
    target = UnlabeledCropSampler(UnlabeledSplit([PreparedDataset(root / "target")]), sampling)
    train = TrainConfig(batch_size=config.batch_size)
    method = Dpdb(config.build_network(), Bridge(ClassMix()), dpdb_config, runtime)
    sampler = DpdbSampler(source, target, ClassMix(), dpdb_config)
    trainer = Trainer(method, train, runtime, seed=0)
    steps = trainer.run_steps(sampler, snapshot_count=1, steps=range(train.steps))

    def run_step(index: int) -> float:
        if index == config.warmup_calls:
            trainer.data_wait_seconds = 0
        next(steps)
        return trainer.data_wait_seconds

    return run_step


def measure_stage(config: BenchmarkConfig) -> dict[str, object]:
    # One long round, since a data loader prefetches while the other implementation runs.
    calls = (
        3 * config.round_count * config.calls_per_round
        if config.device.type == "cuda"
        else config.round_count
    )
    config = replace(config, round_count=1, calls_per_round=calls)
    with tempfile.TemporaryDirectory() as directory:
        for domain in SIZES:
            _write_dataset(Path(directory, domain))
        reference, optimized = compare_timings(
            partial(_build_reference_workload, Path(directory)),
            partial(_build_optimized_workload, Path(directory)),
            config,
        )
    assert isinstance(optimized.last_output, float)
    wait_percent = round(100 * optimized.last_output / (calls * optimized.seconds), 2)
    return summarize_timings("stage", reference, optimized) | {
        "stage_data_wait_percent": wait_percent
    }
