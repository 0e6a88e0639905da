"""Make a trained model the starting point of a project's next run."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddb.core.filesystem import compute_sha256, write_atomically
from ddb.models.initial_model import INITIAL_KEY, NETWORK_FIELDS
from ddb.models.serialization import METADATA_NAME, WEIGHTS_NAME, load_model
from ddb.project.params_editing import format_setting

SNAPSHOT_DIRECTORY = "initial_models"
MODEL_FILES = (WEIGHTS_NAME, METADATA_NAME)


@contextmanager
def select_initial_model(root: Path, directory: Path | None) -> Iterator[list[str]]:
    """Yield the settings that start the project `root` from the model in `directory`, if any.

    A model below outputs/ is copied, because DVC deletes an output before it runs its stage, and
    refuses a stage that depends on a later one. A new copy is removed if the block fails.
    """
    if directory is None:
        yield []
        return
    config = load_model(directory).metadata.model  # also verifies the weights
    settings = [format_setting(f"model.{key}", getattr(config, key)) for key in NETWORK_FIELDS]
    if not directory.resolve().is_relative_to((root / "outputs").resolve()):
        yield [*settings, format_setting(INITIAL_KEY, directory)]
        return
    checksums = "".join(compute_sha256(directory / name) for name in MODEL_FILES)
    snapshot = root / SNAPSHOT_DIRECTORY / hashlib.sha256(checksums.encode()).hexdigest()[:12]
    is_new = not snapshot.exists()
    try:
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot / ".gitignore").write_text("*\n")
        for name in MODEL_FILES:
            write_atomically(snapshot / name, (directory / name).read_bytes())
        yield [*settings, format_setting(INITIAL_KEY, snapshot)]
    except Exception:
        if is_new:
            shutil.rmtree(snapshot, ignore_errors=True)
        raise
