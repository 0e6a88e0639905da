"""CPU time and peak memory on GeoTIFFs of two areas: python -m benchmarks.large_scene [MEGAPIXELS]

The second scene has ten times the area of the first. The network is tiny, so that the figures are
those of reading, tiling and writing.
"""

import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from benchmarks.results import record_results
from benchmarks.synthetic_files import measure_command, write_model
from ddb.models.config import ModelConfig

DEFAULT_MEGAPIXELS, PATTERN_SIDE = 100, 512
TINY_MODEL = ModelConfig(
    architecture="pspnet",
    encoder="tu-test_convnext",
    pretrained=False,
    options={"psp_out_channels": 8, "encoder_depth": 2},
)
COMMANDS = {
    "check": ["check", "data"],
    "predict": ["predict", "model", "data", "--out=out", "--resize=1", "--overlays"],
}


def write_scene(path: Path, side: int) -> None:
    """A tiled, compressed RGB scene that repeats a pattern of blocks."""
    colors = np.random.default_rng(0).integers(1, 256, (3, 16, 16), np.uint8)
    pattern = colors.repeat(PATTERN_SIDE // 16, 1).repeat(PATTERN_SIDE // 16, 2)
    rows = np.tile(pattern, math.ceil(side / PATTERN_SIDE))[..., :side]
    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)
    options = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer"}
    path.parent.mkdir()
    with rasterio.open(
        path, "w", "GTiff", side, side, 3, "EPSG:32633", transform, "uint8", **options
    ) as scene:
        for top in range(0, side, PATTERN_SIDE):
            height = min(PATTERN_SIDE, side - top)
            scene.write(rows[:, :height], window=Window(0, top, side, height))


def get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def measure_scene(megapixels: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_model(directory / "model", TINY_MODEL, class_count=4, short=512)
        write_scene(directory / "data/scene.tif", math.ceil(math.sqrt(megapixels * 1e6)))
        for name, arguments in COMMANDS.items():
            start = get_child_cpu_seconds()
            usage = measure_command(directory, "-m", "ddb", *arguments)._asdict()
            usage["cpu_seconds"] = round(get_child_cpu_seconds() - start, 1)
            record_results({f"{name}_scene_{megapixels}mp": usage})


if __name__ == "__main__":
    smaller = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MEGAPIXELS
    measure_scene(smaller)
    measure_scene(10 * smaller)
