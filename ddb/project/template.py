"""The files that a new project is created from, and the presets of its params.yaml.

A preset maps dotted keys to values, each of which replaces the whole value of that key in the
preset that `extends` names. `includes` lists files of presets/shared/ that are applied first.
presets/base.yaml holds every key, and the comments.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ddb.core.errors import UserError
from ddb.core.params_file import read_yaml
from ddb.core.paths import PACKAGE_DIRECTORY
from ddb.project.yaml_editing import update_yaml_text

# A wheel contains a copy of these; a checkout has them at its top level.
TEMPLATE_DIRECTORY = (
    PACKAGE_DIRECTORY / "template"
    if (PACKAGE_DIRECTORY / "template").is_dir()
    else PACKAGE_DIRECTORY.parent
)
BASE_PRESET = TEMPLATE_DIRECTORY / "presets/base.yaml"


def list_preset_names() -> list[str]:
    return sorted(path.stem for path in BASE_PRESET.parent.glob("*.yaml") if path != BASE_PRESET)


def load_preset(name: str) -> dict[str, Any]:
    """Return the value of every key of params.yaml in the preset `name`."""
    if name not in list_preset_names():
        raise UserError(f"there is no preset {name!r}; allowed: {', '.join(list_preset_names())}")
    overrides = read_yaml(BASE_PRESET.with_stem(name))
    parent = overrides.pop("extends")
    values = read_yaml(BASE_PRESET) if parent == BASE_PRESET.stem else load_preset(parent)
    shared = [
        read_yaml(BASE_PRESET.parent / f"shared/{included}.yaml")
        for included in overrides.pop("includes", [])
    ]
    for dotted_key, value in (item for part in (*shared, overrides) for item in part.items()):
        *section_names, key = dotted_key.split(".")
        section = values
        for section_name in section_names:
            section = section[section_name]
        section[key] = value
    return values


def format_params(preset: str, values: dict[str, Any], notes: Sequence[str] = ()) -> str:
    """Return params.yaml for `values`, with the description of `preset` and the base's comments."""
    lines = BASE_PRESET.with_stem(preset).read_text("utf-8").splitlines(keepends=True)
    description = "".join(takewhile(lambda line: line.startswith("#"), lines))
    if notes:
        description += "#\n# Chosen when the project was created:\n"
        description += "".join(f"#   {note}\n" for note in notes)
    return f"{description}#\n{update_yaml_text(BASE_PRESET.read_text('utf-8'), values)}"
