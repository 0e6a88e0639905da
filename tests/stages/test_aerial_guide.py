"""The commands of docs/aerial.md, with a tiny network."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import rasterio
from dvc.utils.hydra import apply_overrides

from ddb.core.image_scale import Scale
from ddb.core.params_file import read_yaml
from tests.support.geotiffs import (
    build_feature,
    build_ring,
    build_transform,
    draw_blocks,
    lower_scene_limits,
    write_geojson,
    write_geotiff,
)
from tests.support.pipeline import FROZEN_SETTINGS, build_set_arguments, run_pipeline_in_process

GUIDE = Path(__file__).parents[2] / "docs/aerial.md"


@pytest.mark.slow
def test_guide_gives_a_georeferenced_mask(ddb, tmp_path, monkeypatch):
    lower_scene_limits(monkeypatch)
    scenes = [("2020/north", 0.25, 0), ("2020/south", 0.25, 64), ("2024/mosaic", 0.5, 0)]
    for seed, (name, gsd, offset) in enumerate(scenes):
        image = draw_blocks(256, 256, 4, seed) * np.uint16(16)
        image[:70, :70] = 0
        transform = build_transform(gsd, (500_000, 5_000_000 - offset))
        write_geotiff(tmp_path / f"survey_{name}.tif", image, transform=transform, nodata=0)
    roofs = [build_ring(top, 40, top + 30, 100) for top in (40, 170, 220)]
    for year in (2020, 2024):
        features = [build_feature(ring, **{"class": "roof"}) for ring in roofs]
        write_geojson(tmp_path / f"survey_{year}/labels.geojson", features)

    check, init, repro, predict = re.search(r"```sh\n(.*?)```", GUIDE.read_text(), re.S)[
        1
    ].splitlines()
    settings = {init: build_set_arguments(*FROZEN_SETTINGS)}
    for command in (check, init, repro, predict):
        if command == repro:
            assert repro == "cd land_cover && dvc repro"
            run_pipeline_in_process(root := tmp_path / "land_cover")
            monkeypatch.chdir(root)
            continue
        succeeded, output = ddb(*shlex.split(command)[1:], *settings.get(command, []))
        assert succeeded, output
        print(output)

    assert json.loads(Path("outputs/final/model.json").read_text())["scale"] == {"gsd": 0.5}
    assert "final" in json.loads(Path("reports/summary.json").read_text())
    with rasterio.open("predictions/masks/mosaic.tif") as mask:
        assert mask.transform == transform
        assert ((mask.read(1) == 255) == ~image.any(2)).all()
    apply_overrides(Path("params.yaml"), ["data.scale.factor=1"])  # as `dvc exp run -S` does
    assert Scale(**read_yaml(Path("params.yaml"))["data"]["scale"]) == Scale(factor=1)
