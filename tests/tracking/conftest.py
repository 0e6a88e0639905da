import os

import pytest

from ddb.tracking import model_packaging
from tests.support.tracking import create_project


@pytest.fixture
def project(ddb, tmp_path, monkeypatch):
    """The current directory: a project without outputs. Its models are packaged without code."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(
        model_packaging, "PACKAGE_DIRECTORY", model_packaging.PACKAGE_DIRECTORY / "project"
    )
    monkeypatch.chdir(root := create_project(tmp_path / "p"))
    return root
