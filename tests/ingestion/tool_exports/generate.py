"""Write the fixtures in this directory, and their expected masks, with each tool's own library.

The libraries are too large for the dev extra. Run it in an environment that has labelme 7.9.1,
supervision 0.34.5, ultralytics 8.4.277 and label-studio-sdk 2.1.6. All inputs are synthetic.
"""

import json
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import supervision
from label_studio_sdk.converter import brush
from label_studio_sdk.converter.utils import convert_annotation_to_yolo_obb
from labelme import _label_file as label_file
from labelme._utils import shapes_to_label
from PIL import Image
from ultralytics.data.converter import convert_segment_masks_to_yolo_seg

ROOT = Path(__file__).parent
HEIGHT, WIDTH = 45, 67
NAMES = ["background", "car", "road"]
RNG = np.random.default_rng(0)


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array.astype(np.uint8)).save(path, **options)
    return path


def write_image(path, **options):
    gradient = np.add.outer(2 * np.arange(HEIGHT), np.arange(WIDTH)) + RNG.integers(90)
    return save_image(path, gradient, **options)


def draw_points(count):
    return RNG.uniform(-3, (WIDTH + 3, HEIGHT + 3), (count, 2)).round(3).tolist()


def write_labelme(root):
    def build_shape(label, shape_type, points, mask=None):
        defaults = {"flags": {}, "description": "", "group_id": None, "locked": False}
        shape = {"label": label, "shape_type": shape_type, "points": points, "mask": mask}
        return defaults | shape | {"other_data": {}}

    patch = RNG.random((9, 12)) < 0.5
    drawings = {
        "areas": [
            build_shape("car", "circle", [[20.3, 18.6], [29.1, 25.2]]),
            build_shape("road", "polygon", draw_points(9)),
            build_shape("car", "rectangle", [[60.7, 40.2], [45.4, 22.9]]),
            build_shape("_background_", "polygon", [[48, 25], [57, 27], [52, 36]]),
            build_shape("__ignore__", "oriented_rectangle", [[4, 8], [10, 2], [13, 5], [7, 11]]),
            build_shape("car", "polygon", [[2, 42], [2, 42], [2, 42]]),
        ],
        "masks": [
            build_shape("car", "mask", [[5, 6], [16, 14]], patch),
            build_shape("road", "mask", [[-3.4, 38.6], [7.6, 46.6]], patch),
            build_shape("road", "mask", [[60, -2], [71, 6]], patch),
            build_shape("car", "mask", [[30, 20], [37, 25]], patch),
        ],
        "lines": [
            build_shape("road", "linestrip", draw_points(4)),
            build_shape("car", "line", draw_points(2)),
            build_shape("car", "point", [[50.5, 9.2]]),
        ],
        "rotated": [build_shape("car", "polygon", [[3, 5], [40, 9], [12, 60]])],
    }
    values = {"_background_": 0, "car": 1, "road": 2, "__ignore__": 255}
    for name, shapes in drawings.items():
        (exif := Image.Exif())[0x0112] = 6 if name == "rotated" else 1
        path = write_image(root / f"dataset/{name}.jpg", exif=exif)
        data = label_file.read_image_file(filename=str(path))
        size = (WIDTH, HEIGHT) if name == "rotated" else (HEIGHT, WIDTH)
        filename = str(path.with_suffix(".json"))
        label_file.write_label_file(
            filename=filename,
            annotation=label_file.Annotation(path.name, data, shapes, {}, {}),
            image_height=size[0],
            image_width=size[1],
            save_image_data=name == "rotated",
        )
        shapes = label_file.read_label_file(filename=filename).shapes
        labels, _ = shapes_to_label(img_shape=size, shapes=shapes, label_name_to_value=values)
        save_image(root / f"expected/{name}.png", labels)


def draw_objects():
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    cv2.ellipse(labels, (18, 20), (15, 9), RNG.uniform(0, 180), 0, 360, 1, -1)
    cv2.fillPoly(labels, [np.array([[38, 3], [66, 0], [66, 44], [50, 20], [40, 41]])], 2)
    return labels


def write_ultralytics(root):
    """The expected mask is the one that Ultralytics converted."""
    with tempfile.TemporaryDirectory() as directory:
        for name in ("a", "b"):
            write_image(root / f"dataset/images/train/{name}.png")
            labels = draw_objects()
            save_image(root / f"expected/{name}.png", labels)
            save_image(Path(directory, f"{name}.png"), labels)
        (root / "dataset/labels/train").mkdir(parents=True)
        convert_segment_masks_to_yolo_seg(directory, root / "dataset/labels/train", classes=2)
    settings = "path: ../datasets/streets\ntrain: images/train\nnames:\n  0: car\n  1: road\n"
    (root / "dataset/data.yaml").write_text(settings)


def write_supervision(root):
    """One label file is exported from masks. The other has fractional vertices."""
    paths = [root / "dataset" / name for name in ("images", "labels", "data.yaml")]
    with tempfile.TemporaryDirectory() as directory:
        image = str(write_image(Path(directory, "traced.png")))
        masks = draw_objects() == np.array([1, 2])[:, None, None]
        detections = supervision.Detections(
            supervision.mask_to_xyxy(masks), masks, class_id=np.array([0, 1])
        )
        dataset = supervision.DetectionDataset(NAMES[1:], [image], {image: detections})
        dataset.as_yolo(*map(str, paths))
    write_image(paths[0] / "drawn.png")
    rows = [[index % 2, *RNG.random(2 * (3 + index)).round(6)] for index in range(5)]
    (paths[1] / "drawn.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    for path, _, detections in supervision.DetectionDataset.from_yolo(*map(str, paths)):
        labels = np.zeros((HEIGHT, WIDTH))
        for index in np.argsort(-detections.area):
            labels[detections.mask[index]] = detections.class_id[index] + 1
        save_image(root / "expected" / Path(path).name, labels)


def write_label_studio(root):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    labels = draw_objects()
    labels[1, 1] = labels[-1, 0] = 1
    results = []
    for index in (1, 2):
        path = save_image(root / "mask.png", (labels == index) * 255)
        results += brush.image2annotation(str(path), NAMES[index], "tag", "image")["result"]
        path.unlink()
    for index, result in enumerate(results):
        result["id"] = f"region{index}"
    write_image(root / "dataset/images/brush.png")
    save_image(root / "expected/brush.png", labels)
    (root / "png").mkdir()
    flat = [result["value"] | size | {"type": result["type"]} for result in results]
    brush.save_brush_images_from_annotation(1, 7, 1, "tag", flat, root / "png", "png")
    data = {"image": "/data/upload/1/0a1b2c3d-brush.png"}
    task = {"id": 1, "data": data, "annotations": [{"id": 7, "result": results}]}
    (root / "dataset/project-1.json").write_text(json.dumps([task]))
    box = {"x": 40.5, "y": 8.25, "width": 45, "height": 30, "rotation": 35}
    corners = convert_annotation_to_yolo_obb(box | size, normalize=False)
    (root / "rotated_rectangle.json").write_text(json.dumps({"value": box, "corners": corners}))


if __name__ == "__main__":
    for write in (write_labelme, write_ultralytics, write_supervision, write_label_studio):
        shutil.rmtree(output := ROOT / write.__name__.removeprefix("write_"), ignore_errors=True)
        write(output)
