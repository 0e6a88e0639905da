"""`ddb.train_model`: create or update a project, and run its pipeline."""

import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

import torch

from ddb.api.dvc_process import run_pipeline
from ddb.core.errors import UserError
from ddb.core.params_file import PARAMS_PATH
from ddb.core.text import read_text
from ddb.inference.predictor import Predictor
from ddb.project.configure import (
    render_params_file,
    select_default_preset,
)
from ddb.project.create import create_project, validate_project_directory
from ddb.project.link import link_package
from ddb.project.model_update import select_initial_model
from ddb.project.params_editing import edit_project_params, format_setting
from ddb.project.template import BASE_PRESET, load_preset

type DatasetPaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

FINAL_MODEL = "outputs/final"
PRESET_COMMENT = "# Created from the preset {}.\n"
# The first line of params.yaml in projects that earlier releases created.
FORMER_DESCRIPTIONS = {
    "cpu": "# Any small dataset, on a laptop.",
    "gpu": "# Any dataset, on one GPU:",
}


def train_model(
    project_directory: str | os.PathLike[str],
    *,
    sources: DatasetPaths | None = None,
    targets: DatasetPaths | None = None,
    preset: str | None = None,
    initial_model: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Predictor:
    """Run `dvc repro` in `project_directory`, and return its final model as `ddb.load` does.

    A new project is created as by `ddb init`. In an existing one, the arguments are written to
    params.yaml, an omitted argument changes nothing, and `preset` must be the original one.
    `overrides` maps dotted keys of params.yaml to values; `{"~KEY": None}` removes a key.
    With the model directory `initial_model`, the run is a short update, as after `ddb update`.

    Raises UserError for an invalid argument, before any file changes, and for a failed stage.
    KeyboardInterrupt propagates once the stage has saved a checkpoint; the next call resumes.
    """
    root = Path(project_directory).expanduser().resolve()
    datasets = {"sources": _list_paths(sources), "targets": _list_paths(targets)}
    if not isinstance(overrides, Mapping | None):
        raise UserError(f"overrides = {overrides!r}: expected a dict like {{'train.steps': 100}}")
    settings = [format_setting(key, value) for key, value in (overrides or {}).items()]
    model_directory = None if initial_model is None else Path(initial_model).expanduser()
    with (
        torch.random.fork_rng(devices=[]),  # validation initializes a network
        select_initial_model(root, model_directory) as model_settings,
    ):
        settings = model_settings + settings
        if (root / PARAMS_PATH).is_file() and (root / ".dvc").is_dir():
            if preset is not None:
                _validate_preset(preset, read_text(root / PARAMS_PATH), root)
            edit_project_params(root, datasets, settings, "train_model")
        else:
            source_paths, target_paths = datasets["sources"] or [], datasets["targets"] or []
            validate_project_directory(root, source_paths + target_paths)
            preset = preset or select_default_preset(bool(source_paths or target_paths), settings)
            text = render_params_file(root, preset, source_paths, target_paths, settings)
            create_project(root, text + PRESET_COMMENT.format(preset))
    link_package(root)
    run_pipeline(root)
    return Predictor(root / FINAL_MODEL)


def _list_paths(paths: DatasetPaths | None) -> list[Path] | None:
    if paths is None:
        return None
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    if isinstance(paths, Mapping) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise UserError(f"sources and targets must be lists of paths; got {paths!r}")
    return list(dict.fromkeys(Path(path).expanduser().resolve() for path in paths))


def _validate_preset(preset: str, params_text: str, root: Path) -> None:
    """Applying another preset would discard every edit of params.yaml."""
    load_preset(preset)  # raises for an unknown name
    lines = BASE_PRESET.with_stem(preset).read_text("utf-8").splitlines(keepends=True)
    description = "".join(takewhile(lambda line: line.startswith("#"), lines))
    headings = (description, FORMER_DESCRIPTIONS.get(preset, description))
    if PRESET_COMMENT.format(preset) not in params_text and not params_text.startswith(headings):
        raise UserError(
            f"preset = {preset!r}: the comments in {root / PARAMS_PATH} do not name this preset, "
            f"and a "
            "preset only applies to a new project; omit preset, or use a new project_directory"
        )
