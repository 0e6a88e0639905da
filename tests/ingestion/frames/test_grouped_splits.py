import numpy as np
import pytest
from PIL import Image

from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.data.prepared_dataset import PreparedDataset
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import DatasetWriter, select_role_splits
from ddb.ingestion.splits.holdout import SINGLE_GROUP_NOTE
from ddb.ingestion.splits.source_holdout import select_source_holdout
from ddb.ingestion.validation import validate_dataset
from tests.support.catalog import run_catalog_stage
from tests.support.frames import sample_volume, write_class_table, write_nifti, write_series
from tests.support.ingestion import index_dataset


def write_cases(root, names, patient_ids=None, depth=3):
    """NIfTI volumes or, with `patient_ids`, DICOM series. The first slice of each is blank."""
    for index, name in enumerate(names):
        volume = sample_volume([index, *root.name.encode()], (depth, 16, 16))
        volume[0] = 0
        write_nifti(root / f"masks/{name}.nii", volume % 3)
        if patient_ids:
            write_series(root / f"images/{name}", volume, PatientID=patient_ids[index])
        else:
            write_nifti(root / f"images/{name}.nii", volume)
    write_class_table(root)


def list_cases(entries):
    return {entry.name.rpartition("/")[0] for entry in entries}


def select_splits(config):
    return select_role_splits(scan_dataset(config), config).splits


@pytest.mark.parametrize("val_share", [0.05, 0.25, 0.5, 0.95])
def test_hold_out_keeps_the_series_of_a_patient_together(tmp_path, val_share):
    write_cases(tmp_path, range(8), list("abcdabcd"))
    splits = select_splits(TargetConfig(path=str(tmp_path), val_share=val_share))
    train, val = ({int(case) % 4 for case in list_cases(entries)} for entries in splits.values())
    assert train and val and not train & val
    assert len(splits["train"]) + len(splits["val"]) == 24


@pytest.mark.parametrize("name", ["p{:02d}/{}", "p{:02d}_{}", "B20_{0:03d}/B20_{0:03d}_{1}"])
def test_hold_out_keeps_the_modalities_of_a_case_together(tmp_path, name):
    cases = {name.format(index, kind): index for index in range(4) for kind in ("t1", "flair")}
    write_cases(tmp_path, cases)
    splits = select_splits(TargetConfig(path=str(tmp_path), val_share=0.35))
    train, val = ({cases[case] for case in list_cases(entries)} for entries in splits.values())
    assert (len(train), len(val), train & val) == (3, 1, set())


def test_single_volume_gets_no_val_split(tmp_path):
    write_cases(tmp_path, ["a"], depth=10)
    config = TargetConfig(path=str(tmp_path))
    dataset = select_role_splits(scan_dataset(config), config, compare_images=True)
    assert (len(dataset.splits["train"]), dataset.splits["val"]) == (10, [])
    assert SINGLE_GROUP_NOTE in dataset.notes


def test_subsets_are_nested_and_of_whole_volumes(tmp_path):
    write_cases(tmp_path, "abcde")
    previous = set()
    for share, count in [(0.1, 1), (0.4, 2), (0.5, 3)]:
        entries = select_splits(DatasetConfig(path=str(tmp_path), train_share=share))["train"]
        assert len(entries) == 3 * count
        assert previous < (previous := list_cases(entries))
    assert not previous & list_cases(select_splits(TargetConfig(path=str(tmp_path)))["val"])


@pytest.mark.parametrize("patient_ids", [None, list("xyz")])
def test_train_list_names_volumes_and_series(tmp_path, patient_ids):
    write_cases(tmp_path, "abc", patient_ids)
    (tmp_path / "list.txt").write_text("a\nc\n")
    entries = select_splits(DatasetConfig(path=str(tmp_path), train_list="list.txt"))["train"]
    assert (list_cases(entries), len(entries)) == ({"a", "c"}, 6)


def test_source_hold_out_takes_whole_patients(tmp_path):
    write_cases(tmp_path / "data", range(10), [f"SECRET{index % 5}" for index in range(10)])
    config = DatasetConfig(path=str(tmp_path / "data"))
    DatasetWriter(config, DataConfig(scale=Scale(short=16))).write(tmp_path / "prepared")
    source = PreparedDataset(tmp_path / "prepared")
    names = [source.manifest.names["train"][i] for i in select_source_holdout(source, 0.3)]
    assert len(names) == 6
    assert len({int(name[0]) % 5 for name in names}) == 1
    assert [len(select_source_holdout(source, share)) for share in (0.1, 0.05)] == [6, 0]
    assert source.manifest.groups == [index // 3 % 5 for index in range(30)]


@pytest.mark.parametrize(
    ("names", "patient_ids", "is_refused"),
    [
        (["a", "b"], ["SECRET", "SECRET"], True),
        (["a", "a"], ["1", "2"], False),
        (["a", "b"], ["Anonymous", "Anonymous"], False),
        (["sub-01_T1w", "sub-01_T2w"], None, True),
        (["patient001_frame01", "patient001_frame12"], None, True),
        (["patient1", "patient11"], None, False),
        (["0", "0"], None, False),
    ],
)
def test_own_split_must_not_share_a_patient(tmp_path, names, patient_ids, is_refused):
    for index, split in enumerate(["train", "val"]):
        write_cases(tmp_path / split, [names[index]], patient_ids and [patient_ids[index]])
    problems = validate_dataset(index_dataset(tmp_path)).problems
    assert len(problems) == is_refused  # the equal blank slices are no duplicates
    assert all("in both train and val" in text and "SECRET" not in text for text in problems)


def test_source_in_the_target_directory_excludes_all_frames_of_val_patients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cases(tmp_path / "t", "abcd", depth=4)
    run_catalog_stage({"t": {"train_share": 0.8}}, {"t": {"frame_step": 2}})
    paths = ProjectPaths.from_environment()
    (source,), (target,) = (
        read_catalog(paths).open_datasets(paths, role) for role in ("sources", "targets")
    )
    names = source.manifest.names["train"]
    trained = {names[index][0] for index in source.list_labeled_indices("train")}
    assert len(names) == 16
    assert trained == set("abcd") - {name[0] for name in target.manifest.names["val"]}
    assert len(trained) == 3


@pytest.mark.parametrize(
    ("source", "expected"), [({}, "ac"), ({"group_pattern": "^."}, "abc")], ids=["IDs", "pattern"]
)
def test_source_does_not_train_on_a_val_patient(tmp_path, monkeypatch, source, expected):
    monkeypatch.chdir(tmp_path)
    write_cases(tmp_path / "s", "abc", ["P1", "P2", "P3"])
    write_cases(tmp_path / "t/train", "d", ["P1"])
    write_cases(tmp_path / "t/val", "d", ["P2"])
    run_catalog_stage({"s": source}, {"t": {}})
    paths = ProjectPaths.from_environment()
    (dataset,) = read_catalog(paths).open_datasets(paths, "sources")
    names = dataset.manifest.names["train"]
    assert {names[index][0] for index in dataset.list_labeled_indices("train")} == set(expected)


def test_equal_empty_slices_are_no_leak_but_a_copied_volume_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for root in ("s", "t/train", "t/val"):
        write_cases(tmp_path / root, "a")
    volumes = {root: sample_volume(len(root), (3, 16, 16)) for root in ("s", "t/val")}

    def write_volume(root, volume):
        volume[0] = 3 * np.add.outer(np.arange(16) ** 2, np.arange(16))  # the scanner's table
        write_nifti(tmp_path / root / "images/a.nii", volume)

    for root, volume in volumes.items():
        write_volume(root, volume)
    assert run_catalog_stage({"s": {}}, {"t": {}}).names == ["background", "organ", "lesion"]
    write_volume("s", volumes["t/val"])
    with pytest.raises(UserError, match="a/000001, a/000002"):
        run_catalog_stage({"s": {}}, {"t": {}})


def test_group_pattern_groups_still_images(tmp_path):
    rng = np.random.default_rng(0)
    write_class_table(tmp_path)
    for directory, high in (("images", 256), ("masks", 3)):
        (tmp_path / directory).mkdir()
        for index in range(12):
            values = rng.integers(0, high, (8, 8), np.uint8)
            Image.fromarray(values).save(tmp_path / f"{directory}/{index:02d}_m{index % 3}.png")
    config = TargetConfig(path=str(tmp_path), group_pattern=r"_m(\d)")
    val = select_splits(config)["val"]
    assert (len(val), len({entry.name[2:] for entry in val})) == (4, 1)
    assert "is not found in 12 name(s)" in index_dataset(tmp_path, group_pattern="x").problems[0]
    with pytest.raises(UserError, match="not a regular expression"):
        index_dataset(tmp_path, group_pattern="(")
