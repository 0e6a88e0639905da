"""ddb init"""

import shlex
from pathlib import Path

from ddb.core.console import log_info
from ddb.project.configure import render_params_file, select_default_preset
from ddb.project.create import create_project, validate_project_directory


def run_init(
    root: Path,
    sources: list[Path],
    targets: list[Path],
    preset: str | None,
    overrides: list[str],
) -> None:
    validate_project_directory(root, sources + targets)
    preset = preset or select_default_preset(bool(sources or targets), overrides)
    create_project(root, render_params_file(root, preset, sources, targets, overrides))
    log_info(f"Wrote {root / 'params.yaml'} from the preset {preset}; correct it if need be. Next:")
    log_info(f"  cd {shlex.quote(str(root))} && dvc repro")
