"""Self-training with class mixing in one stage, as in DAFormer and HRDA."""

from ddb.core.model_names import PRETRAINED, SELF_TRAINED
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.stages.teacher import train_across_bridge


def train_self_training_baseline(config: StageConfig, paths: ProjectPaths) -> None:
    """That method is DDB's class teacher, without a second teacher or a student."""
    train_across_bridge(config, paths, SELF_TRAINED, PRETRAINED, "class")
