"""The project's model in MLflow's registry. Every call is idempotent."""

import filecmp
import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from ddb.tracking.database import is_loadable_in_place
from ddb.tracking.model_packaging import PACKAGED_WEIGHTS, link_or_copy

WEIGHTS_TAG, EXPERIMENT_TAG, FINAL_ALIAS = "ddb.weights", "ddb.experiment", "final"
SCORE_KEYS = ("miou", "target_miou/")
MAX_TEXT_LENGTH = 5000  # of a tag's value and of a description, in MLflow's schema


def _get_if_exists[T](get: Callable[[str], T], name: str) -> T | None:
    try:
        return get(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def _format_description(tags: dict[str, str], class_names: list[str]) -> str:
    """As plain text in a Markdown code block, since class names are the user's."""
    lines = [f"{key}: {value}" for key, value in tags.items() if key != "classes"]
    lines += ["classes:", *(f"  {index} {name}" for index, name in enumerate(class_names))]
    return "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())[:MAX_TEXT_LENGTH]


class RegisteredModel:
    def __init__(self, client: MlflowClient, experiment_name: str) -> None:
        self.client, self.experiment_name = client, experiment_name
        # MLflow rejects these in a name, or cannot parse them in a models:/ URI.
        self.name = re.sub(r"[/:?#]|^\.(?=\.|$)", "-", experiment_name)
        existing = _get_if_exists(client.get_registered_model, self.name)
        # Two experiments, such as a/b and a-b, must not share an alias.
        if existing and existing.tags.get(EXPERIMENT_TAG, self.name) != experiment_name:
            self.name += f"-{hashlib.sha256(experiment_name.encode()).hexdigest()[:8]}"

    def find_versions(self, digest: str) -> list[ModelVersion]:
        versions = self.client.search_model_versions(f"tags.`{WEIGHTS_TAG}` = '{digest}'")
        return [version for version in versions if version.name == self.name]

    def get_or_create_version(self, run: Run, artifact_path: str, digest: str) -> ModelVersion:
        for version in self.find_versions(digest):
            if version.run_id == run.info.run_id:
                return version
        with suppress(MlflowException):  # it exists, or the next call fails too
            self.client.create_registered_model(self.name, {EXPERIMENT_TAG: self.experiment_name})
        run_id, artifact_uri = run.info.run_id, run.info.artifact_uri
        root_uri = artifact_uri if is_loadable_in_place(artifact_uri) else f"runs:/{run_id}"
        source = f"{root_uri}/{artifact_path}"
        return self.client.create_model_version(self.name, source, run_id, {WEIGHTS_TAG: digest})

    def set_alias(self, version: ModelVersion) -> None:
        self.client.set_registered_model_alias(self.name, FINAL_ALIAS, version.version)

    def get_aliased_version(self) -> ModelVersion | None:
        model = _get_if_exists(self.client.get_registered_model, self.name)
        version_number = model.aliases.get(FINAL_ALIAS) if model else None
        return self.client.get_model_version(self.name, version_number) if version_number else None

    def register_version(
        self, package_directory: Path, request: dict[str, Any], get_training_run: Callable[[], Run]
    ) -> None:
        """`request` is from `queue_registration`."""
        digest = request["digest"]
        artifact_path = f"model-{digest[:8]}"
        # A server accepts a version's files only among the artifacts of its source run.
        run = self._find_source_run(digest) or get_training_run()
        if run.info.artifact_uri.startswith("file:"):
            _link_files(
                package_directory,
                Path(local_file_uri_to_path(run.info.artifact_uri), artifact_path),
            )
        elif not self._has_files(run, package_directory, artifact_path):
            self.client.log_artifacts(run.info.run_id, str(package_directory), artifact_path)
        version = self.get_or_create_version(run, artifact_path, digest)
        self._update_metadata(version, run, request)
        if request["takes_alias"]:
            self.set_alias(version)

    def _find_source_run(self, digest: str) -> Run | None:
        """The active source run of an existing version. `mlflow gc` removes deleted runs' files."""
        for version in self.find_versions(digest):
            run = _get_if_exists(self.client.get_run, version.run_id)
            if run and run.info.lifecycle_stage == "active":
                return run
        return None

    def _has_files(self, run: Run, directory: Path, artifact_path: str) -> bool:
        stored = self.client.list_artifacts(run.info.run_id, artifact_path)
        sizes = {Path(file.path).name: file.file_size for file in stored}
        return all(
            self._has_files(run, path, f"{artifact_path}/{path.name}")
            if path.is_dir()
            else path.name in sizes
            and (path.name != PACKAGED_WEIGHTS.name or sizes[path.name] == path.stat().st_size)
            for path in directory.iterdir()
        )

    def _update_metadata(self, version: ModelVersion, run: Run, request: dict[str, Any]) -> None:
        """Scores change with the targets' labels. Unknown scores leave the stored ones."""
        stored_scores = {k: v for k, v in version.tags.items() if k.startswith(SCORE_KEYS)}
        scores = stored_scores
        if (metrics := request["metrics"]) is not None:
            scores = {k: f"{v:.2f}" for k, v in metrics.items() if k.startswith(SCORE_KEYS)}
        tags = {"model": version.tags.get("model", request["model"]), **scores}
        tags |= {key: run.data.tags[key] for key in ("variant", "changes") if key in run.data.tags}
        tags["classes"] = json.dumps(request["classes"], ensure_ascii=False)[:MAX_TEXT_LENGTH]
        if tags.items() <= version.tags.items() and scores == stored_scores:
            return  # and keep a description that the user has edited
        description = _format_description(tags, request["classes"])
        self.client.update_model_version(self.name, version.version, description)
        for key in stored_scores.keys() - scores.keys():
            self.client.delete_model_version_tag(self.name, version.version, key)
        for key, value in tags.items():
            self.client.set_model_version_tag(self.name, version.version, key, value)


def _is_current(source: Path, target: Path) -> bool:
    return source.samefile(target) or (source.stat().st_nlink == 1 and filecmp.cmp(source, target))


def _link_files(package_directory: Path, output_directory: Path) -> None:
    """Add missing files. Replace weights that are damaged, or a copy of a file that is linked."""
    for source in filter(Path.is_file, package_directory.rglob("*")):
        target = output_directory / source.relative_to(package_directory)
        if target.is_file() and (
            source != package_directory / PACKAGED_WEIGHTS or _is_current(source, target)
        ):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        (temporary_path := target.with_name(f".{target.name}.tmp")).unlink(missing_ok=True)
        link_or_copy(source, temporary_path)
        temporary_path.replace(target)
