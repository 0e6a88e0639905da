"""The time and peak memory of `ddb predict` on 100 megapixels: python -m benchmarks.large_image"""

import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.results import record_results
from benchmarks.synthetic_files import SMALL_MODEL, measure_command, write_model

SIZE, CLASS_COUNT = (12_500, 8_000), 19
RESIZE_OPTIONS = {"training_scale": [], "full_size": ["--resize=1"]}
COMMAND = ["-m", "ddb", "predict", "model", "large.jpg", "--out=out", "--confidence"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        write_model(directory / "model", SMALL_MODEL, CLASS_COUNT, short=512)
        Image.effect_noise((125, 80), 60).convert("RGB").resize(SIZE).save(directory / "large.jpg")
        for name, options in RESIZE_OPTIONS.items():
            record_results(
                {f"predict_100mp_{name}": measure_command(directory, *COMMAND, *options)._asdict()}
            )
