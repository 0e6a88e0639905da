"""Images of every supported type, and models with an intensity range."""

import json
import shutil

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image


def copy_model(model, directory, **fields):
    """The same weights, with `fields` replaced in model.json."""
    shutil.copytree(model, directory)
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return directory


def sample_scene(rng, shape=(40, 56)):
    """(H, W, 3) float32 in [0, 1]: smooth, so that neighbors correlate as in a photograph."""
    return cv2.resize(rng.random((5, 6, 3), np.float32), shape[::-1])


def write_smooth_images(directory, count):
    rng, paths = np.random.default_rng(0), [directory / f"{index}.png" for index in range(count)]
    directory.mkdir(parents=True)
    for path in paths:
        Image.fromarray((255 * sample_scene(rng, (64, 96))).astype(np.uint8)).save(path)
    return paths


def read_array(path):
    with Image.open(path) as image:
        return np.array(image)


def write_every_image_type(directory, seed):
    """Images that are not 8-bit hold values from 100 to 1000: dim in a 12-bit range."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)

    def sample_8_bit(shape=None):
        scene = sample_scene(rng, shape or tuple(rng.integers(30, 90, 2).tolist()))
        return Image.fromarray((255 * scene).astype(np.uint8))

    def sample_high_depth(dtype):
        return (100 + 900 * sample_scene(rng, tuple(rng.integers(30, 90, 2).tolist()))).astype(
            dtype
        )

    for mode in ("RGB", "RGBA", "L", "LA", "P", "1"):
        sample_8_bit().convert(mode).save(directory / f"mode_{mode}.png")
    sample_8_bit().convert("CMYK").save(directory / "cmyk.jpg")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    sample_8_bit((40, 70)).save(directory / "rotated.jpg", exif=exif)
    sample_8_bit((32, 150)).save(directory / "panorama.png")
    cv2.imwrite(directory / "grey16.png", sample_high_depth(np.uint16)[..., 0])
    cv2.imwrite(directory / "rgb16.png", sample_high_depth(np.uint16))
    tifffile.imwrite(directory / "interleaved.tif", sample_high_depth(np.uint16), photometric="rgb")
    planes = sample_high_depth(np.uint16).transpose(2, 0, 1)
    tifffile.imwrite(directory / "planar.tif", planes, photometric="rgb", planarconfig="separate")
    tifffile.imwrite(directory / "float.tif", sample_high_depth(np.float32), photometric="rgb")
    tifffile.imwrite(directory / "signed.tif", sample_high_depth(np.int16)[..., 0] - 300)
    return sorted(directory.iterdir())
