"""Write outbox entries to MLflow. Every write is idempotent."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from mlflow.entities import Metric, Param, Run, RunTag, ViewType

from ddb.tracking.backend import open_experiment
from ddb.tracking.model_versions import RegisteredModel
from ddb.tracking.outbox import Outbox, OutboxEntry, get_timestamp_ms

RUN_KEY_TAG, HEARTBEAT_TAG = "ddb.key", "ddb.last_heard"
HEARTBEAT_TIMEOUT_MS = 24 * 3600 * 1000  # milliseconds
REPLACEMENT_NOTE = (
    "This store did not have the run that trained the registered model. "
    "This run was rebuilt from the project's records, and has no curves or parameters."
)


class MlflowWriter:
    def __init__(self, root: Path, outbox: Outbox) -> None:
        self.outbox = outbox
        self.client, self.experiment_id, self.experiment_name = open_experiment(root)
        self.runs: dict[str, Run] = {}
        self._terminate_stale_runs()

    @cached_property
    def registered_model(self) -> RegisteredModel:
        return RegisteredModel(self.client, self.experiment_name)

    def _terminate_stale_runs(self) -> None:
        """Mark runs without a recent heartbeat as killed. A live one resets its status later."""
        for run in self.client.search_runs([self.experiment_id], "attributes.status = 'RUNNING'"):
            last_heartbeat = int(run.data.tags.get(HEARTBEAT_TAG, get_timestamp_ms()))
            if get_timestamp_ms() - last_heartbeat > HEARTBEAT_TIMEOUT_MS:
                self.client.set_terminated(run.info.run_id, "KILLED", last_heartbeat)

    def _find_run(self, key: str, view_type: int = ViewType.ACTIVE_ONLY) -> Run | None:
        query = f"tags.`{RUN_KEY_TAG}` = '{key}'"
        runs = self.client.search_runs([self.experiment_id], query, view_type, max_results=1)
        return runs[0] if runs else None

    def _get_or_create_run(self, key: str) -> Run:
        if key not in self.runs:
            self.runs[key] = self._find_run(key) or self._create_run(key)
        return self.runs[key]

    def _create_run(self, key: str) -> Run:
        metadata = self.outbox.get_run_metadata(key)
        inputs = {name: self._find_run(input_key) for name, input_key in metadata["inputs"].items()}
        input_run_ids = {name: run.info.run_id for name, run in inputs.items() if run}
        tags = metadata["tags"] | {RUN_KEY_TAG: key, HEARTBEAT_TAG: str(get_timestamp_ms())}
        tags |= {f"input.{name}": run for name, run in input_run_ids.items()}
        if input_run_ids:
            tags["mlflow.note.content"] = "Inputs: " + ", ".join(
                f"[{name}](#/experiments/{self.experiment_id}/runs/{run})"
                for name, run in input_run_ids.items()
            )
        return self.client.create_run(
            self.experiment_id, metadata["started"], tags, metadata["title"]
        )

    def write_entries(self, entries: Sequence[OutboxEntry]) -> None:
        """`entries` share a run and a kind. Only metrics and params are batched."""
        first_entry = entries[0]
        if first_entry.kind == "version":
            if (package_directory := self.outbox.directory / first_entry.name).is_dir():
                self.registered_model.register_version(
                    package_directory,
                    first_entry.value,
                    lambda: self._restore_training_run(first_entry),
                )
            return
        run = self._get_or_create_run(first_entry.run_key).info
        if first_entry.kind == "metric":
            # The store drops a point that equals a stored one, timestamp included.
            points = [
                Metric(entry.name, entry.value, entry.timestamp, entry.step) for entry in entries
            ]
            self.client.log_batch(
                run.run_id, points, tags=[RunTag(HEARTBEAT_TAG, str(get_timestamp_ms()))]
            )
        elif first_entry.kind == "param":
            self.client.log_batch(run.run_id, params=[Param(e.name, e.value) for e in entries])
        elif first_entry.kind == "tags":
            self.client.log_batch(
                run.run_id, tags=[RunTag(*tag) for tag in first_entry.value.items()]
            )
        elif first_entry.kind == "files":
            if (directory := self.outbox.directory / first_entry.name).is_dir():
                self.client.log_artifacts(run.run_id, str(directory))
        elif first_entry.kind == "model":
            model = self.registered_model
            version = model.get_or_create_version(
                self._get_or_create_run(first_entry.run_key), "model", first_entry.name
            )
            if first_entry.value:
                model.set_alias(version)
        elif first_entry.value == "RUNNING":
            self.client.set_tag(run.run_id, HEARTBEAT_TAG, str(get_timestamp_ms()))
            self.client.update_run(run.run_id, first_entry.value)
        else:
            self.client.set_terminated(run.run_id, first_entry.value, first_entry.timestamp)

    def _restore_training_run(self, entry: OutboxEntry) -> Run:
        """The run of a "version" entry: found, undeleted, or else recreated with its scores."""
        if run := self._find_run(entry.run_key):
            return run
        if run := self._find_run(entry.run_key, ViewType.DELETED_ONLY):
            self.client.restore_run(run.info.run_id)
            return run
        run = self._create_run(entry.run_key)
        metrics = (entry.value["metrics"] or {}).items()
        points = [Metric(key, value, entry.timestamp, 0) for key, value in metrics]
        note = RunTag("mlflow.note.content", REPLACEMENT_NOTE)
        self.client.log_batch(run.info.run_id, points, tags=[note])
        self.client.set_terminated(run.info.run_id, end_time=run.info.start_time)
        return run
