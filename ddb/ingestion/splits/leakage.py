"""Keep the images that a target is evaluated on out of all supervised training."""

from collections.abc import Mapping
from itertools import permutations, product

import numpy as np

from ddb.core.errors import UserError, format_truncated_list
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import Catalog
from ddb.data.prepared_dataset import PreparedDataset, find_shared_images
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.frames.frame import get_sequence_name
from ddb.ingestion.splits.shared_patients import find_val_patient_images


def find_held_out_images(
    paths: ProjectPaths, sources: Mapping[str, DatasetConfig], targets: Mapping[str, TargetConfig]
) -> dict[str, list[int]]:
    """By source, the train images of a target's val patients, and those that a target in the same
    directory took for its val split.

    `train_share` selects by name, so it can include val images that were selected by content.
    """
    excluded = find_val_patient_images(paths, sources, targets)
    for (name, source), (target_name, target) in product(sources.items(), targets.items()):
        manifest = PreparedDataset(paths.prepared / "targets" / target_name).manifest
        directories = {(paths.workspace / dataset.path).resolve() for dataset in (source, target)}
        if not manifest.held_out or len(directories) > 1:
            continue
        source_manifest = PreparedDataset(paths.prepared / "sources" / name).manifest
        names, groups = source_manifest.names["train"], source_manifest.groups
        shared = sorted(set(names) & set(manifest.names["val"]))
        if shared and (source.train_list or source.train_share + target.val_share > 1):
            raise UserError(
                f"the source {name} trains on images that the target {target_name} is scored on "
                f"({format_truncated_list(shared, 3)}); lower its train_share to "
                f"{1 - target.val_share:g} or less, remove them from its train_list, "
                f"or give {source.path} a val split"
            )
        held_out = {*shared, *manifest.near_val}
        excluded.setdefault(name, set()).update(i for i, n in enumerate(names) if n in held_out)
        # With another frame_step, the source has other frames of the same patient or clip.
        sequences = set(map(get_sequence_name, held_out)) - {None}
        shared_groups = {
            group
            for group, frame_name in zip(groups, names, strict=False)
            if get_sequence_name(frame_name) in sequences
        }
        excluded[name].update(i for i, group in enumerate(groups) if group in shared_groups)
    return {name: sorted(excluded[name]) for name in sorted(excluded) if excluded[name]}


def _list_scored_images(target: PreparedDataset) -> set[int]:
    """Labeled val indices, without frames of one class: empty slices match across patients."""
    class_counts = np.count_nonzero(target.load_pixel_counts("val"), axis=1)
    return {
        index
        for index, name in enumerate(target.manifest.names["val"])
        if class_counts[index] > (get_sequence_name(name) is not None)
    }


def validate_no_leakage(paths: ProjectPaths, catalog: Catalog, has_oracle: bool) -> None:
    """Raise if a labeled train image is a copy of a labeled val image of a target."""
    sources = catalog.open_datasets(paths, "sources")
    targets = catalog.open_datasets(paths, "targets")
    pairs = [("source", *pair) for pair in product(sources, targets)]
    if has_oracle:  # it trains on the labels of all targets
        pairs += [("target", *pair) for pair in permutations(targets, 2)]
    for role, trained, scored in pairs:
        shared = set(find_shared_images(trained, scored, "val"))
        if leaked := shared & _list_scored_images(scored):
            names = [scored.manifest.names["val"][index] for index in sorted(leaked)]
            raise UserError(
                f"the {role} {trained.name} holds images that the target {scored.name} is scored "
                f"on ({format_truncated_list(names, 3)}), possibly resized or in another format; "
                "remove them from one of the two"
            )
