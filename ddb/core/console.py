"""Progress bars and tables. Users' names are printed as they are, never read as markup."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from ddb.core.errors import format_truncated_list
from ddb.core.text import make_printable

LOG_INTERVAL_SECONDS, ESTIMATE_DELAY_SECONDS = 30, 10
# From a progress bar's title to the work that follows it, in that bar's items.
LaterItemCounter = Callable[[str], float | None]
_later_item_counter: ContextVar[LaterItemCounter | None] = ContextVar("counter", default=None)

console = Console(markup=False, highlight=False, emoji=False)


def log_info(text: str) -> None:
    console.print(make_printable(text), soft_wrap=True)


@contextmanager
def show_pipeline_estimate(count_later_items: LaterItemCounter) -> Iterator[None]:
    """Make progress bars also show the time left for the whole pipeline."""
    token = _later_item_counter.set(count_later_items)
    try:
        yield
    finally:
        _later_item_counter.reset(token)


def _describe_pipeline(title: str, remaining_count: int, item_seconds: float) -> str:
    count_later_items = _later_item_counter.get()
    if not count_later_items or (later_count := count_later_items(title)) is None:
        return ""
    minutes = math.ceil((remaining_count + later_count) * item_seconds / 60)
    duration = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"
    return f"pipeline: about {duration} left"


@contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a callback to call after each item. Without a terminal, print periodic log lines."""
    columns = (*Progress.get_default_columns()[1:], MofNCompleteColumn())
    with Progress(
        TextColumn("{task.description}", markup=False),
        *columns,
        TextColumn("{task.fields[pipeline]}"),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(title, total=total, pipeline="")
        first_item_time = last_log_time = time.monotonic()
        completed = 0

        def advance() -> None:
            nonlocal completed, first_item_time, last_log_time
            bar.advance(task)
            completed, now = completed + 1, time.monotonic()
            if completed == 1:  # The first item includes any compilation.
                first_item_time = now
                return
            item_seconds = (now - first_item_time) / (completed - 1)
            if not bar.disable and now - first_item_time > ESTIMATE_DELAY_SECONDS:
                pipeline = _describe_pipeline(title, total - completed, item_seconds)
                bar.update(task, pipeline=pipeline)
            elif bar.disable and now - last_log_time > LOG_INTERVAL_SECONDS:
                remaining = timedelta(seconds=round((total - completed) * item_seconds))
                pipeline = _describe_pipeline(title, total - completed, item_seconds)
                line = f"{title}: {completed}/{total}, {remaining} left"
                log_info(f"{line}; {pipeline}" if pipeline else line)
                last_log_time = now

        yield advance


def track_progress[T](items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with show_progress(title, total) as advance:
        for item in items:
            yield item
            advance()


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(make_printable(title)), title_justify="left", min_width=len(title))
    for index, name in enumerate(header):
        table.add_column(_escape_cell(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_escape_cell(format_cell(cell)) for cell in row))
    console.print(table)


def _escape_cell(text: str) -> Text:
    """Escape what the locale cannot show before the columns are measured."""
    encoding = console.encoding
    return Text(make_printable(text).encode(encoding, "backslashreplace").decode(encoding))


def format_cell(cell: object) -> str:
    return "-" if cell is None else f"{cell:.1f}" if isinstance(cell, float) else str(cell)


def print_notes(notes: Mapping[str, Sequence[str]], limit: int = 3) -> None:
    for note, files in notes.items():
        log_info(f"  {note} ({len(files)}): {format_truncated_list(files, limit)}")
