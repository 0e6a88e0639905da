"""The table of supported directory layouts. Earlier rows are tried first.

Directories are patterns for `find_paths`. A layout with several variants has a row for each.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.ingestion.class_tables import benchmark_tables as tables
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.class_tables.table_files import (
    build_pascal_table,
    read_class_csv,
    read_class_names,
    read_labelmap,
)
from ddb.ingestion.class_tables.training_configs import read_nnunet_labels
from ddb.ingestion.dataset_index import RepairPolicy
from ddb.ingestion.decoding.image_decoder import read_pixels
from ddb.ingestion.layouts.file_discovery import find_paths, walk_files

TRAIN_PATTERN, VAL_PATTERN = "train|training", "val|valid|validation"
MASKS_PATTERN = "masks?|labels?|annotations?|gt|ann_dir"
IMAGES_PATTERN = "images?|imgs?|img_dir"
MMSEGMENTATION_MASKS = "ann_dir|annotations"
CLASSES_CSV, LEGEND_CSV = r"classes\.csv", r"legend\.csv"
VOC_RED, ROAD_PURPLE = [128, 0, 0], [128, 64, 128]


@dataclass(frozen=True)
class Layout:
    name: str
    images: str  # {} is the split's directory; without it there are no splits
    masks: str
    table: ClassTable | Callable[[Path], ClassTable]  # or the reader of `class_file`
    class_file: str | None = None
    splits: tuple[str, str] = (TRAIN_PATTERN, VAL_PATTERN)
    image_suffix: str = ""
    mask_suffix: str | None = ""  # None: infer it
    split_lists: str | None = None  # a directory of text files that list each split's images
    repairs: RepairPolicy = field(default_factory=RepairPolicy)
    # Identifies the layout where directory names are too common: a path pattern or a predicate.
    marker: str | Callable[["Layout", Path], bool] = ""
    archives: str = ""  # the directories that result from extracting each archive separately

    def find_paths(
        self, root: Path, pattern: str, subset: str | None = None
    ) -> list[tuple[str, Path]]:
        in_archives = (
            find_paths(root, f"{self.archives}/{pattern}", subset) if self.archives else []
        )
        return find_paths(root, pattern, subset) + in_archives

    def has_marker(self, root: Path) -> bool:
        return (
            bool(self.find_paths(root, self.marker))
            if isinstance(self.marker, str)
            else self.marker(self, root)
        )


def _is_gta5(layout: Layout, root: Path) -> bool:
    """Numbered palette PNGs that have Cityscapes' colors, or hold several of its ids."""
    labels = (
        path
        for _, directory in layout.find_paths(root, "labels")
        for _, path in walk_files(directory)
    )
    numbered = (path for path in labels if re.fullmatch(r"\d{5}\.png", path.name))
    for path in islice(numbered, 5):
        with suppress(UserError):
            values, palette, *_ = read_pixels(path)
            if palette is None or palette[1].tolist() == VOC_RED:
                return False
            ids = [
                value
                for value in np.unique(values)
                if tables.GTA5.values.get(value, IGNORE_INDEX) != IGNORE_INDEX
            ]
            if palette[7].tolist() == ROAD_PURPLE or len(ids) >= 3:
                return True
    return False


def _build_generic_layout(images: str, masks: str, marker: str) -> Layout:
    return Layout(
        "folder", images, masks, read_class_csv, CLASSES_CSV, mask_suffix=None, marker=marker
    )


def _build_generic_layouts(marker: str) -> list[Layout]:
    return [
        _build_generic_layout("{}/" + IMAGES_PATTERN, "{}/" + MASKS_PATTERN, marker),
        _build_generic_layout(IMAGES_PATTERN + "/{}", MASKS_PATTERN + "/{}", marker),
        _build_generic_layout(IMAGES_PATTERN, MASKS_PATTERN, marker),
    ]


def _build_voc_layouts(
    name: str, table: ClassTable | Callable[[Path], ClassTable], class_file: str | None = None
) -> list[Layout]:
    layout = Layout(
        name,
        "JPEGImages",
        "SegmentationClass",
        table,
        class_file,
        split_lists="ImageSets/Segmentation",
        marker=class_file or "SegmentationClass",
    )
    # Older labelme keeps arrays in SegmentationClass.
    legacy = replace(layout, masks="SegmentationClassPNG", marker="SegmentationClassPNG")
    return [legacy, layout] if name == "labelme" else [layout]


def _build_mapillary_layout(name: str, labels: str, table: ClassTable) -> Layout:
    marker = f"training|validation/{labels}"
    if "/" not in labels:
        # Only its class list distinguishes the older release from a generic dataset.
        marker = r"config(_v1\.2)?\.json"
    return Layout(
        name, "{}/images", "{}/" + labels, table, None, ("training", "validation"), marker=marker
    )


def _build_adverse_layout(name: str, directory: str, marker: str) -> Layout:
    return Layout(
        name,
        f"rgb_anon/{directory}",
        f"gt/{directory}",
        tables.TRAIN_IDS,
        image_suffix="_rgb_anon",
        mask_suffix="_gt_labelTrainIds",
        marker=f"rgb_anon/{marker}",
        archives="rgb_anon_trainvaltest|gt_trainval|dark_zurich_(?:train|val)_anon",
    )


_CITYSCAPES = Layout(
    "cityscapes",
    "leftImg8bit/{}",
    "gtFine/{}",
    tables.LABEL_IDS,
    image_suffix="_leftImg8bit",
    mask_suffix="_gtFine_labelIds",
    archives="(?:leftImg8bit|gtFine)_trainvaltest",
)
_BDD100K = Layout(
    "bdd100k",
    "images/10k/{}",
    "labels/sem_seg/masks/{}",
    tables.TRAIN_IDS,
    mask_suffix=None,
    repairs=RepairPolicy(shape_mismatch="skip", allow_unpaired_files=True),
)
_CAMVID_32 = Layout(
    "camvid-32", "701_StillsRaw_full", "LabeledApproved_full", tables.CAMVID_32, mask_suffix="_L"
)

LAYOUTS = [
    Layout(
        "nnunet", "imagesTr", "labelsTr", read_nnunet_labels, r"dataset\.json", mask_suffix=None
    ),
    *_build_generic_layouts(f"{CLASSES_CSV}|{LEGEND_CSV}"),
    Layout(
        "roboflow",
        "{}",
        "{}",
        read_class_csv,
        rf"{TRAIN_PATTERN}|{VAL_PATTERN}/_classes\.csv",
        mask_suffix="_mask",
        repairs=RepairPolicy(shape_mismatch="stretch"),
        marker=rf"{TRAIN_PATTERN}|{VAL_PATTERN}/_classes\.csv",
    ),
    *_build_voc_layouts("cvat", read_labelmap, r"labelmap\.txt"),
    *_build_voc_layouts("labelme", read_class_names, r"class_names\.txt|labels\.txt"),
    *_build_voc_layouts("voc", build_pascal_table()),
    _CITYSCAPES,
    Layout(
        "gta5",
        "images",
        "labels",
        tables.GTA5,
        repairs=RepairPolicy(shape_mismatch="skip", skip_blank_images=True),
        marker=_is_gta5,
        archives=r"\d\d_(?:images|labels)",
    ),
    Layout("synthia", "RGB", "GT/LABELS", tables.SYNTHIA, marker="GT/LABELS"),
    Layout("synscapes", "img/rgb", "img/class", tables.LABEL_IDS),
    Layout("synscapes", "img/rgb-2k", "img/class", tables.LABEL_IDS),
    _build_mapillary_layout("mapillary-1.2", r"v1\.2/labels", tables.MAPILLARY_1_2),
    _build_mapillary_layout("mapillary-2.0", r"v2\.0/labels", tables.MAPILLARY_2_0),
    _build_mapillary_layout("mapillary-1.2", "labels", tables.MAPILLARY_1_2),
    _build_adverse_layout("acdc", "(fog|night|rain|snow)/{}", "fog|night|rain|snow"),
    _build_adverse_layout("dark-zurich", "{}/night", "train|val/night"),
    _build_adverse_layout("acdc", "{}", "train|val"),
    _BDD100K,
    replace(_BDD100K, images="seg/images/{}", masks="seg/labels/{}"),
    Layout(
        "camvid-11",
        "{}",
        "{}annot",
        tables.CAMVID_11,
        splits=("train", "val"),
        marker="trainannot|valannot",
    ),
    _CAMVID_32,
    replace(
        _CAMVID_32,
        images="{}",
        masks="{}_labels",
        splits=("train", "val"),
        marker=r"train_labels|val_labels/.*_L\.png",
    ),
    Layout("loveda", "{}/(rural|urban)/images_png", "{}/(rural|urban)/masks_png", tables.LOVEDA),
    *_build_generic_layouts(""),
]
