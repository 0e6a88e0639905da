"""Fingerprints of the code that a stage runs: its syntax trees and its libraries' versions."""

import ast
import hashlib
import os
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ddb.core.paths import PACKAGE_DIRECTORY

# These start, show, log and check, but change no dataset or model. The report depends on them.
PRESENTATION_MODULES = (
    "ddb.core.console",
    "ddb.core.errors",
    "ddb.core.filesystem",
    "ddb.core.visualization",
    "ddb.engine.checkpoint_directory",
    "ddb.engine.launcher",
    "ddb.project.dvc_cache",
    "ddb.project.fingerprint",
    "ddb.report",
    "ddb.stages.dispatch",
    "ddb.stages.entry",
    "ddb.stages.fork_client",
    "ddb.stages.fork_server",
    "ddb.stages.parent",
    "ddb.stages.time_estimate",
    "ddb.stages.work_plan",
    "ddb.tracking",
)
# Libraries whose version can change a model. Each one imports those before it.
LIBRARIES = ("torch", "timm", "segmentation_models_pytorch")
IGNORED_FIELDS = ("ctx", "kind", "is_lazy")  # they change no result; the last is new in 3.15


class ParsedModule(NamedTuple):
    digest: str
    imported_names: list[str]


def compute_fingerprint(
    roots: Sequence[str], scripts_directory: Path, include_presentation: bool
) -> str:
    """A `HASH module` line for each of `roots` and all that they import, directly or not.

    That covers the modules of `ddb`, those of `pipelines` in `scripts_directory`, and LIBRARIES.
    Comments, docstrings, formatting and the version of Python do not change it.
    """
    skipped_prefixes = (
        () if include_presentation else tuple(f"{name}." for name in PRESENTATION_MODULES)
    )
    digests: dict[str, str] = {}
    visited: set[str] = set()
    pending = list(roots)
    while pending:
        module = pending.pop()
        if module in visited or f"{module}.".startswith(skipped_prefixes):
            continue
        visited.add(module)
        if (top_level := module.partition(".")[0]) in LIBRARIES:
            for library in LIBRARIES[: LIBRARIES.index(top_level) + 1]:
                digests[library] = _hash_text(get_library_version(library))
        elif path := _find_source_file(module, scripts_directory):
            parent = module.rpartition(".")[0]
            package = module if path.stem == "__init__" else parent
            digests[module], imported_names = _parse_module(path.read_text("utf-8-sig"), package)
            pending += [parent, *imported_names]
            if (template := path.with_suffix(".html")).is_file():
                digests[module] = _hash_text(digests[module] + template.read_text("utf-8"))
    return "".join(f"{digest} {module}\n" for module, digest in sorted(digests.items()))


@cache
def get_library_version(library: str) -> str:
    """Without a local suffix such as +cu130, so that CPU and GPU machines can share a project."""
    return metadata.version(library).partition("+")[0]


def find_library_version_files() -> dict[str, Path]:
    """For each of LIBRARIES, a file that an upgrade changes in place. Imports none of them."""
    directories = {name: Path(getattr(find_spec(name), "origin", "")).parent for name in LIBRARIES}
    return {
        name: directory / ("version.py" if name in ("torch", "timm") else "__version__.py")
        for name, directory in directories.items()
    }


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _find_source_file(module: str, scripts_directory: Path) -> Path | None:
    package, *parts = module.split(".")
    if package not in ("ddb", "pipelines") or not parts:
        return None
    # Not pathlib, which is several times slower, as this runs for every imported name.
    stem = os.path.join(PACKAGE_DIRECTORY if package == "ddb" else scripts_directory, *parts)
    return next((Path(f) for f in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(f)), None)


@cache
def _parse_module(source: str, package: str) -> ParsedModule:
    """`package` resolves the relative imports in `source`."""
    imported_names: list[str] = []

    def serialize_node(node: object) -> str:
        """Unlike `ast.dump`, omits empty fields, which later versions of Python add."""
        if isinstance(node, list):
            return f"[{','.join(serialize_node(item) for item in node if not _is_docstring(item))}]"
        if not isinstance(node, ast.AST):
            return ascii(node)  # `repr` depends on the interpreter's Unicode version
        if isinstance(node, ast.Import):
            imported_names.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[:1] if node.level else []
            module = ".".join(filter(None, [*base, node.module]))
            imported_names.extend([module, *(f"{module}.{alias.name}" for alias in node.names)])
        elif isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty strings in format specs
            node.values = [part for part in node.values if getattr(part, "value", None) != ""]
        fields = [
            f"{name}={serialize_node(value)}"
            for name in node._fields
            if name not in IGNORED_FIELDS and (value := getattr(node, name)) not in (None, [])
        ]
        return f"{type(node).__name__}({','.join(fields)})"

    return ParsedModule(_hash_text(serialize_node(ast.parse(source).body)), imported_names)


def _is_docstring(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )
