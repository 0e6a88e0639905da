"""Whole-image passes. An image is two crops wide, and its labels have twice its resolution."""

from functools import partial

import torch

from benchmarks import reference
from benchmarks.config import CLASS_COUNT, BenchmarkConfig, Workload
from benchmarks.paired_timing import compare_timings, summarize_timings
from ddb.core.batch import to_float_images, to_image_batch
from ddb.core.classes import Classes
from ddb.engine.runtime import build_runtime
from ddb.evaluation.evaluator import evaluate_network
from ddb.methods.prototypes import compute_prototypes

REFERENCE_PASSES = 4  # each takes one crop of every image
EVALUATED_SIDE = 512  # independent of the crop size


def _build_prototype_workload(is_optimized: bool, config: BenchmarkConfig) -> Workload:
    """The workload processes one image."""
    network, side = config.build_network().eval(), config.crop_side
    if is_optimized:
        network = build_runtime(config.runtime_config).prepare_for_inference(network)
        image = torch.randint(256, (side, 2 * side, 3)).byte().numpy()
        return lambda _: (
            compute_prototypes(network, [to_image_batch(image, network.device)], 10).support
        )
    crops = to_float_images(torch.randint(256, (REFERENCE_PASSES, side, side, 3)))
    network.to(config.device)
    return lambda _: len(reference.compute_prototypes(network, [crops.to(config.device)], 10))


def _build_evaluation_workload(is_optimized: bool, config: BenchmarkConfig) -> Workload:
    network, side = config.build_network().eval(), EVALUATED_SIDE
    image = torch.randint(256, (side, 2 * side, 3)).byte()
    mask = torch.randint(CLASS_COUNT, (2 * side, 4 * side)).byte()
    if is_optimized:
        network = build_runtime(config.runtime_config).prepare_for_inference(network)
        classes = Classes(
            names=list(map(str, range(CLASS_COUNT))), colors=["#000000"] * CLASS_COUNT
        )
        return lambda _: (
            evaluate_network(network, classes, classes, [(image.numpy(), mask.numpy())]).images
        )
    images = to_float_images(image[None])
    network.to(config.device)
    return lambda _: (
        reference.compute_confusion_matrix(network, images.to(config.device), mask).sum().item()
    )


PASSES = {"prototypes": _build_prototype_workload, "evaluation": _build_evaluation_workload}


def measure_pass(name: str, config: BenchmarkConfig) -> dict[str, object]:
    return summarize_timings(
        name, *compare_timings(partial(PASSES[name], False), partial(PASSES[name], True), config)
    )
