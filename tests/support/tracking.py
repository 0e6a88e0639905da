import hashlib
import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import numpy as np
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.models import Model

from ddb.core.paths import ProjectPaths
from ddb.evaluation.metrics import compute_scores
from ddb.evaluation.records import StageRecord
from ddb.tracking.run import start_run

CLASSES = ["road", "<b>café</b>"]


def create_project(root):
    for name in (".dvc", "data"):
        (root / name).mkdir(parents=True)
    (root / "params.yaml").write_text("ckd: {hard: true}\n")
    (root / "data/target_labels.txt").write_text("labels")
    return root


def write_final_model(weights):
    """Write the outputs of training and of the stage `final`. The IoUs are 3/5 and 2/4."""
    with start_run(
        ProjectPaths.from_environment(), "r1/student", "student", {"ckd.hard": True}
    ) as run:
        scores = compute_scores(np.array([[3, 1], [1, 2]]), CLASSES, {}, 1)
        StageRecord(run=run.key, scores={"dusk": scores}, scored_on="labels").save(
            ProjectPaths.from_environment(), "r1/student"
        )
    checksum = hashlib.sha256(weights).hexdigest()
    for directory in map(Path, ("outputs/r1/student", "outputs/final")):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        (directory / "model.safetensors").write_bytes(weights)
        metadata = {"classes": {"names": CLASSES}, "weights_sha256": checksum}
        (directory / "model.json").write_text(json.dumps(metadata))
    Path("outputs/choice.json").write_text('{"model": "r1/student"}')


def get_store_uri():
    return f"sqlite:///{quote(str(Path.cwd()))}/mlflow.db"


def open_client():
    return MlflowClient(get_store_uri(), get_store_uri())


def get_final_version(name="ddb"):
    return open_client().get_model_version_by_alias(name, "final")


def get_registered_weights(name="ddb"):
    """The path of the weights behind the alias, found as `pyfunc.load_model` finds them."""
    with patch.dict(os.environ, MLFLOW_TRACKING_URI=get_store_uri()):
        directory = download_artifacts(f"models:/{name}@final")
    artifacts = Model.load(directory).flavors["python_function"]["artifacts"]
    return Path(directory, artifacts["model"]["path"], "model.safetensors")
