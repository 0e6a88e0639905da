"""An encoder's pretrained weights, with the input normalization that they expect."""

from functools import partial
from pathlib import Path

import segmentation_models_pytorch as smp
import timm
import torch
from torch import nn

from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths
from ddb.models.band_stem import adapt_rgb_state
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_weights, save_weights
from ddb.models.weight_files import (
    WeightFiles,
    WeightRole,
    format_download_hint,
    get_local_weights_path,
)

NORMALIZATION_NAME = "normalisation.json"


def fetch_encoder(
    paths: ProjectPaths, config: ModelConfig, files: WeightFiles, role: WeightRole, directory: Path
) -> None:
    """Save the encoder's weights, from the user's file for `role` or else from the hub."""
    encoder = nn.Module()
    normalization = Normalization()
    file = get_local_weights_path(paths, files, role)
    if config.pretrained:
        try:
            encoder = _build_pretrained_encoder(config, file)
            # timm skips tensors that the file lacks, so those differ between two builds.
            if file and not all(
                map(
                    torch.equal,
                    encoder.parameters(),
                    _build_pretrained_encoder(config, file).parameters(),
                )
            ):
                raise ValueError("the file lacks some of the encoder's tensors")
            normalization = _get_normalization(config.encoder)
        except Exception as error:  # the hub clients and torch's loaders raise many exception types
            problem = (
                f"weights.{role} = {files[role]!r} is not a file of weights for {config.encoder}; "
                "give the one from its page on huggingface.co"
                if file
                else f"the weights of {config.encoder} did not download; "
                f"{format_download_hint(role)}"
            )
            raise UserError(f"{problem} ({str(error)[-300:]})") from None
    elif config.architecture == "frozen":  # never trained, so all models need the same weights
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            encoder = build_segmenter(config, 2, normalization).encoder
    save_weights(encoder, directory)
    (directory / NORMALIZATION_NAME).write_text(normalization.model_dump_json(), "utf-8")


def _build_pretrained_encoder(config: ModelConfig, file: Path | None) -> nn.Module:
    if file and not config.encoder.startswith("tu-"):
        encoder = build_segmenter(config, 2, Normalization()).encoder
        encoder.load_state_dict(timm.models.load_state_dict(str(file)))
        return encoder
    if file:  # timm maps its checkpoints' keys to those of its feature extractors
        options = config.options | {"pretrained_cfg_overlay": {"file": str(file)}}
        config = config.model_copy(update={"options": options})
    return build_segmenter(config, 2, Normalization(), download=True).encoder


def _get_normalization(encoder: str) -> Normalization:
    if encoder.startswith("tu-"):
        settings = timm.get_pretrained_cfg(encoder.removeprefix("tu-"))
        return Normalization.model_validate(settings, from_attributes=True)
    values = smp.encoders.get_preprocessing_params(encoder)
    return Normalization(mean=values["mean"], std=values["std"])


def read_normalization(directory: Path) -> Normalization:
    return Normalization.model_validate_json((directory / NORMALIZATION_NAME).read_bytes())


def load_encoder(network: Segmenter, config: ModelConfig, directory: Path) -> None:
    """The stored weights are those for RGB, whatever the bands of `network`."""
    if config.pretrained or config.architecture == "frozen":
        load_weights(network.encoder, directory, partial(adapt_rgb_state, network.encoder))
