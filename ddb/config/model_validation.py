"""Config validation that requires building the networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ddb.config.schema import ProjectConfig
from ddb.core.errors import UserError
from ddb.core.model_names import DISTILLED, LARGE, SOURCE_ONLY_BN
from ddb.data.samplers import SamplingConfig
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.initial_model import validate_initial_model
from ddb.models.segmenter import Segmenter
from ddb.models.weight_init import SkipRandomInit


def validate_models(config: ProjectConfig) -> Segmenter:
    """Build and probe every configured network. Return that of `config.model`."""
    if initial_model := config.weights.get("initial"):
        validate_initial_model(
            Path(initial_model), config.model.fit_to_crop(config.sampling.crop_size)
        )
    network = _validate_crop_size(config.model, config.sampling)
    network.frozen_statistics = config.train.should_freeze_statistics(config.model.pretrained)
    for name, models in config.scores.items():
        if SOURCE_ONLY_BN in models and not network.list_unfrozen_batch_norms():
            raise UserError(
                f"scores.{name}: there is no {SOURCE_ONLY_BN}, as the network has no batch norm or "
                "train.freeze_statistics is true; name another model, or set that to false"
            )
    if config.get_optional_stages()[LARGE]:
        with _prefix_errors(LARGE):
            _validate_crop_size(config.large.model, config.sampling)
    if DISTILLED in config.list_diga_models():
        with _prefix_errors("diga.distillation"):
            _build_and_probe_network(config.diga.distillation.model)
    if config.edge.enabled:
        with _prefix_errors("edge"):
            _validate_crop_size(config.edge.model, SamplingConfig(crop=config.edge.crop), "edge")
    return network


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in {name}: {error}") from None


def _validate_crop_size(
    model: ModelConfig, sampling: SamplingConfig, section: str = "sampling"
) -> Segmenter:
    network = _build_and_probe_network(model)
    for key, side in zip(("crop", "crop_width"), sampling.crop_size, strict=True):
        if network.compute_padded_side(side) != side:
            raise UserError(
                f"{section}.{key} = {side}: {model.architecture} on {model.encoder} takes "
                f"multiples of {network.size_divisor} from {network.min_size} up; "
                f"use {network.compute_padded_side(side)}"
            )
    return network


def _build_and_probe_network(model: ModelConfig) -> Segmenter:
    with SkipRandomInit():
        network = build_segmenter(model, 2, Normalization()).eval()
    try:
        with torch.no_grad():
            network.probe_layers()
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        raise UserError(
            f"model.encoder = {model.encoder!r} does not run in {model.architecture} on images of "
            f"any size ({error}); choose another encoder, or change model.options"
        ) from None
    return network
