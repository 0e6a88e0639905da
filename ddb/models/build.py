"""Build segmenters, split at the features that feed the classifier."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import segmentation_models_pytorch as smp
from torch import Tensor, nn

from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.errors import UserError
from ddb.models import daformer, ddb_head, frozen_vit, hrda, ocr, proda_head, windowed_vit
from ddb.models.band_adaptation import adapt_to_bands
from ddb.models.config import ModelConfig, Normalization
from ddb.models.pyramid import build_pyramid_encoder
from ddb.models.segmenter import Segmenter

# PAN pools its coarsest map three more times; FPN's group norm needs more than one value.
MIN_CELLS = {"pan": 8, "fpn": 2}


def build_segmenter(
    config: ModelConfig, class_count: int, normalization: Normalization, download: bool = False
) -> Segmenter:
    """Build a network with a new head. `download` fetches the encoder's pretrained weights."""
    weights = (True if config.encoder.startswith("tu-") else "imagenet") if download else None
    try:
        if config.architecture in CUSTOM_ARCHITECTURES | PYRAMID_ARCHITECTURES:
            network = _build_custom_segmenter(config, weights, class_count, normalization)
        else:
            network = _build_smp_segmenter(config, weights, class_count, normalization)
        adapt_to_bands(network)
    except (LookupError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UserError(
            f"cannot build model.architecture = {config.architecture!r} with model.encoder = "
            f"{config.encoder!r} and model.options = {config.options}: {error}"
        ) from error
    network.scale_factors = config.test_zooms
    return network


def _build_custom_segmenter(
    config: ModelConfig, weights: Any, class_count: int, normalization: Normalization
) -> Segmenter:
    options = dict(config.options)
    timm_options = {key: options.pop(key) for key in options.keys() & {"pretrained_cfg_overlay"}}
    encoder_factory = ENCODER_FACTORIES.get(config.architecture, smp.encoders.get_encoder)
    get_encoder = partial(encoder_factory, config.encoder, weights=weights, **timm_options)
    if build := CUSTOM_ARCHITECTURES.get(config.architecture):
        return build(get_encoder, class_count, normalization, **options)
    build, schema = PYRAMID_ARCHITECTURES[config.architecture]
    validated = validate_config(schema, options, f"model.options of {config.architecture}")
    encoder, level_channels = build_pyramid_encoder(get_encoder, config.encoder)
    return build(encoder, level_channels, class_count, normalization, validated)


def _build_paper_segmenter(
    get_encoder: Callable[..., Any],
    class_count: int,
    normalization: Normalization,
    encoder_output_stride: int = 8,
    decoder_dropout: float = 0.1,
) -> Segmenter:
    encoder = get_encoder(output_stride=encoder_output_stride)
    decoder = ddb_head.PaperDecoder(encoder.out_channels[-1], decoder_dropout)
    return Segmenter(encoder, decoder, nn.Conv2d(ddb_head.WIDTH, class_count, 1), normalization)


def _build_diga_segmenter(
    get_encoder: Callable[..., Any],
    class_count: int,
    normalization: Normalization,
    encoder_output_stride: int = 8,
    encoder_fixed_affine: bool = True,
    decoder_dropout: float = 0.1,
    decoder_input_norm: bool = False,
) -> Segmenter:
    encoder = get_encoder(output_stride=encoder_output_stride)
    # Only scale and shift are frozen; the running statistics still update.
    for layer in encoder.modules():
        if encoder_fixed_affine and isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(False)
    decoder = proda_head.ProdaDecoder(encoder.out_channels[-1], decoder_dropout, decoder_input_norm)
    classifier = nn.Conv2d(proda_head.WIDTH, class_count, 1, bias=False)
    nn.init.normal_(classifier.weight, std=0.01)
    return Segmenter(encoder, decoder, classifier, normalization)


def _build_light_segmenter(
    get_encoder: Callable[..., Any],
    class_count: int,
    normalization: Normalization,
    window: int = 512,
    patch_size: int = 16,
    decoder_channels: int = 128,
) -> Segmenter:
    encoder = get_encoder(window=window, patch_size=patch_size, stride=window // 2)
    decoder = windowed_vit.LightDecoder(encoder.model.embed_dim, decoder_channels)
    classifier = nn.Conv2d(decoder_channels, class_count, 1)
    return Segmenter(encoder, decoder, classifier, normalization, window // 2, window)


def _build_frozen_segmenter(
    get_encoder: Callable[..., Any],
    class_count: int,
    normalization: Normalization,
    window: int = 336,
    patch_size: int = 14,
    blocks: Sequence[int] | None = None,
    decoder_channels: int = 128,
    decoder_dropout: float = 0.2,
) -> Segmenter:
    encoder = get_encoder(window=window, patch_size=patch_size, stride=window, blocks=blocks)
    decoder = frozen_vit.FrozenDecoder(encoder.token_channels, decoder_channels, decoder_dropout)
    classifier = nn.Conv2d(frozen_vit.OUTPUT_CHANNELS, class_count, 1)
    return Segmenter(encoder, decoder, classifier, normalization, patch_size, window)


ENCODER_FACTORIES: dict[str, Callable[..., Any]] = {
    "light": windowed_vit.WindowedEncoder,
    "frozen": frozen_vit.FrozenEncoder,
}
CUSTOM_ARCHITECTURES: dict[str, Callable[..., Segmenter]] = {
    "paper": _build_paper_segmenter,
    "diga": _build_diga_segmenter,
    "light": _build_light_segmenter,
    "frozen": _build_frozen_segmenter,
}
PYRAMID_ARCHITECTURES: dict[str, tuple[Callable[..., Segmenter], type[BaseConfig]]] = {
    "ocr": (ocr.OcrSegmenter, ocr.OcrOptions),
    "daformer": (daformer.build_daformer_segmenter, daformer.DaformerOptions),
    "hrda": (hrda.HrdaSegmenter, hrda.HrdaOptions),
}


def _build_smp_segmenter(
    config: ModelConfig, weights: Any, class_count: int, normalization: Normalization
) -> Segmenter:
    options = dict(config.options)
    architecture = smp.MODEL_ARCHITECTURES_MAPPING[config.architecture]
    allowed = [name for name in inspect.signature(architecture.__init__).parameters if "_" in name]
    # smp forwards unknown options to timm encoders, but silently drops them for its own.
    if not config.encoder.startswith("tu-") and (unknown := options.keys() - allowed):
        raise ValueError(f"unknown {', '.join(sorted(unknown))}; allowed: {', '.join(allowed)}")
    # timm's transformers accept only one input size by default.
    if config.encoder.startswith("tu-swin"):
        options.setdefault("strict_img_size", False)
    elif config.architecture == "dpt":
        options.setdefault("dynamic_img_size", True)
    model = architecture(config.encoder, encoder_weights=weights, classes=class_count, **options)
    if config.architecture == "dpt":
        *layers, classifier = model.segmentation_head.head
        decoder: nn.Module = _TokenDecoder(model.decoder, nn.Sequential(*layers))
    else:
        decoder, classifier = model.decoder, model.segmentation_head[0]
    if config.architecture == "fpn" and model.decoder.merge.policy == "add":
        model.decoder.merge = _SumMerge()
    stride = model.encoder.output_stride
    # DPT downsamples the patch grid by 2.
    divisor = 2 * stride if config.architecture == "dpt" else stride
    min_size = divisor * MIN_CELLS.get(config.architecture, 1)
    return Segmenter(model.encoder, decoder, classifier, normalization, divisor, min_size)


class _SumMerge(nn.Module):
    """smp stacks the maps first, which takes up to a quarter of a small network's time."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return reduce(operator.add, maps)


class _TokenDecoder(nn.Module):
    """DPT's decoder also takes prefix tokens, and its head has layers before the classifier."""

    def __init__(self, decoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.decoder, self.head = decoder, head

    def forward(self, encoded: tuple[list[Tensor], list[Tensor | None]]) -> Tensor:
        return self.head(self.decoder(*encoded))
