"""The building blocks of the report, which page.html renders."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class ReportHeader:
    project: str
    details: str  # the variant and the datasets


@dataclass
class Bar:
    """A table cell: a number beside a bar, whose signed length is `fraction` in [-1, 1]."""

    text: str
    fraction: float
    kind: str = "plain"  # or strong, or change


@dataclass
class Swatch:
    """A table cell or legend entry: a class name with its color."""

    name: str
    color: str


@dataclass
class Grid:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    summary: str = ""  # if not empty, the table is collapsed under this text
    compact: bool = True  # a name and up to four numbers per row, which fit a phone's width


@dataclass
class Matrix:
    title: str
    names: Sequence[str]
    percent: Sequence[Sequence[float]]  # [ground truth][prediction]


@dataclass
class Gallery:
    header: Sequence[str]
    rows: Sequence[tuple[str, Sequence[str]]]  # a caption, and data URIs


@dataclass
class CaptionedImage:
    caption: str
    uri: str


@dataclass
class Scatter:
    title: str
    points: Sequence[tuple[float, float, str]]  # x and y in [0, 1], and a color


@dataclass
class Legend:
    entries: Sequence[Swatch]


Block = Grid | Matrix | Gallery | CaptionedImage | Scatter | Legend


@dataclass
class ReportSection:
    title: str
    note: str
    blocks: Sequence[Block] = field(default_factory=list)
