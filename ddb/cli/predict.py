"""ddb predict"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from ddb.core.console import log_info, print_notes, track_progress
from ddb.core.errors import DISK_FULL_ERRNOS, UserError, format_truncated_list, return_error_message
from ddb.core.inference_pool import map_with_replicas
from ddb.core.parallel import get_cpu_count, threaded_map
from ddb.engine.runtime import disable_malloc_trim
from ddb.inference.prediction import Prediction
from ddb.inference.prediction_writer import PredictionWriter
from ddb.inference.predictor import Predictor, compute_max_concurrency
from ddb.inference.preprocessing import DecodedImage
from ddb.inference.streamed_input import StreamedInput
from ddb.ingestion.dataset_index import FileNotes
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.generated_files import LEGEND_NAME
from ddb.ingestion.layouts.file_discovery import UNSUPPORTED_EXTENSIONS, walk_input_images


def run_predict(
    model_directory: Path,
    input_path: Path,
    output_directory: Path,
    overlays: bool,
    confidence: bool,
    options: Mapping[str, object],
) -> None:
    predictor = Predictor(model_directory, **options)
    writer = PredictionWriter(input_path, output_directory, overlays, predictor.classes)
    problems: list[str] = []
    notes: FileNotes = defaultdict(list)
    for _, path in walk_input_images(input_path) if input_path.is_dir() else []:
        if path not in writer.relative_paths:
            notes["skipped: a mask, by its name and content"].append(str(path))
    max_concurrency = compute_max_concurrency(writer.image_paths)
    prefetch_count = min(3 * get_cpu_count(), max_concurrency)
    # The fragmented memory of huge images would never be reused.
    if max_concurrency or not writer.image_paths:
        disable_malloc_trim()

    @return_error_message
    def decode_image(path: Path) -> DecodedImage:
        # Pillow decodes some of these, but their mask paths were not checked for collisions.
        if path.suffix.lower() in UNSUPPORTED_EXTENSIONS:
            raise UserError(
                f"{path} is of a type that ddb does not read; convert it to PNG or JPEG"
            )
        return predictor.preprocessor.decode_image(path)

    def iterate_images() -> Iterator[tuple[Path, DecodedImage]]:
        decoded = threaded_map(decode_image, writer.image_paths, prefetch_count)
        for path, result in zip(writer.image_paths, decoded, strict=True):
            if isinstance(result, str):
                problems.append(result)
                continue
            for note in result.notes:
                notes[note].append(str(path))
            yield path, result

    def segment_image(
        replica: Predictor, job: tuple[Path, DecodedImage]
    ) -> tuple[Path, Prediction]:
        return job[0], replica.segment_decoded(job[1], confidence)

    def report_errors(path: Path, write_results: Callable[[], bool]) -> bool:
        try:
            return write_results()
        except UserError as error:
            problems.append(str(error))
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:
                raise
            problems.append(f"the results of {path} cannot be written: {error.strerror}")
        return False

    def write_prediction(job: tuple[Path, Prediction]) -> bool:
        return report_errors(job[0], partial(writer.write_prediction, *job))

    def write_streamed(streamed_input: StreamedInput) -> bool:
        input_notes = writer.write_streamed(streamed_input, predictor, confidence)
        for note in input_notes or ():
            notes[note].append(str(streamed_input.path))
        return input_notes is not None and "masks" in streamed_input.get_suffixes(False, False)

    def iterate_results() -> Iterator[bool]:
        jobs = map_with_replicas(segment_image, predictor, iterate_images(), max_concurrency)
        yield from threaded_map(write_prediction, jobs, prefetch_count)
        for streamed_input in writer.streamed_inputs:
            yield report_errors(streamed_input.path, partial(write_streamed, streamed_input))

    input_count = len(writer.image_paths) + len(writer.streamed_inputs)
    if written_count := sum(track_progress(iterate_results(), "predicting", input_count)):
        log_info(
            f"Wrote {written_count} masks to {output_directory / 'masks'}, and their class names "
            f"to {output_directory / LEGEND_NAME}."
        )
    if writer.modified_paths:
        paths = format_truncated_list(sorted(writer.modified_paths))
        log_info(
            f"Kept what was edited since it was predicted: {paths}. Delete a file to replace it."
        )
    print_notes(notes)
    raise_for_problems(problems, input_path)
