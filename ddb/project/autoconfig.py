"""Adapt the presets `cpu` and `gpu` to the datasets and the hardware, as nnU-Net does.

Of a target, only the image headers are used. A key that the user has set is never changed.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ddb.config.schema import ProjectConfig
from ddb.core.classes import Classes
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.ingestion.dataset_index import DatasetIndex
from ddb.models.build import build_segmenter
from ddb.models.config import Normalization
from ddb.project.dataset_statistics import ImageShape, measure_class_thickness, measure_image_shape
from ddb.project.hardware import GIB, get_gpu_memory, select_memory_settings
from ddb.project.scale_selection import (
    MIN_THICKNESS,
    SourceStatistics,
    count_windows,
    fit_short_side,
    select_scales,
)
from ddb.project.scene_scale import select_scene_scale

ADAPTIVE_PRESETS = ("cpu", "gpu")
DEFAULT_PATCH_SIZES = {"frozen": 14, "light": 16}  # of the architectures that run on windows
MIN_SIDE = 16
# A preset's train.steps is meant for up to this many classes and source images.
BASE_CLASS_COUNT, BASE_IMAGE_COUNT = 20, 500
MAX_STEP_FACTORS = {"cpu": 2, "small gpu": 5, "gpu": 20}
CROPS_PER_CLASS = 8  # at least this many source crops are encoded
SMALL_GPU_MEMORY = 15 * GIB


@dataclass
class Autoconfiguration:
    """Edits `values`, the content of params.yaml, of which `config` is the validated original."""

    preset: str
    values: dict[str, Any]
    config: ProjectConfig
    user_keys: Collection[str]  # dotted, down to the leaves of the values that the user has set
    datasets: Mapping[str, DatasetIndex]  # by `ROLE.NAME`; those that exist already

    def apply(self) -> list[str]:
        """Return a line for each choice, with its reason."""
        sources = {k: v for k, v in self.datasets.items() if k.startswith("sources.")}
        classes = Classes(rename=self.config.classes.rename).merge_classes(
            source.table.classes for source in sources.values() if source.table
        )
        scene_reasons = self._set_scene_scale(classes)
        if self.preset not in ADAPTIVE_PRESETS:
            return scene_reasons
        shapes = {
            key: shape
            for key, dataset in self.datasets.items()
            if (shape := measure_image_shape(dataset))
        }
        image_count = sum(len(source.splits["train"]) for source in sources.values())
        return [
            *(scene_reasons or self._set_scales(shapes, classes)),
            *self._set_crop(shapes),
            *self._set_steps(len(classes.names), image_count),
            *self._set_crop_count(len(classes.names)),
            *self._set_memory_options(len(classes.names)),
        ]

    def _is_user_key(self, key: str) -> bool:
        return any(f"{user_key}.".startswith(f"{key}.") for user_key in self.user_keys)

    def _get_entry(self, key: str) -> dict[str, Any]:
        role, _, name = key.partition(".")
        entry: dict[str, Any] = self.values[role][name]
        return entry

    def _get_patch_size(self) -> int:
        architecture = self.config.model.architecture
        if architecture not in DEFAULT_PATCH_SIZES:
            return DEFAULT_PATCH_SIZES["frozen"]  # only to choose the image size
        return self._get_size_option("patch_size") or DEFAULT_PATCH_SIZES[architecture]

    def _get_size_option(self, name: str) -> int | None:
        value = self.config.model.options.get(name)
        return value if isinstance(value, int) and value > 0 else None

    def _get_user_window(self) -> int | None:
        is_windowed = self.config.model.architecture in DEFAULT_PATCH_SIZES
        is_set = is_windowed and self._is_user_key("model.options.window")
        return self._get_size_option("window") if is_set else None

    def _set_scene_scale(self, classes: Classes) -> list[str]:
        """Under any preset, since a short side would shrink a scene beyond recognition."""
        datasets = {k: v for k, v in self.datasets.items() if not self._get_entry(k).get("scale")}
        is_adaptive = self.preset in ADAPTIVE_PRESETS
        min_thickness = MIN_THICKNESS * self._get_patch_size() * is_adaptive
        if self._is_user_key("data.scale") or not (
            selection := select_scene_scale(datasets, classes, min_thickness)
        ):
            return []
        self.values["data"]["scale"] = selection.scale.dump_params()
        return selection.reasons

    def _set_scales(self, shapes: Mapping[str, ImageShape], classes: Classes) -> Iterator[str]:
        free_keys = [key for key in shapes if not self._get_entry(key).get("scale")]
        source_keys = [key for key in shapes if key.startswith("sources.")]
        if self._is_user_key("data.scale") or not source_keys or not free_keys:
            return
        sources = {
            key: SourceStatistics(shapes[key], measure_class_thickness(self.datasets[key], classes))
            for key in free_keys
            if key in source_keys
        }
        targets = {key: shapes[key] for key in free_keys if key not in sources}
        window = self._get_user_window() or self.config.sampling.crop
        if sources:
            short_sides, reason = select_scales(sources, targets, window, self._get_patch_size())
        else:
            area = math.prod(self._compute_prepared_size(source_keys[0], shapes[source_keys[0]]))
            reason = f"about that of {source_keys[0]}, whose scale is set"
            short_sides = {
                key: fit_short_side(shape, area, 0, window, self._get_patch_size())
                for key, shape in targets.items()
            }
        scales: dict[str, dict[str, int | None]] = {
            key: {"short": max(short_sides[key], MIN_SIDE), "long": None} for key in free_keys
        }
        if len({short_sides[key] for key in targets}) > 1:
            # A model stores one scale. Its `long` limits the wider targets to about the same area.
            sides = [(short_sides[key], shape.aspect_ratio) for key, shape in targets.items()]
            shared: dict[str, int | None] = {
                "short": max(MIN_SIDE, *(side for side, _ in sides)),
                "long": max(MIN_SIDE, *(round(side * ratio) for side, ratio in sides)),
            }
            scales |= dict.fromkeys(targets, shared)
        # A dataset that is added later most likely resembles the targets.
        default_scale = scales[next(iter(targets or scales))]
        self.values["data"]["scale"] = Scale(**default_scale).dump_params()
        yield f"Image size: {reason}."
        for key, scale in scales.items():
            if scale != default_scale:
                self._get_entry(key)["scale"] = scale
            side = self._compute_prepared_size(key, shapes[key])[0]
            original_side, ratio, _ = shapes[key]
            yield (
                f"  {'data' if scale == default_scale else key}.scale.short = {scale['short']}: "
                f"{key} is resized by {side / original_side:.2g}, to "
                f"{count_windows(side, ratio, window)} window(s) of {window} px."
            )

    def _set_crop(self, shapes: Mapping[str, ImageShape]) -> Iterator[str]:
        model, sampling = self.config.model, self.values["sampling"]
        is_windowed = model.architecture in DEFAULT_PATCH_SIZES
        if is_windowed:
            divisor = min_size = 2 * self._get_patch_size()
        elif self._is_user_key("sampling.crop"):
            return
        else:
            network = build_segmenter(model, 2, Normalization())
            divisor, min_size = network.size_divisor, network.min_size

        crop, user_window = self.config.sampling.crop, self._get_user_window()
        if self._is_user_key("sampling.crop"):
            if user_window is None and crop % divisor:
                raise UserError(
                    f"sampling.crop = {crop}: {model.architecture} on {model.encoder} takes "
                    f"multiples of {divisor}; use {math.ceil(crop / divisor) * divisor}"
                )
        elif user_window:
            sampling["crop"] = crop = user_window
            yield f"sampling.crop = {crop}: it follows model.options.window."
        else:
            sizes = [self._compute_prepared_size(*item) for item in shapes.items()]
            short_side = min((short for short, _ in sizes), default=crop)
            reason = f"the smallest images have a short side of {short_side} px"
            if short_side >= crop:
                reason = "the preset's size fits every dataset"
            if crop % divisor or short_side < crop:
                reason += f", and the network takes multiples of {divisor}"
            min_crop = math.ceil(max(min_size, MIN_SIDE) / divisor) * divisor
            sampling["crop"] = crop = max(min(crop, short_side) // divisor * divisor, min_crop)
            yield f"sampling.crop = {crop}: {reason}."
        options = self.values["model"].get("options") or {}
        is_free = is_windowed and not self._is_user_key("model.options.window")
        if is_free and options.get("window") != crop:
            self.values["model"]["options"] = options | {"window": crop}
            yield f"model.options.window = {crop}: it follows sampling.crop."

    def _compute_prepared_size(self, key: str, shape: ImageShape) -> tuple[int, int]:
        """The short and long side of a typical image."""
        scale = Scale(**(self._get_entry(key).get("scale") or self.values["data"]["scale"]))
        long_side = round(shape.short_side * shape.aspect_ratio)
        # A sampled image without a GSD fails in `prepare`, with the remedy.
        return scale.compute_size(
            shape.short_side, long_side, shape.gsd or scale.image_gsd or scale.gsd
        )

    def _set_steps(self, class_count: int, image_count: int) -> Iterator[str]:
        if self._is_user_key("train.steps") or not image_count:
            return
        hardware, factor = self.preset, class_count / BASE_CLASS_COUNT
        reason = f"{class_count} classes"
        if self.preset == "gpu":  # `cpu` trains on a fixed number of crops
            factor = max(factor, image_count / BASE_IMAGE_COUNT)
            reason += f" and {image_count} source images"
            if 0 < get_gpu_memory(self.config.runtime.device) < SMALL_GPU_MEMORY:
                hardware = "small gpu"
        if factor <= 1:
            factor, reason = 1, f"the preset's length suits {reason}"
        elif factor <= MAX_STEP_FACTORS[hardware]:
            reason = f"{factor:.3g} times the preset's length, for {reason}"
        else:
            factor, reason = MAX_STEP_FACTORS[hardware], f"the limit on a {hardware}, for {reason}"
        self.values["train"]["steps"] = steps = round(factor * self.config.train.steps)
        yield f"train.steps = {steps}: {reason}."

    def _set_crop_count(self, class_count: int) -> Iterator[str]:
        features, count = self.config.features, CROPS_PER_CLASS * class_count
        is_free = features.enabled and not self._is_user_key("features.source.crops")
        if is_free and count > features.source.crops:
            self.values["features"]["source"]["crops"] = count
            yield f"features.source.crops = {count}: {CROPS_PER_CLASS} for each class."

    def _set_memory_options(self, class_count: int) -> Iterator[str]:
        config = self.config
        is_estimated = self.preset == "gpu" and config.model.encoder.startswith("tu-vit_base_")
        if not is_estimated or not (memory := get_gpu_memory(config.runtime.device)):
            return
        crop = int(self.values["sampling"]["crop"])
        process_count = config.runtime.processes * (1 + len(config.runtime.other_machines))
        settings = select_memory_settings(
            memory,
            max(config.train.batch_size // process_count, 2),
            crop * (config.sampling.crop_width or crop),
            class_count,
        )
        for section, key, value in (
            ("runtime", "recompute", settings.recompute),
            ("train", "accumulation", settings.accumulation),
        ):
            if not self._is_user_key(f"{section}.{key}") and self.values[section][key] != value:
                self.values[section][key] = value
                yield f"{section}.{key} = {str(value).lower()}: to fit {memory / GIB:.0f} GiB."
