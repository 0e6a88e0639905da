"""ddb import-checkpoint"""

from pathlib import Path

from ddb.core.console import log_info
from ddb.core.errors import UserError
from ddb.ingestion.class_tables.benchmark_tables import TRAIN_IDS
from ddb.models.checkpoint_import import import_checkpoint
from ddb.models.serialization import METADATA_NAME, WEIGHTS_NAME, save_model


def run_import_checkpoint(checkpoint_path: Path, output_directory: Path) -> None:
    if any((output_directory / name).exists() for name in (WEIGHTS_NAME, METADATA_NAME)):
        raise UserError(f"{output_directory} already holds a model; choose another --out")
    save_model(import_checkpoint(checkpoint_path, TRAIN_IDS.classes), output_directory)
    log_info(f"Wrote {output_directory}: the paper's network, with Cityscapes' 19 classes.")
