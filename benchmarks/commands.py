"""Time CLI commands and stages, including start-up: python -m benchmarks.commands [CASE...]"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import record_results
from benchmarks.synthetic_files import (
    SMALL_MODEL,
    ResourceUsage,
    measure_command,
    write_dataset,
    write_model,
)

# Class count, image count, and image (width, height).
CASES = {
    "small": (2, 100, (480, 360)),
    "ten_times": (2, 1000, (480, 360)),
    "150_classes": (150, 100, (480, 360)),
    "large_images": (19, 100, (2048, 1024)),
}
DATASET_COMMANDS = {
    "check": ["-m", "ddb", "check", "data"],
    "predict_folder": ["-m", "ddb", "predict", "model", "data/images", "--out=out"],
    "python_folder": [
        "-c",
        "import ddb\nfor _ in ddb.load('model').predict_folder('data/images'): pass",
    ],
    "rank": ["-m", "ddb", "rank", "model", "model", "--images=data/images"],
    "evaluate": ["-m", "ddb", "evaluate", "model", "data"],
}
SINGLE_FILE_COMMANDS = {
    "predict_image": ["-m", "ddb", "predict", "model", "data/images/0.jpg", "--out=one"],
    "python_image": ["-c", "import ddb; ddb.load('model')('data/images/0.jpg')"],
    "export": ["-m", "ddb", "export", "model", "--out=model.onnx"],
}
# With one training step, a stage's time is its start-up and evaluation.
INIT_OPTIONS = [
    "--preset=cpu-paper",
    "--set=~rounds.r2",
    "--set=train.steps=1",
    "--set=model.pretrained=false",
]
STAGE_COMMANDS = {
    "prepare": ["-m", "pipelines.prepare", "sources", "data"],
    "stage_start_and_end": ["-m", "pipelines.source_only"],
    "report": ["-m", "pipelines.report"],
    "suggest": ["-m", "ddb", "suggest"],
}


def measure_commands(
    directory: Path, class_count: int, image_count: int, size: tuple[int, int]
) -> Iterator[tuple[str, ResourceUsage]]:
    write_dataset(directory / "data", image_count, size, class_count)
    write_model(directory / "model", SMALL_MODEL, class_count, short=264)
    for name, command in (DATASET_COMMANDS | SINGLE_FILE_COMMANDS).items():
        yield name, measure_command(directory, *command)
    write_dataset(directory / "target", image_count, size, class_count, seed=1)
    measure_command(
        directory, "-m", "ddb", "init", "p", "--source=data", "--target=target", *INIT_OPTIONS
    )
    yield "repro_of_one_step", measure_command(directory / "p", "-m", "dvc", "repro")
    yield "repro_with_nothing_to_do", measure_command(directory / "p", "-m", "dvc", "repro")
    measure_command(
        directory / "p",
        "-m",
        "dvc",
        "unprotect",
        "data/prepared/sources/data",
        "outputs/source_only",
    )
    for name, command in STAGE_COMMANDS.items():
        yield name, measure_command(directory / "p", *command)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            for command, spent in measure_commands(Path(temporary), *CASES[case]):
                record_results({f"{command}_{case}": spent._asdict()})
