"""CVAT's "Segmentation mask 1.1", as a directory and as the archive that CVAT imports."""

import json
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from ddb.core.errors import UserError
from ddb.inference.annotation_export.base import AnnotationWriter

ARCHIVE_NAME = "cvat.zip"
NAME_LIST = "ImageSets/Segmentation/default.txt"
CLASS_MASKS, OBJECT_MASKS = "SegmentationClass", "SegmentationObject"


class CvatWriter(AnnotationWriter):
    image_directory = "JPEGImages"

    def start(self) -> None:
        names, colors = self.labels.names, self.labels.colors
        if comments := [name for name in names if name.startswith("#")]:
            raise UserError(
                f"CVAT's labelmap.txt would read the class {comments[0]!r} as a comment; use "
                "--format coco, which CVAT also imports"
            )
        self.palette = np.array([list(color.to_bytes(3)) for color in colors], np.uint8)
        rows = [
            f"{name}:{red},{green},{blue}::\n"
            for name, (red, green, blue) in zip(names, self.palette, strict=True)
        ]
        files = {
            "labelmap.txt": "".join(["# label:color_rgb:parts:actions\n", *rows]),
            # CVAT prefers this file to labelmap.txt, in which it cannot read a name with a colon.
            "dataset_meta.json": json.dumps(
                {
                    "labels": names,
                    "label_map": dict(enumerate(names)),
                    "segmentation_colors": self.palette.tolist(),
                }
            ),
            # For the raw label editor of a task or project.
            "labels.json": json.dumps(
                [
                    {"name": name, "color": f"#{color:06x}", "type": "any", "attributes": []}
                    for name, color in zip(names[1:], colors[1:], strict=True)
                ],
                indent=1,
            ),
        }
        for name, text in files.items():
            (self.directory / name).write_text(text, "utf-8")
        for subdirectory in (Path(NAME_LIST).parent, CLASS_MASKS, OBJECT_MASKS):
            (self.directory / subdirectory).mkdir(parents=True)
        self.name_list = self.open_files.enter_context(
            (self.directory / NAME_LIST).open("w", encoding="utf-8")
        )

    def add_annotations(self, file_name: str, mask: np.ndarray) -> np.ndarray:
        stem = Path(file_name).stem
        self.name_list.write(f"{stem}\n")
        Image.fromarray(self.palette[mask]).save(self.directory / CLASS_MASKS / f"{stem}.png")
        # Each class is one object. Without objects, CVAT would import the background as a shape.
        Image.fromarray(mask).save(self.directory / OBJECT_MASKS / f"{stem}.png")
        return mask

    def finish(self) -> None:
        self.name_list.close()
        paths = sorted(path for path in self.directory.rglob("*") if path.is_file())
        with zipfile.ZipFile(self.directory / ARCHIVE_NAME, "w") as archive:
            for path in paths:
                archive.write(path, path.relative_to(self.directory))
