"""Split selection by role: predictions are not ground truth, and val images set no range."""

import numpy as np
from PIL import Image

from ddb.ingestion.config import TargetConfig
from ddb.ingestion.intensity_estimation import estimate_intensity
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import select_role_splits
from ddb.ingestion.provenance import encode_output, identify_source

MASK = np.eye(16, dtype=np.uint8)


def write_target(root, maxima, dtype):
    for directory in ("images", "masks"):
        (root / directory).mkdir()
    (root / "classes.csv").write_text("name,value\nroad,0\ncar,1\n")
    for name, maximum in maxima.items():
        ramp = np.linspace(0, maximum, 256).reshape(16, 16).astype(dtype)
        Image.fromarray(ramp).save(root / f"images/{name}.png")
    return TargetConfig(path=str(root), val_share=0.5)


def test_target_is_scored_on_corrected_masks_and_not_on_predictions(tmp_path):
    params = write_target(tmp_path, dict.fromkeys(["ash", "birch", "cedar", "elm"], 255), np.uint8)
    for image in (tmp_path / "images").iterdir():
        content = encode_output(MASK, ".png", identify_source(image))
        (tmp_path / "masks" / image.name).write_bytes(content)
    assert not select_role_splits(scan_dataset(params), params).list_labeled("val")
    Image.fromarray(1 - MASK).save(tmp_path / "masks/birch.png")
    dataset_index = select_role_splits(scan_dataset(params), params)
    assert [entry.image.stem for entry in dataset_index.list_labeled("val")] == ["birch"]
    assert not dataset_index.list_labeled("train")


def test_held_out_images_do_not_affect_intensity_range(tmp_path):
    params = write_target(tmp_path, {"ash": 1000, "birch": 4000, "cedar": 1000}, np.uint16)
    Image.fromarray(MASK).save(tmp_path / "masks/birch.png")
    all_images = [entry.image for entry in scan_dataset(params).list_entries()]
    assert estimate_intensity(all_images).white > 2000
    assert select_role_splits(scan_dataset(params), params).intensity.intensity_range == (0, 1023)
