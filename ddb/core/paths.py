"""The locations of a project's files."""

import os
from dataclasses import dataclass
from pathlib import Path

from ddb.core.model_names import flatten_model_name

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]  # the directory of the installed package


@dataclass(frozen=True)
class ProjectPaths:
    workspace: Path  # contains params.yaml; a temporary copy under `dvc exp run --temp`
    root: Path  # the project itself, absolute; contains MLflow's store and the checkpoints

    @classmethod
    def from_environment(cls) -> "ProjectPaths":
        """The working directory, which DVC sets to the workspace, and DVC's root."""
        return cls(Path(), Path(os.environ.get("DVC_ROOT", ".")).resolve())

    @property
    def params(self) -> Path:
        return self.workspace / "params.yaml"

    @property
    def lock(self) -> Path:
        return self.workspace / "dvc.lock"

    @property
    def outputs(self) -> Path:
        return self.workspace / "outputs"

    @property
    def reports(self) -> Path:
        return self.workspace / "reports"

    @property
    def prepared(self) -> Path:
        return self.workspace / "data/prepared"

    @property
    def catalog(self) -> Path:
        return self.workspace / "data/catalog.json"

    @property
    def source_catalog(self) -> Path:
        """The part of the catalog that does not change with the targets' images."""
        return self.workspace / "data/source_catalog.json"

    @property
    def target_labels(self) -> Path:
        """A digest that changes with the targets' labels and val images."""
        return self.workspace / "data/target_labels.txt"

    @property
    def fingerprints(self) -> Path:
        return self.outputs / "code"

    @property
    def selection(self) -> Path:
        return self.outputs / "choice.json"

    def get_record_path(self, name: str) -> Path:
        return self.outputs / "records" / f"{flatten_model_name(name)}.json"
