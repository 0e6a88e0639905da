"""Upload the outbox in a background thread, so that an unresponsive store blocks no stage."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.tracking.backend import configure_mlflow, is_remote
from ddb.tracking.credentials import redact_secrets
from ddb.tracking.outbox import DIRECTORY_KINDS, Outbox, OutboxEntry

if TYPE_CHECKING:
    from ddb.tracking.mlflow_writer import MlflowWriter

# Seconds to wait for a store that makes no progress.
SERVER_IDLE_TIMEOUT, LONG_IDLE_TIMEOUT = 5, 120
# Seconds from a failed upload to the next, and from a successful one.
RETRY_SECONDS, UPLOAD_INTERVAL_SECONDS = 10, 2
MIN_UPLOAD_BYTES_PER_SECOND = 10**6  # sets the deadline of an upload
MAX_BATCH_SIZES = {"metric": 900, "param": 90}


def _batch_entries(entries: Sequence[OutboxEntry]) -> Iterator[Sequence[OutboxEntry]]:
    """In order, except that a run's later metrics and params join its first ones."""
    groups: dict[object, list[OutboxEntry]] = {}
    for entry in entries:
        key = (entry.run_key, entry.kind) if entry.kind in MAX_BATCH_SIZES else entry.id
        groups.setdefault(key, []).append(entry)
    for group in groups.values():
        yield from batched(group, MAX_BATCH_SIZES.get(group[0].kind, 1))


class UploadWorker:
    def __init__(self, root: Path) -> None:
        configure_mlflow()
        from ddb.tracking.mlflow_writer import MlflowWriter  # MLflow takes seconds to import

        self.outbox = Outbox(root)
        self.create_writer = lambda: MlflowWriter(root, self.outbox)
        self.writer: MlflowWriter | None = None
        self.thread = threading.Thread()
        self.deadline = self.next_upload_time = 0.0
        self.last_error, self.heartbeat_path = "", self.outbox.directory / "last_sent"

    def start_upload(self) -> None:
        """Start the upload thread, unless it is running or has just run."""
        if not self.thread.is_alive() and time.monotonic() >= self.next_upload_time:
            self.deadline = time.monotonic()
            self.thread = threading.Thread(target=self._run_upload, daemon=True)
            self.thread.start()

    def flush(self, timeout: float | None = None) -> bool:
        """Upload until the store is idle for `timeout` seconds. True if nothing is pending."""
        timeout = timeout or (SERVER_IDLE_TIMEOUT if is_remote() else LONG_IDLE_TIMEOUT)
        # A running upload may miss the newest entries, so a second one follows it.
        for _ in range(1 + self.thread.is_alive()):
            self.next_upload_time = 0
            self.start_upload()
            while self.thread.is_alive():
                if (
                    time.monotonic() > self.deadline + timeout
                    and self._get_idle_seconds() > timeout
                ):
                    self.last_error = f"no response for {timeout} s"
                    return False
                self.thread.join(0.05)
        return not self.last_error

    def _get_idle_seconds(self) -> float:
        """Seconds since the last upload, including those of a parallel stage that has the lock."""
        return (
            time.time() - self.heartbeat_path.stat().st_mtime
            if self.heartbeat_path.exists()
            else math.inf
        )

    def _run_upload(self) -> None:
        try:
            # One writer at a time: two that create a store concurrently break its migrations.
            with FileLock(self.outbox.directory / "sending.lock"):
                if self.writer is None:
                    self.outbox.close_dead_runs()
                    self.outbox.remove_orphaned_directories()
                    self.writer = self.create_writer()
                self.last_error = self._send_pending_entries(self.writer)
            self.next_upload_time = time.monotonic() + UPLOAD_INTERVAL_SECONDS
        except Exception as error:
            self.writer, self.next_upload_time = None, time.monotonic() + RETRY_SECONDS
            is_user_error = isinstance(error, UserError)
            self.last_error = str(error) if is_user_error else redact_secrets(error)[:300]

    def _send_pending_entries(self, writer: "MlflowWriter") -> str:
        """Return the first failed file upload's error, or "". It blocks only its run's model."""
        errors_by_run: dict[str, str] = {}
        for entries in _batch_entries(self.outbox.get_pending_entries()):
            first_entry = entries[0]
            if first_entry.kind == "model" and first_entry.run_key in errors_by_run:
                continue
            try:
                self._send_batch(writer, entries)
            except Exception as error:
                if first_entry.kind not in (*DIRECTORY_KINDS, "model"):
                    raise
                errors_by_run[first_entry.run_key] = redact_secrets(error)[:300]
            else:
                self.outbox.mark_sent(entries)
                self.heartbeat_path.touch()
        return next(iter(errors_by_run.values()), "")

    def _send_batch(self, writer: "MlflowWriter", entries: Sequence[OutboxEntry]) -> None:
        has_files = entries[0].kind in DIRECTORY_KINDS
        files = (self.outbox.directory / entries[0].name).rglob("*") if has_files else []
        self.deadline = time.monotonic() + sum(_estimate_upload_seconds(file) for file in files)
        try:
            writer.write_entries(entries)
        except Exception as error:
            # An entry that the store rejects permanently must not block the others.
            if getattr(error, "error_code", "") != "INVALID_PARAMETER_VALUE":
                raise
            if len(entries) > 1:
                for entry in entries:
                    self._send_batch(writer, [entry])
                return
            log_info(f"MLflow rejected a {entries[0].kind} entry: {redact_secrets(error)[:300]}")
            if entries[0].kind in ("version", "model"):
                log_info("The final model is not registered; `ddb sync` tries again.")
        self.deadline = time.monotonic()


def _estimate_upload_seconds(file: Path) -> float:
    return 0.05 + file.stat().st_size / MIN_UPLOAD_BYTES_PER_SECOND
