"""Each format's files, read back without ddb's readers."""

import json
import zipfile
from contextlib import ExitStack

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.inference.annotation_export.base import ExportLabels
from ddb.inference.annotation_export.formats import WRITERS
from ddb.inference.annotation_export.regions import remove_small_regions

NAMES = ["<b>&amp;", "sign: stop, 50%", "Straße 道路", "=1+1"]
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def build_labels(names=NAMES):
    return ExportLabels(Classes(names=names, colors=["#000000"] * len(names)))


def sample_masks(seed=0):
    """Noise, which has single pixels and diagonal contacts, and blobs, which have nested holes."""
    rng = np.random.default_rng(seed)
    masks = [np.zeros((3, 2), np.uint8), np.full((1, 1), 4, np.uint8)]
    for label_count in (2, 3, 5) * 4:
        size = rng.integers(1, 40, 2).tolist()
        masks.append(rng.integers(0, label_count, size, np.uint8))
        surface = cv2.resize(rng.random((5, 5)), size, interpolation=cv2.INTER_CUBIC)
        masks.append(((8 * surface).astype(int) % label_count).astype(np.uint8))
    return masks


def build_rings():
    """A disk of label 1, with an unannotated hole that holds a disk of label 2."""
    mask = np.zeros((120, 130), np.uint8)
    for label, radius in ((1, 55), (0, 35), (2, 15)):
        cv2.circle(mask, (65, 60), radius, label, cv2.FILLED)
    return mask


def write_masks(directory, format_name, masks, tolerance=0, labels=None):
    """Returns the masks as the writer expects them to be read."""
    with ExitStack() as open_files:
        writer = WRITERS[format_name](directory, labels or build_labels(), tolerance, open_files)
        written = []
        for index, mask in enumerate(masks):
            Image.fromarray(mask).save(directory / writer.image_directory / f"{index}.png")
            written.append(writer.add_annotations(f"{index}.png", mask))
        writer.finish()
    return written


def read_with_pycocotools(directory):
    coco, masks = COCO(directory / "annotations/instances_default.json"), {}
    for image in coco.imgs.values():
        mask = masks[image["file_name"]] = np.zeros((image["height"], image["width"]), np.uint8)
        for annotation in coco.imgToAnns[image["id"]]:
            region = coco.annToMask(annotation).astype(bool)
            assert annotation["area"] == region.sum()
            mask[region] = 1 + NAMES.index(coco.cats[annotation["category_id"]]["name"])
    return masks


def read_with_pillow(directory):
    """labelme's rule: fill each polygon and its outline, in the order of the file."""
    masks = {}
    for path in directory.glob("*.json"):
        document = json.loads(path.read_bytes())
        canvas = Image.new("L", (document["imageWidth"], document["imageHeight"]))
        for shape in document["shapes"]:
            assert len(shape["points"]) >= 3
            label = ["__ignore__", *NAMES].index(shape["label"])
            ImageDraw.Draw(canvas).polygon(list(map(tuple, shape["points"])), label, label)
        masks[document["imagePath"]] = np.array(canvas)
    return masks


def read_with_labelme(directory):
    label_file = pytest.importorskip("labelme._label_file")
    utilities, masks = pytest.importorskip("labelme._utils"), {}
    values = {name: label for label, name in enumerate(["__ignore__", *NAMES])}
    for path in directory.glob("*.json"):
        annotation = label_file.read_label_file(filename=str(path))
        with Image.open(directory / annotation.image_path) as image:
            masks[annotation.image_path] = utilities.shapes_to_label(
                img_shape=image.size[::-1], shapes=annotation.shapes, label_name_to_value=values
            )[0]
    return masks


def read_with_datumaro(directory):
    """CVAT imports through this library."""
    datumaro, masks, format_name = pytest.importorskip("datumaro"), {}, "coco_instances"
    if (archive := directory / "cvat.zip").exists():
        directory, format_name = directory / "extracted", "voc_segmentation"
        with zipfile.ZipFile(archive) as file:
            file.extractall(directory)
    dataset = datumaro.Dataset.import_from(str(directory), format_name)
    categories = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        mask = masks[f"{item.id}.png"] = np.zeros(item.media.size, np.uint8)
        for annotation in item.annotations:
            if annotation.type == datumaro.AnnotationType.mask:
                mask[annotation.image > 0] = 1 + NAMES.index(categories[annotation.label].name)
    return masks


def read_by_color(directory):
    """CVAT's documented rule: a mask's color is that of a line in labelmap.txt."""
    rows = (directory / "labelmap.txt").read_text("utf-8").splitlines()[1:]
    labels = {row.rsplit(":", 3)[1]: row.rsplit(":", 3)[0] for row in rows}
    masks = {}
    with zipfile.ZipFile(directory / "cvat.zip") as archive:
        for stem in archive.read("ImageSets/Segmentation/default.txt").decode().split():
            assert f"JPEGImages/{stem}.png" in archive.namelist()
            colors = np.array(Image.open(archive.open(f"SegmentationClass/{stem}.png")))
            masks[f"{stem}.png"] = [
                [["background", *NAMES].index(labels[",".join(map(str, color))]) for color in row]
                for row in colors.tolist()
            ]
    return masks


@pytest.mark.parametrize(
    ("format_name", "read_masks"),
    [
        ("coco", read_with_pycocotools),
        ("coco", read_with_datumaro),
        ("labelme", read_with_pillow),
        ("labelme", read_with_labelme),
        ("cvat", read_by_color),
        ("cvat", read_with_datumaro),
    ],
)
def test_every_pixel_and_class_name_is_read_back(tmp_path, format_name, read_masks):
    masks = [*sample_masks(), build_rings()]
    written = write_masks(tmp_path, format_name, masks)
    actual = read_masks(tmp_path)
    assert len(actual) == len(masks)
    for index, expected in enumerate(masks):
        assert np.array_equal(actual[f"{index}.png"], expected)
        assert np.array_equal(written[index], expected)


@pytest.mark.parametrize(
    ("format_name", "read_masks"), [("coco", read_with_pycocotools), ("labelme", read_with_pillow)]
)
def test_simplified_polygons_keep_holes_and_stay_within_tolerance(
    tmp_path, format_name, read_masks
):
    expected = build_rings()
    (written,) = write_masks(tmp_path, format_name, [expected], tolerance=2)
    actual = read_masks(tmp_path)["0.png"]
    assert np.array_equal(actual, written)
    window = np.ones((7, 7), np.uint8)
    is_interior = cv2.erode(expected, window) == cv2.dilate(expected, window)
    assert np.array_equal(actual[is_interior], expected[is_interior])
    document = json.loads(next(tmp_path.rglob("*.json")).read_bytes())
    coordinate_counts = [np.size(shape["points"]) for shape in document.get("shapes", [])]
    coordinate_counts += [np.size(a["segmentation"]) for a in document.get("annotations", [])]
    assert 18 <= sum(coordinate_counts) <= 2 * 50


def test_coco_polygons_with_a_subpixel_tolerance_are_exact(tmp_path):
    masks = sample_masks(1)
    write_masks(tmp_path, "coco", masks, tolerance=0.01)
    actual = read_with_pycocotools(tmp_path)
    assert all(np.array_equal(actual[f"{i}.png"], mask) for i, mask in enumerate(masks))


def test_small_regions_are_merged_into_their_neighbors():
    mask = np.ones((12, 12), np.uint8)
    mask[:4, :4] = 2
    expected = mask.copy()
    mask[7:10, 6:11] = 3
    assert np.array_equal(remove_small_regions(mask, 2), expected)
    assert np.array_equal(remove_small_regions(mask, 0), mask)
    assert remove_small_regions(mask[:1, :1].copy(), 100).tolist() == [[2]]


def test_background_gets_a_shape_only_inside_another_shape(tmp_path):
    labels = build_labels(["ring", "Background", "disk"])
    assert labels.lookup_table[[0, 1, 2, 255]].tolist() == [1, 0, 2, 0]
    write_masks(tmp_path, "labelme", [build_rings()], labels=labels)
    shapes = json.loads((tmp_path / "0.json").read_bytes())["shapes"]
    assert [shape["label"] for shape in shapes] == ["ring", "_background_", "disk"]


def test_class_name_that_cvat_reads_as_a_comment_is_refused(tmp_path):
    with pytest.raises(UserError, match="'#1' as a comment; use --format coco"):
        write_masks(tmp_path, "cvat", [], labels=build_labels(["#1", "a"]))
