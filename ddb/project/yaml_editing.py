"""Change the values in a YAML document without changing its comments or layout.

ruamel.yaml's round-trip mode attaches a comment to the preceding value, so replacing a mapping
drops or displaces the heading of the next section. This module edits spans of the text instead.
"""

import io
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from ddb.core.errors import UserError
from ddb.core.params_file import parse_yaml

TextEdit = tuple[int, int, str]  # start index, end index, replacement


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # DVC's -S loses changes that are made through an anchor


def format_yaml(value: Any, inline: bool = False) -> str:
    """Return `value` in block style or, if `inline`, in flow style, without a final newline."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.width = inline, sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(mapping=2, sequence=4, offset=0 if inline else 2)
    yaml.dump({"_": value} if inline else value, stream)
    text = stream.getvalue().strip()
    return text.removeprefix("{_: ").removesuffix("}") if inline else text


def update_yaml_text(text: str, values: dict[str, Any]) -> str:
    """Return `text`, a YAML mapping, with the fewest edits that make it parse to `values`.

    A document that cannot be edited in place, e.g. through an anchor, loses its comments.
    """
    if _is_identical(old_values := parse_yaml(text, "YAML"), values):
        return text
    text = text.removesuffix("\n") + "\n"
    root = YAML(typ="safe", pure=True).compose(text)
    edits = list(_edit_block_mapping(text, root, old_values, values))
    for start, end, replacement in sorted(edits, key=lambda edit: edit[:2])[::-1]:
        text = text[:start] + replacement + text[end:]
    with suppress(UserError):
        if parse_yaml(text, "YAML") == values:
            return text
    return format_yaml(values) + "\n"


def _is_identical(first: Any, second: Any) -> bool:
    """Unlike ==, distinguishes 1 from true, and two orders of a mapping's keys."""
    return repr(first) == repr(second)


def _is_block(node: Node) -> bool:
    return not (isinstance(node, ScalarNode) or getattr(node, "flow_style", False))


def _find_end(key_node: Node, node: Node) -> int:
    """The end index of the value `node`, excluding the comments that follow a block."""
    if node.start_mark.index == node.end_mark.index:  # an empty value is marked at the next token
        return int(key_node.end_mark.index) + 1
    if not _is_block(node):
        return int(node.end_mark.index) - (
            getattr(node, "style", None) in ("|", ">")
        )  # its newline
    last = node.value[-1]
    return _find_end(*last) if isinstance(node, MappingNode) else _find_end(last, last)


def _find_line_span(text: str, first: Node, last: Node) -> tuple[int, int]:
    start = text.rfind("\n", 0, first.start_mark.index) + 1
    return start, text.index("\n", _find_end(first, last) - 1) + 1


def _format_entry(key: Any, value: Any, column: int) -> str:
    return textwrap.indent(format_yaml({key: value}), " " * column) + "\n"


def _edit_block_mapping(
    text: str, node: Node, old: dict[Any, Any], new: dict[Any, Any]
) -> Iterator[TextEdit]:
    column = node.value[0][0].start_mark.column
    spans = {}
    for key, (key_node, value_node) in zip(old, node.value, strict=False):
        spans[key] = _find_line_span(text, key_node, value_node)
        if key not in new:
            yield *spans[key], ""
        elif not _is_identical(old[key], new[key]):
            yield from _edit_entry(text, key_node, value_node, old[key], new[key])
    index = min(spans.values())[0]
    for key, value in new.items():
        if key in spans:
            index = spans[key][1]
        elif key not in old:
            yield index, index, _format_entry(key, value, column)


def _edit_block_list(text: str, node: Node, old: list[Any], new: list[Any]) -> Iterator[TextEdit]:
    spans = [_find_line_span(text, item_node, item_node) for item_node in node.value]
    yield from ((*span, "") for item, span in zip(old, spans, strict=True) if item not in new)
    index = spans[0][0]
    prefix = re.split(r"[^ ]", text[index:], maxsplit=1)[0] + "- "
    for item in new:
        if item in old:
            index = spans[old.index(item)][1]
        else:
            yield index, index, f"{prefix}{format_yaml(item, inline=True)}\n"


def _edit_entry(text: str, key_node: Node, node: Node, old: Any, new: Any) -> Iterator[TextEdit]:
    is_mapping = isinstance(new, dict) and bool(new)
    value_span = key_node.end_mark.index, _find_end(key_node, node)
    if _is_block(node) and is_mapping and isinstance(old, dict):
        yield from _edit_block_mapping(text, node, old, new)
    elif _is_block(node) and new and isinstance(new, list) and isinstance(old, list):
        yield from _edit_block_list(text, node, old, new)
    elif is_mapping and not old:  # `key: {}` becomes a block, below the line's comment
        yield *value_span, ":"
        index, column = _find_line_span(text, key_node, node)[1], key_node.start_mark.column + 2
        yield index, index, "".join(_format_entry(k, v, column) for k, v in new.items())
    else:
        comments = re.findall(r"\s(#.*)", text[slice(*value_span)])
        yield *value_span, "  ".join([f": {format_yaml(new, inline=True)}", *comments])
