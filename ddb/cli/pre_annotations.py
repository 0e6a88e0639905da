"""The annotation formats of ddb predict and ddb suggest."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ddb.config.schema import ProjectConfig
from ddb.core.console import log_info, print_notes
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.image_scale import Scale
from ddb.core.model_names import FINAL
from ddb.core.paths import ProjectPaths
from ddb.core.text import make_printable
from ddb.data.catalog import read_catalog
from ddb.inference.annotation_export.exporter import AnnotationExporter, ExportResult
from ddb.inference.predictor import Predictor
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.frames.frame import format_frame_name
from ddb.ingestion.frames.sequences import scan_sequences
from ddb.ingestion.layouts.file_discovery import list_image_files
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.scenes.splitting import split_scenes

INSTRUCTIONS = {
    "cvat": 'In a CVAT project, import {archive} as "Segmentation mask 1.1".',
    "coco": "The annotations are in {annotations}.",
    "labelme": "Correct them with `labelme {directory} --labels {labels}`.",
}


def run_prediction_export(
    model_directory: Path,
    input_path: Path,
    exporter: AnnotationExporter,
    options: Mapping[str, object],
) -> None:
    exporter.validate_directory([input_path])
    predictor = Predictor(model_directory, **options)
    dataset = _index_inputs(input_path, predictor)
    images = [(entry.name, entry.image) for entry in dataset.list_entries()]
    raise_for_problems([] if images else dataset.problems, input_path)
    result = exporter.export_images([(predictor, images)])
    result.notes |= dataset.notes
    _print_result(exporter, result)
    raise_for_problems(dataset.problems + result.problems, input_path)


def _index_inputs(input_path: Path, predictor: Predictor) -> DatasetIndex:
    """The images, frames and windows of a file or directory, as the train split."""
    root = input_path.parent if input_path.is_file() else input_path
    files = [input_path] if input_path.is_file() else list_image_files(input_path)
    named_files = [(make_printable(path.relative_to(root).as_posix()), path) for path in files]
    scan, dataset = scan_sequences(named_files), DatasetIndex("images")
    dataset.problems += dict.fromkeys(scan.problems.values())
    for path, note in scan.skipped.items():
        dataset.notes[note].append(str(path))
    sequence_files = scan.list_files()
    entries = [IndexEntry(name, path) for name, path in named_files if path not in sequence_files]
    for sequence in scan.sequences:
        for number, frame in enumerate(sequence.frames):
            is_single = sequence.is_single_image
            name = sequence.name if is_single else format_frame_name(sequence.name, number)
            entries.append(IndexEntry(name, frame))
    dataset.splits["train"] = entries
    scale, factor = predictor.preprocessor.scale, predictor.options.resize
    split_scenes(dataset, Scale(factor=factor) if factor else scale)
    return dataset


def export_target_images(
    paths: ProjectPaths,
    config: ProjectConfig,
    names: Sequence[tuple[str, str]],
    exporter: AnnotationExporter,
    device: str,
) -> None:
    """Export the originals of (target, train image) `names`, as outputs/final labels them."""
    model, groups = Predictor(paths.outputs / FINAL, device=device), []
    targets = read_catalog(paths).open_datasets(paths, "targets")
    for target in targets:
        # Sorted, so that a video is decoded in one pass.
        if not (selected := sorted(name for owner, name in names if owner == target.name)):
            continue
        sources = {}
        if dataset := config.targets.get(target.name):
            dataset = dataset.model_copy(update={"path": str(paths.workspace / dataset.path)})
            index = scan_dataset(dataset.apply_defaults(config.data), estimate_range=False)
            sources = {entry.name: entry.image for entry in index.splits["train"]}
        if missing := [name for name in selected if name not in sources]:
            raise UserError(
                f"the target {target.name} no longer has {format_truncated_list(missing, 3)}; "
                "run `dvc repro` again"
            )
        # Each target has its own scale and intensity ranges.
        predictor = model.copy_with_options(scale=target.manifest.scale)
        predictor.preprocessor = replace(predictor.preprocessor, model_intensity=target.manifest)
        prefix = f"{target.name}_" * (len(targets) > 1)
        groups.append((predictor, [(prefix + name, sources[name]) for name in selected]))
    result = exporter.export_images(groups)
    _print_result(exporter, result)
    raise_for_problems(result.problems, "the targets")
    log_info("Afterwards run `ddb update --source CORRECTED_DIRECTORY`, then `dvc repro`.")


def _print_result(exporter: AnnotationExporter, result: ExportResult) -> None:
    directory = exporter.output_directory
    files = {
        "directory": "",
        "archive": "cvat.zip",
        "annotations": "annotations/instances_default.json",
        "labels": "labels.txt",
    }
    instruction = INSTRUCTIONS[exporter.format_name].format_map(
        {key: shlex.quote(str(directory / name)) for key, name in files.items()}
    )
    log_info(
        f"Wrote {result.image_count} images with pre-annotations to {directory}. {instruction}"
    )
    print_notes(result.notes)
