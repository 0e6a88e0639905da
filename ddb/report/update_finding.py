"""The report's statement that a run is an update of a trained model."""

from ddb.core.paths import ProjectPaths
from ddb.engine.update_config import UPDATE_CONFIG_FILE


def describe_update(paths: ProjectPaths) -> list[str]:
    if not (paths.outputs / UPDATE_CONFIG_FILE).is_file():
        return []
    return [
        "This run is an update of the model in weights.initial. Source-only also starts from "
        "that model, so it is not an unadapted baseline."
    ]
