"""The manual's links and source paths resolve."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def list_anchors(page):
    """GitHub's anchor of each heading: lowercase, without punctuation, with hyphens for spaces."""
    tokens = parse_page(page)
    titles = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def list_relative_links(page):
    """The (path, anchor) of each link and image that has no URL scheme."""
    children = [child for token in parse_page(page) for child in token.children or ()]
    urls = [urlsplit(url) for c in children if (url := c.attrGet("href") or c.attrGet("src"))]
    return [
        ((page.parent / unquote(url.path or page.name)).resolve(), unquote(url.fragment))
        for url in urls
        if not url.scheme
    ]


@each_page
def test_relative_links_and_anchors_resolve(page):
    broken_links = [
        f"{path}#{anchor}"
        for path, anchor in list_relative_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert broken_links == []


@each_page
def test_source_paths_exist(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))  # an example may add a file
    paths = re.findall(r"(?<![\w/])ddb/[\w/]+\.py\b", prose)
    assert [path for path in paths if not (ROOT / path).is_file()] == []


def test_readme_links_to_every_page():
    linked_paths = {path for path, _ in list_relative_links(PAGES[0])}
    assert {page.resolve() for page in PAGES[1:]} - linked_paths == set()
