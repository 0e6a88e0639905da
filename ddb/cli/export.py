"""ddb export"""

import glob
import mmap
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ddb.core.base_config import validate_config
from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.core.filesystem import fsync_path, get_temporary_path
from ddb.inference.int8_export import convert_to_int8_onnx
from ddb.inference.int8_verification import (
    generate_calibration_batches,
    measure_int8_agreement,
    read_sample_windows,
)
from ddb.inference.onnx_export import (
    PRODUCER_NAME,
    convert_to_onnx,
    measure_onnx_agreement,
    save_onnx,
)
from ddb.inference.preprocessing import PreprocessingOptions, Preprocessor
from ddb.inference.tiling import WINDOW
from ddb.models.serialization import ModelBundle, load_model


def run_export(
    model_directory: Path,
    output_path: Path,
    int8_images: Path | None,
    options: Mapping[str, object],
) -> None:
    """`options` are for preprocessing the images of the directory `int8_images`."""
    if output_path.exists() and not (output_path.is_file() and _is_ddb_export(output_path)):
        raise UserError(f"{output_path} exists and is not an earlier export; choose another --out")
    model = load_model(model_directory)
    data_pattern = f"{glob.escape(output_path.name)}.{'[0-9a-f]' * 16}.data"
    data_paths = output_path.parent.glob(data_pattern)
    earlier_data = [path for path in data_paths if _references_data(output_path, path)]
    staging_directory = get_temporary_path(output_path, ".export")
    staged_path = staging_directory / output_path.name
    try:
        staging_directory.mkdir(parents=True, exist_ok=True)
        if int8_images is None:
            data_path, summary = _write_float32(model, staged_path)
        else:
            data_path, summary = _write_int8(model, staged_path, int8_images, options)
        for path in filter(None, [data_path, staged_path]):  # the graph last: it commits the export
            fsync_path(path)
            path.replace(output_path.with_name(path.name))
            fsync_path(output_path.parent)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    for path in earlier_data:  # a copy of the earlier graph may still need it
        if not any(_references_data(graph, path) for graph in output_path.parent.iterdir()):
            path.unlink()

    log_info(f"Wrote {output_path}. {summary}")
    if data_path:
        data_path = output_path.with_name(data_path.name)
        log_info(f"Its weights are in {data_path}; keep both in one directory.")
    channels = "bands" if model.metadata.bands else "RGB"
    log_info(
        f"Its input is `images`: (batch, {len(model.network.mean)}, height, width) float32 "
        f"{channels} from 0 to 1, resized to {model.metadata.scale.describe_rule()} as in "
        "training. It returns `logits` and `mask`. "
        "`ddb.load_preprocessor` makes that input from an image; see docs/models.md."
    )


def _write_float32(model: ModelBundle, path: Path) -> tuple[Path | None, str]:
    """Returns the external data file, if any, and the result of the verification."""
    data_path = save_onnx(convert_to_onnx(model), path)
    agreement = measure_onnx_agreement(model, path)
    return (
        data_path,
        f"At three sizes, its masks equal torch's on {agreement:.2%} of pixels or more.",
    )


def _write_int8(
    model: ModelBundle, path: Path, image_directory: Path, options: Mapping[str, object]
) -> tuple[Path | None, str]:
    metadata = model.metadata
    preprocessor = Preprocessor(
        metadata.scale,
        metadata,
        metadata.model.test_zooms,
        validate_config(PreprocessingOptions, {"window": WINDOW, **options}, "the options"),
        metadata.original_size,
    )
    calibration, verification = read_sample_windows(preprocessor, image_directory)
    exported = convert_to_int8_onnx(model, generate_calibration_batches(calibration))
    data_path = save_onnx(exported, path)
    agreement = measure_int8_agreement(model, path, verification)
    return data_path, (
        f"On {len(verification)} of the images, its int8 masks equal those of float32 on "
        f"{agreement:.2%} of pixels."
    )


def _references_data(path: Path, data_path: Path) -> bool:
    """Whether `path` is an export whose weights are in `data_path`."""
    if not (
        path.is_file() and os.access(path, os.R_OK) and path.stat().st_size and _is_ddb_export(path)
    ):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(os.fsencode(data_path.name)) >= 0


def _is_ddb_export(path: Path) -> bool:
    """The producer's name follows the format's version, as field 2 with its length."""
    with path.open("rb") as file:
        header = file.read(16)
    return not header or bytes([0x12, len(PRODUCER_NAME)]) + PRODUCER_NAME.encode() in header
