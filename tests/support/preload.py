"""Imported by the fork server of the fault tests, so that no child process repeats this work."""

import gc
import os
import pkgutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch._dynamo  # noqa: F401 (every optimizer imports it)

from ddb.config.registry import STAGES
from ddb.core.paths import ProjectPaths
from ddb.stages.entry import compute_stage_fingerprint
from ddb.startup import collect_garbage_rarely
from ddb.tracking.backend import configure_mlflow, open_experiment
from tests.support import faults  # noqa: F401

for spec in STAGES.values():
    if spec.models:
        pkgutil.resolve_name(spec.entry_point)
        compute_stage_fingerprint(spec, ProjectPaths.from_environment())
with TemporaryDirectory() as directory, patch.dict(os.environ):
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    configure_mlflow()
    open_experiment(Path(directory))
collect_garbage_rarely()
gc.freeze()
