"""Create, migrate and relocate MLflow's database, which its client does unsafely or not at all."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db import utils as schema

from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.core.filesystem import write_atomically

# The tables and columns that hold an artifact's URI.
ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
USE_RUN_URIS = """
UPDATE model_versions
SET storage_location = 'runs:/' || run_id || substr(source, length(artifact_uri) + 1)
FROM runs WHERE run_uuid = run_id AND instr(source, artifact_uri || '/') = 1
"""


def is_loadable_in_place(artifact_uri: str) -> bool:
    """MLflow decodes a model's local path twice. From a runs:/ URI, it loads a temporary copy."""
    return "%25" not in artifact_uri


def get_sqlite_uri(path: Path) -> str:
    """SQLAlchemy decodes "%20" in a URI, and splits it at "?"."""
    return sqlalchemy.URL.create("sqlite", database=str(path)).render_as_string()


def _create_engine(connection: sqlite3.Connection) -> sqlalchemy.Engine:
    return sqlalchemy.create_engine(
        "sqlite://", creator=lambda: connection, poolclass=sqlalchemy.StaticPool
    )


@cache
def _serialize_empty_database() -> bytes:
    with closing(sqlite3.connect(":memory:")) as connection:
        schema._initialize_tables(_create_engine(connection))
        return connection.serialize()


@cache
def get_latest_revision() -> str:
    """MLflow imports every migration script to find it."""
    return schema._get_latest_schema_revision()


def _get_outdated_revision(engine: sqlalchemy.Engine) -> str | None:
    """The schema's revision if it is older than MLflow's. Raise UserError if it is newer."""
    revision = schema._get_schema_version(engine)
    if revision in (None, get_latest_revision()):
        return None
    scripts = ScriptDirectory.from_config(schema._get_alembic_config(""))
    if revision not in {script.revision for script in scripts.walk_revisions()}:
        raise UserError(f"its schema {revision} is from a newer MLflow; upgrade mlflow")
    return revision


def is_current(path: Path) -> bool:
    """Whether the SQLite database exists, and has MLflow's schema."""
    if not path.is_file():
        return False
    with closing(sqlite3.connect(path)) as database:
        return bool(schema._get_schema_version(_create_engine(database)) == get_latest_revision())


def prepare_local_database(path: Path) -> None:
    """Create or migrate it. Migrations run in memory, since a kill among them corrupts a file."""
    if not path.exists() or not path.stat().st_size:
        # SQLite would apply a deleted database's journal to the new one.
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        write_atomically(path, _serialize_empty_database())
        return
    with closing(sqlite3.connect(path, timeout=60)) as database:
        if revision := _get_outdated_revision(_create_engine(database)):
            backup_path = path.with_name(f"{path.name}.{revision}.backup")
            with closing(sqlite3.connect(":memory:")) as copy:
                database.backup(copy)
                write_atomically(backup_path, copy.serialize())
                schema._upgrade_db(_create_engine(copy))
                copy.backup(database)  # one transaction
            log_info(
                f"Migrated {path.name} to MLflow's schema. The original is {backup_path.name}."
            )


def validate_shared_database(uri: str) -> None:
    """MLflow's client would migrate it in place, which locks out its other users."""
    engine = sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool)
    if engine.name == "sqlite" and not Path(engine.url.database or "").is_file():
        return
    if revision := _get_outdated_revision(engine):
        raise UserError(
            f"its schema {revision} is from an older MLflow; back the database up, and run "
            '`mlflow db upgrade "$MLFLOW_TRACKING_URI"`'
        )


def relocate_artifacts(path: Path, old_uri: str, new_uri: str) -> None:
    """MLflow stores absolute paths, and has no call to change them after a project moves."""
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        for table, column in ARTIFACT_COLUMNS:
            database.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old_uri, "new": new_uri},
            )
        if not is_loadable_in_place(new_uri):
            database.execute(USE_RUN_URIS)
