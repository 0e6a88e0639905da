import pytest

from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset
from tests.support.saved_models import save_random_model


@pytest.fixture(scope="package")
def model_directory(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("api") / "model")


@pytest.fixture(scope="package")
def datasets(tmp_path_factory):
    """A directory with the datasets `day` and `dusk`."""
    directory = tmp_path_factory.mktemp("datasets")
    for seed, name in enumerate(("day", "dusk")):
        write_synthetic_dataset(
            SyntheticConfig(look=name, train=4, val=2, seed=seed), directory / name
        )
    return directory
