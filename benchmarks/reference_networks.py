"""The networks' forward passes, written from their equations with loops and slices."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.models.hrda import HrdaSegmenter
from ddb.models.ocr import OcrSegmenter
from ddb.models.segmenter import Segmenter

Box = tuple[slice, slice]  # rows and columns


class ReferenceOutput(NamedTuple):
    logits: Tensor  # (B, K, h, w)
    features: Tensor  # (B, C, h, w)
    auxiliary_logits: Tensor | None = None  # OCR's
    detail_logits: Tensor | None = None  # HRDA's, for each image's box
    boxes: Sequence[Box] = ()


def resize_maps(maps: Tensor, scale_factor: float) -> Tensor:
    return F.interpolate(maps, scale_factor=scale_factor, mode="bilinear", align_corners=False)


def crop_boxes(maps: Tensor, boxes: Sequence[Box]) -> Tensor:
    return torch.stack([image[..., *box] for image, box in zip(maps, boxes, strict=True)])


def _build_box(top: int, left: int, size: int, stride: int = 1) -> Box:
    rows, columns = (slice(start // stride, (start + size) // stride) for start in (top, left))
    return rows, columns


def _run_encoder(network: Segmenter, images: Tensor) -> list[Tensor]:
    maps: list[Tensor] = network.encoder((images - network.mean) / network.std)
    return maps


def _run_head(network: Segmenter, maps: list[Tensor]) -> ReferenceOutput:
    features = network.decoder(maps)
    return ReferenceOutput(network.classifier(features), features)


def compute_object_context(network: OcrSegmenter, pixels: Tensor, logits: Tensor) -> Tensor:
    """The (B, C, h, w) context of (B, C, h, w) pixel features, given the auxiliary logits."""
    head = network.decoder
    weights = logits.flatten(2).softmax(2)
    regions = torch.einsum("bkn,bcn->bck", weights, pixels.flatten(2))[..., None]
    queries, keys, values = head.query(pixels), head.key(regions), head.value(regions)
    similarity = torch.einsum("bchw,bck->bkhw", queries, keys[..., 0]) / queries.shape[1] ** 0.5
    context: Tensor = head.context(
        torch.einsum("bkhw,bck->bchw", similarity.softmax(1), values[..., 0])
    )
    return context


def _run_ocr(network: OcrSegmenter, images: Tensor) -> ReferenceOutput:
    head, maps = network.decoder, _run_encoder(network, images)[-4:]
    levels = torch.cat([resize_maps(level, 2**index) for index, level in enumerate(maps)], 1)
    pixels, auxiliary_logits = head.pixels(levels), head.auxiliary(levels)
    context = compute_object_context(network, pixels, auxiliary_logits)
    features = head.dropout(head.fuse(torch.cat([context, pixels], 1)))
    return ReferenceOutput(network.classifier(features), features, auxiliary_logits)


def list_windows(shape: Sequence[int], size: int) -> list[tuple[int, int]]:
    """The (top, left) of windows that overlap by half. The last ones end at the border."""
    rows, columns = ([*range(0, side - size, size // 2), side - size] for side in shape[-2:])
    return list(product(rows, columns))


def average_windows(
    maps: Sequence[Tensor], corners: Sequence[tuple[int, int]], images: Tensor
) -> Tensor:
    """Average (B, C, s, s) maps of stride 4, at their (top, left) pixels in `images`."""
    total = maps[0].new_zeros(*maps[0].shape[:2], images.shape[2] // 4, images.shape[3] // 4)
    count = total.new_zeros(total.shape[2:])
    for window, corner in zip(maps, corners, strict=True):
        box = _build_box(*corner, 4 * window.shape[3], stride=4)
        total[..., *box] += window
        count[box] += 1
    return total / count


def run_sliding_details(network: HrdaSegmenter, images: Tensor) -> ReferenceOutput:
    corners = list_windows(images.shape, size := network.detail_size)
    crops = torch.cat([images[..., *_build_box(*corner, size)] for corner in corners])
    logits, features, *_ = _run_head(network, _run_encoder(network, crops))
    return ReferenceOutput(
        average_windows(logits.split(len(images)), corners, images),
        average_windows(features.split(len(images)), corners, images),
    )


def _run_hrda(network: HrdaSegmenter, images: Tensor, positions: Tensor | None) -> ReferenceOutput:
    maps = _run_encoder(network, resize_maps(images, 0.5))
    context_logits = _run_head(network, maps).logits
    attention = network.decoder.attention(maps).sigmoid()
    if positions is None:
        detail = run_sliding_details(network, images)
        padded_detail = detail.logits
    else:
        size, (height, width) = network.detail_size, images.shape[2:]
        corners = [
            (8 * int(y * ((height - size) // 8)), 8 * int(x * ((width - size) // 8)))
            for y, x in positions.tolist()
        ]
        boxes = [_build_box(*corner, size) for corner in corners]
        detail = _run_head(network, _run_encoder(network, crop_boxes(images, boxes)))
        detail = detail._replace(detail_logits=detail.logits, boxes=boxes)
        box_mask = torch.zeros_like(attention)
        padded_detail = attention.new_zeros(*attention.shape[:2], height // 4, width // 4)
        for index, corner in enumerate(corners):
            box_mask[index, :, *_build_box(*corner, size, stride=8)] = 1
            padded_detail[index, :, *_build_box(*corner, size, stride=4)] = detail.logits[index]
        attention = attention * box_mask
    context_term = resize_maps((1 - attention) * context_logits, 2)
    return detail._replace(logits=context_term + resize_maps(attention, 2) * padded_detail)


def run_heads(
    network: Segmenter, images: Tensor, box_positions: Tensor | None = None
) -> ReferenceOutput:
    """Run on (B, 3, H, W) crops in [0, 1]. Without (B, 2) `box_positions`, HRDA's detail slides."""
    if isinstance(network, OcrSegmenter):
        return _run_ocr(network, images)
    if isinstance(network, HrdaSegmenter):
        return _run_hrda(network, images, box_positions)
    return _run_head(network, _run_encoder(network, images))
