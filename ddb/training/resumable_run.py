"""Run the training loop with checkpoints, resume and an MLflow run."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple, NoReturn

from ddb.core.console import log_info, track_progress
from ddb.core.errors import Interrupted, RankFinished, UserError, describe_os_error
from ddb.core.filesystem import compute_sha256
from ddb.core.model_names import flatten_model_name, split_model_name
from ddb.engine.checkpoint import Checkpointer
from ddb.engine.checkpoint_directory import (
    RUN_KEY_NAME,
    STATE_NAME,
    lock_checkpoint_directory,
    mark_finished,
    read_run_key,
)
from ddb.engine.data_loader import Sampler
from ddb.engine.interrupts import defer_interrupts
from ddb.engine.runtime import set_cudnn_benchmark
from ddb.engine.trainer import DivergenceError, Trainer, TrainingMethod
from ddb.tracking.run import start_run
from ddb.tracking.training_logging import TrainingLogger
from ddb.training.context import TrainingContext


class Segment(NamedTuple):
    """Steps whose sampler reads files that are computed at the first of them."""

    steps: range
    # Takes the checkpoint's directory, which keeps those files for a resumed run, and whether
    # they have yet to be computed.
    build_sampler: Callable[[Path, bool], Sampler]


@contextmanager
def run_training(
    context: TrainingContext,
    method: TrainingMethod,
    data: Sampler | Sequence[Segment],
    inputs: Sequence[str],
    learning_rate_keys: str = "",
) -> Iterator[TrainingLogger | None]:
    """Train, then yield the open MLflow log. Only the main process has one.

    `inputs` name all that the stage reads below outputs/. `learning_rate_keys` are the keys to
    lower if the loss diverges, where they differ from the method's.
    """
    process_group, step_count = context.process_group, context.train.steps
    segments = [Segment(range(step_count), lambda *_: data)] if callable(data) else data
    opened = (
        _open_run(context, inputs) if process_group.is_main_process else nullcontext((Path(), None))
    )
    with opened as (local_directory, log):
        directory = process_group.all_gather_object(local_directory)[0]
        trainer = Trainer(method, context.train, context.runtime, context.seed)
        trainer.learning_rate_keys = learning_rate_keys or trainer.learning_rate_keys
        minutes = context.runtime_config.checkpoint_minutes
        checkpoint = Checkpointer(
            directory / STATE_NAME, trainer, minutes, log.state_dict if log else dict
        )
        if (metadata := checkpoint.restore()) and log:
            log.load_state_dict(metadata)
            log_info(
                f"{context.name}: resuming after step {checkpoint.saved_step} of {step_count}."
            )
        if (
            len(
                set(
                    process_group.all_gather_object(
                        ((directory / RUN_KEY_NAME).is_file(), checkpoint.saved_step)
                    )
                )
            )
            > 1
        ):
            message = f"not all machines see {directory}; put the project on a shared file system"
            _raise_on_main_process(context, UserError(message))
        try:
            for steps, build_sampler in segments:
                sampler = build_sampler(directory, trainer.global_step == steps.start)
                remaining_steps = range(max(steps.start, trainer.global_step), steps.stop)
                _train_steps(context, checkpoint, sampler, remaining_steps, log)
        except DivergenceError as error:
            last = (
                f"{checkpoint.path}, of step {checkpoint.saved_step}"
                if checkpoint.saved_step
                else "none"
            )
            message = f"{context.name}: {error}. The last good checkpoint: {last}"
            _raise_on_main_process(context, UserError(message))
        yield log


@contextmanager
def _open_run(
    context: TrainingContext, inputs: Sequence[str]
) -> Iterator[tuple[Path, TrainingLogger]]:
    """Lock the checkpoint's directory, and start or continue its MLflow run."""
    catalog, runtime, paths = context.catalog, context.runtime, context.paths
    stage, round_name = split_model_name(context.name)
    records = [
        *inputs,
        *catalog.list_record_names("sources"),
        *catalog.list_record_names("targets"),
    ]
    values = context.config.used_values | {"device": runtime.device, "dtype": runtime.precision}
    with (
        lock_checkpoint_directory(
            paths.root, _compute_checkpoint_name(context, inputs)
        ) as directory,
        start_run(
            paths, context.name, stage, values, records, round_name, read_run_key(directory)
        ) as run,
    ):
        yield directory, TrainingLogger(run, catalog.classes, context.train.steps)
        mark_finished(directory)


def _train_steps(
    context: TrainingContext,
    checkpoint: Checkpointer,
    sampler: Sampler,
    steps: range,
    log: TrainingLogger | None,
) -> None:
    trainer, process_group = checkpoint.trainer, context.process_group
    snapshots = trainer.run_steps(sampler, context.runtime_config.log_points, steps)
    set_cudnn_benchmark(True)
    # Closing ends the loader's processes, which no signal does.
    with defer_interrupts() as is_interrupted, closing(snapshots):
        for snapshot in track_progress(snapshots, context.name, len(steps)):
            if snapshot and log:
                log.log_snapshot(snapshot)
            is_due, should_stop = process_group.all_reduce_any(checkpoint.is_due, is_interrupted())
            if is_due or should_stop or trainer.global_step == steps.stop:
                try:
                    checkpoint.save()
                except OSError as error:
                    step, cause = checkpoint.saved_step, describe_os_error(error)
                    log_info(f"{context.name} keeps its checkpoint of step {step}: {cause}")
            if should_stop:
                break
        else:
            # An interrupt during the last checkpoint must not be lost.
            if not process_group.all_reduce_any(is_interrupted())[0]:
                return
    message = f"{context.name} has a checkpoint of step {checkpoint.saved_step}"
    _raise_on_main_process(context, Interrupted(message))


def _raise_on_main_process(context: TrainingContext, error: BaseException) -> NoReturn:
    """All processes have the same error, so only one reports it."""
    raise error if context.process_group.is_main_process else RankFinished from None


def _compute_checkpoint_name(context: TrainingContext, inputs: Sequence[str]) -> str:
    """Different parameters, code, data or input files give a different name."""
    config = context.config
    parts = [repr(sorted(config.result_values.items())), config.fingerprint, context.data_digest]
    for path in (context.paths.outputs / name for name in inputs):
        files = sorted(path.iterdir()) if path.is_dir() else [path.with_suffix(".safetensors")]
        parts += map(compute_sha256, files)
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
    return f"{flatten_model_name(context.name)}-{digest}"
