"""Time `ddb predict` on a directory against a reference loop: python -m benchmarks.predict"""

import sys
import tempfile
from functools import reduce
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks import reference
from benchmarks.results import record_results
from benchmarks.synthetic_files import SMALL_MODEL, measure_command, write_dataset, write_model
from ddb.core.image_scale import compute_scaled_size
from ddb.models.config import ModelConfig
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_model
from ddb.project.template import load_preset

DEFAULT_MODEL = ModelConfig(**load_preset("cpu")["model"] | {"pretrained": False})
# Model config, class count, short side in training, image count, and image (width, height).
CASES = {
    "default": (DEFAULT_MODEL, 11, 504, 20, (480, 360)),
    "default_one_image": (DEFAULT_MODEL, 11, 504, 1, (480, 360)),
    "default_large_images": (DEFAULT_MODEL, 19, 504, 6, (2048, 1024)),
    "small_2_classes": (SMALL_MODEL, 2, 264, 400, (480, 360)),
    "small_150_classes": (SMALL_MODEL, 150, 264, 100, (480, 360)),
    "small_large_images": (SMALL_MODEL, 19, 512, 50, (2048, 1024)),
    "paper": (ModelConfig(), 19, 512, 6, (2048, 1024)),
}
GPU_CHECK_CASES = {
    "gpu": (ModelConfig(), 19, 512, 1000, (2048, 1024)),
    "tiny": (SMALL_MODEL, 2, 64, 2, (96, 64)),
}


def compute_reference_logits(
    network: Segmenter, images: Tensor, zoom: float, like: Tensor
) -> Tensor:
    """The (B, K, H, W) logits of (B, 3, h, w) `images` at `zoom`, at the size of `like`."""
    height, width = compute_scaled_size(images.shape[2], images.shape[3], zoom)
    if zoom != 1:
        images = reference.upsample_like(images, torch.empty(height, width))
    logits = reference.run_network(network, network.pad_images(images))[0]
    return reference.upsample_like(logits[..., :height, :width], like)


@torch.no_grad()
def run_reference_loop() -> None:
    """Predict sequentially, in eager mode and fp32."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network, metadata = load_model(Path("model"))
    network.to(device)
    Path("reference").mkdir()
    for path in sorted(Path("data/images").iterdir()):
        image = Image.open(path).convert("RGB")
        size = compute_scaled_size(*image.size, metadata.scale.compute_factor(*image.size))
        scaled = torch.tensor(
            np.array(image.resize(size, Image.Resampling.BILINEAR)), device=device
        )
        images = scaled.permute(2, 0, 1)[None].contiguous() / 255
        views = (
            compute_reference_logits(network, images, zoom, torch.empty(image.size[::-1]))
            for zoom in metadata.model.test_zooms
        )
        labels = reduce(torch.maximum, views).max(1).indices
        Image.fromarray(labels[0].byte().cpu().numpy()).save(f"reference/{path.stem}.png")


def measure_prediction(name: str) -> dict[str, object]:
    model, class_count, short, image_count, size = (CASES | GPU_CHECK_CASES)[name]
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_dataset(directory / "data", image_count, size, class_count)
        write_model(directory / "model", model, class_count, short)
        loop = f"import sys; sys.path[0] = {str(Path(__file__).parents[1])!r}; "
        baseline = measure_command(
            directory,
            "-c",
            loop + "from benchmarks.predict import run_reference_loop; run_reference_loop()",
        )
        optimized = measure_command(
            directory, "-m", "ddb", "predict", "model", "data/images", "--out=out", "--no-overlays"
        )
    return {
        f"predict_{name}_plain_seconds": baseline.seconds,
        f"predict_{name}_tuned_seconds": optimized.seconds,
        f"predict_{name}_speedup": round(baseline.seconds / optimized.seconds, 2),
    }


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record_results(measure_prediction(case))
