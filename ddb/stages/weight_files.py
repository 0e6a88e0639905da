"""Copy one local file of pretrained weights, or the initial model, into the pipeline."""

import shutil

from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.models.weight_files import INITIAL_DIRECTORY, INITIAL_ROLE, get_weight_copy_path


def copy_weight_file(config: StageConfig, paths: ProjectPaths, key: str) -> None:
    source = config.read(f"weights.{key}", str)
    if key == INITIAL_ROLE:
        from ddb.models.serialization import load_model, save_model  # torch takes seconds

        save_model(load_model(paths.workspace / source), paths.outputs / INITIAL_DIRECTORY)
        return
    destination = get_weight_copy_path(paths, key, source)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)  # it may be a hard link into DVC's cache
    shutil.copyfile(paths.workspace / source, destination)
