"""The time that the rest of the pipeline takes, at the rate of the running stage."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ddb.core.model_names import EDGE, FINAL
from ddb.core.params_file import StageConfig, flatten_dict, read_yaml
from ddb.core.paths import ProjectPaths

if TYPE_CHECKING:
    from ddb.stages.work_plan import Task, WorkPlan


class PipelineTimeEstimator:
    """It plans on first use, which a short stage never reaches."""

    def __init__(self, config: StageConfig, paths: ProjectPaths, stage_name: str) -> None:
        self.config, self.paths, self.stage_name = config, paths, stage_name
        self.later_items: dict[str, float | None] = {}

    def __call__(self, title: str) -> float | None:
        """The work after the progress bar `title`, in that bar's items. None if unknown."""
        if title not in self.later_items:
            try:
                self.later_items[title] = self._count_later_items(title)
            except Exception:  # Not every network runs on the meta device, and training goes on.
                self.later_items[title] = None
        return self.later_items[title]

    @cached_property
    def plan(self) -> "WorkPlan":
        from ddb.config.schema import validate_project_config
        from ddb.data.catalog import read_catalog
        from ddb.data.prepared_dataset import UnlabeledSplit
        from ddb.stages.select_model import MAX_IMAGES
        from ddb.stages.work_plan import WorkPlan

        targets, val_pixel_count = read_catalog(self.paths).open_datasets(self.paths, "targets"), 0
        for target in targets:
            images, indices = target.open_images("val"), target.list_labeled_indices("val")
            val_pixel_count += sum(math.prod(images[index].shape[:2]) for index in indices)
        sample = UnlabeledSplit(targets, MAX_IMAGES)
        sample_pixel_count = sum(math.prod(sample[index].shape[:2]) for index in range(len(sample)))
        train_pixel_count = sample_pixel_count * len(UnlabeledSplit(targets)) // max(len(sample), 1)
        project = validate_project_config(self.config.values, self.config.origin)
        return WorkPlan(project, val_pixel_count, train_pixel_count, sample_pixel_count)

    @cached_property
    def tasks(self) -> list["Task"]:
        return list(self.plan.list_tasks())

    def _count_later_items(self, title: str) -> float | None:
        # The oracle encodes crops too, which the plan does not count.
        if title.startswith("encode ") != self.stage_name.startswith("encode_"):
            return None
        if not (current := next((task for task in self.tasks if task.title == title), None)):
            return None
        stale = find_stale_outputs([t.output for t in self.tasks], current.output, self.paths)
        later_flops = sum(task.total_flops for task in self.tasks if task.output in stale)
        if current.output != EDGE:  # the only task after `final`
            later_flops += self.plan.count_final_flops()
        return (current.scoring_flops + later_flops) / current.item_flops


def find_stale_outputs(outputs: Sequence[str], running: str, paths: ProjectPaths) -> set[str]:
    """Those of `outputs` that DVC will produce after `running`, judging by dvc.lock."""
    stages = read_yaml(paths.lock)["stages"].values() if paths.lock.is_file() else []
    producers = {out["path"]: stage for stage in stages for out in stage.get("outs", [])}
    digests = {out["path"]: out["md5"] for stage in stages for out in stage.get("outs", [])}
    params = read_yaml(paths.params)
    stale = {f"outputs/{running}", f"outputs/{FINAL}"}

    def has_changed(dependency: Mapping[str, Any]) -> bool:
        if (path := paths.workspace / dependency["path"]).is_relative_to(paths.fingerprints):
            digest = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
            return digest != dependency["md5"]
        is_stale = dependency["path"] in stale
        return is_stale or digests.get(dependency["path"]) not in (None, dependency["md5"])

    for output in (f"outputs/{name}" for name in outputs):  # each follows those that it reads
        stage = producers.get(output)
        if (
            not stage
            or not (paths.workspace / output).is_dir()
            or (paths.workspace / output / "off.txt").exists()
            or any(map(has_changed, stage["deps"]))
            or _has_other_params(stage["params"][paths.params.name], params)
        ):
            stale.add(output)
    return {output for output in outputs if f"outputs/{output}" in stale} - {running}


def _has_other_params(recorded: Mapping[str, Any], params: Mapping[str, Any]) -> bool:
    prefixes = tuple(f"{key}." for key in recorded)
    current = {k: v for k, v in flatten_dict(params).items() if f"{k}.".startswith(prefixes)}
    return current != flatten_dict(recorded)
