"""A study file: the rows of a table, each a model with parameter overrides."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from ddb.core.base_config import BaseConfig, validate_config
from ddb.core.errors import UserError
from ddb.core.params_file import read_yaml
from ddb.project.template import TEMPLATE_DIRECTORY

STUDY_DIRECTORY = Path("studies")
SUFFIXES = (".yaml", ".yml")


def _wrap_in_list(items: object) -> object:
    return [] if items is None else items if isinstance(items, list) else [items]


StringList = Annotated[list[str], BeforeValidator(_wrap_in_list)]


class StudyRow(BaseConfig):
    model: StringList = Field(min_length=1, max_length=2)  # below outputs/; two make an ensemble
    set: StringList = []  # overrides in the syntax of DVC's -S
    paper: float | None = None


class Study(BaseConfig):
    title: str = ""
    benchmark: str = ""  # that the paper's figures were measured on
    note: str = ""
    by_class: bool = False
    set: StringList = []  # for every row
    rows: dict[str, StudyRow] = Field(min_length=1)


def discover_studies(root: Path) -> dict[str, Path]:
    """The bundled studies and the project's own, which take precedence."""
    paths = {
        path.stem: path
        for directory in (TEMPLATE_DIRECTORY / STUDY_DIRECTORY, root / STUDY_DIRECTORY)
        for path in directory.glob("[!.]*")
        if path.suffix.lower() in SUFFIXES
    }
    return {name: paths[name] for name in sorted(paths, key=_get_natural_sort_key)}


def _get_natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)


def find_study(name: str, root: Path) -> Path:
    """`name` is a study's name, or the path of its file."""
    studies = discover_studies(root)
    if name in studies:
        return studies[name]
    if Path(name).suffix.lower() in SUFFIXES and Path(name).is_file():
        return Path(name).resolve()
    raise UserError(
        f"there is no study {name!r}; give a YAML file, or one of: {', '.join(studies)}"
    )


def read_study(path: Path) -> Study:
    return validate_config(Study, read_yaml(path), path)
