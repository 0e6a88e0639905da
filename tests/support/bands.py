"""Networks and datasets whose images have bands other than RGB."""

import numpy as np
import torch

from ddb.models.build import build_segmenter
from ddb.models.config import Normalization
from tests.support.training import CLASSES, TINY

CLASS_NAMES = ["soil", "turf", "grass"]  # turf and grass differ only in near infrared
REFLECTANCES = np.array([[2400, 1700, 1200, 2600], [700, 1500, 600, 1200], [700, 1500, 600, 4200]])
NODATA = 0


def build_normalization(band_count, has_rgb):
    return Normalization(
        mean=np.linspace(0.3, 0.6, band_count).tolist(),
        std=np.linspace(0.1, 0.25, band_count).tolist(),
        layout="rgb_first" if has_rgb else "no_rgb",
    )


def build_band_network(band_count, has_rgb, model=TINY, seed=0):
    torch.manual_seed(seed)
    return build_segmenter(model, CLASSES, build_normalization(band_count, has_rgb))


def generate_field(rng, side=64, block=16):
    """Return (side, side, 4) uint16 reflectances, and (side, side) uint8 labels in square plots."""
    count = side // block + 2
    plots = rng.integers(len(CLASS_NAMES), size=(count, count), dtype=np.uint8)
    top, left = rng.integers(block, size=2)
    labels = plots.repeat(block, 0).repeat(block, 1)[top : top + side, left : left + side]
    values = REFLECTANCES[labels] + rng.normal(0, 80, (side, side, 4))
    return values.astype(np.uint16), labels


def write_field_dataset(directory, seed, gain=1.0, counts=(8, 3), nodata_rows=0, **options):
    """Write 4-band GeoTIFFs and PNG masks, with `counts` train and val images."""
    import rasterio
    from PIL import Image
    from rasterio.enums import ColorInterp

    rng = np.random.default_rng(seed)
    for split, count in zip(("train", "val"), counts, strict=True):
        for index in range(count):
            values, labels = generate_field(rng, **options)
            values = (gain * values).astype(np.uint16)
            values[:nodata_rows] = NODATA
            image_path = directory / split / "images" / f"{split}_{index}.tif"
            mask_path = directory / split / "masks" / f"{split}_{index}.png"
            for path in (image_path, mask_path):
                path.parent.mkdir(parents=True, exist_ok=True)
            transform = rasterio.Affine(1, 0, 500_000 + 1000 * index, 0, -1, 5_000_000)
            with rasterio.open(
                image_path,
                "w",
                "GTiff",
                *labels.shape,
                4,
                "EPSG:32632",
                transform,
                "uint16",
                NODATA,
            ) as file:
                file.write(values.transpose(2, 0, 1))
                file.descriptions = ("red", "green", "blue", "nir")
                file.colorinterp = [ColorInterp[n] for n in ("red", "green", "blue", "undefined")]
            Image.fromarray(labels).save(mask_path)
    rows = [f"{name},{value}" for value, name in enumerate(CLASS_NAMES)]
    (directory / "classes.csv").write_text("\n".join(["name,value", *rows]))
