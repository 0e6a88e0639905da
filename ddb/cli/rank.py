"""ddb rank"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddb.core.batch import to_image_batch
from ddb.core.console import log_info, print_notes, print_table, track_progress
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.inference_pool import map_with_replicas
from ddb.engine.runtime import disable_malloc_trim
from ddb.evaluation.model_selection import (
    PredictionStatistics,
    average_prediction_statistics,
    compute_prediction_statistics,
    predict_native_probabilities,
    select_by_infomax,
)
from ddb.inference.predictor import Predictor, compute_max_concurrency
from ddb.inference.sample_images import extract_center_window, list_sample_images
from ddb.ingestion.dataset_index import FileNotes
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.image_source import ImageSource
from ddb.models.serialization import read_model_metadata

MAX_IMAGES = 200


def run_rank(
    model_directories: Sequence[Path], image_directory: Path, options: Mapping[str, object]
) -> None:
    disable_malloc_trim()
    baseline = model_directories[0]
    class_names = read_model_metadata(baseline).classes.names
    for model in model_directories[1:]:
        if (other_names := read_model_metadata(model).classes.names) != class_names:
            raise UserError(
                f"{model} has the classes {other_names}, and {baseline} has {class_names}; "
                "rank only models with the same classes in the same order"
            )
    paths = list_sample_images(image_directory, MAX_IMAGES)
    statistics = {
        str(model): _compute_model_statistics(Predictor(model, **options), paths, image_directory)
        for model in model_directories
    }
    selection = select_by_infomax(statistics, len(paths))
    rows = [
        [
            model,
            f"{infomax:.3f}",
            format_truncated_list([class_names[index] for index in selection.faded[model]]),
        ]
        for model, infomax in sorted(selection.information.items(), key=lambda pair: -pair[1])
    ]
    header = ["model", "InfoMax", "predicted under half as often as by the first model"]
    print_table(f"On {selection.images} images", header, rows)
    if any(selection.faded.values()):
        log_info(
            f"Such a class has collapsed, or {baseline} over-predicts it; only labels can tell."
        )
    log_info(f"Most likely the best: {selection.model}")


def _compute_model_statistics(
    predictor: Predictor, paths: list[ImageSource], image_directory: Path
) -> PredictionStatistics:
    notes: FileNotes = defaultdict(list)

    def compute_image_statistics(
        replica: Predictor, path: ImageSource
    ) -> PredictionStatistics | str | None:
        try:
            decoded = replica.preprocessor.decode_image(path)
        except UserError as error:
            return str(error)
        for note in decoded.notes:
            notes[note].append(str(path))
        if (center := extract_center_window(replica.preprocessor, decoded)) is None:
            return None
        window, valid_mask = center
        batch = to_image_batch(window, replica.device)
        probabilities = predict_native_probabilities(replica.network, batch, valid_mask)
        return compute_prediction_statistics(probabilities)

    max_workers = compute_max_concurrency(paths)
    pending = map_with_replicas(compute_image_statistics, predictor, paths, max_workers)
    results = list(track_progress(pending, "ranking", len(paths)))
    raise_for_problems([result for result in results if isinstance(result, str)], image_directory)
    print_notes({note: sorted(files) for note, files in notes.items()})
    if not (statistics := [item for item in results if isinstance(item, PredictionStatistics)]):
        raise UserError(
            f"the images of {image_directory} are all nodata; give others with --images"
        )
    return average_prediction_statistics(statistics)
