"""COCO files as tools export them, and as they get corrupted."""

import json
import re
from itertools import groupby

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from ddb.core.errors import UserError
from ddb.ingestion.annotations.coco_schema import decode_run_lengths
from ddb.ingestion.dataset_view import load_dataset
from tests.support.sample_datasets import save_array, write_photo, write_text

HEIGHT, WIDTH = 6, 8
LEFT_HALF = [[0, 0, 4, 0, 4, 6, 0, 6]]
LEFT_HALF_MASK = [[1] * 4 + [0] * 4] * 6


def build_document(segmentation=LEFT_HALF, **overrides):
    return {
        "images": [{"id": 1, "file_name": "a.png", "height": HEIGHT, "width": WIDTH}],
        "categories": [{"id": 1, "name": "object"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": segmentation}],
    } | overrides


def write_dataset(root, document, name="instances.json", image="images/a.png"):
    write_photo(root / image, (HEIGHT, WIDTH))
    write_text(root / name, json.dumps(document))
    return root


def build_encoding(counts, size=(HEIGHT, WIDTH)):
    return build_document({"size": size, "counts": counts})


def compress_run_lengths(mask):
    return coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()


TWO_IMAGES = [{"id": 1, "file_name": "a.png"}, {"id": "1", "file_name": "b.png"}]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_document([[0, 0, np.nan, 0, 4, 6]]), "segmentation[0][2] = nan"),
        (build_document([[0, 0, 4, 0, 4, -np.inf]]), "segmentation[0][5] = -inf"),
        (build_document([[0, 0, 1e12, 0, 4, 6]]), "less than or equal to 1000000"),
        (build_document([[0, 0, 9e5, 0, 4, 6]]), "900000 is far outside its 8x6 pixels"),
        (build_document([[0, 0, 800, 6] * 3000]), "perimeter is more than"),
        (build_document([[0, 0, None, 0, 4, 6]]), "segmentation[0][2] = None"),
        (build_document([[0, 0, 4, 0, 4, 6, 0]]), "has 7 coordinates"),
        (build_document([[0, 0, 0.5, 0, 0.5, 1]]), "fractions of the image size"),
        (build_document([[]]), "a box without a segmentation"),
        (build_encoding([10, 10]), "sum to 20, but `size` has 48"),
        (build_encoding([40, 40]), "sum to 80"),
        (build_encoding([50, -2]), "counts[1] = -2"),
        (build_encoding(compress_run_lengths(np.eye(5))), "sum to 25"),
        (build_encoding("0`"), "not a compressed run-length encoding"),
        (build_encoding("é"), "not a compressed run-length encoding"),
        (build_encoding("b1N"), "negative run length"),
        (build_encoding("o" * 20 + "0"), "more than 32 bits"),
        (build_encoding([0, 48], (WIDTH, HEIGHT)), "is in an image of [6, 8]"),
        (build_document(images=TWO_IMAGES), "a.png, b.png share the id 1"),
        (build_document(images=[{"id": n, "file_name": "a.png"} for n in (1, 2)]), "than once"),
        (build_document(categories=[{"id": 1, "name": n} for n in "xy"]), "x, y share the id 1"),
        (build_document(categories=[{"id": 2, "name": "x"}]), "has category 1, which is not"),
        (build_document(images=[{"id": 1}]), "images[0].file_name: Field required"),
        (build_document(images={}), "images: Input should be a valid list"),
    ],
)
def test_invalid_document_is_rejected_with_its_cause(tmp_path, document, message):
    with pytest.raises(UserError, match=re.escape(message)):
        list(load_dataset(write_dataset(tmp_path, document)))


def test_deep_nesting_is_reported(tmp_path):
    write_text(tmp_path / "instances.json", "[" * 10**6)
    with pytest.raises(UserError, match="not valid COCO JSON"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_compressed_run_lengths_match_pycocotools(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        runs = rng.integers(1, 10 ** rng.integers(1, 4), size=rng.integers(1, 12))
        column = np.repeat(np.arange(seed, seed + len(runs)) % 2, runs)
        expected = [0] * (seed % 2) + [len(list(run)) for _, run in groupby(column)]
        assert decode_run_lengths(compress_run_lengths(column[:, None])).tolist() == expected


@pytest.mark.parametrize(
    "document",
    [
        build_document([[-20, -20, 4, -20, 4, 50, -20, 50]]),
        build_encoding([0, 24, 24]),
        build_encoding(compress_run_lengths(LEFT_HALF_MASK)),
        build_document(images=[{"id": "1", "file_name": "a.png", "height": 6.0, "width": "8"}]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_equivalent_encodings_give_identical_masks(tmp_path, document, encoding):
    write_photo(tmp_path / "a.png", (HEIGHT, WIDTH))
    (tmp_path / "result.json").write_text(json.dumps(document), encoding)
    assert load_dataset(tmp_path)[0].mask.tolist() == LEFT_HALF_MASK


@pytest.mark.parametrize("size", [{}, {"height": None, "width": None}])
def test_missing_size_is_that_of_the_upright_image(tmp_path, size):
    images = [{"id": 1, "file_name": "a.png", **size}, {"id": 2, "file_name": "b.png", **size}]
    write_dataset(tmp_path, build_document(images=images))
    (exif := Image.Exif())[0x0112] = 6
    for name in ("a.png", "b.png"):
        save_array(tmp_path / "images" / name, np.zeros((WIDTH, HEIGHT, 3), np.uint8), exif=exif)
    masks = [sample.mask.tolist() for sample in load_dataset(tmp_path)]
    assert masks == [LEFT_HALF_MASK, [[0] * WIDTH] * HEIGHT]


@pytest.mark.parametrize(
    "backup", ["instances_old.json", "copy.json", "annotations/instances.json", "val.json"]
)
def test_two_files_that_list_one_image_are_both_named(tmp_path, backup):
    write_dataset(write_dataset(tmp_path, build_document()), build_document(), backup)
    with pytest.raises(UserError, match="list the same images") as error:
        load_dataset(tmp_path)
    assert all(str(tmp_path / name) in str(error.value) for name in ("instances.json", backup))


def test_mask_is_not_substituted_for_missing_image(tmp_path):
    save_array(tmp_path / "masks/a.png", np.array(LEFT_HALF_MASK, np.uint8))
    write_text(tmp_path / "instances.json", json.dumps(build_document()))
    with pytest.raises(UserError, match="looks like a mask"):
        load_dataset(tmp_path)


def test_files_of_other_tasks_are_not_treated_as_backups(tmp_path):
    for task in ("instances", "person_keypoints", "captions"):
        write_dataset(tmp_path, build_document(), f"annotations/{task}_train2017.json")
    assert len(load_dataset(tmp_path)) == 1


@pytest.mark.parametrize("root_name", ["my-project", "object"])
def test_only_an_unannotated_root_category_is_dropped(tmp_path, root_name):
    categories = [
        {"id": 0, "name": root_name, "supercategory": "none"},
        {"id": 1, "name": "object", "supercategory": root_name},
        {"id": 2, "name": "rare", "supercategory": root_name},
        {"id": 3, "name": "person", "supercategory": "person"},
    ]
    document = build_document(categories=categories)
    dataset = load_dataset(write_dataset(tmp_path, document, "train/_annotations.coco.json"))
    assert dataset.classes == ["background", "object", "rare", "person"]
    assert dataset[0].mask.tolist() == LEFT_HALF_MASK
    document["annotations"][0]["category_id"] = 0
    dataset = load_dataset(write_dataset(tmp_path, document, "train/_annotations.coco.json"))
    assert dataset.classes[dataset[0].mask[0, 0]] == root_name


def test_each_cvat_subset_has_its_own_images(tmp_path):
    for subset, counts in (("cam_A", [0, 48]), ("cam_B", [48])):
        name = f"annotations/instances_{subset}.json"
        write_dataset(tmp_path, build_encoding(counts), name, f"images/{subset}/a.png")
    masks = {sample.path.parent.name: sample.mask.mean() for sample in load_dataset(tmp_path)}
    assert masks == {"cam_A": 1, "cam_B": 0}
    (tmp_path / "images/cam_A/a.png").unlink()
    assert [sample.mask.mean() for sample in load_dataset(tmp_path)] == [0]
