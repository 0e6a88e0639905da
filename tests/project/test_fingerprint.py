"""What changes a stage's fingerprint, and what does not."""

import pytest

from ddb.project import fingerprint

SCRIPT = '''"""Module."""
def scale[T](value: T, *, factor=None):
    """Function."""
    return f"{value:>{factor}}é", {**value, 1: None}, value[0:]
'''


@pytest.fixture
def fingerprint_source(tmp_path):
    def compute_for_source(source, include_presentation=False):
        (tmp_path / "toy.py").write_text(source, "utf-8")
        return fingerprint.compute_fingerprint(["pipelines.toy"], tmp_path, include_presentation)

    return compute_for_source


@pytest.mark.parametrize(
    ("old", "new"),
    [('"""Module."""', "# A comment\n"), ("Function.", "Other."), (", 1:", ",\n  0x1 :")],
)
def test_comments_docstrings_and_formatting_are_ignored(fingerprint_source, old, new):
    assert fingerprint_source(SCRIPT.replace(old, new)) == fingerprint_source(SCRIPT)


def test_every_change_to_the_code_is_detected(fingerprint_source):
    edits = [("None)", "0)"), ("None)", "False)"), ("=None", ""), ("1:", "1.0:"), ("é", "e")]
    edits += [("[0:]", "[:0]"), ("*, ", ""), ("**value", "None: value"), (": None", ': ""')]
    sources = [SCRIPT, *(SCRIPT.replace(old, new) for old, new in edits)]
    assert len({fingerprint_source(source) for source in sources}) == len(sources)


def test_digest_is_the_same_in_every_python_version(fingerprint_source):
    """Python 3.12, 3.14 and 3.15 all produce this digest."""
    assert fingerprint_source(SCRIPT) == "e485d92bbba35cf0 pipelines.toy\n"


def test_library_versions_affect_only_importing_stages(fingerprint_source, monkeypatch):
    def compute_all(**versions):
        monkeypatch.setattr(fingerprint.metadata, "version", lambda name: versions.get(name, "1"))
        fingerprint.get_library_version.cache_clear()
        imports = ("ddb.ingestion.prepare", "torch.nn", "segmentation_models_pytorch")
        results = [fingerprint_source(f"import {name}") for name in imports]
        fingerprint.get_library_version.cache_clear()
        return results

    def find_changes(**versions):
        return [a != b for a, b in zip(compute_all(), compute_all(**versions), strict=True)]

    assert find_changes(torch="1+cu130") == [False, False, False]
    assert find_changes(torch="2") == [False, True, True]
    assert find_changes(timm="2") == [False, False, True]
    assert find_changes(segmentation_models_pytorch="2") == [False, False, True]


def test_presentation_modules_are_included_on_request(fingerprint_source):
    assert "ddb.project.fingerprint" not in fingerprint_source(
        "from ddb.project import fingerprint"
    )
    assert "ddb.project.fingerprint" in fingerprint_source(
        "from ddb.project import fingerprint", include_presentation=True
    )


def test_version_files_contain_library_versions():
    files = fingerprint.find_library_version_files()
    for library in fingerprint.LIBRARIES:
        assert fingerprint.get_library_version(library) in files[library].read_text()
