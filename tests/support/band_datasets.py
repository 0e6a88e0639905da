"""Multi-band GeoTIFFs and datasets, written by rasterio."""

import numpy as np
import rasterio
from rasterio.enums import ColorInterp

from ddb.core.image_scale import Scale
from ddb.core.intensity import IntensityFields
from ddb.data.prepared_dataset import PreparedDataset
from ddb.ingestion.config import DataConfig, DatasetConfig
from ddb.ingestion.decoding.image_conversion import map_intensity, select_bands
from ddb.ingestion.prepare import DatasetWriter
from tests.support.sample_datasets import save_array, write_text

SIDE = 32
HALVES = (np.arange(SIDE) >= SIDE // 2).astype(np.uint8) * np.ones((SIDE, 1), np.uint8)


def convert_to_rgb(pixels, origin, intensity_range=None):
    """(H, W, 3) uint8, as a model with 8-bit input and `intensity_range` maps `pixels`."""
    intensity = IntensityFields(**(intensity_range._asdict() if intensity_range else {}))
    return map_intensity(select_bands(pixels, intensity, origin), intensity, origin)


def sample_bands(band_count, dtype="u1", seed=0):
    """(SIDE, SIDE, band_count) noise from 1 to 254."""
    return np.random.default_rng(seed).integers(1, 255, (SIDE, SIDE, band_count)).astype(dtype)


def write_bands(path, values, names=(), colors=(), valid_mask=None, **options):
    height, width, count = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    transform = rasterio.Affine(10, 0, 0, 0, -10, 0)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, None, transform, values.dtype, **options
    ) as dataset:
        if colors:
            dataset.colorinterp = [ColorInterp[color] for color in colors]
        dataset.write(np.moveaxis(values, -1, 0))
        for index, name in enumerate(names, start=1):
            dataset.set_band_description(index, name)
        if valid_mask is not None:
            dataset.write_mask(valid_mask)
    return path


def write_band_dataset(root, images, split="train", mask=HALVES, **options):
    write_text(root / "classes.csv", "name,value\nleft,0\nright,1\n")
    for index, values in enumerate(images):
        write_bands(root / split / f"images/{index}.tif", values, **options)
        save_array(root / split / f"masks/{index}.png", mask)
    return root


def prepare_band_dataset(root, directory=None, short=SIDE, schema=DatasetConfig, **keys):
    directory = directory or root.with_name(f"{root.name}_prepared")
    data_config = DataConfig(scale=Scale(short=short), bands="auto")
    writer = DatasetWriter(schema(path=str(root), **keys), data_config)
    writer.write(directory)
    assert sum(path.stat().st_size for path in directory.iterdir()) <= writer.estimate_byte_count()
    return PreparedDataset(directory)
