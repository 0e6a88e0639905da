"""Find the DICOM patients that a source shares with a target's val split.

A prepared dataset stores nothing that derives from a patient field, so the headers are read again.
"""

from collections.abc import Mapping
from functools import cache

from ddb.core.paths import ProjectPaths
from ddb.data.prepared_dataset import PreparedDataset, SplitName
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.frames.dicom_header import read_dicom_header
from ddb.ingestion.frames.file_types import DICOM_EXTENSIONS, is_dicom
from ddb.ingestion.image_source import get_file_path
from ddb.ingestion.layouts.file_discovery import walk_files
from ddb.ingestion.layouts.scanner import scan_dataset


def find_val_patient_images(
    paths: ProjectPaths, sources: Mapping[str, DatasetConfig], targets: Mapping[str, TargetConfig]
) -> dict[str, set[int]]:
    """By source, the train indices of the patients that a target is scored on."""
    val_keys: set[str] = set()
    for name, target in targets.items():
        prepared = PreparedDataset(paths.prepared / "targets" / name)
        val_keys.update(_read_patient_keys(paths, target, prepared, "val").values())
    shared = {}
    for name, source in sources.items() if val_keys else ():
        prepared = PreparedDataset(paths.prepared / "sources" / name)
        keys = _read_patient_keys(paths, source, prepared, "train")
        shared[name] = {index for index, key in keys.items() if key in val_keys}
    return shared


def _read_patient_keys(
    paths: ProjectPaths, config: DatasetConfig, prepared: PreparedDataset, split: SplitName
) -> dict[int, str]:
    """By index in `split`, for its labeled DICOM images. `group_pattern` replaces patient IDs."""
    root, manifest = paths.workspace / config.path, prepared.manifest
    if config.group_pattern or not manifest.groups or not root.is_dir():
        return {}
    indices = prepared.list_labeled_indices(split)
    if not indices or not any(walk_files(root, DICOM_EXTENSIONS)):
        return {}
    dataset = scan_dataset(config.model_copy(update={"path": str(root)}), estimate_range=False)
    entries = dataset.splits["train" if manifest.held_out else split]
    files = {entry.name: get_file_path(entry.image) for entry in entries}
    read_header, keys = cache(read_dicom_header), {}
    for index in indices:
        path = files.get(manifest.names[split][index])
        if path and is_dicom(path) and (header := read_header(path)) and header.patient_key:
            keys[index] = header.patient_key
    return keys
