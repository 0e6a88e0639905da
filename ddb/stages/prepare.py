"""Decode and resize one dataset into memory-mapped shards."""

from ddb.core.console import log_info, print_notes, show_progress
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.prepared_dataset import MANIFEST_NAME, PreparedDataset
from ddb.evaluation.records import StageRecord
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.prepare import DatasetWriter
from ddb.project.dvc_cache import validate_free_space
from ddb.tracking.dataset_logging import log_dataset


def prepare_dataset(config: StageConfig, paths: ProjectPaths, role: str, name: str) -> None:
    dataset = config.read(f"{role}.{name}", TargetConfig if role == "targets" else DatasetConfig)
    dataset = dataset.model_copy(update={"path": str(paths.workspace / dataset.path)})
    writer = DatasetWriter(dataset, config.read("data", DataConfig))
    directory, record_name = paths.prepared / role / name, f"{role}_{name}"
    byte_count = validate_free_space(paths, directory, writer.estimate_byte_count())
    log_info(
        f"{name}: {writer.dataset_index.format_summary()}; needs {byte_count / 1e6:,.1f} MB of disk"
    )
    with show_progress(name, len(writer)) as advance:
        notes = writer.write(directory, advance).notes
    print_notes(notes)
    if notes:
        log_info(f"  All are listed in {directory / MANIFEST_NAME}.")
    run_key = log_dataset(paths, record_name, PreparedDataset(directory), config.used_values)
    StageRecord(run=run_key).save(paths, record_name)
