"""ddb ui, ddb sync and ddb link"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.core.model_names import FINAL
from ddb.core.paths import PACKAGE_DIRECTORY, ProjectPaths
from ddb.project.link import link_package
from ddb.project.root import find_project_root
from ddb.tracking.backend import DATABASE_FILE, exec_mlflow_server, get_server_uri, is_remote
from ddb.tracking.credentials import redact_secrets, strip_credentials
from ddb.tracking.run_list_view import save_run_view
from ddb.tracking.upload_worker import LONG_IDLE_TIMEOUT, UploadWorker

if TYPE_CHECKING:
    from ddb.tracking.mlflow_writer import MlflowWriter


def _flush_outbox(worker: UploadWorker) -> "MlflowWriter":
    worker.flush(LONG_IDLE_TIMEOUT)
    if worker.writer is None:
        raise UserError(
            f"{worker.outbox.destination} is unreachable ({worker.last_error}); "
            "once that is fixed, run `ddb sync`"
        )
    return worker.writer


@contextmanager
def _convert_mlflow_errors(worker: UploadWorker) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        cause = redact_secrets(error)[:300]
        raise UserError(
            f"{worker.outbox.destination} failed: {cause}. Run `ddb sync` again"
        ) from None


def _update_alias(root: Path, worker: UploadWorker) -> None:
    """Register outputs/final unless the registry has it, and set the alias to it."""
    from ddb.tracking.model_registration import load_registration, queue_registration
    from ddb.tracking.model_versions import FINAL_ALIAS, WEIGHTS_TAG

    paths = ProjectPaths(root, root)
    if not (paths.outputs / FINAL).exists():
        log_info("There is no outputs/final to register; `dvc repro` makes and registers it.")
        return
    digest = queue_registration(paths, worker.outbox, load_registration(paths), takes_alias=True)
    model = _flush_outbox(worker).registered_model
    version = model.get_aliased_version()
    pending_versions = worker.outbox.get_pending_versions()
    if pending_versions or not version or version.tags.get(WEIGHTS_TAG) != digest:
        cause = worker.last_error or "MLflow rejected it"
        raise UserError(f"outputs/final is not registered ({cause}); run `ddb sync` again")
    log_info(f"models:/{model.name}@{FINAL_ALIAS} is outputs/final (version {version.version}).")


def _report_pending_entries(worker: UploadWorker) -> None:
    if worker.last_error:
        log_info(f"Some files are still waiting for `ddb sync`: {worker.last_error}")
    for destination in worker.outbox.list_other_destinations():
        log_info(
            f"Runs are waiting for {destination}; set MLFLOW_TRACKING_URI, or `ddb sync --here`."
        )


def run_sync(redirect_entries: bool) -> None:
    worker = UploadWorker(root := find_project_root())
    outbox = worker.outbox
    if redirect_entries:
        outbox.redirect_pending_entries()
    _flush_outbox(worker)
    _report_pending_entries(worker)
    with _convert_mlflow_errors(worker):
        _update_alias(root, worker)
    if pending_count := len(outbox.get_pending_entries()):
        raise UserError(
            f"{pending_count} entries did not reach {outbox.destination}; run `ddb sync` again"
        )
    log_info(f"{outbox.destination} has all that this project has logged to it.")


def _validate_port(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise UserError(f"port {port} cannot be used ({error.strerror}); choose --port") from None


def run_ui(port: int) -> None:
    server_uri = get_server_uri(root := find_project_root())
    if (
        not server_uri
        and not (root / DATABASE_FILE).is_file()
        and not (ProjectPaths(root, root).outputs / FINAL).is_dir()
    ):
        raise UserError(f"{root} has no runs yet; run `dvc repro` first")
    if not is_remote():
        _validate_port(port)
    writer = _flush_outbox(worker := UploadWorker(root))
    _report_pending_entries(worker)
    with _convert_mlflow_errors(worker):
        url_fragment = save_run_view(writer.client, writer.experiment_id)
        if server_uri:  # viewing a shared store must not change the model that it deploys
            log_info("`ddb sync` sets the alias `final` to this project's outputs/final.")
        else:
            try:
                _update_alias(root, worker)
            except UserError as error:
                log_info(f"The alias `final` was not updated: {error}")
    if server_uri and is_remote():
        log_info(
            f"Runs go to a server; open {strip_credentials(server_uri).rstrip('/')}/{url_fragment}"
        )
        return
    log_info(f"Once it has started, open http://127.0.0.1:{port}/{url_fragment}")
    exec_mlflow_server(root, port)


def run_link() -> None:
    link_package(find_project_root())
    log_info(f"DVC now tracks {PACKAGE_DIRECTORY}.")
