import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy
from alembic import command
from click.testing import CliRunner
from mlflow.cli import gc
from mlflow.store.db import utils as schema
from mlflow.store.tracking.dbmodels.initial_models import Base

from ddb.cli import project as commands
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.stages.register import register_final_model
from ddb.tracking import model_versions
from ddb.tracking.outbox import Outbox
from tests.support.tracking import (
    CLASSES,
    create_project,
    get_final_version,
    get_registered_weights,
    get_store_uri,
    open_client,
    write_final_model,
)


def run_register_stage():
    register_final_model(StageConfig({}), ProjectPaths.from_environment())


def test_version_has_its_training_run_score_variant_and_classes(project):
    os.environ["DVC_EXP_NAME"] = "soft"
    write_final_model(b"one")
    os.environ["DVC_EXP_NAME"] = "reuses-the-model"
    run_register_stage()
    version = get_final_version()
    assert open_client().get_run(version.run_id).data.params == {"ckd.hard": "True"}
    expected = {"miou": "55.00", "target_miou/dusk": "55.00", "variant": "soft"}
    assert expected.items() <= version.tags.items()
    assert json.loads(version.tags["classes"]) == CLASSES
    assert "\n    miou: 55.00\n" in version.description
    assert version.description.endswith("\n      0 road\n      1 <b>café</b>")


def test_sync_follows_an_undone_variant_without_another_version_or_copy(ddb, project):
    write_final_model(b"baseline")
    run_register_stage()
    shutil.copytree("outputs", "baseline", ignore=shutil.ignore_patterns("registered.txt"))
    baseline_output = Path("outputs/registered.txt").read_bytes()
    write_final_model(b"variant")
    run_register_stage()
    assert get_registered_weights().read_bytes() == b"variant"
    shutil.copytree("baseline", "outputs", dirs_exist_ok=True)  # in place
    succeeded, output = ddb("sync")
    assert succeeded and "models:/ddb@final is outputs/final (version 1)" in output
    stored = [*Path("mlruns").rglob("*.safetensors"), *Path(".resume").rglob("*.safetensors")]
    assert sorted(path.read_bytes() for path in stored) == [b"baseline", b"variant"]
    # DVC must see the stage as stale if the variant comes back.
    assert Path("outputs/registered.txt").read_bytes() == baseline_output


def test_write_protected_weights_are_linked_and_outlive_the_original(project):
    write_final_model(b"one")
    run_register_stage()
    weights = Path("outputs/final/model.safetensors")
    assert not get_registered_weights().samefile(weights)
    weights.chmod(0o444)
    run_register_stage()
    assert get_registered_weights().samefile(weights)
    shutil.rmtree("outputs")
    assert get_registered_weights().read_bytes() == b"one"


def collect_garbage():
    result = CliRunner().invoke(gc, ["--backend-store-uri", get_store_uri()])
    assert "permanently deleted" in result.output, result.exception


DELETIONS = {
    "database": lambda client, version: Path("mlflow.db").unlink(),
    "artifacts": lambda client, version: shutil.rmtree("mlruns"),
    "weights": lambda client, version: get_registered_weights().write_bytes(b"two"),
    "version": lambda client, version: client.delete_model_version("ddb", version.version),
    "run": lambda client, version: client.delete_run(version.run_id),
    "run and gc": lambda client, version: (client.delete_run(version.run_id), collect_garbage()),
    "experiment and gc": lambda client, version: (client.delete_experiment("1"), collect_garbage()),
    "all": lambda client, version: (Path("mlflow.db").unlink(), shutil.rmtree(".resume")),
}


def test_sync_repairs_the_alias_after_each_kind_of_deletion(ddb, project):
    write_final_model(b"one")
    run_register_stage()
    os.environ["MLFLOW_TRACKING_URI"] = get_store_uri()  # as `mlflow gc` requires
    for name, deletion in DELETIONS.items():
        deletion(open_client(), get_final_version())
        succeeded, output = ddb("sync")
        assert succeeded and get_registered_weights().read_bytes() == b"one", (name, output)
        run = open_client().get_run(get_final_version().run_id)
        assert (run.info.lifecycle_stage, run.info.status) == ("active", "FINISHED"), name
        assert (run.data.tags["stage"], run.data.metrics["miou"]) == ("student", 55), name


def test_ui_of_a_moved_project_repairs_the_alias_and_shows_scores(ddb, project, monkeypatch):
    write_final_model(b"one")
    run_register_stage()
    monkeypatch.chdir(moved := project.rename(project.with_name("a%20b?c #é's")))
    environments = []
    monkeypatch.setattr(os, "execve", lambda *arguments: environments.append(arguments[2]))
    monkeypatch.setattr(commands, "_validate_port", lambda port: None)
    succeeded, output = ddb("ui")
    assert succeeded and get_final_version().version == 1
    assert get_registered_weights().read_bytes() == b"one"
    write_final_model(b"two")
    run_register_stage()
    assert get_registered_weights().read_bytes() == b"two"
    assert [path.name for path in moved.parent.iterdir()] == [moved.name]
    served_uri = sqlalchemy.make_url(environments[0]["MLFLOW_BACKEND_STORE_URI"])
    assert served_uri.database == str(moved / "mlflow.db")
    view_key = output.split("viewStateShareKey=")[1].split()[0]
    view = open_client().get_experiment("1").tags[f"mlflow.sharedViewState.{view_key}"]
    assert "metrics.`miou`" in json.loads(view)["selectedColumns"]


def test_experiments_whose_names_differ_in_a_slash_get_a_model_each(ddb, project):
    names = {}
    for experiment in ("vision/roads", "vision-roads"):
        os.environ["MLFLOW_EXPERIMENT_NAME"] = experiment
        write_final_model(experiment.encode())
        names[experiment] = ddb("sync")[1].split("models:/")[1].partition("@")[0]
    assert names["vision/roads"] == "vision-roads"
    for experiment, name in names.items():
        assert get_registered_weights(name).read_bytes() == experiment.encode()


def test_late_uploaded_version_does_not_take_alias(ddb, project, monkeypatch):
    link_files = model_versions._link_files

    def reject_first_model(package, output_directory):
        if (package / "artifacts/final/model.safetensors").read_bytes() == b"first":
            raise OSError("no space")
        link_files(package, output_directory)

    with monkeypatch.context() as patch:
        patch.setattr(model_versions, "_link_files", reject_first_model)
        write_final_model(b"first")
        run_register_stage()
        succeeded, output = ddb("sync")
        assert not succeeded and "run `ddb sync`" in output
        assert len(list(Path(".resume").rglob("*.safetensors"))) == 1
        write_final_model(b"second")
        run_register_stage()
    write_final_model(b"not registered yet")  # its run uploads the pending entries
    assert (
        not Outbox(project).get_pending_entries()
        and get_registered_weights().read_bytes() == b"second"
    )


def test_model_gets_no_score_or_run_of_another_and_corrupt_model_is_rejected(ddb, project):
    write_final_model(b"one")
    Path("outputs/r1/student/model.json").write_text("{}")  # retrained, then interrupted
    assert ddb("sync")[0]
    version = get_final_version()
    assert "miou" not in version.tags and not open_client().get_run(version.run_id).data.params
    Path("outputs/final/model.safetensors").write_bytes(b"two")
    succeeded, output = ddb("sync")
    assert not succeeded and "outputs/final is damaged" in output and "`ddb sync`" in output


def test_older_schema_is_migrated_after_a_backup_unless_it_is_shared(ddb, project, monkeypatch):
    old_revision = "2d6e25af4d3e"
    engine = sqlalchemy.create_engine(get_store_uri(), poolclass=sqlalchemy.NullPool)
    Base.metadata.create_all(engine)
    command.upgrade(schema._get_alembic_config(get_store_uri()), old_revision)
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.execute("INSERT INTO experiments VALUES (7, 'earlier', '', 'active', 0, 0)")
    original = Path("mlflow.db").read_bytes()

    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", get_store_uri())
        patch.chdir(create_project(project.with_name("colleague")))
        succeeded, output = ddb("sync")
    assert not succeeded and "mlflow db upgrade" in output and "`ddb sync`" in output
    assert Path("mlflow.db").read_bytes() == original

    write_final_model(b"one")
    assert ddb("sync")[0] and get_registered_weights().read_bytes() == b"one"
    assert open_client().get_experiment("7").name == "earlier"
    with closing(sqlite3.connect(f"mlflow.db.{old_revision}.backup")) as backup:
        query = "SELECT version_num, name FROM alembic_version, experiments"
        assert backup.execute(query).fetchall() == [(old_revision, "earlier")]


def test_newer_schema_is_not_modified(ddb, project):
    assert ddb("sync")[0]
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'future'")
    succeeded, output = ddb("sync")
    assert not succeeded and "upgrade mlflow" in output


def test_model_pending_in_first_release_outbox_is_registered(ddb, project):
    outbox = Outbox(project)
    outbox.open_run("key", {"title": "register", "tags": {}, "inputs": {}, "started": 0})
    with outbox.add_artifacts("key") as directory:
        (directory / "model").mkdir()
        (directory / "model/MLmodel").touch()
    outbox.add_entries("key", "model", [("digest", True)])
    outbox.add_entries("key", "kind of a later release", [("name", "FAILED")])
    outbox.add_entries(
        "key", "tags", [("a", {"final_model": "first"}), ("b", {"final_model": "last"})]
    )
    outbox.close_run("key", "FINISHED", 1)
    assert ddb("sync")[0]
    version = open_client().get_model_version("ddb", "1")
    assert version.aliases == ["final"]
    assert Path(version.source.removeprefix("file://"), "MLmodel").is_file()
    assert open_client().get_run(version.run_id).data.tags["final_model"] == "last"
