"""Helpers for the tests of annotation formats."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from ddb.core.errors import UserError
from ddb.ingestion.dataset_view import load_dataset
from ddb.ingestion.validation import validate_dataset
from tests.support.ingestion import index_dataset
from tests.support.sample_datasets import save_array, write_photo, write_text

TOOL_EXPORTS = Path(__file__).parents[1] / "ingestion/tool_exports"
SIZE = (20, 40)


def write_photos(root, *names):
    return [write_photo(root / name, SIZE) for name in names]


def write_rotated_photo(path):
    """It is stored as 20 rows of 40, and upright has 40 rows of 20."""
    (exif := Image.Exif())[0x0112] = 6
    return save_array(path, np.asarray(Image.open(write_photo(path, SIZE))), exif=exif)


def write_json(path, document):
    write_text(path, json.dumps(document))


def build_mask(*boxes, size=SIZE):
    """Each box is (value, top, bottom, left, right), with exclusive ends."""
    mask = np.zeros(size, np.uint8)
    for value, top, bottom, left, right in boxes:
        mask[top:bottom, left:right] = value
    return mask


def read_masks(root, **options):
    return {sample.name: sample.mask for sample in load_dataset(root, **options)}


def list_splits(root):
    return {sample.name: sample.split for sample in load_dataset(root)}


def collect_problems(root, **params):
    """What `ddb check` would report."""
    try:
        return validate_dataset(index_dataset(root, **params), use_processes=False).problems
    except UserError as error:
        return [str(error)]


def assert_matches_expected(dataset_root, expected_root):
    masks = {Path(name).stem: mask for name, mask in read_masks(dataset_root).items()}
    expected = {path.stem: np.asarray(Image.open(path)) for path in expected_root.iterdir()}
    np.testing.assert_equal(masks, expected)
