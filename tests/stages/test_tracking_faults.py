import base64
import io
import json
import os
import socket
import sqlite3
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name
from PIL import Image

from ddb import load
from ddb.core.paths import ProjectPaths
from ddb.engine.trainer import Trainer
from ddb.evaluation.records import read_record
from ddb.tracking import upload_worker
from ddb.tracking.outbox import Outbox
from ddb.tracking.run import sanitize_names, start_run
from tests.support.faults import (
    STEPS,
    read_local_metric_histories,
    read_metric_histories,
    read_model_bytes,
    read_saved_step,
    remove_output,
    run_stage,
    wait_until,
)
from tests.support.pipeline import edit_params, read_mlflow_runs, run_pipeline_in_process
from tests.support.servers import find_free_port, run_postgres, run_server


def test_class_names_are_sanitized_to_unique_valid_metric_keys():
    names = ["a,b", "a+b", "A_B", "..", "/", "x" * 300, "x" * 301, "e\u0301", "नमस्ते", "道路"]
    sanitized = sanitize_names(names)
    assert len(set(sanitized)) == len(names) and sanitized[-1] == "道路"
    for name in sanitized:
        _validate_metric_name(f"iou/target/{name}")


def test_rejected_entry_does_not_block_other_entries(root, capsys):
    with (
        pytest.raises(ZeroDivisionError),
        start_run(ProjectPaths.from_environment(), "x", "x", {"classes.rename.a (b)": "c"}) as run,
    ):
        run.log_metrics({"not, allowed": 1})
        run.log_json("between.json", {})
        run.log_metrics({"fine": 2})
        raise ZeroDivisionError
    stored_run = read_mlflow_runs(root)[1]["x (baseline)"]
    assert (stored_run.info.status, stored_run.data.metrics) == ("FAILED", {"fine": 2})
    assert "MLflow rejected a metric" in capsys.readouterr().out


def test_failing_artifact_upload_does_not_block_metrics(ddb, root, monkeypatch):
    monkeypatch.chdir(root)
    remove_output("final")  # which `ddb sync` would register
    Path("mlruns").write_text("not a directory")
    with start_run(ProjectPaths.from_environment(), "x", "x", {}) as run:
        run.log_json("first.json", {})
        run.log_metrics({"later": 2})
    stored_run = read_mlflow_runs(root)[1]["x (baseline)"]
    assert (stored_run.info.status, stored_run.data.metrics) == ("FINISHED", {"later": 2})
    assert not ddb("sync")[0]
    Path("mlruns").unlink()
    assert ddb("sync")[0] and list(Path("mlruns").rglob("first.json"))


def test_sigkill_during_store_creation_does_not_corrupt_store(root, forks):
    process = forks.start("pretrained")
    wait_until(
        lambda: any(
            path.stat().st_size > 10**5
            for path in root.glob("mlflow.db*")
            if "journal" not in path.name
        )
    )
    process.kill()
    process.join()
    run_stage("pretrained")
    assert read_mlflow_runs(root)[1]["pretrained (baseline)"].info.status == "FINISHED"


def test_resending_entries_is_idempotent(root):
    with start_run(ProjectPaths.from_environment(), "x", "x", {"a": 1}) as run:
        run.log_metrics({"loss": 1.5}, step=3)
    # Simulate a crash between uploading an entry and marking it as sent.
    with closing(sqlite3.connect(".resume/outbox/outbox.db")) as database, database:
        database.execute("UPDATE entries SET value = '1.5' WHERE kind = 'metric'")
    assert upload_worker.UploadWorker(root).flush() and not Outbox(root).get_pending_entries()
    assert read_local_metric_histories(root, "x") == {"loss": [(3, "1.5")]}


@pytest.mark.parametrize("fault", ["down", "hangs"])
def test_unavailable_server_does_not_block_training_and_metrics_sync_later(
    ddb, trained, root, monkeypatch, capsys, fault
):
    monkeypatch.chdir(root)
    monkeypatch.setattr(upload_worker, "SERVER_IDLE_TIMEOUT", 0.5)
    remove_output("source_only")
    remove_output("final")  # which `ddb sync` would register
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if fault == "hangs":
            server.listen()  # accepts connections and never responds
        os.environ["MLFLOW_TRACKING_URI"] = f"http://me:s3cret@127.0.0.1:{server.getsockname()[1]}"
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "3600"
        run_stage("source_only")
        output = capsys.readouterr().out
        assert "Nothing is lost" in output and "s3cret" not in output
        assert read_model_bytes(root, "source_only") == read_model_bytes(trained, "source_only")
        if fault == "down":
            succeeded, output = ddb("sync")
            assert not succeeded and "unreachable" in output and "s3cret" not in output
    del os.environ["MLFLOW_TRACKING_URI"]
    assert "Runs are waiting for http://127.0.0.1" in ddb("sync")[1]
    assert not read_mlflow_runs(root)[1] and ddb("sync", "--here")[0]
    assert read_local_metric_histories(root, "source_only") == read_local_metric_histories(
        trained, "source_only"
    )
    assert list(Path("mlruns").rglob("confusion.png"))


def test_sync_marks_run_killed_only_after_its_process_exits(ddb, root, forks, monkeypatch):
    monkeypatch.chdir(root)
    edit_params(root, "train.steps=100000")
    remove_output("final")  # which `ddb sync` would register
    process = forks.start("source_only")
    wait_until(lambda: read_saved_step() > 0)

    def sync_and_list_statuses():
        assert ddb("sync")[0]
        return [run.info.status for run in read_mlflow_runs(root)[1].values()]

    assert (
        sync_and_list_statuses() == ["RUNNING"]
        and "its stage is running" in ddb("checkpoints", "--remove-all")[1]
    )
    process.kill()
    process.join()
    assert sync_and_list_statuses() == ["KILLED"]


def test_run_with_expired_heartbeat_is_marked_killed(root):
    with start_run(ProjectPaths.from_environment(), "x", "x", {}):
        pass
    client, runs = read_mlflow_runs(root)
    experiment_id = runs["x (baseline)"].info.experiment_id
    stale_run, unrelated_run = (
        client.create_run(experiment_id, tags=tags) for tags in ({"ddb.last_heard": "5"}, {})
    )
    upload_worker.UploadWorker(root).flush()
    statuses = [client.get_run(run.info.run_id).info.status for run in (stale_run, unrelated_run)]
    assert statuses == ["KILLED", "RUNNING"]


def test_concurrent_stages_share_new_store(trained, root, forks):
    commands = {
        "source_only": "source_only",
        "teacher r1 class": "r1_class",
        "translator": "translator",
    }
    for process in [forks.start(command) for command in commands]:
        process.join()
        assert process.exitcode == 0, Path("stage.log").read_text()
    for name in commands.values():
        assert read_local_metric_histories(root, name) == read_local_metric_histories(trained, name)


def test_final_model_is_registered_without_pickle_and_alias_is_updated(root):
    def register_with(*settings):
        edit_params(root, *settings)
        run_pipeline_in_process(root, "register")
        return read_mlflow_runs(root)[0].get_model_version_by_alias("ddb", "final")

    edit_params(root, "diga.enabled=false")
    version = register_with("ckd.hard=true")
    assert register_with("ckd.hard=false").version != version.version
    # DVC restores the student and the final model from its run cache.
    assert register_with("ckd.hard=true").version == version.version
    training_run = read_mlflow_runs(root)[0].get_run(version.run_id)
    record = read_record(ProjectPaths.from_environment(), "r1/student")
    assert training_run.data.tags["ddb.key"] == record.run
    assert version.tags["miou"] == f"{record.scores['dusk'].miou:.2f}"
    directory = Path(version.source.removeprefix("file://"))
    assert '"name": "image"' in (directory / "MLmodel").read_text()
    assert not [path for path in directory.rglob("*") if path.suffix in (".pkl", ".pickle", ".pth")]
    assert "ddb" not in (directory / "requirements.txt").read_text()


@pytest.mark.slow
def test_served_model_returns_expected_masks(root, tmp_path):
    run_stage("register")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{root}/mlflow.db"
    image = next((root / "data/generated/dusk/val/images").iterdir())
    command = ["mlflow", "models", "serve", "-m", "models:/ddb@final", "--env-manager=local"]
    with run_server([*command, "--host=127.0.0.1"], tmp_path) as address:

        def request_prediction(content, payload_format="dataframe_records"):
            body = {payload_format: [{"image": base64.b64encode(content).decode()}]}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(
                f"{address}/invocations", json.dumps(body).encode(), headers
            )
            with urllib.request.urlopen(request) as response:
                return json.load(response)["predictions"][0]

        model = load(root / "outputs/final")
        for payload_format in ("dataframe_records", "inputs", "instances"):
            prediction = request_prediction(image.read_bytes(), payload_format)
            mask = Image.open(io.BytesIO(base64.b64decode(prediction["mask"])))
            assert np.array_equal(mask, model(image))
            assert prediction["classes"] == list(model.classes)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            request_prediction(b"no image")


@pytest.mark.slow
def test_postgres_backed_server_receives_all_data_after_restart_during_training(
    ddb, trained, root, tmp_path, monkeypatch
):
    monkeypatch.chdir(root)
    port, original_train_step, steps = find_free_port(), Trainer.train_step, []
    with run_postgres() as database, ExitStack() as server:
        command = ["mlflow", "server", "--host=127.0.0.1", "--workers=1"]
        command += [f"--backend-store-uri={database}", f"--artifacts-destination={tmp_path}/files"]

        def train_step(self, batch, step_index):
            steps.append(step_index)
            if len(steps) == STEPS + 5:  # during the second training stage
                server.close()
            if len(steps) == 3 * STEPS + 5:  # during the fourth training stage
                server.enter_context(run_server(command, tmp_path, port))
            original_train_step(self, batch, step_index)

        monkeypatch.setattr(Trainer, "train_step", train_step)
        os.environ["MLFLOW_TRACKING_URI"] = uri = server.enter_context(
            run_server(command, tmp_path, port)
        )
        edit_params(root, "diga.enabled=false", "train.weight_decay=0.02")
        run_pipeline_in_process(root)
        assert len(steps) == 4 * STEPS and ddb("sync")[0]

        client = MlflowClient(uri, uri)
        runs = client.search_runs([client.get_experiment_by_name("p").experiment_id])
        by_stage = {run.data.tags["stage"]: run for run in runs}
        assert len(runs) == 7 and {run.info.status for run in runs} == {"FINISHED"}
        for stage in ("source_only", "region", "class", "student"):
            assert [
                step for step, _ in read_metric_histories(client, by_stage[stage])["loss/source"]
            ] == [
                3,
                6,
                9,
                12,
            ]
            assert client.list_artifacts(by_stage[stage].info.run_id, "dusk")
        (weights,) = (tmp_path / "files").rglob("model.safetensors")
        uploaded_at = weights.stat().st_mtime_ns
        assert ddb("sync")[0] and weights.stat().st_mtime_ns == uploaded_at
        weights.unlink()
        assert ddb("sync")[0] and weights.read_bytes() == read_model_bytes(root, "final")
        assert by_stage["student"].data.tags["input.r1_class"] == by_stage["class"].info.run_id
        assert (
            client.get_model_version_by_alias("p", "final").run_id
            == by_stage["student"].info.run_id
        )
    assert not (root / "mlflow.db").exists()


@pytest.mark.slow
def test_ui_serves_project_runs(root):
    run_stage("report")
    with run_server(["ddb", "ui"], root / "reports") as uri:
        client = MlflowClient(uri)
        experiment = client.get_experiment_by_name("ddb")
        (run,) = client.search_runs([experiment.experiment_id], "tags.stage = 'summary'")
        assert "index.html" in {file.path for file in client.list_artifacts(run.info.run_id)}
