"""Encode one domain's training crops with the frozen encoder, for all stages that train on them."""

from ddb.core.console import log_info
from ddb.core.model_names import PRETRAINED, SOURCE_FEATURES, TARGET_FEATURES
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.data.feature_store import EncodingConfig
from ddb.data.prepared_dataset import LabeledSplit, UnlabeledSplit
from ddb.data.samplers import LabeledCropSampler, SamplingConfig, UnlabeledCropSampler
from ddb.engine.config import RuntimeConfig
from ddb.engine.runtime import disable_malloc_trim
from ddb.engine.update_config import read_update_config
from ddb.evaluation.records import StageRecord
from ddb.models.config import ModelConfig
from ddb.tracking.run import start_run
from ddb.training.crop_encoding import encode_crops
from ddb.training.device import select_runtime


def encode_source(config: StageConfig, paths: ProjectPaths) -> None:
    catalog = read_catalog(paths)
    split = LabeledSplit(catalog.open_datasets(paths, "sources"), catalog.classes)
    sampler = LabeledCropSampler(split, config.read("sampling", SamplingConfig))
    _encode_and_log(config, paths, sampler, SOURCE_FEATURES, catalog.list_record_names("sources"))


def encode_target(config: StageConfig, paths: ProjectPaths) -> None:
    catalog = read_catalog(paths)
    split = UnlabeledSplit(catalog.open_datasets(paths, "targets"))
    sampler = UnlabeledCropSampler(split, config.read("sampling", SamplingConfig))
    _encode_and_log(config, paths, sampler, TARGET_FEATURES, catalog.list_record_names("targets"))


def _encode_and_log(
    config: StageConfig,
    paths: ProjectPaths,
    sampler: LabeledCropSampler | UnlabeledCropSampler,
    name: str,
    datasets: list[str],
) -> None:
    disable_malloc_trim()
    encoding = config.read(name.replace("/", "."), EncodingConfig)
    crop_count = read_update_config(config, paths).scale_count(encoding.crops)
    encoding = encoding.model_copy(update={"crops": crop_count})
    model = config.read("model", ModelConfig)
    runtime = select_runtime(config.read("runtime", RuntimeConfig))
    with start_run(paths, name, "encode", config.used_values, [PRETRAINED, *datasets]) as run:
        byte_count = encode_crops(paths, model, runtime, sampler, encoding, paths.outputs / name)
        log_info(f"{name}: {encoding.crops} crops take {byte_count / 1e6:,.0f} MB.")
        run.log_metrics({"megabytes": byte_count / 1e6}, 0)
    StageRecord(run=run.key).save(paths, name)
