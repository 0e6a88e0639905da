from ddb.core.image_scale import Scale
from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.prepare import DatasetWriter
from ddb.project.template import load_preset
from ddb.stages.catalog import write_catalog

REPORT_PARAMS = load_preset("cpu")["report"]


def run_catalog_stage(sources, targets, rename=None, oracle=False, holdout_share=0):
    """Prepare the datasets, whose paths default to their names, in the working directory."""
    params = {"classes": {"rename": rename or {}}, "oracle": {"enabled": oracle}}
    params["final"] = {"holdout_share": holdout_share}
    params["dpdb"] = {"feature_classes": [], "feature_distance": 0}
    roles = (("sources", sources, DatasetConfig), ("targets", targets, TargetConfig))
    for role, entries, config_class in roles:
        params[role] = {name: {"path": name, **entry} for name, entry in entries.items()}
        for name, entry in params[role].items():
            writer = DatasetWriter(config_class(**entry), DataConfig(scale=Scale(short=16)))
            writer.write(ProjectPaths.from_environment().prepared / role / name)
    write_catalog(StageConfig({**params, "report": REPORT_PARAMS}), ProjectPaths.from_environment())
    return read_catalog(ProjectPaths.from_environment()).classes
