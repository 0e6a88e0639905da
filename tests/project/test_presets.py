"""Preset resolution, and the params.yaml that is written from a preset."""

import random

import pytest

from ddb.core.params_file import flatten_dict, parse_yaml
from ddb.project.template import (
    BASE_PRESET,
    TEMPLATE_DIRECTORY,
    format_params,
    list_preset_names,
    load_preset,
)
from ddb.project.yaml_editing import format_yaml, update_yaml_text


def test_checked_in_params_are_the_demo_preset():
    assert (TEMPLATE_DIRECTORY / "params.yaml").read_text() == format_params(
        "demo", load_preset("demo")
    )


def test_override_replaces_a_mapping_and_inherits_other_keys():
    values = load_preset("diga-synthia-cityscapes")
    assert (list(values["sources"]), values["rounds"]) == (["synthia"], {})
    assert (values["model"]["options"], values["train"]["steps"]) == ({}, 80000)
    assert values["train"]["seed"] == 0
    assert "base" not in list_preset_names()


def test_params_keep_each_comment_at_its_key():
    values = load_preset("synthia-cityscapes")
    text = format_params("synthia-cityscapes", values)
    assert parse_yaml(text, "params") == values
    assert text.startswith("# SYNTHIA to Cityscapes") and "docs/" not in text
    assert "the oracle.\ntargets:\n" in text and "steps: 40000  # of each training stage" in text
    assert all(line.partition("# ")[2] in text for line in BASE_PRESET.read_text().splitlines())


DOCUMENT = """\
# head
a:  # after a
  b: 1.50  # after b
  empty:
  inline: {x: 1}
# before c
c:
- one  # after one
- two
d: |
  text
e: {}  # after e
"""


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_keep_values_and_comments(seed):
    rng, values = random.Random(seed), parse_yaml(DOCUMENT, "document")
    choices = [None, True, "a: #b", "夜\n", 1e-5, [], ["two", "x"], {}, {"k": {"l": [{"m": 1}]}}]
    for section in (values["a"], values):
        for key in rng.sample([*(key for key in section if key != "a"), "new"], 2):
            section[key] = rng.choice(choices)
    text = update_yaml_text(DOCUMENT, values)
    assert flatten_dict(parse_yaml(text, "edited")) == flatten_dict(values)
    assert all(f"# {name}" in text for name in ("head", "after a", "after b", "after e"))
    assert "# before c\nc:" in text


def test_inline_format_of_a_single_key_has_braces():
    assert format_yaml({"r1": "pretrained"}, inline=True) == "{r1: pretrained}"
