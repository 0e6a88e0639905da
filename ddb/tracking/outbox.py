"""A persistent queue of everything that runs log, kept on disk until MLflow has received it.

MLflow's store assigns run IDs, and may be unreachable when a run starts. So ddb identifies a run by
its own key, which the store has as a tag.
"""

import json
import shutil
import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from filelock import FileLock, Timeout

from ddb.core.filesystem import ensure_resume_directory
from ddb.tracking.backend import get_destination, normalize_destination

# "model" is release 0.1.0's "version": its files are an earlier entry of the same run.
EntryKind = Literal["metric", "param", "tags", "files", "status", "version", "model"]
DIRECTORY_KINDS = ("files", "version")  # an entry's name is a directory in the outbox
MIN_ORPHAN_AGE_SECONDS = 3600  # seconds; a younger directory may still be being written
SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (key TEXT PRIMARY KEY, about TEXT, store TEXT, is_open INTEGER);
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY, run TEXT, kind TEXT, name TEXT, step INTEGER, at INTEGER,
    value TEXT,  -- NULL once it has been sent
    store TEXT,  -- where its run logged to at the time
    UNIQUE (run, kind, name, step)
);
CREATE INDEX IF NOT EXISTS waiting ON entries (id) WHERE value IS NOT NULL;
"""
INSERT_ENTRY = (
    "INSERT OR IGNORE INTO entries SELECT NULL, key, ?, ?, ?, ?, ?, store FROM runs WHERE key = ?"
)
# A version that is uploaded late must not take the alias from a newer one.
REVOKE_ALIAS = """
UPDATE entries
SET value = iif(kind = 'model', 'false', json_set(value, '$.takes_alias', json('false')))
WHERE value IS NOT NULL AND kind IN ('model', 'version') AND store = ?
"""


class OutboxEntry(NamedTuple):
    id: int
    run_key: str
    kind: EntryKind
    name: str
    step: int
    timestamp: int  # Unix time in milliseconds
    value: Any


def get_timestamp_ms() -> int:
    return int(time.time() * 1000)


class Outbox:
    def __init__(self, root: Path) -> None:
        self.directory = ensure_resume_directory(root, "outbox")
        self.destination = get_destination(root)
        with self._connect() as database:
            database.executescript(SCHEMA)
            query = "SELECT store FROM runs UNION SELECT store FROM entries"
            destinations = [destination for (destination,) in database.execute(query)]
            renames = [
                (normalize_destination(destination, root), destination)
                for destination in destinations
            ]
            if renames := [(new, old) for new, old in renames if new != old]:
                for table in ("runs", "entries"):
                    database.executemany(f"UPDATE {table} SET store = ? WHERE store = ?", renames)
                database.commit()
                database.execute("VACUUM")  # erases credentials from the file's free pages

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Open a connection per transaction, so that threads and forked processes share none."""
        try:
            database = sqlite3.connect(self.directory / "outbox.db", timeout=60)
            with closing(database), database:
                yield database
        except sqlite3.Error as error:
            raise OSError(f"{self.directory / 'outbox.db'}: {error}") from None

    def get_run_lock(self, run_key: str) -> FileLock:
        """The lock that a run's process holds until it exits."""
        return FileLock(self.directory / f"{run_key}.lock")

    def open_run(self, run_key: str, metadata: dict[str, Any]) -> None:
        with self._connect() as database:
            database.execute(
                "INSERT INTO runs VALUES (?, ?, ?, 1) "
                "ON CONFLICT (key) DO UPDATE SET is_open = 1, store = excluded.store",
                (run_key, json.dumps(metadata), self.destination),
            )
            self._set_status(database, run_key, "RUNNING", get_timestamp_ms())

    def close_run(self, run_key: str, status: str, timestamp: int) -> None:
        with self._connect() as database:
            database.execute("UPDATE runs SET is_open = 0 WHERE key = ?", (run_key,))
            self._set_status(database, run_key, status, timestamp)

    def _set_status(
        self, database: sqlite3.Connection, run_key: str, status: str, timestamp: int
    ) -> None:
        database.execute(
            INSERT_ENTRY, ("status", uuid.uuid4().hex, 0, timestamp, json.dumps(status), run_key)
        )

    def close_dead_runs(self) -> None:
        with self._connect() as database:
            runs = database.execute("SELECT key FROM runs WHERE is_open").fetchall()
        for (run_key,) in runs:
            with suppress(Timeout), self.get_run_lock(run_key).acquire(timeout=0):
                with self._connect() as database:
                    query = "SELECT is_open, max(at) FROM runs, entries WHERE key = ? AND run = key"
                    is_open, last_timestamp = database.execute(query, (run_key,)).fetchone()
                if is_open:
                    self.close_run(run_key, "KILLED", last_timestamp)

    def add_entries(
        self, run_key: str, kind: EntryKind, values: Iterable[tuple[str, Any]], step: int = 0
    ) -> None:
        """Ignore entries that exist already, so steps repeated after a crash are logged once."""
        rows = [
            (kind, name, step, get_timestamp_ms(), json.dumps(value), run_key)
            for name, value in values
        ]
        with self._connect() as database:
            database.executemany(INSERT_ENTRY, rows)

    def add_version(
        self,
        run_key: str,
        metadata: dict[str, Any],
        package_directory: Path,
        request: dict[str, Any],
    ) -> None:
        """`run_key` is the training run's, which may have logged to another store or outbox."""
        with self._connect() as database:
            database.execute(
                "INSERT OR IGNORE INTO runs VALUES (?, ?, ?, 0)",
                (run_key, json.dumps(metadata), self.destination),
            )
            if request["takes_alias"]:
                database.execute(REVOKE_ALIAS, (self.destination,))
            database.execute(
                "INSERT INTO entries VALUES (NULL, ?, 'version', ?, 0, ?, ?, ?)",
                (
                    run_key,
                    package_directory.name,
                    get_timestamp_ms(),
                    json.dumps(request),
                    self.destination,
                ),
            )

    @contextmanager
    def create_directory(self) -> Iterator[Path]:
        """Yield a new directory for an entry's files. It is removed on an exception."""
        directory = self.directory / uuid.uuid4().hex
        directory.mkdir()
        try:
            yield directory
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise

    @contextmanager
    def add_artifacts(self, run_key: str) -> Iterator[Path]:
        """Yield a directory to write artifacts to, and queue it on exit."""
        with self.create_directory() as directory:
            yield directory
            self.add_entries(run_key, "files", [(directory.name, "")])

    def get_run_metadata(self, run_key: str) -> dict[str, Any]:
        with self._connect() as database:
            return json.loads(
                database.execute("SELECT about FROM runs WHERE key = ?", (run_key,)).fetchone()[0]
            )

    def get_pending_entries(self) -> list[OutboxEntry]:
        with self._connect() as database:
            query = "SELECT * FROM entries WHERE value IS NOT NULL AND store = ? ORDER BY id"
            rows = database.execute(query, (self.destination,))
            entries = [OutboxEntry._make([*row[:-2], json.loads(row[-2])]) for row in rows]
        # Entry kinds of a later release stay queued for that release.
        return [entry for entry in entries if entry.kind in get_args(EntryKind)]

    def get_pending_versions(self) -> list[OutboxEntry]:
        return [entry for entry in self.get_pending_entries() if entry.kind == "version"]

    def remove_orphaned_directories(self) -> None:
        """Remove the directories of a process that was killed before it added their entries."""
        with self._connect() as database:
            query = "SELECT name FROM entries WHERE value IS NOT NULL"
            pending_names = {name for (name,) in database.execute(query)}
        for path in self.directory.glob("*/"):
            if (
                path.name not in pending_names
                and time.time() - path.stat().st_mtime > MIN_ORPHAN_AGE_SECONDS
            ):
                shutil.rmtree(path, ignore_errors=True)

    def list_other_destinations(self) -> list[str]:
        """The other destinations that have pending entries."""
        with self._connect() as database:
            query = "SELECT DISTINCT store FROM entries WHERE value IS NOT NULL AND store != ?"
            return [destination for (destination,) in database.execute(query, (self.destination,))]

    def redirect_pending_entries(self) -> None:
        """Reassign all pending entries to the current destination."""
        with self._connect() as database:
            database.execute(
                "UPDATE entries SET store = ? WHERE value IS NOT NULL", (self.destination,)
            )

    def mark_sent(self, entries: Sequence[OutboxEntry]) -> None:
        with self._connect() as database:
            ids = [(entry.id,) for entry in entries]
            database.executemany("UPDATE entries SET value = NULL WHERE id = ?", ids)
        for entry in entries:
            if entry.kind in DIRECTORY_KINDS:
                shutil.rmtree(self.directory / entry.name, ignore_errors=True)
