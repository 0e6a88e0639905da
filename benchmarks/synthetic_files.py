"""Synthetic datasets and untrained models on disk, for timing commands."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.process_usage import measure_python
from ddb.core.classes import Classes
from ddb.core.image_scale import Scale
from ddb.ingestion.synthetic import StreetScene
from ddb.models.config import ModelConfig, Normalization
from ddb.models.serialization import ModelBundle, ModelMetadata, save_model

SCENE_COUNT = 10
SMALL_MODEL = ModelConfig(
    architecture="fpn",
    encoder="tu-resnet18",
    pretrained=False,
    options={"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 64},
)


def write_dataset(
    root: Path, image_count: int, size: tuple[int, int], class_count: int, seed: int = 0
) -> None:
    """Write `image_count` noisy JPEG images of `size` (width, height), with masks."""
    rng = np.random.default_rng(seed)
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True)
    for index in range(min(SCENE_COUNT, image_count)):
        image, mask = StreetScene(rng, dusk=True).render()
        pixels = np.asarray(Image.fromarray(image).resize(size)) // 8 * 7
        pixels += rng.integers(16, size=pixels.shape, dtype=np.uint8)
        values = rng.integers(class_count, size=256, dtype=np.uint8)[mask]
        files = {
            root / f"images/{index}.jpg": Image.fromarray(pixels),
            root / f"masks/{index}.png": Image.fromarray(values).resize(
                size, Image.Resampling.NEAREST
            ),
        }
        for path, content in files.items():
            content.save(path)
            for link_index in range(index + SCENE_COUNT, image_count, SCENE_COUNT):
                os.link(path, path.with_stem(str(link_index)))
    rows = "".join(f"{value},c{value}\n" for value in range(class_count))
    (root / "classes.csv").write_text(f"value,name\n{rows}")


def write_model(directory: Path, model: ModelConfig, class_count: int, short: int) -> None:
    metadata = ModelMetadata(
        model=model,
        classes=Classes(
            names=[f"c{value}" for value in range(class_count)], colors=["#804080"] * class_count
        ),
        normalisation=Normalization(),
        scale=Scale(short=short),
    )
    save_model(ModelBundle(metadata.build_network(), metadata), directory)


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gb: float


def measure_command(directory: Path, *arguments: object) -> ResourceUsage:
    """Measure `python ARGUMENTS` run in `directory`, including start-up."""
    usage = measure_python(directory, *arguments, stdout=subprocess.DEVNULL)
    return ResourceUsage(round(usage.wall_seconds, 1), round(usage.peak_gb, 2))
