"""The results of the accuracy benchmark, and their Markdown table."""

import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from ddb.config.registry import get_model_title
from ddb.core.base_config import BaseConfig
from ddb.core.filesystem import write_atomically
from ddb.core.text import read_text
from ddb.studies.results import KeyedResult, format_mean_and_std

Cells = dict[str, float]  # by column title
END_MARKER = "<!-- /accuracy -->"
USAGE_COLUMNS = {"wall_minutes": "Minutes", "cpu_minutes": "CPU-minutes", "peak_gb": "Peak GB"}
GAIN_COLUMNS = ["Final", "Gain", "Estimate", "Its error"]


class Shift(BaseConfig):
    title: str = Field(pattern=r"^[^\n]+$")
    source: Path
    target: Path
    held_out: bool = False


class AccuracyResult(KeyedResult):
    project: str  # its directory's name, which identifies the shift, preset and overrides
    seed: int
    commit: str  # of ddb
    summary: dict[str, float]  # reports/summary.json
    usage: dict[str, float]  # of `dvc repro`; empty unless it ran every stage


def compute_cells(summary: Mapping[str, float]) -> Cells:
    cells = {}
    for name, miou in summary.items():
        with suppress(KeyError):  # not a model
            cells[get_model_title(name)] = miou
    cells |= {"Final": summary["final"], "Gain": summary["final"] - summary["source_only"]}
    if (estimate := summary.get("estimated_final")) is not None:
        cells |= {"Estimate": estimate, "Its error": abs(estimate - summary["final"])}
    return cells


def _average_cells(rows: Sequence[Cells]) -> Cells:
    """The mean of each column that all `rows` have."""
    columns = [column for column in rows[0] if all(column in row for row in rows)]
    return {column: statistics.mean(row[column] for row in rows) for column in columns}


def _collect_usage(results: Sequence[AccuracyResult]) -> Cells:
    return {USAGE_COLUMNS[key]: value for run in results for key, value in run.usage.items()}


def format_table(results: Sequence[tuple[Shift, Sequence[AccuracyResult]]]) -> str:
    """A row per shift. The mean's deviation is over the seeds that all of its shifts have."""
    rows: list[tuple[str, dict[int, Cells], Cells]] = []  # title, cells by seed, resource usage
    held_out_rows: list[tuple[str, dict[int, Cells], Cells]] = []
    for shift, runs in results:
        title = "Held out: " * shift.held_out + re.sub(r"([\\|<*`\[])", r"\\\1", shift.title)
        by_seed = {run.seed: compute_cells(run.summary) for run in runs}
        (held_out_rows if shift.held_out else rows).append((title, by_seed, _collect_usage(runs)))
    if len(rows) > 1 and (seeds := set.intersection(*(set(row[1]) for row in rows))):
        means = {seed: _average_cells([row[1][seed] for row in rows]) for seed in seeds}
        rows.append(
            (f"**Mean of {len(rows)} shifts**", means, _average_cells([row[2] for row in rows]))
        )
    rows += held_out_rows
    titles = {title: None for row in rows for cells in row[1].values() for title in cells}
    columns = [title for title in titles if title not in GAIN_COLUMNS]
    columns += [title for title in GAIN_COLUMNS if title in titles]
    lines = [["Shift", "Seeds", *columns, *USAGE_COLUMNS.values()]]
    lines.append(["---"] * len(lines[0]))
    for title, by_seed, usage in rows:
        values: list[list[float | None]] = [
            [cells.get(column) for cells in by_seed.values()] for column in columns
        ]
        values += [[usage.get(column)] for column in USAGE_COLUMNS.values()]
        count = "one run" if len(by_seed) == 1 else str(len(by_seed))
        lines.append([title, count, *(format_mean_and_std(items) or "" for items in values)])
    commits = dict.fromkeys(run.commit for _, runs in results for run in runs)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + (
        "\nTarget mIoU, as mean ± standard deviation over seeds. Time and memory are those of one "
        f"whole `dvc repro`. Measured at {', '.join(commits)}.\n"
    )


def format_start_marker(label: str) -> str:
    return f"<!-- accuracy: {label} -->"


def replace_table(page: Path, label: str, table: str) -> bool:
    """Replace the text between the markers of `label`. Return whether `page` has them."""
    text = read_text(page) if page.is_file() else ""
    before, start_marker, rest = text.partition(format_start_marker(label))
    old_table, end_marker, after = rest.partition(END_MARKER)
    if not end_marker or "<!-- accuracy:" in old_table:
        return False
    write_atomically(page, f"{before}{start_marker}\n\n{table}\n{end_marker}{after}".encode())
    return True
