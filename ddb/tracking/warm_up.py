"""Importing this does the work that MLflow defers to its first use, on a temporary store."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ddb.tracking.backend import configure_mlflow

configure_mlflow()

from mlflow import MlflowClient  # noqa: E402

from ddb.tracking import database, mlflow_writer  # noqa: E402, F401

with TemporaryDirectory() as directory:
    database.prepare_local_database(path := Path(directory, "warm_up.db"))
    client = MlflowClient(uri := database.get_sqlite_uri(path), uri)
    client.search_registered_models()
    client.set_terminated(client.create_run("0").info.run_id)
    client.search_runs(["0"], "tags.key = 'value'")
database.get_latest_revision()
