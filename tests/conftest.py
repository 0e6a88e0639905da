import gc
import os
import shutil
import sys

import pytest

from ddb.startup import collect_garbage_rarely

os.environ.update(DVC_NO_ANALYTICS="1", MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "DVC_ROOT", "DVC_EXP_NAME"):
    os.environ.pop(name, None)
for role in ("AUTHOR", "COMMITTER"):
    os.environ.update({f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.org"})
# DVC's stages call `python`.
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

collect_garbage_rarely()

PIPELINE_TEST_PACKAGES = ("stages", "api", "project", "studies")


def pytest_collection_modifyitems(items):
    """Schedule the slowest packages first, to balance the load across xdist workers.

    The tests of a file share a worker, and so do all that need the costly fixture `trained`.
    """
    for item in items:
        group = "trained" if "trained" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: item.path.parent.name not in PIPELINE_TEST_PACKAGES)
    gc.freeze()  # Later collections skip the imported modules.


@pytest.fixture
def ddb(monkeypatch, capsys, tmp_path):
    """Run the CLI in process, in `tmp_path`. Returns (succeeded, stdout and stderr)."""
    from ddb.cli import main

    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["ddb", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return not exit_info.value.code, "".join(capsys.readouterr()) + str(
            exit_info.value.code or ""
        )

    return run_cli


@pytest.fixture
def two_threads():
    """With one thread, `map_with_replicas` starts no worker."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def model(tmp_path):
    from tests.support.saved_models import save_random_model

    return save_random_model(tmp_path / "model")


@pytest.fixture
def project(ddb, tmp_path):
    from tests.support.pipeline import PAPER_STUDENT, QUICK_SETTINGS, build_set_arguments

    def create_project(*arguments, name="p"):
        preset = ["--preset", "cpu-paper"] * ("--source" in arguments)
        settings = build_set_arguments(*QUICK_SETTINGS, *PAPER_STUDENT)
        succeeded, output = ddb("init", name, *preset, *settings, *arguments)
        assert succeeded, output
        return tmp_path / name

    return create_project


@pytest.fixture(scope="session")
def street_datasets(tmp_path_factory):
    from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset

    directory = tmp_path_factory.mktemp("streets")
    for seed, style in enumerate(("day", "dusk")):
        write_synthetic_dataset(
            SyntheticConfig(look=style, train=4, val=2, seed=seed), directory / style
        )
    return directory


@pytest.fixture
def streets(street_datasets, tmp_path):
    from tests.support.pipeline import build_set_arguments

    shutil.copytree(street_datasets, tmp_path, dirs_exist_ok=True)
    return ["--source", "day", "--target", "dusk", *build_set_arguments("data.scale.short=48")]
