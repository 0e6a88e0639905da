"""The scale rule that `ddb init` chooses for scenes and georeferenced tiles."""

import numpy as np
import pytest

from ddb.core.image_scale import Scale
from tests.project.test_autoconfig import (
    draw_squares,
    render_values,
    skip_model_validation,  # noqa: F401
    write_dataset,
)
from tests.support.geotiffs import build_transform, draw_blocks, write_geotiff


def write_tiles(root, gsd, object_side=40):
    for name in "ab":
        transform = build_transform(gsd)
        write_geotiff(root / f"images/{name}.tif", draw_blocks(256, 256), transform=transform)
        mask = draw_squares((256, 256), object_side)
        write_geotiff(root / f"masks/{name}.tif", mask, transform=transform)
    (root / "classes.csv").write_text("name,value\nbackground,0\nobject,1\n")
    return root


@pytest.mark.parametrize(
    ("object_side", "preset", "overrides", "expected_scale", "expected_crop"),
    [
        (40, "cpu", [], Scale(gsd=0.5), 112),
        (4, "cpu", [], Scale(gsd=0.25), 252),
        (4, "cpu-cnn", [], Scale(gsd=0.5), None),
        (40, "cpu", ["data.scale.factor=1"], Scale(factor=1), 252),
        (40, "cpu", ["data.scale={gsd: 1}"], Scale(gsd=1), 56),
        (40, "cpu", ["data.scale.short=200"], Scale(short=200), 196),
    ],
)
def test_georeferenced_datasets_get_one_gsd(
    tmp_path, object_side, preset, overrides, expected_scale, expected_crop
):
    source = write_tiles(tmp_path / "source", 0.25, object_side)
    values = render_values(source, write_tiles(tmp_path / "target", 0.5), *overrides, preset=preset)
    assert list(values["data"]["scale"].items()) == list(expected_scale.dump_params().items())
    assert expected_crop in (None, values["sampling"]["crop"])


def test_png_tiles_and_a_mosaic_keep_their_resolution(tmp_path, capsys):
    source = write_dataset(tmp_path / "source", [draw_squares((264, 264), 40)] * 2)
    target = write_dataset(tmp_path / "target", [np.zeros((2538, 3297), np.uint8)])
    values = render_values(source, target / "images", preset="cpu")
    assert Scale(**values["data"]["scale"]) == Scale(factor=1)
    assert "targets.images holds scenes" in capsys.readouterr().out
