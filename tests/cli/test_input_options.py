"""The options that select an input's bands, and the images that `ddb suggest` may list."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddb.cli.suggest import _list_unlabeled_images
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset
from tests.support.catalog import run_catalog_stage
from tests.support.geotiffs import draw_blocks, read_band, write_geotiff
from tests.support.saved_models import save_random_model

IMAGE = draw_blocks(48, 64)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"))


def test_bands_reorders_the_input(ddb, model):
    write_geotiff(Path("rgb/a.tif"), IMAGE)
    write_geotiff(Path("data/images/a.tif"), np.dstack([IMAGE[..., ::-1], IMAGE[..., :2] // 2]))
    for directory, options in (("rgb", []), ("data/images", ["--bands", "3,2,1"])):
        succeeded, output = ddb("predict", model, directory, f"--out=out_{directory[0]}", *options)
        assert succeeded, output
    expected = read_band("out_r/masks/a.tif")
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(read_band("out_d/masks/a.tif"), expected)

    Path("data/masks").mkdir()
    Image.fromarray(expected).save("data/masks/a.png")
    shutil.copy("out_r/legend.csv", "data/classes.csv")
    for bands, is_perfect in (("3,2,1", True), ("1,2,3", False)):
        succeeded, output = ddb("evaluate", model, "data", "--bands", bands, "--json=scores.json")
        assert succeeded, output
        miou = json.loads(Path("scores.json").read_text())["miou"]
        assert (miou == pytest.approx(100)) == is_perfect


@pytest.mark.parametrize(
    "command", [["predict", "rgb", "--out=out"], ["predict", "rgb", "--out=out", "--format=coco"]]
)
def test_unknown_target_is_refused(ddb, model, command):
    write_geotiff(Path("rgb/a.tif"), IMAGE)
    succeeded, output = ddb(command[0], model, *command[1:], "--target=moon")
    assert not succeeded and "moon" in output


def test_suggest_skips_the_val_images_of_another_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("sab"):
        write_synthetic_dataset(SyntheticConfig(look="day", train=2, val=1, seed=seed), Path(name))
    (val_image,) = Path("b/val/images").iterdir()
    shutil.copy(val_image, f"a/train/images/copy{val_image.suffix}")
    run_catalog_stage({"s": {}}, {"a": {}, "b": {}})
    paths = ProjectPaths.from_environment()
    catalog = read_catalog(paths)
    assert len(catalog.open_datasets(paths, "targets")[0].manifest.names["train"]) == 3
    candidates = _list_unlabeled_images(paths, catalog, 100)
    assert [item.target for item in candidates] == list("aabb")
    assert not any("copy" in item.name for item in candidates)
