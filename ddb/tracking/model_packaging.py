"""Package a model directory as an MLflow pyfunc model."""

import hashlib
import os
import shutil
import stat
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

from ddb.core.paths import PACKAGE_DIRECTORY

WEIGHTS_FILE, METADATA_FILE = "model.safetensors", "model.json"
PACKAGED_WEIGHTS = Path("artifacts", "final", WEIGHTS_FILE)
# ddb's source is bundled with the model, since no package index has it.
REQUIREMENTS = (
    "mlflow",
    "numpy",
    "onnx",
    "onnxruntime",
    "opencv-python-headless",
    "pillow",
    "pydantic",
    "rasterio",
    "safetensors",
    "segmentation-models-pytorch",
    "tifffile",
    "timm",
    "torch",
    "torchvision",
)


def compute_package_digest(model_directory: Path) -> str:
    """Equal for equal models with equal code. METADATA_FILE holds the checksum of the weights."""
    files = [model_directory / METADATA_FILE, *sorted(PACKAGE_DIRECTORY.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)


def save_package(model_directory: Path, class_names: list[str], output_directory: Path) -> None:
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, DataType, Schema
    from mlflow.types.schema import Array

    signature = ModelSignature(
        Schema([ColSpec("binary", "image")]),
        Schema([ColSpec("binary", "mask"), ColSpec(Array(DataType.string), "classes")]),
    )
    # The weights are added afterwards, because MLflow would copy them.
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        warnings.catch_warnings(record=True),  # MLflow's advice on hints and examples
    ):
        (artifact_directory := Path(temporary_directory, PACKAGED_WEIGHTS.parent.name)).mkdir()
        shutil.copyfile(model_directory / METADATA_FILE, artifact_directory / METADATA_FILE)
        pyfunc.save_model(
            output_directory,
            mlflow_model=(model := Model()),
            python_model=str(Path(__file__).with_name("pyfunc_model.py")),
            artifacts={"model": artifact_directory.as_uri()},
            code_paths=[str(PACKAGE_DIRECTORY)],
            signature=signature,
            pip_requirements=[f"{n}=={version(n).partition('+')[0]}" for n in REQUIREMENTS],
            metadata={"classes": class_names},
        )
    weights_path = model_directory / WEIGHTS_FILE
    # DVC write-protects a file that is a link into its cache, and only ever unlinks it. A writable
    # file may be overwritten in place, which would change a hard link too.
    is_writable = weights_path.stat().st_mode & stat.S_IWUSR
    (shutil.copyfile if is_writable else link_or_copy)(
        weights_path, output_directory / PACKAGED_WEIGHTS
    )
    model.model_size_bytes += weights_path.stat().st_size
    model.save(output_directory / "MLmodel")
