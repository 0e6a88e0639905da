"""Initialize a network from a trained model, whose classes may differ from its own."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ddb.core.band_matching import validate_matching_bands
from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields
from ddb.models.config import ModelConfig
from ddb.models.serialization import (
    METADATA_NAME,
    ModelBundle,
    ModelMetadata,
    load_model,
    read_model_metadata,
)

INITIAL_KEY = "weights.initial"
NETWORK_FIELDS = ("architecture", "encoder", "options")


def find_initial_metadata(directory: Path) -> ModelMetadata | None:
    """The metadata of the trained model in `directory`, or None if it only holds an encoder."""
    return read_model_metadata(directory) if (directory / METADATA_NAME).is_file() else None


def validate_initial_model(directory: Path, config: ModelConfig) -> None:
    """Raise unless `directory` holds a model with the network of `config`."""
    try:
        stored = read_model_metadata(directory).model
    except UserError as error:
        raise UserError(f"{INITIAL_KEY}: {error}") from None
    if differences := [
        f"model.{field} = {getattr(stored, field)!r}, not {getattr(config, field)!r}"
        for field in NETWORK_FIELDS
        if getattr(stored, field) != getattr(config, field)
    ]:
        raise UserError(
            f"{INITIAL_KEY}: {directory} is another network, with {'; '.join(differences)}. "
            f"Set the model's values, as `ddb update` does, or remove {INITIAL_KEY}"
        )


def validate_initial_bands(initial: IntensityFields, data: IntensityFields) -> None:
    """Raise unless the project's images have the channels that the initial model takes."""
    with suppress(UserError):
        validate_matching_bands({INITIAL_KEY: initial, "data": data})
        if (initial.has_rgb, not initial.bands) == (data.has_rgb, not data.bands):
            return
    raise UserError(
        f"{INITIAL_KEY} is a model for other bands ({initial.describe_bands()}) than those of the "
        f"datasets ({data.describe_bands()}); select its bands in data.bands, or remove "
        f"{INITIAL_KEY}"
    )


def load_initial_weights(model: ModelBundle, directory: Path) -> None:
    """Copy the weights of the model in `directory` into `model`, matching classes by name.

    A new class keeps its random initialization. Merged classes get the mean of their weights.
    """
    with torch.random.fork_rng(devices=[]):  # building a network samples initial weights
        initial = load_model(directory)
        state, old_classes = initial.network.state_dict(), initial.metadata.classes
        old_indices = match_classes(old_classes, model.metadata.classes)
        if old_indices != [[index] for index in range(len(old_classes.names))]:
            new_state = model.network.state_dict()
            for key, axis in _find_class_axes(initial).items():
                state[key] = _select_class_weights(state[key], new_state[key], axis, old_indices)
    model.network.load_state_dict(state)


def match_classes(old: Classes, new: Classes) -> list[list[int]]:
    """For each class of `new`, the indices of the trained classes of `old` that it stands for."""
    lookup = new.build_lookup_table(old.names)
    trained = [index for index, name in enumerate(old.names) if name not in old.unseen]
    return [[index for index in trained if lookup[index] == row] for row in range(len(new.names))]


def _find_class_axes(model: ModelBundle) -> dict[str, int]:
    """The class axis of each tensor that has one, such as those of an auxiliary classifier."""
    classes = model.metadata.classes
    extended = classes.model_copy(update={"names": [*classes.names, ""]})
    probe = model.metadata.model_copy(update={"classes": extended}).build_network().state_dict()
    return {
        key: axis
        for key, tensor in model.network.state_dict().items()
        for axis in range(tensor.ndim)
        if tensor.shape[axis] != probe[key].shape[axis]
    }


def _select_class_weights(
    old: Tensor, new: Tensor, axis: int, old_indices: list[list[int]]
) -> Tensor:
    """A tensor of the shape of `new`, which fills the classes that `old` lacks."""
    old, new = old.movedim(axis, 0), new.movedim(axis, 0)
    rows = [old[indices].mean(0) if indices else new[i] for i, indices in enumerate(old_indices)]
    return torch.stack(rows, axis)
