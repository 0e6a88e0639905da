"""Small datasets in every layout, built from the format specifications and not from ddb's tables.

The masks are vertical stripes. Each dataset's writer returns the class of each stripe.
"""

import json
import zlib

import cv2
import numpy as np
from PIL import Image

HEIGHT, STRIPE = 32, 2
IGNORED = None
STREET = (
    "road,sidewalk,building,wall,fence,pole,traffic light,traffic sign,vegetation,terrain,sky,"
    "person,rider,car,truck,bus,train,motorcycle,bicycle"
).split(",")
LABEL_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
CAMVID = "Sky Building Pole Road Pavement Tree SignSymbol Fence Car Pedestrian Bicyclist".split()


def build_stripes(codes, dtype=np.uint8):
    row = np.repeat(np.array(codes, dtype), STRIPE, axis=0)
    return np.repeat(row[None], HEIGHT, axis=0)


def save_array(path, array, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(array)
    if palette is not None:
        image.putpalette(np.array(palette, np.uint8).tobytes())
    image.save(path, **options)
    return path


def write_photo(path, shape):
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-4:]).encode()))
    return save_array(path, rng.integers(256, size=(*shape[:2], 3), dtype=np.uint8))


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, "utf-8")


def write_pairs(root, image, mask, array, splits=("train", "val"), palette=None, count=3):
    """`image` and `mask` are path templates with {split} and {n}."""
    for offset, split in enumerate(splits):
        for n in range(offset * count + 1, (offset + 1) * count + 1):
            write_photo(root / image.format(split=split, n=n), array.shape)
            if mask:
                save_array(root / mask.format(split=split, n=n), array, palette)


ANY_PALETTE = np.random.default_rng(0).integers(256, size=(256, 3))


def build_label_id_mask(count=34):
    return [dict(zip(LABEL_IDS, STREET, strict=True)).get(value) for value in range(count)]


def write_cityscapes(root):
    stem = "{split}/ulm/ulm_{n:06}_000019"
    image, mask = f"leftImg8bit/{stem}_leftImg8bit.png", f"gtFine/{stem}_gtFine_"
    for kind in ("labelTrainIds", "color", "instanceIds"):
        write_pairs(root, image, f"{mask}{kind}.png", build_stripes([0] * 34))
    write_pairs(
        root, image, f"{mask}labelIds.png", build_stripes(range(34)), ("train", "val", "test")
    )
    return build_label_id_mask()


def write_gta5(root):
    mask = build_stripes(range(36))
    write_pairs(root, "images/{n:05}.png", "labels/{n:05}.png", mask, ["all"], ANY_PALETTE)
    save_array(root / "labels/00001_labelTrainIds.png", mask)
    return build_label_id_mask(36)


def write_synthia(root):
    labels = np.dstack(
        [build_stripes([0] * 23), build_stripes([9] * 23), build_stripes(range(23))]
    ).astype(np.uint16)
    (root / "RAND_CITYSCAPES/GT/LABELS").mkdir(parents=True)
    for n in range(3):
        write_photo(root / f"RAND_CITYSCAPES/RGB/{n:07}.png", labels.shape)
        cv2.imwrite(str(root / f"RAND_CITYSCAPES/GT/LABELS/{n:07}.png"), labels)  # BGR order
    train_ids = "- 10 2 0 1 4 8 5 13 7 11 18 17 - - 6 9 12 14 15 16 3 -".split()
    return [IGNORED if index == "-" else STREET[int(index)] for index in train_ids]


def write_synscapes(root):
    write_pairs(
        root / "Synscapes",
        "img/rgb/{n}.png",
        "img/class/{n}.png",
        build_stripes(range(34)),
        ["all"],
    )
    save_array(root / "Synscapes/img/class/1_gt_labelTrainIds.png", build_stripes(range(34)))
    write_photo(root / "Synscapes/img/rgb-2k/1.png", (64, 128))
    return build_label_id_mask()


def _write_mapillary(root, labels, train_ids):
    names = [IGNORED if index == "-" else STREET[int(index)] for index in train_ids.split()]
    image, mask = "{split}/images/x{n}_Q.jpg", "{split}/" + labels + "/x{n}_Q.png"
    write_pairs(
        root, image, mask, build_stripes(range(len(names))), ("training", "validation"), ANY_PALETTE
    )
    return names


def write_mapillary_1_2(root, labels="v1.2/labels"):
    return _write_mapillary(
        root,
        labels,
        "- - 1 4 - - 3 0 0 1 0 1 - 0 0 1 - 2 - 11 12 12 12 0 0 - - 10 - 9 8 - - - - - - - - - "
        "- - - - 5 5 7 5 6 7 7 - 18 - 15 13 - 17 16 - - 14 - - - -",
    )


def write_mapillary_older(root):
    write_text(root / "config.json", "{}")
    return write_mapillary_1_2(root, "labels")


def write_mapillary_2_0(root):
    return _write_mapillary(
        root,
        "v2.0/labels",
        "- - - - 1 4 - - - - - - 3 0 0 1 - 0 0 1 - 0 - 0 1 - - 2 - - 11 11 12 12 12 "
        + "0 " * 24
        + "- - 10 - 9 8 "
        + "- " * 19
        + "5 5 5 7 5 - 6 6 6 6 6 6 7 7 7 7 7 7 7 7 - 18 - 15 13 - 17 16 - - 14 - - - - - - - - -",
    )


TRAIN_IDS = build_stripes([*range(19), 255])


def _write_adverse_conditions(root, directory, labeled_splits=("train", "val")):
    stem = directory + "/GOPR0356/GOPR0356_frame_{n:06}"
    write_pairs(root, f"rgb_anon/{stem}_rgb_anon.png", None, TRAIN_IDS)
    for split in labeled_splits:
        for n in (1, 2, 3) if split == "train" else (4, 5, 6):
            for kind in ("labelTrainIds", "labelIds", "invGray"):
                mask = TRAIN_IDS if kind == "labelTrainIds" else TRAIN_IDS * 0
                save_array(root / f"gt/{stem}_gt_{kind}.png".format(split=split, n=n), mask)
    reference_stem = stem.replace("{split}", "{split}_ref")
    write_pairs(root, f"rgb_anon/{reference_stem}_rgb_ref_anon.png", None, TRAIN_IDS)
    return [*STREET, IGNORED]


def write_acdc(root):
    _write_adverse_conditions(root, "fog/{split}")
    return _write_adverse_conditions(root, "night/{split}")


def write_acdc_merged(root):
    return _write_adverse_conditions(root, "{split}")


def write_dark_zurich(root):
    write_pairs(root, "rgb_anon/train/day/GOPR1/GOPR1_frame_{n:06}_rgb_anon.png", None, TRAIN_IDS)
    return _write_adverse_conditions(root, "{split}/night", labeled_splits=["val"])


def write_bdd100k(root, suffix=""):
    mask = "labels/sem_seg/masks/{split}/0a-{n}" + suffix + ".png"
    write_pairs(root / "bdd100k", "images/10k/{split}/0a-{n}.jpg", mask, TRAIN_IDS)
    save_array(root / "bdd100k" / mask.format(split="train", n=99), TRAIN_IDS)
    return [*STREET, IGNORED]


def write_camvid_11(root):
    splits = ("train", "val", "test")
    write_pairs(
        root,
        "{split}/0001TP_{n}.png",
        "{split}annot/0001TP_{n}.png",
        build_stripes(range(12)),
        splits,
    )
    return [*CAMVID, IGNORED]


def write_camvid_32(root, image="701_StillsRaw_full", mask="LabeledApproved_full", splits=("all",)):
    rows = (
        "64,128,64:9 192,0,128:1 0,128,192:10 0,128,64:1 128,0,0:1 64,0,128:8 64,0,192:9 "
        "192,128,64:9 192,192,128:2 64,64,128:7 128,0,192:3 192,0,64:3 128,128,64:6 192,0,192:10 "
        "128,64,64:8 64,192,128:4 64,64,0:9 128,64,128:3 128,128,192:4 0,0,192:4 192,128,128:6 "
        "128,128,128:0 64,128,192:8 0,0,64:2 0,64,64:6 192,64,128:8 128,128,0:5 192,128,192:8 "
        "64,0,64:1 192,192,0:5 0,0,0:11 64,192,0:1 17,17,18:11"
    )
    colors, classes = zip(*(row.split(":") for row in rows.split()), strict=True)
    array = build_stripes([[int(part) for part in color.split(",")] for color in colors])
    write_pairs(root, image + "/Seq_{n}.png", mask + "/Seq_{n}_L.png", array, splits)
    return [[*CAMVID, IGNORED][int(index)] for index in classes]


def write_loveda(root):
    for area in ("Urban", "Rural"):
        image, mask = (f"{{split}}/{area}/{kind}_png/{{n}}.png" for kind in ("images", "masks"))
        write_pairs(root, image, mask, build_stripes(range(8)), ("Train", "Val"))
    return [IGNORED, "background", "building", "road", "water", "barren", "forest", "agriculture"]


def write_folder_layout(
    root, image="{split}/images/{n}.png", mask="{split}/masks/{n}.png", splits=("train", "val")
):
    write_pairs(root, image, mask, build_stripes([0, 1, 2, 9] * 4), splits)
    write_text(root / "classes.csv", "name,value\nsky,0\nroad,1\nroad,2\nignore,9\n")
    return ["sky", "road", "road", IGNORED] * 4


def write_cvat(root, grayscale=False):
    mask = build_stripes([0, 1, 2] if grayscale else [(0, 255, 0), (0, 0, 0), (9, 8, 7)])
    write_pairs(root, "JPEGImages/a/{n}.PNG", "SegmentationClass/a/{n}.png", mask, ["all"])
    save_array(root / "SegmentationObject/a/1.png", mask)
    write_text(root / "ImageSets/Segmentation/default.txt", "a/1\na/2\na/3\n")
    rows = "# label:color_rgb:parts:actions\nbackground:0,255,0::\ncat:0,0,0::\nsign:stop:9,8,7::\n"
    write_text(root / "labelmap.txt", rows)
    return ["background", "cat", "sign:stop"]


def write_roboflow(root):
    stem = "{split}/p{n}_jpg.rf.0f"
    write_pairs(
        root,
        f"{stem}.jpg",
        f"{stem}_mask.png",
        build_stripes([0, 1, 2]),
        ("train", "valid", "test"),
    )
    for split in ("train", "valid", "test"):
        write_text(
            root / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, Road\n2, a b"
        )
    return ["background", "Road", "a b"]


def _write_voc_layout(root, values, splits):
    palette = np.zeros((256, 3))
    palette[[1, 2, 15, 255]] = [(128, 0, 0), (0, 128, 0), (192, 128, 128), (224, 224, 192)]
    write_pairs(
        root,
        "JPEGImages/{n}.jpg",
        "SegmentationClass/{n}.png",
        build_stripes(values),
        splits,
        palette,
    )


def write_voc(root):
    root = root / "VOCdevkit/VOC2012"
    _write_voc_layout(root, [0, 1, 15, 255], ("train", "val"))
    write_photo(root / "JPEGImages/only_for_detection.jpg", (8, 8))
    for split, names in {"train": "1\n2\n3", "val": "4\n5\n6", "trainval": "1\n4"}.items():
        write_text(root / f"ImageSets/Segmentation/{split}.txt", names)
    return ["background", "aeroplane", "person", IGNORED]


def write_labelme(root):
    _write_voc_layout(root, [0, 1, 2, 255], ["all"])
    write_text(root / "class_names.txt", "_background_\nleaf\nstem")
    return ["background", "leaf", "stem", IGNORED]


def write_coco(
    root, image="{split}2017/{n}.jpg", document="annotations/instances_{split}2017.json"
):
    def build_rectangle(start, stop):
        left, right = start * STRIPE, stop * STRIPE
        return [[left, 0, right, 0, right, HEIGHT, left, HEIGHT]]

    stripe_area = HEIGHT * STRIPE
    rle = {"size": [HEIGHT, 5 * STRIPE], "counts": [4 * stripe_area, stripe_area]}
    write_pairs(root, image, None, build_stripes(range(5)))
    for split, image_ids in {"train": (1, 2, 3), "val": (4, 5, 6)}.items():
        size = {"height": HEIGHT, "width": 5 * STRIPE}
        content = {
            "categories": [{"id": 300, "name": "cat"}, {"id": 7, "name": "sofa"}],
            "images": [{"id": n, "file_name": f"{n}.jpg", **size} for n in image_ids],
            "annotations": [
                {"id": 1, "image_id": n, "category_id": category, "segmentation": segmentation}
                for n in image_ids
                for category, segmentation in (
                    (300, build_rectangle(2, 3)),
                    (7, build_rectangle(1, 4)),
                    (300, rle),
                )
            ],
        }
        write_text(root / document.format(split=split), json.dumps(content))
    return ["background", "sofa", "cat", "sofa", "cat"]


def _write_sidecars(root, image, sidecar, build_text):
    write_pairs(root, image, None, build_stripes(range(3)))
    for n in range(1, 7):
        keys = {"split": "train" if n < 4 else "val", "n": n}
        write_text(root / sidecar.format(**keys), build_text(image.format(**keys)))
    return ["background", "car", "background"]


def write_yolo(root):
    write_text(root / "data.yaml", "names: [car]")
    row = f"0 {2 / 6} 0 {3 / 6} 0 {3 / 6} 1 {2 / 6} 1"
    return _write_sidecars(root, "{split}/images/{n}.jpg", "{split}/labels/{n}.txt", lambda _: row)


def write_labelme_json(root):
    shape = {"label": "car", "points": [[2, 0], [3, 0], [3, HEIGHT], [2, HEIGHT]]}
    content = json.dumps({"shapes": [shape]})
    return _write_sidecars(root, "{split}/{n}.jpg", "{split}/{n}.json", lambda _: content)


def write_label_studio(root):
    box = {"x": 100 / 3, "y": 0, "width": 100 / 3, "height": 100, "rectanglelabels": ["car"]}
    task = {"annotations": [{"result": [{"value": box}]}]}
    return _write_sidecars(
        root,
        "{split}/{n}.jpg",
        "tasks/{n}.json",
        lambda image: json.dumps(task | {"data": {"image": image}}),
    )


def write_binary_masks(root):
    for name, codes in (("car", [0, 255, 0]), ("road", [0, 0, 255])):
        mask = f"{{split}}/masks/{name}/{{n}}.png"
        write_pairs(root, "{split}/images/{n}.jpg", mask, build_stripes(codes))
    return ["background", "car", "road"]


def write_nnunet(root):
    write_pairs(root, "imagesTr/c{n}_0000.png", "labelsTr/c{n}.png", build_stripes([0, 1]), ["all"])
    write_text(root / "dataset.json", json.dumps({"labels": {"background": 0, "liver": 1}}))
    return ["background", "liver"]


def _bind_arguments(writer, *arguments, **options):
    return lambda root: writer(root, *arguments, **options)


# name: (writer, expected layout, train image count, val image count)
SAMPLE_DATASETS = {
    "cityscapes": (write_cityscapes, "cityscapes", 3, 3),
    "gta5": (write_gta5, "gta5", 3, 0),
    "synthia": (write_synthia, "synthia", 3, 0),
    "synscapes": (write_synscapes, "synscapes", 3, 0),
    "mapillary": (write_mapillary_1_2, "mapillary-1.2", 3, 3),
    "mapillary_older": (write_mapillary_older, "mapillary-1.2", 3, 3),
    "mapillary_2_0": (write_mapillary_2_0, "mapillary-2.0", 3, 3),
    "acdc": (write_acdc, "acdc", 6, 6),
    "acdc_merged": (write_acdc_merged, "acdc", 3, 3),
    "dark_zurich": (write_dark_zurich, "dark-zurich", 3, 3),
    "bdd100k": (write_bdd100k, "bdd100k", 3, 3),
    "bdd100k_train_id": (_bind_arguments(write_bdd100k, "_train_id"), "bdd100k", 3, 3),
    "camvid_11": (write_camvid_11, "camvid-11", 3, 3),
    "camvid_32": (write_camvid_32, "camvid-32", 3, 0),
    "camvid_split": (
        _bind_arguments(write_camvid_32, "{split}", "{split}_labels", ("train", "val")),
        "camvid-32",
        3,
        3,
    ),
    "loveda": (write_loveda, "loveda", 6, 6),
    "folder": (write_folder_layout, "folder", 3, 3),
    "folder_by_kind": (
        _bind_arguments(write_folder_layout, "images/{split}/{n}.png", "masks/{split}/{n}.png"),
        "folder",
        3,
        3,
    ),
    "plain_pair": (
        _bind_arguments(write_folder_layout, "Images/{n}.png", "Masks/{n}_m.png", ["all"]),
        "folder",
        3,
        0,
    ),
    "cvat": (write_cvat, "cvat", 3, 0),
    "cvat_grey": (_bind_arguments(write_cvat, grayscale=True), "cvat", 3, 0),
    "roboflow": (write_roboflow, "roboflow", 3, 3),
    "voc": (write_voc, "voc", 3, 3),
    "labelme": (write_labelme, "labelme", 3, 0),
    "yolo": (write_yolo, "yolo", 3, 3),
    "labelme_json": (write_labelme_json, "labelme-json", 3, 3),
    "label_studio": (write_label_studio, "label-studio", 3, 3),
    "binary_masks": (write_binary_masks, "binary-masks", 3, 3),
    "nnunet": (write_nnunet, "nnunet", 3, 0),
    "coco": (write_coco, "coco", 3, 3),
    "coco_roboflow": (
        _bind_arguments(write_coco, "{split}/{n}.jpg", "{split}/_annotations.coco.json"),
        "coco",
        3,
        3,
    ),
    "coco_cvat": (
        _bind_arguments(write_coco, "images/{split}/{n}.jpg", "annotations/instances_{split}.json"),
        "coco",
        3,
        3,
    ),
}
