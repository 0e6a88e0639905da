"""No val image, copy of one or neighboring video frame is trained on."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.data.prepared_dataset import LabeledSplit, PreparedDataset
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.dataset_index import shuffle_by_name
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import DatasetWriter, select_role_splits
from tests.support.catalog import run_catalog_stage
from tests.support.sample_datasets import build_stripes, save_array

SHARED = Path(__file__).parents[3] / "shared"
requires_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real datasets")
SIDE = 96


def generate_image(seed, width=SIDE):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(20, 236, (12, width // 8, 3), np.uint8))
    image = np.asarray(coarse.resize((width, SIDE), Image.Resampling.BILINEAR))
    return image + rng.integers(0, 12, image.shape, np.uint8)


def generate_video(seed, frame_count, step=4):
    """The frames of a panning camera."""
    panorama = generate_image(seed, SIDE + step * frame_count)
    return [panorama[:, step * i : step * i + SIDE] for i in range(frame_count)]


def write_images(root, images, split="train", is_labeled=True, **options):
    for name, image in images.items():
        save_array(root / split / "images" / name, image, **options)
        if is_labeled:
            mask = Image.fromarray(build_stripes([0, 1] * 8)).resize(image.shape[1::-1], 0)
            save_array((root / split / "masks" / name).with_suffix(".png"), np.asarray(mask))
    (root / "classes.csv").write_text("name,value\na,0\nb,1\n")
    return root


def prepare_target(root, output_directory, **params):
    data = DataConfig(scale=Scale(short=16))
    return DatasetWriter(TargetConfig(path=str(root), **params), data).write(output_directory).names


def count_side_changes(ordered_names, splits):
    """Of successive frames, how many pairs have one in train and one in val."""
    sides = {name: split for split, names in splits.items() for name in names}
    return sum({sides.get(a), sides.get(b)} == {"train", "val"} for a, b in pairwise(ordered_names))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_are_assigned_to_same_split(tmp_path, seed):
    images = [generate_image([seed, index]) for index in range(10)]
    root = write_images(tmp_path / "t", {f"{seed}a{i}.png": x for i, x in enumerate(images)})
    halved = [np.asarray(Image.fromarray(image).reduce(2)) for image in images]
    write_images(root, {f"other/{seed}b{i}.jpg": image for i, image in enumerate(halved)})
    splits = prepare_target(root, tmp_path / "out")
    train, val = ({Path(name).stem[-1] for name in splits[split]} for split in ("train", "val"))
    assert (len(splits["train"]), len(splits["val"]), len(val)) == (16, 4, 2) and not train & val


def test_numbered_still_images_are_split_by_name_and_none_is_excluded(tmp_path):
    root = write_images(tmp_path / "t", {f"{i}.png": generate_image(i) for i in range(30)})
    expected = {
        entry.name
        for entry in shuffle_by_name(scan_dataset(DatasetConfig(path="t")).splits["train"])[:6]
    }
    splits = prepare_target(root, tmp_path / "out")
    assert set(splits["val"]) == expected and len(splits["train"]) == 24


@pytest.mark.parametrize(
    ("pattern", "lengths", "step"),
    [
        ("frame{frame}.png", [40], 4),  # not zero-padded
        ("{frame:03}.png", [60], 1),
        ("clip{clip}_{frame:03}.png", [30, 15], 4),
        ("{clip}/{frame}.png", [5] * 10, 4),
        ("{frame:03}_{camera}.png", [20, 20], 4),  # interleaved when sorted
        ("{frame:03}_cam{clip}.png", [20, 20], 4),
    ],
)
def test_no_val_frame_has_a_neighbor_in_train(tmp_path, pattern, lengths, step):
    clips = []
    for clip, length in enumerate(lengths):
        camera = ["left", "right"][clip % 2]
        clips.append([pattern.format(clip=clip, frame=i, camera=camera) for i in range(length)])
        frames = generate_video(clip, length, step)
        write_images(tmp_path / "t", dict(zip(clips[-1], frames, strict=True)))
    splits = prepare_target(tmp_path / "t", tmp_path / "out")
    assert [count_side_changes(names, splits) for names in clips] == [0] * len(clips)
    assert 0.15 <= len(splits["val"]) / sum(lengths) <= 0.3
    assert len(splits["train"]) >= 0.6 * sum(lengths)


def test_unlabeled_frames_around_val_frames_are_excluded(tmp_path):
    frames = {f"{i:02}.png": frame for i, frame in enumerate(generate_video(0, 50))}
    root = write_images(tmp_path / "t", frames, is_labeled=False)
    write_images(root, {name: frames[name] for name in list(frames)[:40:4]})
    splits = prepare_target(root, tmp_path / "out", train_share=0.9)
    assert splits["val"] == ["32.png", "36.png"]
    assert not {f"{i}.png" for i in range(29, 40)} & set(splits["train"])
    assert {"00.png", "49.png"} <= set(splits["train"])


def test_role_split_selection_decodes_nothing_by_default(tmp_path, monkeypatch):
    write_images(tmp_path / "t", {f"{i}.png": generate_image(i) for i in range(5)})
    dataset_index = scan_dataset(params := TargetConfig(path="t"))
    monkeypatch.setattr("ddb.ingestion.sample_reader.SampleReader.__call__", None)
    assert len(select_role_splits(dataset_index, params).splits["val"]) == 1


def test_train_copies_of_an_explicit_val_split_are_excluded(tmp_path):
    root = write_images(tmp_path / "t", {"v.png": generate_image(0)}, "val")
    write_images(root, {"a.jpg": generate_image(0)})
    with pytest.raises(UserError, match=r"every train image .* is a copy of a val image"):
        prepare_target(root, tmp_path / "out")
    write_images(root, {"b.png": generate_image(1)})
    assert prepare_target(root, tmp_path / "out") == {"train": ["b.png"], "val": ["v.png"]}
    dataset = PreparedDataset(tmp_path / "out")
    assert len(dataset.open_images("train")) == len(dataset.load_pixel_counts("train")) == 1
    assert list(dataset.manifest.notes.values()) == [["train/images/a.jpg"]]


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("x.jpg", lambda image: image),
        ("x.webp", lambda image: image),
        ("x.jpg", lambda image: image.resize((48, 48))),
        ("x.png", lambda image: image.resize((200, 150))),
        ("x.png", lambda image: image.convert("L")),
        ("x.png", lambda image: image.point(lambda value: value * 0.7 + 20)),
    ],
)
def test_converted_val_image_is_rejected_in_a_source(tmp_path, name, convert):
    write_images(tmp_path / "t", {"v.png": generate_image(0)}, "val")
    write_images(tmp_path / "t", {"a.png": generate_image(1)})
    write_images(tmp_path / "s", {"a.png": generate_image(1), "b.png": generate_image(2)})
    run_catalog_stage({"s": {}}, {"t": {}})
    write_images(tmp_path / "s", {name: np.asarray(convert(Image.fromarray(generate_image(0))))})
    with pytest.raises(UserError, match=r"source s holds images that the target t .*\(v\.png\)"):
        run_catalog_stage({"s": {}}, {"t": {}})


def test_images_of_a_fixed_camera_that_differ_in_a_small_defect_are_not_copies(tmp_path):
    images = [np.array(Image.fromarray(generate_image(0)).resize((512, 512))) for _ in range(3)]
    for index, image in enumerate(images):
        image[100 * index + 50 :, 200:][:8, :8] = 255
    write_images(tmp_path / "t", {"v.png": images[0]}, "val")
    write_images(tmp_path / "t", {"a.png": images[1]})
    write_images(tmp_path / "s", {"a.png": images[2]})
    run_catalog_stage({"s": {}}, {"t": {}})
    assert PreparedDataset(ProjectPaths.from_environment().prepared / "targets/t").manifest.names[
        "train"
    ] == ["a.png"]


@pytest.mark.parametrize("has_val_split", [True, False])
def test_large_images_that_differ_in_a_faint_defect_are_not_copies(tmp_path, has_val_split):
    background = np.array(Image.fromarray(generate_image(0) // 2 + 60).resize((768, 768)))
    images = {f"{index}.jpg": background.copy() for index in range(4)}
    for index, image in enumerate(images.values()):
        image[100 * index + 50 :, 200:][:8, :8] -= 40
    write_images(tmp_path / "s", {"a.jpg": images.pop("0.jpg")})
    write_images(tmp_path / "t", {"v.jpg": images.pop("1.jpg")}, ["train", "val"][has_val_split])
    write_images(tmp_path / "t", images)
    run_catalog_stage({"s": {}}, {"t": {}})
    names = PreparedDataset(ProjectPaths.from_environment().prepared / "targets/t").manifest.names
    assert (len(names["train"]), len(names["val"])) == (2, 1)


def test_oracle_does_not_train_on_the_val_images_of_another_target(tmp_path):
    for name, train_seed, val_seed in (("s", 0, 1), ("t", 2, 3), ("u", 3, 4)):
        write_images(tmp_path / name, {"a.jpg": generate_image(train_seed)})
        write_images(tmp_path / name, {"v.png": generate_image(val_seed)}, "val")
    run_catalog_stage({"s": {}}, {"t": {}, "u": {}})
    with pytest.raises(UserError, match="the target u holds images that the target t is scored"):
        run_catalog_stage({"s": {}}, {"t": {}, "u": {}}, oracle=True)


def test_one_video_is_both_source_and_target(tmp_path):
    frames = {f"{i:02}.png": frame for i, frame in enumerate(generate_video(0, 40))}
    write_images(tmp_path / "t", frames)
    run_catalog_stage({"t": {"train_share": 0.5}}, {"t": {}})
    catalog = read_catalog(ProjectPaths.from_environment())
    (source,), (target,) = (
        catalog.open_datasets(ProjectPaths.from_environment(), "sources"),
        catalog.open_datasets(ProjectPaths.from_environment(), "targets"),
    )
    selected = source.manifest.names["train"]
    trained = [selected[entry[1]] for entry in LabeledSplit([source], catalog.classes).locations]
    assert set(trained) == set(selected) & set(target.manifest.names["train"]) != set(selected)
    with pytest.raises(UserError, match=r"lower its train_share to 0\.8"):
        run_catalog_stage({"t": {"train_share": 0.9}}, {"t": {}})


@requires_shared_data
def test_camvid_dusk_sequence_is_split_into_blocks(tmp_path):
    root = SHARED / "data/camvid_dusk/train"
    splits = prepare_target(root, tmp_path / "out")
    assert len(splits["val"]) == 12 and len(splits["train"]) >= 40
    assert count_side_changes(sorted(p.name for p in (root / "images").iterdir()), splits) == 0


@pytest.mark.slow
@requires_shared_data
def test_no_real_dataset_is_mistaken_for_a_copy_of_a_val_split():
    names = ("camvid_day", "camvid_dusk", "kitti", "hrf", "chase_db1")
    datasets = {name: {"path": str(SHARED / "data" / name)} for name in names}
    run_catalog_stage(datasets, datasets, oracle=True)
    assert not any(
        dataset.manifest.near_val
        for dataset in read_catalog(ProjectPaths.from_environment()).open_datasets(
            ProjectPaths.from_environment(), "targets"
        )
    )
