"""Match the classes of all datasets, and reject what would otherwise fail only after training."""

from ddb.core.classes import ClassConfig, normalize_class_name, validate_class_names
from ddb.core.console import log_info
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.filesystem import write_atomically
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.core.stage_configs import OptionalStageConfig
from ddb.data.catalog import Catalog, build_catalog, compute_dataset_digest
from ddb.data.class_order import (
    CLASS_ORDER_PATH,
    apply_class_order,
    load_class_order,
    save_class_order,
    sort_sources,
)
from ddb.data.prepared_dataset import LabeledSplit
from ddb.evaluation.metrics import ReportConfig
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.splits.leakage import find_held_out_images, validate_no_leakage
from ddb.ingestion.splits.source_holdout import MAX_IMAGES, select_source_holdout


def write_catalog(config: StageConfig, paths: ProjectPaths) -> None:
    rename = config.read("classes", ClassConfig).rename
    source_configs = config.read("sources", dict[str, DatasetConfig])
    target_configs = config.read("targets", dict[str, TargetConfig])
    excluded = find_held_out_images(paths, source_configs, target_configs)
    for name, indices in excluded.items():
        log_info(f"{name}: {len(indices)} image(s) are not trained on, as a target holds them out.")
    catalog = build_catalog(paths, source_configs, target_configs, rename, excluded)
    sources = {
        dataset.name: dataset.manifest.classes.names
        for dataset in catalog.open_datasets(paths, "sources")
    }
    dataset_names = [name for source in sort_sources(paths, sources) for name in sources[source]]
    classes, order = apply_class_order(load_class_order(paths), catalog.classes, dataset_names)
    keys = set(map(normalize_class_name, catalog.classes.names))
    if retired := [name for name in classes.unseen if normalize_class_name(name) not in keys]:
        log_info(
            f"No source has {format_truncated_list(retired)} any more; {CLASS_ORDER_PATH} "
            "reserves their indices."
        )
    holdout = _select_holdout(paths, catalog, config.read("final.holdout_share", float))
    catalog = catalog.model_copy(update={"classes": classes, "holdout": holdout})
    targets = catalog.open_datasets(paths, "targets")
    log_info(f"{len(classes.names)} classes: {', '.join(classes.names)}")

    datasets = catalog.open_datasets(paths, "sources") + targets
    class_names = [name for dataset in datasets for name in dataset.manifest.classes.names]
    validate_class_names("classes.rename", list(rename), class_names)
    for mean_name, excluded_names in config.read("report", ReportConfig).means_without.items():
        validate_class_names(
            f"report.means_without.{mean_name}", excluded_names, class_names + classes.names
        )
    feature_classes = config.read("dpdb.feature_classes", list[str])
    if config.read("dpdb.feature_distance", float):
        validate_class_names("dpdb.feature_classes", feature_classes, classes.names)
    has_oracle = config.read("oracle", OptionalStageConfig).enabled
    if has_oracle and not len(LabeledSplit(targets, classes)):
        raise UserError("oracle.enabled = True: no target has train masks; set it to false")
    validate_no_leakage(paths, catalog, has_oracle)
    _log_unscored_classes(paths, catalog)
    save_class_order(paths, order)
    write_atomically(paths.catalog, catalog.model_dump_json(indent=1).encode())
    write_atomically(paths.source_catalog, catalog.dump_source_catalog(paths).encode())
    write_atomically(paths.target_labels, compute_dataset_digest(targets).encode())


def _select_holdout(paths: ProjectPaths, catalog: Catalog, fraction: float) -> dict[str, list[int]]:
    holdout, sources = {}, catalog.open_datasets(paths, "sources")
    # A small source beside a larger one is usually a few labeled target images, which all count.
    large = [s for s in sources if len(s.list_labeled_indices("train")) >= MAX_IMAGES]
    for source in large or sources:
        if indices := select_source_holdout(source, fraction):
            holdout[source.name] = indices
            log_info(f"{source.name}: {len(indices)} image(s) are held out to estimate accuracy.")
    return holdout


def _log_unscored_classes(paths: ProjectPaths, catalog: Catalog) -> None:
    for target in catalog.open_datasets(paths, "targets"):
        if not target.list_labeled_indices("val"):
            log_info(f"{target.name} has no labeled val images, so it has no mIoU.")
            continue
        target_classes = target.manifest.classes
        unscored = catalog.classes.find_unscored_classes(target_classes)
        if len(unscored) == len(catalog.classes.merge_classes([target_classes]).names):
            raise UserError(
                f"the target {target.name} ({format_truncated_list(target_classes.names)}) "
                f"shares no class with the sources ({format_truncated_list(catalog.classes.names)})"
                "; match them in classes.rename"
            )
        for name, reason in unscored.items():
            log_info(f"{target.name}: {name!r} is not scored: {reason} (see classes.rename).")
