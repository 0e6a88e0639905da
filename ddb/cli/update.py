"""ddb update"""

from pathlib import Path
from typing import Any

from ddb.config.schema import ProjectConfig, validate_project_config
from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.core.model_names import FINAL
from ddb.core.params_file import read_yaml
from ddb.core.paths import ProjectPaths
from ddb.ingestion.export_record import read_export_record
from ddb.ingestion.layouts.file_discovery import walk_input_images
from ddb.models.initial_model import INITIAL_KEY
from ddb.project.format import validate_project_format
from ddb.project.model_update import select_initial_model
from ddb.project.params_editing import edit_project_params
from ddb.project.root import find_project_root

INHERITED_KEYS = {"scale", "bands", "intensity_window"}


def run_update(
    model: Path | None, sources: list[Path], targets: list[Path], settings: list[str]
) -> None:
    paths = ProjectPaths(root := find_project_root(), root)
    validate_project_format(root)
    config = validate_project_config(read_yaml(paths.params), paths.params)
    if model is None and not (model := paths.outputs / FINAL).is_dir():
        raise UserError(f"{model} is not trained yet; run `dvc repro` first, or give MODEL")
    datasets = {}
    for role, added in (("sources", sources), ("targets", targets)):
        existing = [root / dataset.path for dataset in getattr(config, role).values()]
        datasets[role] = list(dict.fromkeys(path.resolve() for path in existing + added))
    target_keys = _get_target_keys(config)
    defaults = {path.resolve(): target_keys for path in sources if target_keys and _is_export(path)}
    with select_initial_model(root, model) as model_settings:
        edit_project_params(root, datasets, model_settings + settings, "`ddb update`", defaults)
    log_info(
        f"`dvc repro` now starts from {model} and trains for update.length of the steps. For a "
        f"full run, remove {INITIAL_KEY} from {paths.params}."
    )


def _is_export(directory: Path) -> bool:
    images = walk_input_images(directory) if directory.is_dir() else ()
    return any(read_export_record(path) for _, path in images)


def _get_target_keys(config: ProjectConfig) -> dict[str, Any]:
    """The overrides of the section `data` that all targets share. Their exports need them too."""
    first, *others = [
        target.model_dump(mode="json", include=INHERITED_KEYS, exclude_none=True)
        for target in config.targets.values()
    ] or [{}]
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
