"""The fork server opens the project's store once, for all the stages that it forks."""

import os
import sqlite3
from contextlib import closing

import psutil
import pytest

from ddb.tracking.backend import configure_mlflow, open_experiment, preload_local_store


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    configure_mlflow()


def test_preloading_creates_no_database(tmp_path):
    preload_local_store(tmp_path)
    assert not list(tmp_path.iterdir())


def test_preloading_does_not_migrate_an_older_database(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "mlflow.db")) as database, database:
        database.execute("CREATE TABLE alembic_version AS SELECT '451aebb31d03' AS version_num")
    content = path.read_bytes()
    preload_local_store(tmp_path)
    assert path.read_bytes() == content


def test_preloading_writes_nothing_and_leaves_no_connection_to_inherit(tmp_path):
    open_experiment(tmp_path)
    content = (path := tmp_path / "mlflow.db").read_bytes()
    preload_local_store(tmp_path)
    assert path.read_bytes() == content
    assert str(path) not in {file.path for file in psutil.Process().open_files()}
