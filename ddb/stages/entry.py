"""Run an enabled stage: load its inputs, report its errors, and verify it afterwards."""

import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ddb.config.registry import STAGES, StageSpec
from ddb.core.console import show_pipeline_estimate
from ddb.core.errors import (
    LaunchRequired,
    RankFinished,
    StageSkipped,
    UserError,
    exit_on_user_error,
    format_truncated_list,
    is_under_torchrun,
)
from ddb.core.params_file import StageConfig, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.engine.checkpoint_directory import remove_finished_checkpoints
from ddb.engine.interrupts import raise_on_interrupt
from ddb.project.dvc_cache import link_cached_files
from ddb.project.fingerprint import compute_fingerprint
from ddb.project.format import validate_project_format
from ddb.stages.parent import terminate_with_parent
from ddb.stages.switches import write_disabled_outputs
from ddb.stages.time_estimate import PipelineTimeEstimator
from ddb.startup import ignore_pillow_warnings

MEMORY_REMEDY = (
    "set runtime.recompute to true, lower train.batch_size (or the stage's own batch_size), "
    "sampling.crop or data.scale, or choose a smaller model.encoder"
)


def execute_stage(spec: StageSpec) -> None:
    ignore_pillow_warnings()
    arguments = sys.argv[1:]
    with (
        stage(spec.name) as (config, paths),
        show_pipeline_estimate(PipelineTimeEstimator(config, paths, spec.name)),
    ):
        try:
            pkgutil.resolve_name(spec.entry_point)(config, paths, *arguments)
        except StageSkipped as reason:
            write_disabled_outputs(paths, spec, str(reason))
        except LaunchRequired:
            from ddb.engine.config import RuntimeConfig
            from ddb.engine.launcher import launch_processes  # torch takes seconds to import

            runtime_config = config.read("runtime", RuntimeConfig)
            sys.exit(launch_processes([f"pipelines.{spec.name}", *arguments], runtime_config))


def compute_stage_fingerprint(spec: StageSpec, paths: ProjectPaths) -> str:
    roots = [f"pipelines.{spec.name}", spec.entry_point.partition(":")[0]]
    include_presentation = spec.name in ("report", "register")
    return compute_fingerprint(roots, paths.workspace / "pipelines", include_presentation)


@contextmanager
def stage(script: str) -> Iterator[tuple[StageConfig, ProjectPaths]]:
    """Load a stage's inputs, turn errors into an exit status, and verify the stage afterwards.

    The `check` script of every earlier release enters this too, and is told to upgrade.
    """
    name, paths, start_time = Path(script).stem, ProjectPaths.from_environment(), time.time()
    with (
        exit_on_user_error(MEMORY_REMEDY, "`dvc repro` resumes from the last checkpoint"),
        suppress(RankFinished),
        raise_on_interrupt(),
        terminate_with_parent(),
    ):
        values = read_yaml(paths.params)
        if name == "check":
            validate_project_format(paths.workspace)
        config = StageConfig(values, paths.params, _verify_fingerprint(STAGES[name], paths))
        if name in ("check", "prepare", "catalog"):
            from ddb.data.class_order import load_class_order, save_class_order

            # Before DVC deletes the catalog, or looks for one in its run cache.
            save_class_order(paths, load_class_order(paths))
        yield config, paths
        if is_under_torchrun():
            from ddb.engine.launcher import destroy_process_group

            destroy_process_group()
        # DVC records the params that it finds after the stage, not those that it ran with.
        if keys := config.find_edited_keys(read_yaml(paths.params), all_keys=name == "check"):
            raise UserError(
                f"{format_truncated_list(keys)} changed in {paths.params} during the stage. "
                "Revert it and `dvc repro` reuses the finished work, or keep it and the stage "
                "runs again"
            )
        if name != "check":  # which runs again before an interrupted stage does
            remove_finished_checkpoints(paths.root, before=start_time)
            link_cached_files(paths, modified_after=start_time)


def _verify_fingerprint(spec: StageSpec, paths: ProjectPaths) -> str:
    """Without this check, DVC could cache outputs under code that did not produce them."""
    if spec.name == "check":
        return ""
    fingerprint = compute_stage_fingerprint(spec, paths)
    recorded = paths.fingerprints / f"{spec.name}.txt"
    if recorded.is_file() and recorded.read_text("utf-8") != fingerprint:
        raise UserError(
            f"the code or libraries of the stage {spec.name} have changed since the stage check "
            "ran; run `ddb link`, then `dvc repro` again"
        )
    return fingerprint
