"""Fetch an encoder's weights once, for every stage that starts from them.

With `weights.initial`, outputs/pretrained holds that trained model instead of an encoder.
"""

import shutil

from ddb.core.model_names import LARGE, PRETRAINED
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.engine.update_config import UPDATE_CONFIG_FILE, UpdateConfig
from ddb.evaluation.records import StageRecord
from ddb.models.config import LargeModelConfig, ModelConfig
from ddb.models.pretrained import NORMALIZATION_NAME, fetch_encoder
from ddb.models.serialization import METADATA_NAME, read_model_metadata
from ddb.models.weight_files import INITIAL_DIRECTORY, INITIAL_ROLE, WeightFiles, WeightRole
from ddb.tracking.run import start_run

LARGE_CONFIG_FILE = f"{LARGE}/settings.json"  # below outputs/


def fetch_pretrained_encoder(config: StageConfig, paths: ProjectPaths) -> None:
    model_config, update = config.read("model", ModelConfig), config.read("update", UpdateConfig)
    if INITIAL_ROLE in config.read("weights", WeightFiles):
        _copy_initial_model(config, paths, update)
    else:
        _fetch_and_log(config, paths, model_config, "model", PRETRAINED)


def _copy_initial_model(config: StageConfig, paths: ProjectPaths, update: UpdateConfig) -> None:
    directory = paths.outputs / PRETRAINED
    with start_run(paths, PRETRAINED, PRETRAINED, config.used_values) as run:
        # Files of an earlier run may be hard links into DVC's cache, so none is overwritten.
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(paths.outputs / INITIAL_DIRECTORY, directory, copy_function=shutil.copyfile)
        normalization = read_model_metadata(directory).normalisation
        (directory / NORMALIZATION_NAME).write_text(normalization.model_dump_json(), "utf-8")
        (paths.outputs / UPDATE_CONFIG_FILE).write_text(update.model_dump_json(), "utf-8")
        run.log_file(directory / METADATA_NAME)
    StageRecord(run=run.key).save(paths, PRETRAINED)


def fetch_large_encoder(config: StageConfig, paths: ProjectPaths) -> None:
    """Its config is stored beside it, so that only the teachers that start from it depend on it."""
    large = config.read(LARGE, LargeModelConfig)
    _fetch_and_log(config, paths, large.model, "large", LARGE)
    (paths.outputs / LARGE_CONFIG_FILE).write_text(large.model_dump_json(), "utf-8")


def _fetch_and_log(
    config: StageConfig, paths: ProjectPaths, model_config: ModelConfig, key: WeightRole, name: str
) -> None:
    weight_files = config.read("weights", WeightFiles)
    with start_run(paths, name, name, config.used_values) as run:
        fetch_encoder(paths, model_config, weight_files, key, paths.outputs / name)
        run.log_file(paths.outputs / name / NORMALIZATION_NAME)
    StageRecord(run=run.key).save(paths, name)
