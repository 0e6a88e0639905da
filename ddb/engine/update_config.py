"""The `update` config section, which shortens a run that starts from a trained model."""

from pydantic import Field

from ddb.core.base_config import BaseConfig
from ddb.core.model_names import PRETRAINED
from ddb.core.params_file import StageConfig, flatten_dict
from ddb.core.paths import ProjectPaths
from ddb.engine.config import Multiplier, TrainConfig, TrainOverrides

# Below outputs/. Stages depend on this file instead of the section, which only an update uses.
UPDATE_CONFIG_FILE = f"{PRETRAINED}/update.json"


class UpdateConfig(BaseConfig):
    length: float = Field(0.25, gt=0, le=1)  # multiplies train.steps and the encoded crop counts
    lr_scale: Multiplier = 0.5

    def scale_count(self, count: int) -> int:
        return max(1, round(self.length * count))


def read_update_config(config: StageConfig, paths: ProjectPaths) -> UpdateConfig:
    """Both factors are 1 unless `weights.initial` is set."""
    path = paths.outputs / UPDATE_CONFIG_FILE
    if not path.is_file():
        return UpdateConfig(length=1, lr_scale=1)
    update = UpdateConfig.model_validate_json(path.read_bytes())
    config.used_values |= flatten_dict({"update": update.model_dump()})
    return update


def read_train_config(config: StageConfig, paths: ProjectPaths) -> TrainConfig:
    """The section `train`, with the step count and learning rates of an update if this is one."""
    overrides = TrainOverrides(**read_update_config(config, paths).model_dump())
    return overrides.apply_to(config.read("train", TrainConfig))
