"""The source images that are held out for the accuracy estimate."""

import numpy as np
import pytest

from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.data.prepared_dataset import LabeledSplit
from ddb.ingestion.splits.source_holdout import select_blocks
from tests.ingestion.test_leakage import generate_image, generate_video, write_images
from tests.support.catalog import run_catalog_stage


@pytest.fixture(autouse=True)
def enter_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "target", {"a.png": generate_image(1000)}, is_labeled=False)


def split_source(root, images, holdout_share):
    """The names of the source's training images and of its held-out images."""
    write_images(root / "source", images)
    classes = run_catalog_stage({"source": {}}, {"target": {}}, holdout_share=holdout_share)
    paths = ProjectPaths.from_environment()
    sources = read_catalog(paths).open_datasets(paths, "sources")
    names = sources[0].manifest.names["train"]
    splits = LabeledSplit(sources, classes), LabeledSplit(sources, classes, holdout=True)
    return [sorted(names[item[-1]] for item in split.locations) for split in splits]


@pytest.mark.parametrize(
    ("image_count", "holdout_share", "expected"), [(8, 0, 0), (8, 0.1, 1), (4, 0.3, 0)]
)
def test_held_out_images_are_not_trained_on(tmp_path, image_count, holdout_share, expected):
    images = {f"{index}.png": generate_image(index) for index in range(image_count)}
    trained, held_out = split_source(tmp_path, images, holdout_share)
    assert len(held_out) == expected and len({*trained, *held_out}) == image_count
    assert len(trained) == image_count - expected


def test_video_is_held_out_in_blocks_of_successive_frames(tmp_path):
    images = {f"{index:02}.png": frame for index, frame in enumerate(generate_video(0, 48))}
    _, held_out = split_source(tmp_path, images, 0.25)
    blocks = np.array([int(name[:2]) for name in held_out]).reshape(4, 3)
    assert (np.diff(blocks) == 1).all()


def test_small_source_beside_a_large_one_keeps_all_its_images(tmp_path):
    for name, seeds in (("large", range(24)), ("few", range(30, 40))):
        write_images(tmp_path / name, {f"{seed}.png": generate_image(seed) for seed in seeds})
    run_catalog_stage({"large": {}, "few": {}}, {"target": {}}, holdout_share=0.1)
    assert list(read_catalog(ProjectPaths.from_environment()).holdout) == ["large"]


def test_held_out_copy_of_a_target_val_image_is_still_a_leak(tmp_path):
    images = {f"{index}.png": generate_image(index) for index in range(8)}
    _, (name,) = split_source(tmp_path, images, 0.1)
    write_images(tmp_path / "target", {"copy.png": images[f"{name[0]}.png"]}, "val")
    with pytest.raises(UserError, match="is scored on"):
        run_catalog_stage({"source": {}}, {"target": {}}, holdout_share=0.1)


def test_rare_class_keeps_its_images_and_a_less_rare_one_is_represented():
    pixel_counts = np.zeros((20, 3), int)
    pixel_counts[:, 0], pixel_counts[:3, 1], pixel_counts[12:, 2] = 100, 5, 5
    assert select_blocks([[index] for index in range(20)], pixel_counts, 3) == [3, 4, 12]


@pytest.mark.parametrize("seed", range(20))
def test_every_class_keeps_most_of_its_pixels(seed):
    rng = np.random.default_rng(seed)
    pixel_counts = rng.geometric(0.01, (30, 5)) ** 2 * (rng.random((30, 5)) < rng.random(5))
    selected = select_blocks(np.arange(30).reshape(15, 2).tolist(), pixel_counts, 8)
    assert len(set(selected)) == len(selected) <= 8
    assert (pixel_counts[selected].sum(0) <= 0.3 * pixel_counts.sum(0)).all()
