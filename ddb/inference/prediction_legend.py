"""The CSV file that names the class indices in the output directory of `ddb predict`."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from ddb.core.errors import UserError
from ddb.core.text import escape_spreadsheet_formula
from ddb.ingestion.generated_files import LEGEND_NAME
from ddb.ingestion.layouts.file_discovery import walk_files

LEGEND_HEADER = ("predicted value", "name")


def encode_legend(class_names: Sequence[str]) -> bytes:
    rows = [LEGEND_HEADER, *enumerate(map(escape_spreadsheet_formula, class_names))]
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def has_legend_header(path: Path) -> bool:
    return path.read_bytes().startswith(",".join(LEGEND_HEADER).encode())


def validate_legend(output_directory: Path, legend: bytes) -> None:
    """Existing masks must keep their meaning: classes may be appended, and nothing else."""
    mask_directory = output_directory / "masks"
    legend_path = output_directory / LEGEND_NAME
    if not mask_directory.is_dir() or not any(walk_files(mask_directory)):
        return
    remedy = f"choose another --out, or move {mask_directory} away"
    if not legend_path.exists():
        raise UserError(f"{mask_directory} has masks but no {legend_path}; {remedy}")
    rows = legend_path.read_bytes().splitlines()
    if rows != legend.splitlines()[: len(rows)]:
        raise UserError(
            f"{mask_directory} has masks whose classes, in {legend_path}, differ from this "
            f"model's; {remedy}"
        )
