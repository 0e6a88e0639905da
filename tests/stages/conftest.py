import os
import shutil

import pytest

from ddb.cli.init import run_init as init
from tests.support.faults import STEPS, StageProcessPool
from tests.support.pipeline import (
    PAPER_STUDENT,
    QUICK_SETTINGS,
    SMALL_DATASETS,
    run_pipeline_in_process,
)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A project in which every stage type has run without an injected fault."""
    root = tmp_path_factory.mktemp("trained") / "p"
    settings = [
        *QUICK_SETTINGS,
        *PAPER_STUDENT,
        *SMALL_DATASETS,
        "~rounds.r2",
        "diga.enabled=true",
        f"train.steps={STEPS}",
    ]
    settings += ["diga.distillation.enabled=true", "diga.warm_up.adversarial_weight=0.01"]
    settings += ["translator.length=1", "runtime.log_points=4", "runtime.checkpoint_minutes=0"]
    init(root, [], [], None, [*settings, "final.choose=last"])
    run_pipeline_in_process(root, "final")
    return root


@pytest.fixture
def root(trained, tmp_path, monkeypatch):
    """A copy of `trained` without MLflow runs and checkpoints, as the working directory."""
    ignore_patterns = shutil.ignore_patterns("mlruns", "mlflow.db", ".resume")
    shutil.copytree(trained, tmp_path / "p", ignore=ignore_patterns, copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path / "p")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return tmp_path / "p"


@pytest.fixture
def forks():
    pool = StageProcessPool()
    yield pool
    pool.end_all()
