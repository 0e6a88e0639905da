"""Register the model in outputs/final, and set the alias to it."""

from ddb.core.console import log_info
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.evaluation.metrics import Scores
from ddb.tracking.model_registration import (
    describe_final_model,
    queue_registration,
    read_recorded_scores,
)
from ddb.tracking.upload_worker import UploadWorker


def register_final_model(config: StageConfig, paths: ProjectPaths) -> None:
    def get_scores(model: str) -> dict[str, Scores]:
        if (recorded := read_recorded_scores(paths, model)) is not None:
            return recorded
        from ddb.engine.config import RuntimeConfig
        from ddb.training.device import select_runtime  # torch takes seconds to import
        from ddb.training.evaluate_model import get_current_scores

        runtime = select_runtime(config.read("runtime", RuntimeConfig))
        return get_current_scores(paths, [model], read_catalog(paths), runtime)

    worker, takes_alias = UploadWorker(paths.root), paths.workspace.resolve() == paths.root
    queue_registration(paths, worker.outbox, describe_final_model(paths, get_scores), takes_alias)
    if not worker.flush() and worker.outbox.get_pending_versions():
        log_info(
            f"MLflow has not registered the final model yet ({worker.last_error}). Until it has, "
            "the alias `final` may be on another model: run `ddb sync`."
        )
