"""The tracking backend: the project's SQLite store, or the server in MLFLOW_TRACKING_URI."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ddb.tracking.credentials import (
    DATABASE_SCHEMES,
    HOST_AND_PATH,
    encode_userinfo,
    redact_log_record,
    strip_credentials,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE_FILE, ARTIFACT_DIRECTORY = "mlflow.db", "mlruns"
DEFAULT_EXPERIMENT_NAME = "ddb"
TELEMETRY_OPT_OUT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
# A pooled connection would keep using a file that has been deleted or replaced.
POOL_VARIABLE, LOCAL_POOL = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool"
ENVIRONMENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the outbox retries
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def _get_environment_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI", "")


def get_server_uri(root: Path) -> str | None:
    """None for the project's own store, also where MLFLOW_TRACKING_URI names that."""
    uri = _get_environment_uri()
    path = uri.removeprefix("sqlite:///")
    if (root / DATABASE_FILE).resolve() in {
        (root / spelling).resolve() for spelling in (path, unquote(path))
    }:
        return None
    return encode_userinfo(uri) or None


def is_remote() -> bool:
    """Whether runs go to a server, not straight into a database."""
    return _get_environment_uri().startswith(("http", "databricks"))


def _format_destination(uri: str) -> str:
    return " ".join(filter(None, [uri.rstrip("/"), os.environ.get("MLFLOW_EXPERIMENT_NAME")]))


def get_destination(root: Path) -> str:
    """A credential-free identifier of the store and experiment that the project logs to."""
    return _format_destination(strip_credentials(get_server_uri(root) or DATABASE_FILE))


def normalize_destination(stored: str, root: Path) -> str:
    """Release 0.1.0 stored a URI's query, and its userinfo if that held "/" or a space."""
    legacy_uri = re.sub(r"(?<=://)[^/\s]*@", "", _get_environment_uri() or DATABASE_FILE)
    if stored in (_format_destination(legacy_uri), get_destination(root)):
        return get_destination(root)
    uri, _, experiment = stored.partition(" ")
    if "@" in experiment and not HOST_AND_PATH.fullmatch(uri.rpartition("://")[2]):
        uri_end = f"{stored} ".index(" ", stored.rindex("@"))
        uri, experiment = stored[:uri_end], stored[uri_end + 1 :]
    return f"{strip_credentials(uri).rstrip('/')} {experiment}".strip()


def configure_mlflow() -> None:
    """Set MLflow's environment variables. Call this before importing it."""
    os.environ.update(ENVIRONMENT_DEFAULTS | dict(os.environ) | TELEMETRY_OPT_OUT)


def open_experiment(root: Path) -> tuple["MlflowClient", str, str]:
    """Return a client, and the ID and name of the project's experiment."""
    from mlflow import MlflowClient

    from ddb.tracking import database

    for handler in logging.getLogger("mlflow").handlers:
        handler.addFilter(redact_log_record)
    server_uri = get_server_uri(root)
    uri = server_uri or database.get_sqlite_uri(root / DATABASE_FILE)
    registry_uri = encode_userinfo(os.environ.get("MLFLOW_REGISTRY_URI", "")) or uri
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or (
        root.name if server_uri else DEFAULT_EXPERIMENT_NAME
    )
    # A database has no artifact location of its own, and DVC deletes a temporary workspace's.
    artifact_uri = None if is_remote() else (root / ARTIFACT_DIRECTORY).as_uri()
    if not server_uri:
        os.environ.setdefault(POOL_VARIABLE, LOCAL_POOL)
        database.prepare_local_database(root / DATABASE_FILE)
    for shared_uri in {server_uri, registry_uri if registry_uri != uri else None}:
        if shared_uri and shared_uri.startswith(DATABASE_SCHEMES):
            database.validate_shared_database(shared_uri)
    client = MlflowClient(uri, registry_uri)
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        tags = {"mlflow.experimentKind": "custom_model_development"}
        return client, client.create_experiment(name, artifact_uri, tags), name
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    if artifact_uri and not server_uri and experiment.artifact_location != artifact_uri:
        database.relocate_artifacts(
            root / DATABASE_FILE, experiment.artifact_location, artifact_uri
        )
    return client, experiment.experiment_id, name


def preload_local_store(root: Path) -> None:
    """Fill MLflow's caches for the project's own store, which forked processes then inherit.

    This leaves no connection open, and neither creates nor migrates a database.
    """
    from mlflow import MlflowClient

    from ddb.tracking import database

    if get_server_uri(root) or not database.is_current(root / DATABASE_FILE):
        return
    if os.environ.setdefault(POOL_VARIABLE, LOCAL_POOL) == LOCAL_POOL:
        client = MlflowClient(uri := database.get_sqlite_uri(root / DATABASE_FILE), uri)
        if experiment := client.get_experiment_by_name(DEFAULT_EXPERIMENT_NAME):
            client.search_runs([experiment.experiment_id], "tags.stage != ''", max_results=1)


def exec_mlflow_server(root: Path, port: int) -> None:
    """Replace this process with an MLflow server on the project's store."""
    from ddb.tracking.database import get_sqlite_uri

    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1"]
    command += [
        "--no-serve-artifacts",
        "--default-artifact-root",
        (root / ARTIFACT_DIRECTORY).as_uri(),
    ]
    environment = {**os.environ, **TELEMETRY_OPT_OUT, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    # Not on the command line, where other users could read a password.
    uri = get_server_uri(root) or get_sqlite_uri(root / DATABASE_FILE)
    environment["MLFLOW_BACKEND_STORE_URI"] = uri
    if _get_environment_uri():
        environment["MLFLOW_TRACKING_URI"] = uri
    os.execve(sys.executable, command, environment)
