"""Log a training stage's metrics, image previews and scores to MLflow."""

import math
from collections.abc import Mapping
from typing import Any

from ddb.core.classes import Classes
from ddb.core.visualization import encode_data_uri
from ddb.data.prepared_dataset import PreparedDataset
from ddb.engine.trainer import MetricSnapshot
from ddb.evaluation.metrics import Scores
from ddb.evaluation.records import StageRecord
from ddb.models.segmenter import Segmenter
from ddb.report.charts import plot_confusion_matrix
from ddb.report.previews import render_batch_preview, render_prediction_preview
from ddb.tracking.run import RunLogger, build_class_metrics, build_score_metrics

PREVIEWS_PER_RUN = 4


class TrainingLogger:
    def __init__(self, run: RunLogger, classes: Classes, total_steps: int) -> None:
        self.run, self.classes, self.total_steps = run, classes, total_steps
        self.preview_count = 0
        self.previews: dict[str, str] = {}
        self.class_metrics: dict[str, dict[int, list[float | None]]] = {}

    def log_snapshot(self, snapshot: MetricSnapshot) -> None:
        metrics: dict[str, float | None] = {}  # logged in one outbox transaction
        for name, value in snapshot.metrics.items():
            if isinstance(value, list):
                class_values = [None if math.isnan(item) else item for item in value]
                metrics |= build_class_metrics(name, self.classes.names, class_values)
                self.class_metrics.setdefault(name, {})[snapshot.step] = class_values
            else:
                metrics[name] = value
        self.run.log_metrics(metrics, snapshot.step)
        if snapshot.step * (PREVIEWS_PER_RUN - 1) >= self.preview_count * self.total_steps:
            self.preview_count += 1
            for name, preview in snapshot.previews.items():
                image = render_batch_preview(preview, self.classes)
                self.run.log_image(f"{name}/step_{snapshot.step:06}", image)
                self.previews[name] = encode_data_uri(image)
        self.run.upload_worker.start_upload()

    def state_dict(self) -> dict[str, Any]:
        """The logger's state, as JSON-serializable checkpoint metadata."""
        return {
            "pictures": self.preview_count,
            "record": self.build_record().model_dump(mode="json"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        record = StageRecord.model_validate(state["record"])
        self.preview_count = state["pictures"]
        self.previews, self.class_metrics = record.samples, record.by_class

    def build_record(self, **fields: Any) -> StageRecord:
        return StageRecord(
            run=self.run.key, samples=self.previews, by_class=self.class_metrics, **fields
        )

    def log_predictions(self, network: Segmenter, target: PreparedDataset) -> None:
        image = render_prediction_preview({"prediction": network}, self.classes, target)
        self.run.log_image(f"{target.name}/predictions", image)

    def log_evaluation(self, by_target: Mapping[str, Scores]) -> None:
        log_scores(self.run, by_target, self.total_steps)
        for target, scores in by_target.items():
            self.run.log_image(f"{target}/confusion", plot_confusion_matrix(scores))
            self.run.log_json(f"{target}/scores.json", scores.model_dump())


def log_scores(run: RunLogger, by_target: Mapping[str, Scores], step: int) -> None:
    run.log_metrics(build_score_metrics(by_target), step)
