"""Run a study's experiments with DVC, whose cache shares their common stages."""

import secrets
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import dvc.api

from ddb.config.schema import ProjectConfig
from ddb.core.base_config import validate_config
from ddb.core.console import format_cell, log_info
from ddb.core.errors import UserError
from ddb.core.parallel import get_cpu_count
from ddb.core.params_file import PARAMS_PATH, parse_yaml, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.evaluation.metrics import mean_or_none
from ddb.evaluation.records import StageRecord, get_score_path
from ddb.studies.plan import PlannedRun, serialize_training_config
from ddb.studies.results import ResultsFile, RunResult
from ddb.studies.subprocesses import build_stage_environment, format_log_tail, slugify

# The stages that read files from outside the pipeline, and the sections that list those.
INPUT_STAGES = {"prepare_source": "sources", "prepare_target": "targets", "weights": "weights"}
MAX_LOCK_ATTEMPTS = 5


class StudyRunner:
    def __init__(self, name: str, job_count: int) -> None:
        self.paths = ProjectPaths.from_environment()
        self.name, self.job_count = name, job_count
        self.results_file = ResultsFile(
            self.paths.reports / "studies" / f"{name}.jsonl",
            RunResult,
            Path(".dvc/tmp/studies.lock"),
        )
        self.log_directory = self.paths.outputs / "studies"
        self.stop_event = threading.Event()
        self.read_lock = threading.Lock()  # DVC's Python API is not thread-safe
        threads = {"OMP_NUM_THREADS": str(max(1, get_cpu_count() // job_count))}
        self.environment = (threads if job_count > 1 else {}) | build_stage_environment()

    def run_shared_stages(self) -> str:
        """Run the stages that all experiments share. Return their code and data fingerprint."""
        self._run_dvc(["repro", "catalog", "pretrained"], "prepare")
        targets = read_catalog(self.paths).open_datasets(self.paths, "targets")
        if not any(target.list_labeled_indices("val") for target in targets):
            raise UserError("a study compares scores, and no target has labeled val images")
        code = [
            path.read_text()
            for path in sorted(self.paths.fingerprints.iterdir())
            if path.stem != "report"
        ]
        stages, params = read_yaml(Path("dvc.lock"))["stages"], read_yaml(PARAMS_PATH)
        input_stages = [
            f"{stage}@{name}" for stage, key in INPUT_STAGES.items() for name in params[key] or ()
        ]
        return repr([code, [[dep["md5"] for dep in stages[name]["deps"]] for name in input_stages]])

    def run_experiments(self, runs: Sequence[PlannedRun], input_fingerprint: str) -> None:
        """One seed's experiments run sequentially, so that each reuses the earlier ones' stages."""
        finished = self.results_file.read_results()
        pending = [run for run in runs if run.compute_key(input_fingerprint) not in finished]
        log_info(f"{len(runs) - len(pending)} of {len(runs)} runs are in {self.results_file.path}.")
        runs_by_seed = [list(group) for _, group in groupby(pending, lambda run: run.seed)]
        with ThreadPoolExecutor(self.job_count) as pool:
            try:
                for future in [
                    pool.submit(self._run_seed, seed_runs, input_fingerprint)
                    for seed_runs in runs_by_seed
                ]:
                    future.result()
            finally:
                self.stop_event.set()

    def _run_seed(self, runs: Sequence[PlannedRun], input_fingerprint: str) -> None:
        by_config: dict[str, list[PlannedRun]] = {}
        for run in runs:
            by_config.setdefault(run.config_json, []).append(run)
        for same_config_runs in by_config.values():
            if self.stop_event.is_set():
                return
            try:
                self._run_with_retries(same_config_runs, input_fingerprint)
            except BaseException:
                self.stop_event.set()
                raise

    def _run_with_retries(self, runs: Sequence[PlannedRun], input_fingerprint: str) -> None:
        """DVC waits only seconds for a parallel experiment. A retry finds its stages cached."""
        for remaining_attempts in reversed(range(MAX_LOCK_ATTEMPTS)):
            try:
                self._run_experiment(runs, input_fingerprint)
                break
            except UserError as error:
                if not remaining_attempts or "Unable to acquire lock" not in str(error):
                    raise

    def _run_experiment(self, runs: Sequence[PlannedRun], input_fingerprint: str) -> None:
        """`runs` have the same parameters, and differ in the model that they score."""
        first_run = runs[0]
        # DVC rejects a duplicate name, and its --force would also rerun every stage.
        words = [slugify(self.name), slugify(first_run.row_label), f"seed{first_run.seed}"]
        name = "-".join(filter(None, [*words, secrets.token_hex(2)]))
        log_info(f"Running {name}; its log is in {self.log_directory}/.")
        scores = {run.score_name: run.score_override for run in runs}
        arguments = [
            f"--set-param={override}" for override in (*first_run.overrides, *scores.values())
        ]
        targets = [f"score@{score}" for score in scores]
        self._run_dvc(["exp", "run", "--temp", "--name", name, *arguments, *targets], name)
        # The workspace's params.yaml is unreliable: DVC briefly rewrites it to start an experiment.
        values = parse_yaml(self._read_experiment_file(PARAMS_PATH, name), PARAMS_PATH)
        used_config = validate_config(ProjectConfig, values, PARAMS_PATH)
        if serialize_training_config(used_config, first_run.seed) != first_run.config_json:
            raise UserError(f"{PARAMS_PATH} has changed since the study began; start it again")
        for run in runs:
            by_target = StageRecord.model_validate_json(
                self._read_experiment_file(get_score_path(self.paths, run.score_name), name)
            ).scores
            result = RunResult(
                row=run.row_label,
                seed=run.seed,
                miou=mean_or_none(scores.miou for scores in by_target.values()),
                iou={target: scores.iou for target, scores in by_target.items()},
                settings=list(run.overrides),
                experiment=name,
                key=run.compute_key(input_fingerprint),
            )
            self.results_file.append_result(result)
            log_info(f"  {run.row_label}, seed {run.seed}: {format_cell(result.miou)} mIoU")

    def _read_experiment_file(self, path: Path, experiment: str) -> str:
        with self.read_lock:
            return dvc.api.read(path.as_posix(), rev=experiment, encoding="utf-8-sig")

    def _run_dvc(self, arguments: list[str], log_name: str) -> None:
        self.log_directory.mkdir(parents=True, exist_ok=True)
        path = self.log_directory / f"{log_name}.log"
        with path.open("wb") as log:
            command = [sys.executable, "-m", "dvc", *arguments]
            process = subprocess.run(command, stdout=log, stderr=log, env=self.environment)
        if process.returncode:
            raise UserError(format_log_tail("DVC failed", path))
