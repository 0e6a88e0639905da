"""The run list that `ddb ui` links to."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlflow import MlflowClient

VIEW_KEY = "ddb"
COLUMNS = ("metrics.`miou`", "metrics.`gain`", "tags.`final_model`")


def save_run_view(client: "MlflowClient", experiment_id: str) -> str:
    """Returns the page's URL fragment. MLflow's UI takes columns from a saved view only."""
    state = json.dumps({"selectedColumns": COLUMNS})
    client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{VIEW_KEY}", state)
    query = f"workflowType=machine_learning&viewStateShareKey={VIEW_KEY}"
    return f"#/experiments/{experiment_id}/runs?{query}"
