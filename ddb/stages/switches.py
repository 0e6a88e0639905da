"""Optional stages. DVC has no conditional stages, so a disabled one writes only an off.txt.

`check` writes a switch file for each. A stage depends on that file, and not on the many
parameters that decide it.
"""

from collections.abc import Mapping
from pathlib import Path

from ddb.config.registry import StageSpec
from ddb.core.errors import UserError
from ddb.core.filesystem import write_atomically
from ddb.core.model_names import flatten_model_name
from ddb.core.paths import ProjectPaths


def _get_switch_path(paths: ProjectPaths, output: str) -> Path:
    return paths.outputs / "switches" / f"{flatten_model_name(output)}.txt"


def write_switches(paths: ProjectPaths, is_enabled: Mapping[str, bool]) -> None:
    for output, value in is_enabled.items():
        (path := _get_switch_path(paths, output)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("on" if value else "off")


def read_switch(paths: ProjectPaths, spec: StageSpec) -> bool:
    path = _get_switch_path(paths, spec.outputs[0])
    if not path.is_file():
        raise UserError(f"{path} is missing; run `dvc repro check` first")
    return path.read_text() == "on"


def write_disabled_outputs(paths: ProjectPaths, spec: StageSpec, reason: str) -> None:
    for directory in (paths.outputs / output for output in spec.outputs):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "off.txt").write_text(f"{reason}\n")
    if spec.has_record:
        (record_path := paths.get_record_path(spec.outputs[0])).parent.mkdir(exist_ok=True)
        write_atomically(record_path, b"{}")  # an empty StageRecord, without importing NumPy
    if spec.metrics_file:
        paths.reports.mkdir(exist_ok=True)
        (paths.reports / spec.metrics_file).write_text("{}\n")
