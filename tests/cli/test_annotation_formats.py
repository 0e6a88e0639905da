"""Each annotation format works in the commands, as a source and as a target."""

import json

import pytest

from ddb.core.params_file import read_yaml
from tests.support.catalog import run_catalog_stage
from tests.support.sample_datasets import SAMPLE_DATASETS, write_photo


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolo", "labelme_json", "label_studio", "binary_masks"])
def test_format_is_checked_prepared_and_scored(ddb, project, model, tmp_path, name):
    write_dataset, layout, *_ = SAMPLE_DATASETS[name]
    for role in ("source", "target"):
        write_dataset(tmp_path / role)
        for path in (tmp_path / role).rglob("*.jpg"):
            write_photo(tmp_path / role / path.name, (32, 6)).replace(path)
    succeeded, output = ddb("check", "source")
    assert succeeded and "3 val images (3 with masks)" in output

    params = read_yaml(project("--source", "source", "--target", "target") / "params.yaml")
    assert params["sources"]["source"]["layout"] == params["targets"]["target"]["layout"] == layout
    classes = run_catalog_stage(params["sources"], params["targets"])
    assert classes.names[:2] == ["background", "car"]

    succeeded, output = ddb("evaluate", model, "target", "--json", "scores.json")
    assert succeeded, output
    assert 0 <= json.loads((tmp_path / "scores.json").read_text())["miou"] <= 100
