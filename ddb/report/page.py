"""Render the report as one self-contained HTML file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ddb.core.console import format_cell
from ddb.core.text import make_printable
from ddb.report.blocks import ReportHeader, ReportSection


def write_page(
    header: ReportHeader,
    findings: Sequence[str],
    chapters: Mapping[str, Sequence[ReportSection]],
    path: Path,
) -> None:
    environment = Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "format_cell": format_cell,
        "type_name": lambda value: type(value).__name__,
    }
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    page = template.render(header=header, findings=findings, chapters=chapters)
    path.write_text(make_printable(page), "utf-8")
