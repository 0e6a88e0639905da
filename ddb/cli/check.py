"""ddb check"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from ddb.api.dataset_check import DatasetReport, build_dataset_report
from ddb.core.band_matching import validate_matching_bands
from ddb.core.base_config import validate_config
from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.core.console import log_info, print_notes, print_table, show_progress
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.intensity import IntensityFields
from ddb.core.params_file import PARAMS_PATH, read_yaml
from ddb.core.visualization import render_contact_sheet
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.ingestion.generated_files import CHECK_STAMP
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import select_role_splits


def run_check(paths: list[Path], output_directory: Path, options: Mapping[str, object]) -> None:
    datasets = [
        validate_config(DatasetConfig, {"path": str(path), **options}, "the command")
        for path in paths
    ]
    keys: list[str] = []  # of the datasets in params.yaml
    rename: dict[str, str] = {}
    generated_paths: set[Path] = set()
    problem_count = 0
    if not paths:
        from ddb.config.schema import validate_project_config  # imports torch

        config = validate_project_config(read_yaml(PARAMS_PATH), PARAMS_PATH)
        datasets = [*config.sources.values(), *config.targets.values()]
        datasets = [dataset.apply_defaults(config.data) for dataset in datasets]
        keys = [f"sources.{name}" for name in config.sources]
        keys += [f"targets.{name}" for name in config.targets]
        rename = config.classes.rename
        generated_paths = {Path("data/generated", name) for name in config.generate}

    classes_by_dataset: dict[str, Classes] = {}
    intensity_by_key: dict[str, IntensityFields] = {}
    source_classes = Classes(rename=rename)
    for number, dataset in enumerate(datasets, start=1):
        if Path(dataset.path) in generated_paths and not Path(dataset.path).exists():
            log_info(f"{dataset.path}: not checked, since `dvc repro` has yet to generate it\n")
            continue
        try:
            dataset_index = scan_dataset(dataset)
            role_index = replace(dataset_index, splits=dict(dataset_index.splits))
            if not paths:
                select_role_splits(role_index, dataset)
        except UserError as error:
            log_info(f"{dataset.path}\n  PROBLEM: {error}\n")
            problem_count += 1
            continue
        log_info(f"{dataset.path}: {dataset_index.format_summary()}")
        if keys:
            intensity_by_key[keys[number - 1]] = role_index.intensity
        with show_progress("reading", sum(map(len, dataset_index.splits.values()))) as advance:
            report = build_dataset_report(Path(dataset.path), dataset_index, advance)
        if dataset_index.table and not paths:  # the sources come first
            if not isinstance(dataset, TargetConfig):
                source_classes = source_classes.merge_classes([dataset_index.table.classes])
            elif source_classes.names and role_index.list_labeled("val"):
                report.problems.extend(
                    _find_class_mismatch(source_classes, dataset_index.table.classes)
                )
        _print_report(report)
        name = f"{number}-{Path(dataset.path).resolve().name}.png"
        _save_contact_sheet(dataset_index, report, output_directory / name, datasets)
        problem_count += len(report.problems)
        if dataset_index.table:
            classes_by_dataset[dataset.path] = dataset_index.table.classes
    _print_unmatched_classes(classes_by_dataset, rename)
    try:
        validate_matching_bands(intensity_by_key)
    except UserError as error:
        log_info(f"PROBLEM: {error}")
        problem_count += 1
    if problem_count:
        raise UserError(f"{problem_count} problem(s), each listed above")
    log_info("No problems.")


def _find_class_mismatch(source_classes: Classes, target_classes: Classes) -> list[str]:
    """The `catalog` stage rejects a labeled target on which no class can be scored."""
    if (source_classes.build_lookup_table(target_classes.names) != IGNORE_INDEX).any():
        return []
    return [
        f"its classes ({format_truncated_list(target_classes.names)}) include none of the sources' "
        f"({format_truncated_list(source_classes.names)}); match them in classes.rename"
    ]


def _print_report(report: DatasetReport) -> None:
    sizes = [f"{width}x{height} ({count})" for (width, height), count in report.sizes.items()]
    log_info(f"  sizes: {format_truncated_list(sizes, 5)}")
    if report.class_fractions:
        columns = [
            [*fractions.values(), report.ignored_fractions[split]]
            for split, fractions in report.class_fractions.items()
        ]
        rows = [
            [name, *(f"{100 * fraction:.2f}" if fraction else "none" for fraction in fractions)]
            for name, *fractions in zip([*report.classes, "(ignore)"], *columns, strict=True)
        ]
        print_table("% of mask pixels", ["class", *report.class_fractions], rows)
    print_notes(report.notes, limit=100)
    for problem in report.problems:
        log_info(f"  PROBLEM: {problem}")


def _save_contact_sheet(
    dataset_index: DatasetIndex, report: DatasetReport, path: Path, datasets: list[DatasetConfig]
) -> None:
    if any(path.resolve().is_relative_to(Path(dataset.path).resolve()) for dataset in datasets):
        log_info(f"  no contact sheet: {path.parent} is inside a dataset; choose another --out\n")
    elif report.previews:
        path.parent.mkdir(parents=True, exist_ok=True)
        (stamp := PngInfo()).add_text("Software", CHECK_STAMP)
        classes = dataset_index.table.classes if dataset_index.table else Classes()
        render_contact_sheet(report.previews, classes).save(path, pnginfo=stamp)
        log_info(f"  contact sheet: {path}\n")


def _print_unmatched_classes(by_dataset: dict[str, Classes], rename: dict[str, str]) -> None:
    union = Classes(rename=rename).merge_classes(by_dataset.values())
    for path, classes in by_dataset.items():
        present = set(union.build_lookup_table(classes.names).tolist())
        if missing := [name for index, name in enumerate(union.names) if index not in present]:
            names = ", ".join(missing)
            log_info(f"{path} has no class named {names}; classes.rename can match names.")
