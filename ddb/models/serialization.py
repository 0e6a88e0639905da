"""A model directory: safetensors weights and JSON metadata. Nothing is pickled."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ddb.core.base_config import validate_config
from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.filesystem import compute_sha256, write_atomically
from ddb.core.image_scale import Scale
from ddb.core.intensity import ModelIntensity
from ddb.core.text import parse_with_depth_limit
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.segmenter import Segmenter
from ddb.models.weight_init import SkipRandomInit

FORMAT_VERSION = 1
WEIGHTS_NAME = "model.safetensors"
METADATA_NAME = "model.json"

State = dict[str, Tensor]


class ModelMetadata(ModelIntensity):
    """The contents of model.json. The intensity range is that of the target images."""

    format_version: int = FORMAT_VERSION
    model: ModelConfig
    classes: Classes
    normalisation: Normalization
    scale: Scale
    original_size: tuple[int, int] | None = None  # of the largest train image, before resizing

    weights_sha256: str | None = None

    def build_network(self) -> Segmenter:
        return build_segmenter(self.model, len(self.classes.names), self.normalisation)


class ModelBundle(NamedTuple):
    network: Segmenter
    metadata: ModelMetadata


def save_weights(module: nn.Module, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    # Clone, because trained parameters are channels-last views of one flat buffer.
    state = {key: value.cpu().contiguous().clone() for key, value in module.state_dict().items()}
    write_atomically(directory / WEIGHTS_NAME, save(state))


def load_weights(
    module: nn.Module, directory: Path, convert_state: Callable[[State], State] = dict
) -> None:
    try:
        module.load_state_dict(convert_state(load_file(directory / WEIGHTS_NAME)))
    except (SafetensorError, RuntimeError, FileNotFoundError) as error:
        raise UserError(
            f"{directory / WEIGHTS_NAME} is missing, damaged or from another network; "
            f"copy or train the model again ({str(error)[:200]})"
        ) from error


def save_model(model: ModelBundle, directory: Path) -> None:
    save_weights(model.network, directory)
    metadata = model.metadata.model_copy(
        update={"weights_sha256": compute_sha256(directory / WEIGHTS_NAME)}
    )
    write_atomically(directory / METADATA_NAME, metadata.model_dump_json(indent=2).encode())


def read_model_metadata(directory: Path) -> ModelMetadata:
    path = directory / METADATA_NAME
    if not path.is_file():
        raise UserError(
            f"{directory} has no {METADATA_NAME}; pass a model directory such as outputs/final"
        )
    try:
        values = parse_with_depth_limit(json.loads, path.read_bytes(), path)
        version = values["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}); copy or train the model again") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this ddb reads {FORMAT_VERSION}; upgrade ddb"
        )
    return validate_config(ModelMetadata, values, path)


def load_model(directory: Path) -> ModelBundle:
    """Load the network, in eval mode on the CPU, and its metadata."""
    metadata = read_model_metadata(directory)
    with SkipRandomInit():
        network = metadata.build_network()
    load_weights(network, directory)
    if metadata.weights_sha256 not in (None, compute_sha256(directory / WEIGHTS_NAME)):
        raise UserError(
            f"{directory / WEIGHTS_NAME} is damaged, or is not the file that {METADATA_NAME} "
            f"describes; "
            "copy or train the model again"
        )
    return ModelBundle(network.eval(), metadata)
