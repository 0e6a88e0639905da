"""User-supplied pretrained weight files, for machines that cannot download them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ddb.core.paths import ProjectPaths

WeightRole = Literal["model", "large", "distillation", "edge", "perceptual", "initial"]
INITIAL_ROLE: WeightRole = "initial"  # a model directory; every other role has one file
INITIAL_DIRECTORY = f"weights/{INITIAL_ROLE}"  # its copy, below outputs/
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def _validate_suffixes(files: dict[WeightRole, str]) -> dict[WeightRole, str]:
    for role, path in files.items():
        if role != INITIAL_ROLE and not path.endswith(WEIGHT_SUFFIXES):
            raise ValueError(
                f"weights.{role} = {path!r}: expected a file that ends in "
                f"{', '.join(WEIGHT_SUFFIXES)}; a model directory goes in weights.{INITIAL_ROLE}"
            )
    return files


WeightFiles = Annotated[
    dict[WeightRole, Annotated[str, Field(min_length=1)]], AfterValidator(_validate_suffixes)
]


def get_weight_copy_path(paths: ProjectPaths, key: str, source: str) -> Path:
    """Return the path of the pipeline's copy, which `dvc push` shares with other clones."""
    return paths.outputs / "weights" / key / Path(source).name


def get_local_weights_path(
    paths: ProjectPaths, files: WeightFiles, role: WeightRole
) -> Path | None:
    return get_weight_copy_path(paths, role, files[role]) if role in files else None


def format_download_hint(role: WeightRole) -> str:
    return f"check the network, or fetch the file elsewhere and set weights.{role} to its path"
