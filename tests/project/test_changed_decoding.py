"""`ddb upgrade --keep-outputs` keeps a prepared dataset only if its files decode as before."""

import numpy as np
import pytest

from ddb.data.shards import ShardWriter, delete_shards
from ddb.project.output_reuse import has_changed_decoding
from tests.support.band_datasets import SIDE, prepare_band_dataset, write_band_dataset

RAMP = np.linspace(0, 1, SIDE**2).reshape(SIDE, SIDE, 1)


@pytest.mark.parametrize(
    ("values", "old_white", "expected"),
    [
        ((255 * RAMP).astype("u1"), 255, False),
        ((4095 * RAMP).astype("u2"), 4095, False),
        ((51540 + 440 * RAMP).astype("u2"), 65535, True),
    ],
    ids=["8-bit", "12-bit", "thermal"],
)
def test_stored_images_are_compared(tmp_path, monkeypatch, values, old_white, expected):
    monkeypatch.chdir(tmp_path)
    directory = tmp_path / "data/prepared/sources/day"
    prepare_band_dataset(write_band_dataset(tmp_path / "day", [values]), directory)
    delete_shards(directory / "train-images")
    with ShardWriter(directory / "train-images") as shards:  # as 4fcea71 mapped it
        shards.append((values * (255 / old_white)).round().astype("u1").repeat(3, axis=2))
    params = {"data": {"scale": {"short": SIDE}}, "sources": {"day": {"path": "day"}}}
    assert has_changed_decoding("prepare_source@day", params) == expected
    assert not has_changed_decoding("catalog", params)
