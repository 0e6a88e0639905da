"""The catalog of a project's prepared datasets, and the classes that its models are trained on.

Training stages depend on this one small file. It changes with the sources and the targets' train
images, but not with target labels, the path of the raw data, or unlisted datasets on disk.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Literal

from ddb.core.band_matching import validate_matching_bands
from ddb.core.base_config import BaseConfig
from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields
from ddb.core.paths import ProjectPaths
from ddb.data.prepared_dataset import Manifest, PreparedDataset, collect_source_classes

LABEL_FREE_FIELDS = {"scale", "black", "white", "train_images_digest"}
# Left out where they have no effect, so that the digest of 8-bit photographs depends on none.
BAND_FIELDS = {"bands", "bit_depth", "intensity_window", "band_selection", "file_band_count"}
DatasetRole = Literal["sources", "targets"]


class Catalog(BaseConfig):
    classes: Classes
    digests: dict[DatasetRole, dict[str, str]]
    excluded: dict[str, list[int]] = {}  # source -> train indices that a target holds out
    holdout: dict[str, list[int]] = {}  # source -> train indices kept for the accuracy estimate

    def open_datasets(self, paths: ProjectPaths, role: DatasetRole) -> list[PreparedDataset]:
        excluded, holdout = (self.excluded, self.holdout) if role == "sources" else ({}, {})
        return _open_datasets(paths, role, self.digests[role], excluded, holdout)

    def get_inference_manifest(self, paths: ProjectPaths) -> Manifest:
        """The manifest of the dataset whose scale and intensity range the models store."""
        datasets = self.open_datasets(paths, "targets") or self.open_datasets(paths, "sources")
        return datasets[0].manifest

    def collect_target_intensities(self, paths: ProjectPaths) -> dict[str, IntensityFields]:
        """Each target's mapping; empty if all read the same bands in the same ranges."""
        intensities = {
            target.name: IntensityFields(**target.manifest.dump_intensity())
            for target in self.open_datasets(paths, "targets")
        }
        mappings = {
            intensity.model_dump_json(
                exclude={"band_selection": True, "bands": {"__all__": {"mean", "std"}}}
            )
            for intensity in intensities.values()
        }
        return intensities if len(mappings) > 1 else {}

    def dump_source_catalog(self, paths: ProjectPaths) -> str:
        """The catalog fields that a source-only model depends on, as JSON."""
        values = self.model_dump(mode="json", exclude={"digests": {"targets"}})
        manifest = self.get_inference_manifest(paths)
        fields = {"scale", "black", "white"} | _select_band_fields(manifest)
        values |= manifest.model_dump(mode="json", include=fields)
        if intensities := self.collect_target_intensities(paths):
            values["target_intensities"] = {k: v.dump_intensity() for k, v in intensities.items()}
        return json.dumps(values, indent=1)

    def list_record_names(self, role: DatasetRole) -> list[str]:
        return [f"{role}_{name}" for name in self.digests[role]]


def _open_datasets(
    paths: ProjectPaths,
    role: DatasetRole,
    names: Iterable[str],
    excluded: dict[str, list[int]],
    holdout: dict[str, list[int]],
) -> list[PreparedDataset]:
    return [
        PreparedDataset(paths.prepared / role / name, excluded.get(name, ()), holdout.get(name, ()))
        for name in names
    ]


def build_catalog(
    paths: ProjectPaths,
    sources: Iterable[str],
    targets: Iterable[str],
    rename: dict[str, str],
    excluded: dict[str, list[int]],
) -> Catalog:
    # Sorted, because DVC sees no change when a mapping is reordered.
    source_datasets = _open_datasets(paths, "sources", sorted(sources), excluded, {})
    target_datasets = _open_datasets(paths, "targets", sorted(targets), {}, {})
    validate_matching_bands(
        {f"sources.{dataset.name}": dataset.manifest for dataset in source_datasets}
        | {f"targets.{dataset.name}": dataset.manifest for dataset in target_datasets}
    )
    return Catalog(
        classes=collect_source_classes(source_datasets, rename),
        digests={
            "sources": {s.name: compute_dataset_digest([s]) for s in source_datasets},
            "targets": {
                t.name: _hash_manifest_fields([t], LABEL_FREE_FIELDS) for t in target_datasets
            },
        },
        excluded=excluded,
    )


def compute_dataset_digest(datasets: Iterable[PreparedDataset]) -> str:
    return _hash_manifest_fields(datasets, {*LABEL_FREE_FIELDS, "classes", "rest_digest"})


def _select_band_fields(manifest: Manifest) -> set[str]:
    has_effect = manifest.bands or manifest.bit_depth == 16 or manifest.intensity_window
    return BAND_FIELDS if has_effect else set()


def _hash_manifest_fields(datasets: Iterable[PreparedDataset], fields: set[str]) -> str:
    content = [
        dataset.name
        + dataset.manifest.model_dump_json(include=fields | _select_band_fields(dataset.manifest))
        for dataset in datasets
    ]
    return hashlib.sha256("".join(content).encode()).hexdigest()


def read_catalog(paths: ProjectPaths) -> Catalog:
    if not paths.catalog.is_file():
        raise UserError(f"{paths.catalog} is missing; run `dvc repro catalog` first")
    return Catalog.model_validate_json(paths.catalog.read_bytes())
