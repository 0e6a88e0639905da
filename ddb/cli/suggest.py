"""ddb suggest"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddb.cli.pre_annotations import export_target_images
from ddb.config.schema import ProjectConfig
from ddb.core.base_config import validate_config
from ddb.core.batch import to_image_batch
from ddb.core.console import log_info, print_table, track_progress
from ddb.core.errors import UserError
from ddb.core.inference_pool import map_with_replicas
from ddb.core.model_names import FINAL, TEACHER_PATHS, sort_rounds
from ddb.core.params_file import PARAMS_PATH, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.core.subsampling import select_evenly_spaced
from ddb.data.catalog import Catalog, read_catalog
from ddb.data.image_signatures import SignatureIndex
from ddb.data.prepared_dataset import PreparedDataset, ValidMasks, find_shared_images
from ddb.data.shards import ShardReader
from ddb.engine.config import RuntimeConfig
from ddb.engine.runtime import build_runtime, disable_malloc_trim
from ddb.evaluation.active_learning import compute_class_disagreement, select_images_to_label
from ddb.inference.annotation_export.exporter import AnnotationExporter
from ddb.models.decoder_only import has_frozen_encoder
from ddb.models.ensemble import Ensemble
from ddb.models.segmenter import Segmenter, ViewOutput, compute_labels
from ddb.models.serialization import METADATA_NAME, load_model
from ddb.project.root import find_project_root

MAX_IMAGES = 5000
MAX_SLOW_IMAGES = 200  # a frozen transformer takes seconds per image on a CPU


class CandidateImage(NamedTuple):
    target: str
    name: str
    images: ShardReader
    valid_masks: ValidMasks
    position: int  # in both


def run_suggest(count: int, device: str, exporter: AnnotationExporter | None = None) -> None:
    disable_malloc_trim()
    paths = ProjectPaths(root := find_project_root(), root)
    config = validate_config(ProjectConfig, read_yaml(paths.params), PARAMS_PATH)
    teachers, class_names = _load_teachers(paths, config, device)
    if exporter:
        datasets = [*config.sources.values(), *config.targets.values()]
        managed = [paths.outputs, paths.prepared]  # DVC deletes what is in these
        exporter.validate_directory([*managed, *(root / dataset.path for dataset in datasets)])
        _validate_trained(paths.outputs / FINAL)
    is_slow = has_frozen_encoder(teachers.networks[0]) and teachers.device.type == "cpu"
    max_images = MAX_SLOW_IMAGES if is_slow else MAX_IMAGES
    candidates = _list_unlabeled_images(paths, read_catalog(paths), max_images)

    def compute_disagreement(replica: Ensemble, candidate: CandidateImage) -> np.ndarray:
        image = to_image_batch(candidate.images[candidate.position], replica.device)
        first_mask, second_mask = _predict_masks(replica.networks, image)
        if (valid_mask := candidate.valid_masks[candidate.position]) is not None:
            is_valid = torch.tensor(valid_mask, device=first_mask.device)
            second_mask = torch.where(is_valid, second_mask, first_mask)
        return compute_class_disagreement(first_mask, second_mask, len(class_names))

    results = map_with_replicas(compute_disagreement, teachers, candidates, len(candidates))
    disagreement = np.stack(list(track_progress(results, "comparing", len(candidates))))
    selected = select_images_to_label(disagreement, count)
    rows = [
        [
            candidates[row].target,
            candidates[row].name,
            f"{disagreement[row].sum() / 2:.1%}",
            _find_top_disagreement_class(disagreement, row, class_names),
        ]
        for row in selected
    ]
    header = ["target", "image", "disagreement", "most over-represented class"]
    print_table(f"Images to label next, of {len(candidates)} images", header, rows)
    if exporter is None:
        log_info("To write them with pre-annotations for an annotation tool, add --out DIR.")
        return
    names = [(candidates[row].target, candidates[row].name) for row in selected]
    export_target_images(paths, config, names, exporter, device)


@torch.no_grad()
def _predict_masks(networks: Sequence[Segmenter], image: Tensor) -> list[Tensor]:
    """Each network's (1, H, W) labels. A frozen encoder runs once for all, at one scale."""
    if not has_frozen_encoder(networks[0]):
        return [network.predict(image) for network in networks]
    padded, size = networks[0].pad_images(image), image.shape[-2:]
    encoded = networks[0].encode(padded)
    views = (ViewOutput(network.decode(encoded), size, padded.shape[-2:]) for network in networks)
    return [compute_labels([view], size) for view in views]


def _list_unlabeled_images(
    paths: ProjectPaths, catalog: Catalog, max_images: int
) -> list[CandidateImage]:
    """The targets' train images, excluding those in a source, or in another target's val split."""
    candidates, targets = [], catalog.open_datasets(paths, "targets")
    for target in targets:
        excluded_indices = {
            i
            for source in catalog.open_datasets(paths, "sources")
            for i in find_shared_images(source, target, "train")
        }
        for other in targets:
            if other is not target:
                excluded_indices.update(_find_val_copies(target, other))
        images, names = target.open_images("train"), enumerate(target.manifest.names["train"])
        valid_masks = target.open_valid_masks("train")
        candidates += [
            CandidateImage(target.name, name, images, valid_masks, i)
            for i, name in names
            if i not in excluded_indices
        ]
    if not candidates:
        raise UserError("every train image of the targets is in a source already; add new images")
    return [candidates[index] for index in select_evenly_spaced(len(candidates), max_images)]


def _find_val_copies(target: PreparedDataset, other: PreparedDataset) -> list[int]:
    """Indices of the train images of `target` that are val images of `other`."""
    references, queries = other.load_signatures("val"), target.load_signatures("train")
    if references is None or queries is None:
        return []
    index = SignatureIndex(references)
    return [i for i, query in enumerate(queries) if index.find_copy(query) is not None]


def _validate_trained(directory: Path) -> None:
    if not (directory / METADATA_NAME).is_file():
        raise UserError(f"{directory} is not trained yet; run `dvc repro` first")


def _load_teachers(
    paths: ProjectPaths, config: ProjectConfig, device: str
) -> tuple[Ensemble, list[str]]:
    rounds = sort_rounds(config.rounds)
    if not rounds:
        raise UserError(
            f"{PARAMS_PATH} has no rounds, so there are no teachers; add `r1: pretrained`"
        )
    directories = [paths.outputs / rounds[-1] / path for path in TEACHER_PATHS]
    for directory in directories:
        _validate_trained(directory)
    models = [load_model(directory) for directory in directories]
    class_names = models[0].metadata.classes.names
    if models[1].metadata.classes.names != class_names:
        raise UserError(
            f"{directories[0]} and {directories[1]} have other classes; run `dvc repro` again"
        )
    runtime = build_runtime(validate_config(RuntimeConfig, {"device": device}, "the device"))
    return Ensemble([runtime.prepare_for_inference(model.network) for model in models]), class_names


def _find_top_disagreement_class(disagreement: np.ndarray, row: int, class_names: list[str]) -> str:
    relative = disagreement[row] / disagreement.mean(0).clip(1e-12)
    return class_names[relative.argmax()] if relative.any() else ""
