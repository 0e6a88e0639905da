"""Label Studio's exports."""

import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ddb.ingestion.annotations.brush_codec import decode_brush_opacity
from ddb.ingestion.dataset_view import load_dataset
from tests.support.annotations import (
    SIZE,
    TOOL_EXPORTS,
    assert_matches_expected,
    build_mask,
    collect_problems,
    list_splits,
    read_masks,
    write_json,
    write_photos,
    write_rotated_photo,
)
from tests.support.sample_datasets import write_photo, write_text

EXPORT = TOOL_EXPORTS / "label_studio"
POINTS = [[25, 25], [75, 25], [75, 50], [25, 50]]
POLYGON = {"points": POINTS, "polygonlabels": ["car"]}
EXPECTED = build_mask((1, 5, 10, 10, 30))


def build_annotation(*values, size=SIZE, **keys):
    common = {"to_name": "image", "original_height": size[0], "original_width": size[1]}
    return {"result": [common | {"value": value} for value in values]} | keys


def write_export(root, *annotations, url="/data/upload/3/0a1b2c3d-1.jpg", name="export.json"):
    write_json(root / name, [{"id": 1, "data": {"image": url}, "annotations": annotations}])


def pack_bits(*fields):
    """Each field is (value, bit count)."""
    bits = "".join(f"{value:0{count}b}" for value, count in fields)
    return list(np.packbits([int(bit) for bit in bits]).tobytes())


def build_rle(value_count, *fields):
    return pack_bits((value_count, 32), (7, 5), (2, 4), (3, 4), (7, 4), (15, 4), *fields)


def test_brushes_equal_the_masks_that_the_sdk_encoded():
    assert_matches_expected(EXPORT / "dataset", EXPORT / "expected")


def test_png_export_is_paired_through_the_task_list(tmp_path):
    root = shutil.copytree(EXPORT / "dataset", tmp_path / "data")
    shutil.copytree(EXPORT / "png", root / "png")
    assert_matches_expected(root, EXPORT / "expected")
    write_json(root / "project-1.json", [{"id": 1, "data": {"image": "brush.png"}}])
    assert_matches_expected(root, EXPORT / "expected")
    assert collect_problems(root) == []
    (root / "project-1.json").unlink()
    assert "add the project's JSON export" in collect_problems(root)[0]


def test_literal_runs_of_the_browser_encoder_are_decoded():
    # 2 zeros, the 7 values 1 to 7, and 3 nines: the alpha values are the 4th, 8th and 12th.
    literal = [(0, 1), (0, 2), (6, 3), *((value, 8) for value in range(1, 8))]
    rle = build_rle(12, (1, 1), (0, 2), (1, 3), (0, 8), *literal, (1, 1), (1, 2), (2, 4), (9, 8))
    assert decode_brush_opacity(bytes(rle), (1, 3)).tolist() == [[2, 6, 9]]


def test_rotated_rectangle_has_the_corners_that_the_sdk_computes(tmp_path):
    fixture, size = json.loads((EXPORT / "rotated_rectangle.json").read_text()), (45, 67)
    write_photo(tmp_path / "1.jpg", size)
    points = (np.array(fixture["corners"]) * 100 / size[::-1]).tolist()
    masks = []
    for value in (fixture["value"] | {"rectanglelabels": ["car"]}, POLYGON | {"points": points}):
        write_export(tmp_path, build_annotation(value, size=size))
        masks.append(load_dataset(tmp_path)[0].mask)
    assert masks[0].sum() > 300 and np.array_equal(*masks)


def test_rotated_ellipse_follows_its_equation(tmp_path):
    write_photos(tmp_path, "1.jpg")
    ellipse = {"x": 50, "y": 50, "radiusX": 35, "radiusY": 25, "rotation": 30}
    write_export(tmp_path, build_annotation(ellipse | {"ellipselabels": ["car"]}))
    rows, columns = np.indices(SIZE) + 0.5
    offsets = (columns - 20 + 1j * (rows - 10)) * np.exp(-1j * np.pi / 6)
    radii = np.hypot(offsets.real / 14, offsets.imag / 5)
    mask = load_dataset(tmp_path)[0].mask
    assert mask[radii < 0.96].all() and not mask[radii > 1.04].any()


def encode_bitmask():
    rgba = np.zeros((*SIZE, 4), np.uint8)
    rgba[..., 3] = 255 * EXPECTED
    Image.fromarray(rgba).save(buffer := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


@pytest.mark.parametrize(
    "values",
    [
        [POLYGON, {"choices": ["day"]}, {"x": 9, "y": 9, "width": 1, "keypointlabels": ["eye"]}],
        [{"x": 25, "y": 25, "width": 50, "height": 25, "rectanglelabels": ["car"]}],
        [{"points": POINTS}, {"points": POINTS, "labels": ["car"]}],
        [{"imageDataURL": encode_bitmask(), "bitmasklabels": ["car"]}],
    ],
)
def test_each_tool_gives_the_same_pixels(tmp_path, values):
    write_photos(tmp_path, "1.jpg")
    results = build_annotation(*values)["result"]
    write_export(tmp_path, {"result": [r | {"id": "a", "image_rotation": 90} for r in results]})
    np.testing.assert_equal(read_masks(tmp_path), {"1.jpg": EXPECTED})
    assert load_dataset(tmp_path).classes == ["background", "car"]


def test_json_min_is_read(tmp_path):
    write_photos(tmp_path, "1.jpg", "2.jpg")
    region = POLYGON | {"original_width": 40, "original_height": 20}
    rows = [{"image": "1.jpg", "id": 1, "label": [region], "annotation_id": 4}]
    write_json(tmp_path / "min.json", [*rows, {"image": "2.jpg", "id": 2}])
    np.testing.assert_equal(read_masks(tmp_path), {"1.jpg": EXPECTED, "2.jpg": None})


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("images/my photo (1).jpg", "/data/upload/3/0a1b2c3d-my_photo_1.jpg"),
        ("upload/3/0a1b2c3d-a.jpg", "/data/upload/3/0a1b2c3d-a.jpg"),
        ("images/99ffaa00__0a1b2c3d-a.jpg", "/data/upload/3/0a1b2c3d-a.jpg"),
        ("site/größe+1.jpg", "/data/local-files/?d=data/site/gr%C3%B6%C3%9Fe+1.jpg"),
        ("site/a.jpg", "/data/local-files/?d=data%5Csite%5Ca.jpg"),
        ("100%25.jpg", "s3://bucket/100%25.jpg"),
        ("site/a.jpg", "https://example.invalid/site/a.jpg?signature=1"),
        ("site/a.jpg", "/tasks/1/resolve/?fileuri=czM6Ly9iL3NpdGUvYS5qcGc="),
    ],
)
def test_url_is_matched_to_a_local_file(tmp_path, name, url):
    write_photos(tmp_path, name, "other/a.jpg")
    write_export(tmp_path, build_annotation(POLYGON), url=url)
    np.testing.assert_equal(read_masks(tmp_path), {name: EXPECTED, "other/a.jpg": None})
    assert collect_problems(tmp_path) == collect_problems(tmp_path, layout="label-studio") == []


@pytest.mark.parametrize(
    ("first", "second", "label"),
    [
        ({"updated_at": "2026-02-01"}, {"updated_at": "2026-01-01"}, "first"),
        ({}, {}, "second"),
        ({"ground_truth": True}, {"updated_at": "2026-01-01"}, "first"),
        ({}, {"was_cancelled": True}, "first"),
    ],
)
def test_one_of_several_annotations_is_used(tmp_path, first, second, label):
    write_photos(tmp_path, "1.jpg")
    write_export(
        tmp_path,
        build_annotation(POLYGON | {"polygonlabels": ["first"]}, **first),
        build_annotation(POLYGON | {"polygonlabels": ["second"]}, **second),
    )
    assert load_dataset(tmp_path).classes == ["background", label]


def test_predictions_and_cancelled_annotations_are_not_labels(tmp_path):
    write_photos(tmp_path, "0.jpg", "1.jpg", "2.jpg", "3.jpg")
    tasks = [
        {"annotations": [build_annotation(POLYGON)]},
        {"annotations": [], "predictions": [build_annotation(POLYGON)]},
        {"annotations": [build_annotation(POLYGON, was_cancelled=True)]},
        {"annotations": [build_annotation()]},
    ]
    tasks = [task | {"data": {"image": f"{index}.jpg"}} for index, task in enumerate(tasks)]
    write_json(tmp_path / "export.json", tasks)
    masks = list(read_masks(tmp_path).values())
    np.testing.assert_equal(masks, [EXPECTED, None, None, build_mask()])


def test_export_without_any_region_is_reported(tmp_path):
    write_photos(tmp_path, "1.jpg")
    write_export(tmp_path, build_annotation({"choices": ["night"]}, was_cancelled=False))
    (problem,) = collect_problems(tmp_path)
    assert "no submitted region" in problem


def test_export_file_names_the_split(tmp_path):
    for split in ("train", "val"):
        write_photos(tmp_path, f"images/{split[0]}.jpg")
        write_export(
            tmp_path, build_annotation(POLYGON), url=f"{split[0]}.jpg", name=f"{split}.json"
        )
    assert list_splits(tmp_path) == {"images/t.jpg": "train", "images/v.jpg": "val"}


def test_json_and_coco_exports_of_a_rotated_photo_are_upright(tmp_path):
    expected = build_mask((1, 10, 20, 5, 15), size=(40, 20))
    write_rotated_photo(tmp_path / "1.jpg")
    write_export(tmp_path, build_annotation(POLYGON, size=(40, 20)))
    np.testing.assert_equal(load_dataset(tmp_path)[0].mask, expected)
    polygon = (np.array(POINTS) * (0.4, 0.2)).ravel().tolist()
    document = {
        "images": [{"id": 0, "width": 40, "height": 20, "file_name": "1.jpg"}],
        "categories": [{"id": 0, "name": "car"}],
        "annotations": [{"image_id": 0, "category_id": 0, "segmentation": [polygon]}],
        "info": {"contributor": "Label Studio"},
    }
    write_json(tmp_path / "export.json", document)
    np.testing.assert_equal(load_dataset(tmp_path)[0].mask, expected)


def test_earlier_export_is_not_merged(tmp_path):
    write_photos(tmp_path, "1.jpg")
    for name in ("may.json", "june.json"):
        write_export(tmp_path, build_annotation(POLYGON), name=name)
    assert "have several tasks for 1.jpg" in collect_problems(tmp_path)[0]


BRUSH, RUN = {"brushlabels": ["car"]}, [(1, 1), (3, 2)]


@pytest.mark.parametrize(
    ("value", "size", "message"),
    [
        (POLYGON | {"points": [[float("nan"), 1]]}, SIZE, "value.points[0][0] = nan"),
        (POLYGON | {"points": [[9e5, 1], [1, 1], [2, 5]]}, SIZE, "far outside"),
        (POLYGON | {"polygonlabels": []}, SIZE, "needs one label"),
        (POLYGON | {"polygonlabels": ["a", "b"]}, SIZE, "has ['a', 'b']"),
        (POLYGON, (40, 20), "labels an image of 20x40"),
        ({"vertices": [], "vectorlabels": ["car"]}, SIZE, "`vertices`"),
        (BRUSH | {"rle": [999]}, SIZE, "value.rle"),
        (BRUSH | {"rle": build_rle(2**32 - 1)}, SIZE, "holds 4294967295 values"),
        (BRUSH | {"rle": build_rle(3_200_000_000)}, (20_000, 40_000), "size is given as"),
        (BRUSH | {"rle": build_rle(3200, *RUN, (99, 16), (1, 8))}, SIZE, "ends before"),
        (BRUSH | {"rle": build_rle(3200, *RUN, (9999, 16), (1, 8))}, SIZE, "continues after"),
    ],
)
def test_invalid_region_is_one_problem(tmp_path, value, size, message):
    write_photos(tmp_path, "1.jpg")
    write_export(tmp_path, build_annotation(value, size=size))
    (problem,) = collect_problems(tmp_path)
    assert message in problem


def test_truncated_export_is_one_problem(tmp_path):
    write_photos(tmp_path, "1.jpg")
    write_export(tmp_path, build_annotation(POLYGON))
    write_text(tmp_path / "export.json", (tmp_path / "export.json").read_text()[:-9])
    (problem,) = collect_problems(tmp_path)
    assert "export.json is not valid Label Studio JSON" in problem


def test_task_of_a_missing_image_does_not_label_its_namesake(tmp_path):
    write_photos(tmp_path, "day/2.jpg", "night/1.jpg")
    write_export(tmp_path, build_annotation(POLYGON), url="/data/local-files/?d=day/1.jpg")
    assert read_masks(tmp_path) == {"day/2.jpg": None, "night/1.jpg": None}
    assert "masks without an image: day/1.jpg" in collect_problems(tmp_path)[0]
