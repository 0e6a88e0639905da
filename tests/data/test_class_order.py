"""A class keeps its index when a project's sources, class tables and classes.rename change."""

import random
from pathlib import Path

import pytest

from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths
from ddb.data.class_order import apply_class_order, load_class_order, save_class_order
from tests.support.catalog import run_catalog_stage
from tests.support.sample_datasets import build_stripes, save_array, write_photo

ORDER_FILE = Path("class_order.yaml")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_source(name, class_names):
    mask = build_stripes(list(range(len(class_names))) * 4)
    write_photo(Path(name, "images/a.png"), mask.shape)
    save_array(Path(name, "masks/a.png"), mask)
    rows = "".join(f"{class_name},{value}\n" for value, class_name in enumerate(class_names))
    Path(name, "classes.csv").write_text(f"name,value\n{rows}")


def build_classes(rename=None, **tables):
    for name, table in tables.items():
        write_source(name, table.split())
    return run_catalog_stage({name: {} for name in tables}, {}, rename)


def test_new_classes_are_appended_and_removed_ones_keep_their_index():
    assert build_classes(labelled="road car sky").names == ["road", "car", "sky"]
    expected = ["road", "car", "sky", "bus"]
    assert build_classes(labelled="road car sky", few="bus Sky road").names == expected
    assert build_classes(renamed="sky bus car road").names == expected
    classes = build_classes(renamed="sky road")
    assert (classes.names, classes.unseen) == (["road", "car", "sky"], ["car"])
    classes = build_classes(renamed="tram sky road car")
    assert (classes.names, classes.unseen) == ([*expected, "tram"], ["bus"])
    assert classes.build_lookup_table(["tram", "sky", "road", "car"])[:4].tolist() == [4, 2, 0, 1]


@pytest.mark.parametrize(
    ("rename", "names", "unseen"),
    [
        ({"car": "auto"}, "road auto bus sky", ""),
        ({"car": "Car"}, "road Car bus sky", ""),
        ({"car": "bus"}, "road car bus sky", "car"),
        ({"car": "ignore"}, "road car bus sky", "car"),
        ({"bus": "vehicle", "car": "vehicle"}, "road vehicle bus sky", "bus"),
    ],
)
def test_adding_and_removing_a_rename_preserves_indices(rename, names, unseen):
    build_classes(a="road car bus sky")
    classes = build_classes(rename, a="road car bus sky")
    assert (classes.names, classes.unseen) == (names.split(), unseen.split())
    restored = build_classes(a="road car bus sky")
    assert [name.lower() for name in restored.names] == ["road", "car", "bus", "sky"]


@pytest.mark.parametrize("seed", range(20))
def test_random_class_changes_preserve_indices(seed):
    rng, order, previous = random.Random(seed), {}, []
    for _ in range(10):
        names = rng.sample("abcdefgh", rng.randint(3, 6))
        rename = {old: rng.choice(["x", "y", "ignore"]) for old in rng.sample(names, 2)}
        table = Classes(names=names, colors=["#102030"] * len(names))
        current = Classes(rename=rename).merge_classes([table])
        classes, order = apply_class_order(order, current, names)
        assert set(classes.names) - set(classes.unseen) == set(current.names)
        assert all(
            classes.names.index(name) == index
            for index, name in enumerate(previous)
            if name in current.names
        )
        assert apply_class_order(order, current, names) == (classes, order)
        previous = classes.names


def test_dvc_experiment_does_not_update_class_order(monkeypatch):
    build_classes(a="road car")
    with monkeypatch.context() as patch:
        patch.setenv("DVC_EXP_NAME", "variant")
        assert build_classes(a="road car", b="bus road").names == ["road", "car", "bus"]
    assert build_classes(a="tram car road").names == ["road", "car", "tram"]


def test_dvc_experiment_workspace_reads_untracked_class_order(tmp_path, monkeypatch):
    build_classes(a="road car")
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    (tmp_path / "copy").mkdir()
    monkeypatch.chdir(tmp_path / "copy")
    assert build_classes(a="bus car road").names == ["road", "car", "bus"]
    assert "bus" not in (tmp_path / ORDER_FILE).read_text()


def test_clone_without_class_order_lists_sources_in_dvc_lock_first():
    lock = "stages: {catalog: {params: {params.yaml: {sources: {labelled: {path: labelled}}}}}}"
    Path("dvc.lock").write_text(lock)
    assert build_classes(labelled="road car", few="bus car").names == ["road", "car", "bus"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "road car sky"),
        (b"\xef\xbb\xbfsky:\r\ncar:  # comment\r\n", "sky car road"),
        (b"- car\n- sky\n", "car sky road"),
    ],
)
def test_edited_class_order_is_applied(content, expected):
    build_classes(a="sky road car")
    ORDER_FILE.write_bytes(content)
    assert build_classes(a="road car sky").names == expected.split()


@pytest.mark.parametrize("content", ["a: []\nA: []", "ignore: []", "a: b", "<<<<<<< HEAD\na:", "7"])
def test_invalid_class_order_is_rejected_and_not_overwritten(content):
    ORDER_FILE.write_text(content)
    with pytest.raises(UserError, match=r"class_order\.yaml"):
        build_classes(a="road car")
    assert ORDER_FILE.read_text() == content


def test_class_order_round_trips_special_class_names():
    names = ["true", "1", "null", "a: b", "#x", "[/b]", "नमस्ते", "<<", "=", "x " * 99, "1e3"]
    save_class_order(
        ProjectPaths.from_environment(), order := {name: [f"{name}'"] for name in names}
    )
    assert list(load_class_order(ProjectPaths.from_environment()).items()) == list(order.items())
