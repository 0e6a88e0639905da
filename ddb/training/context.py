"""The validated settings, runtime and datasets of one training stage."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import torch

from ddb.core.distributed import ProcessGroup
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import Catalog, DatasetRole, read_catalog
from ddb.data.prepared_dataset import LabeledSplit, PreparedDataset, UnlabeledSplit
from ddb.data.samplers import LabeledCropSampler, SamplingConfig, UnlabeledCropSampler
from ddb.engine.config import RuntimeConfig, TrainConfig
from ddb.engine.launcher import join_process_group
from ddb.engine.runtime import Runtime, disable_malloc_trim
from ddb.training.device import select_runtime, validate_training_device


@dataclass(frozen=True)
class TrainingContext:
    config: StageConfig
    paths: ProjectPaths
    name: str  # of the stage's directory below outputs/
    train: TrainConfig  # with the stage's own step count, batch size and learning rates
    sampling: SamplingConfig
    runtime_config: RuntimeConfig
    runtime: Runtime
    catalog: Catalog
    seed: int
    data_digest: str  # a checkpoint is resumed only if this is unchanged

    @property
    def process_group(self) -> ProcessGroup:
        return self.runtime.process_group

    @property
    def output_directory(self) -> Path:
        return self.paths.outputs / self.name

    def open_datasets(self, role: DatasetRole) -> list[PreparedDataset]:
        return self.catalog.open_datasets(self.paths, role)


def build_training_context(
    config: StageConfig, paths: ProjectPaths, name: str, train: TrainConfig, batched: bool = True
) -> TrainingContext:
    """Join the stage's process group, and seed torch's generator for weight initialization.

    If the stage is `batched`, the number of processes must divide the batch size.
    """
    disable_malloc_trim()
    sampling = config.read("sampling", SamplingConfig)
    runtime_config = config.read("runtime", RuntimeConfig)
    process_group = join_process_group(runtime_config, train.micro_batch_size if batched else 0)
    runtime = select_runtime(runtime_config, train.steps, process_group)
    validate_training_device(runtime_config, runtime, train.steps, sampling.crop_size)
    catalog = read_catalog(paths)
    # Each stage has its own head and crops, so that the two teachers make different errors.
    seed = zlib.crc32(f"{train.seed} {name}".encode())
    torch.manual_seed(seed)
    data_digest = catalog.model_dump_json()
    return TrainingContext(
        config, paths, name, train, sampling, runtime_config, runtime, catalog, seed, data_digest
    )


def build_labeled_sampler(
    context: TrainingContext, role: DatasetRole = "sources"
) -> LabeledCropSampler:
    split = LabeledSplit(context.open_datasets(role), context.catalog.classes)
    return LabeledCropSampler(split, context.sampling)


def build_target_sampler(
    context: TrainingContext, max_images: int | None = None
) -> UnlabeledCropSampler:
    split = UnlabeledSplit(context.open_datasets("targets"), max_images)
    return UnlabeledCropSampler(split, context.sampling)
