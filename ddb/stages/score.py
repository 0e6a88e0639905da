"""Score one model, or two as an ensemble. `ddb study` reads its figures from this stage."""

import json

from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.engine.config import RuntimeConfig
from ddb.evaluation.metrics import compute_mean_miou
from ddb.evaluation.records import StageRecord, get_score_path
from ddb.tracking.run import start_run
from ddb.tracking.training_logging import log_scores
from ddb.training.device import select_runtime
from ddb.training.evaluate_model import get_current_scores


def score_models(config: StageConfig, paths: ProjectPaths, name: str) -> None:
    models = config.read(f"scores.{name}", list[str])
    runtime = select_runtime(config.read("runtime", RuntimeConfig))
    scores = get_current_scores(paths, models, read_catalog(paths), runtime)
    with start_run(paths, f"score_{name}", "score", config.used_values, models) as run:
        log_scores(run, scores, step=0)

    miou = compute_mean_miou(scores)
    metrics = {} if miou is None else {name: round(miou, 2)}
    contents = {
        get_score_path(paths, name): StageRecord(run=run.key, scores=scores).model_dump_json(),
        paths.reports / f"scores/{name}.json": json.dumps(metrics),
    }
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", "utf-8")
