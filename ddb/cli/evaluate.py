"""ddb evaluate"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddb.api.evaluation import evaluate_model
from ddb.core.console import format_cell, log_info, print_notes, print_table
from ddb.core.errors import UserError
from ddb.engine.runtime import disable_malloc_trim


def run_evaluate(
    model_directory: Path,
    values: Mapping[str, Any],
    excluded_classes: list[str],
    renames: list[str],
    json_path: Path | None,
    options: Mapping[str, Any],
) -> None:
    disable_malloc_trim()
    if json_path and (
        json_path.is_dir() or (json_path.is_file() and not _is_replaceable(json_path))
    ):
        raise UserError(f"{json_path} exists and is not an earlier result; choose another --json")
    scores = evaluate_model(
        model_directory,
        values["path"],
        without=excluded_classes,
        rename={old: new for old, _, new in (rename.partition("=") for rename in renames)},
        short=(values["val_scale"] or {}).get("short"),
        mask_scale=values["val_mask_scale"],
        **{key: values[key] for key in ("layout", "subset", "mask_suffix")},
        **options,
    )
    dice = scores.dice
    rows = [
        [name, iou, dice[name], scores.not_scored.get(name, "")] for name, iou in scores.iou.items()
    ]
    subject = "val images" if scores.split == "val" else "images; there is no val split"
    print_table(f"{scores.images} {subject}", ["class", "IoU", "Dice", "not scored"], rows)
    print_notes(scores.notes)
    suffix = f", without {', '.join(excluded_classes)}" if excluded_classes else ""
    log_info(f"mean Dice {format_cell(scores.mean_dice)}{suffix}")
    log_info(f"mIoU {format_cell(scores.miou)}{suffix}")
    if json_path:
        json_path.parent.mkdir(parents=True, exist_ok=True)
        content = scores.model_dump(exclude={"notes"}) | {
            "mean_dice": scores.mean_dice,
            "dice": dice,
        }
        json_path.write_text(json.dumps(content, indent=1) + "\n")


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(64)
    return not header or b'"miou"' in header
