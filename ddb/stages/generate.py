"""Generate one synthetic dataset."""

from ddb.core.params_file import StageConfig
from ddb.core.paths import ProjectPaths
from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset


def generate_dataset(config: StageConfig, paths: ProjectPaths, name: str) -> None:
    directory = paths.workspace / "data/generated" / name
    write_synthetic_dataset(config.read(f"generate.{name}", SyntheticConfig), directory)
