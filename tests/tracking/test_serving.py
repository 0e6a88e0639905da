import ast
import base64
import io
import json
import sys
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import numpy as np
import pytest
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

import ddb
from ddb.tracking.model_packaging import REQUIREMENTS, save_package
from tests.support.sample_datasets import STREET
from tests.support.saved_models import save_random_model


def test_every_payload_format_gives_the_same_mask_and_the_class_names(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the package's code
    save_package(save_random_model(tmp_path / "model"), list(STREET), tmp_path / "package")
    served = pyfunc.load_model(tmp_path / "package")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "image.png")
    expected_mask = ddb.load(tmp_path / "model")(pixels)
    text = base64.b64encode(path.read_bytes()).decode()

    def post_request(payload):
        schema = served.metadata.get_input_schema()
        response = invocations(json.dumps(payload), "application/json", served, schema)
        return json.loads(response.response)["predictions"]

    for payload, image_count in [
        ({"dataframe_records": [{"image": text}]}, 1),
        ({"dataframe_split": {"columns": ["image"], "data": [[text]]}}, 1),
        ({"inputs": {"image": [text, text]}}, 2),
        ({"inputs": {"image": text}}, 1),
        ({"inputs": [{"image": text}]}, 1),
        ({"inputs": [text]}, 1),
        ({"instances": [{"image": text}, {"image": text}]}, 2),
        ({"instances": [base64.encodebytes(path.read_bytes()).decode()]}, 1),
    ]:
        predictions = post_request(payload)
        assert len(predictions) == image_count
        for prediction in predictions:
            mask = Image.open(io.BytesIO(base64.b64decode(prediction["mask"])))
            assert np.array_equal(mask, expected_mask) and prediction["classes"] == list(STREET)
    for content in ("no image", "AAAA", "", None):
        with pytest.raises(MlflowException) as raised:
            post_request({"inputs": [{"image": content}]})
        assert raised.value.get_http_status_code() == 400


def find_third_party_imports(module, visited):
    """Of `module` and of the modules of ddb that it imports."""
    root = Path(ddb.__file__).parents[1]
    paths = [root / f"{module.replace('.', '/')}{suffix}" for suffix in (".py", "/__init__.py")]
    if not module.startswith("ddb"):
        yield module.partition(".")[0]
    elif not (path := next(filter(Path.is_file, paths), None)):  # a name in a module
        yield from find_third_party_imports(module.rpartition(".")[0], visited)
    elif module not in visited:
        visited.add(module)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield from find_third_party_imports(prefix + alias.name, visited)


def test_requirements_provide_every_package_that_serving_imports():
    dependencies = [Requirement(line) for name in REQUIREMENTS for line in requires(name) or []]
    provided = {
        *REQUIREMENTS,
        *(requirement.name for requirement in dependencies if not requirement.marker),
    }
    distributions = packages_distributions()
    visited = {"ddb"}  # whose functions import lazily; `ddb.load` imports ddb.inference.predictor
    imported = {
        *find_third_party_imports("ddb.tracking.pyfunc_model", visited),
        *find_third_party_imports("ddb.inference.predictor", visited),
    }
    assert "torch" in imported
    missing = {
        module
        for module in imported - sys.stdlib_module_names
        if {*map(canonicalize_name, distributions[module])}.isdisjoint(
            map(canonicalize_name, provided)
        )
    }
    assert not missing
