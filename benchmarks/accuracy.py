"""Train a preset on several shifts and seeds, and write the table of docs/results.md.

python -m benchmarks.accuracy --data DIR [SHIFT...]

Each shift is a project, made by `ddb init` and trained by `dvc repro`. The same command resumes.
Invocations for different shifts may share a work directory. To measure new code, use a new one.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from benchmarks.accuracy_table import (
    END_MARKER,
    AccuracyResult,
    Shift,
    format_start_marker,
    format_table,
    replace_table,
)
from benchmarks.process_usage import measure_python
from ddb.core.base_config import validate_config
from ddb.core.console import log_info
from ddb.core.errors import UserError, exit_on_user_error
from ddb.core.filesystem import write_atomically
from ddb.core.params_file import PARAMS_PATH, read_yaml
from ddb.project.yaml_editing import update_yaml_text
from ddb.studies.results import ResultsFile
from ddb.studies.subprocesses import build_stage_environment, format_log_tail, slugify

REPOSITORY = Path(__file__).parents[1]


def run_module(directory: Path, log_path: Path, *arguments: object) -> dict[str, float]:
    """Run `python -m ARGUMENTS`. Return the time of all its processes, and the largest's memory."""
    with log_path.open("ab") as log:
        options = {"stdout": log, "stderr": log, "env": build_stage_environment()}
        try:
            usage = measure_python(directory, "-m", *arguments, **options)
        except subprocess.CalledProcessError:
            raise UserError(format_log_tail(f"{arguments[0]} failed", log_path)) from None
    return {
        "wall_minutes": usage.wall_seconds / 60,
        "cpu_minutes": usage.cpu_seconds / 60,
        "peak_gb": usage.peak_gb,
    }


class AccuracyBenchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work.resolve()
        self.label = " ".join([options.preset, *options.set])
        self.shifts = {
            str(name): validate_config(Shift, values, f"{options.shift_file}: {name}")
            for name, values in read_yaml(options.shift_file).items()
        }
        self.results_file = ResultsFile(
            self.work / "results.jsonl", AccuracyResult, self.work / "results.lock"
        )
        command = ["git", "rev-parse", "--short", "HEAD"]
        process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
        self.commit = process.stdout.strip() or "an unknown commit"

    def get_project_name(self, name: str) -> str:
        identity = f"{name} {self.shifts[name].source} {self.shifts[name].target} {self.label}"
        return f"{slugify(name)}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"

    def run_shifts(self) -> list[str]:
        """Seed by seed, so that each shift has a result early. Return the runs that failed."""
        if unknown := [name for name in self.options.shifts if name not in self.shifts]:
            raise UserError(f"there is no shift {unknown[0]!r}; allowed: {', '.join(self.shifts)}")
        self.work.mkdir(parents=True, exist_ok=True)
        failed_runs = []
        for seed in self.options.seeds:
            for name in self.options.shifts or self.shifts:
                try:
                    self._run_seed(name, seed)
                except UserError as error:
                    failed_runs.append(f"{name}, seed {seed}")
                    log_info(f"{failed_runs[-1]}: {error}")
        return failed_runs

    def _run_seed(self, name: str, seed: int) -> None:
        root = self.work / self.get_project_name(name)
        key, log_path = f"{root.name}/{seed}", self.work / f"{root.name}.log"
        with FileLock(self.work / f"{root.name}.lock"):
            if key in self.results_file.read_results():
                return
            log_info(f"Running {name}, seed {seed}; its log is {log_path}.")
            self._create_project(self.shifts[name], root, log_path)
            values = read_yaml(params_path := root / PARAMS_PATH)
            values["train"]["seed"] = seed
            text = update_yaml_text(params_path.read_text("utf-8"), values)
            write_atomically(params_path, text.encode())
            is_first_run = not (root / "dvc.lock").exists()
            usage = run_module(root, log_path, "dvc", "repro")
            summary = json.loads((root / "reports/summary.json").read_bytes())
            if "final" not in summary:
                raise UserError("the target has no labeled val images, so there is no mIoU")
            result = AccuracyResult(
                key=key,
                project=root.name,
                seed=seed,
                commit=self.commit,
                summary={k: v for k, v in summary.items() if isinstance(v, int | float)},
                usage=usage if is_first_run else {},
            )
            self.results_file.append_result(result)
        log_info(f"  source-only {summary['source_only']:.1f}, final {summary['final']:.1f} mIoU")

    def _create_project(self, shift: Shift, root: Path, log_path: Path) -> None:
        if (marker := root / ".dvc/tmp/initialized").exists():
            return
        shutil.rmtree(root, ignore_errors=True)  # of an interrupted `ddb init`
        data = self.options.data.resolve()
        arguments = [f"--source={data / shift.source}", f"--target={data / shift.target}"]
        arguments += [f"--preset={self.options.preset}", *(f"--set={s}" for s in self.options.set)]
        run_module(Path(), log_path, "ddb", "init", root, *arguments)
        marker.parent.mkdir(exist_ok=True)
        marker.touch()

    def write_table(self) -> None:
        """Of every shift and seed in the results file, including those of other invocations."""
        with FileLock(self.work / "table.lock"):
            results = self.results_file.read_results().values()
            by_shift = [
                (shift, runs)
                for name, shift in self.shifts.items()
                if (runs := [run for run in results if run.project == self.get_project_name(name)])
            ]
            if not by_shift:
                raise UserError(f"{self.results_file.path} has no result of `{self.label}`")
            print(table := format_table(by_shift))
            if not replace_table(self.options.page, self.label, table):
                log_info(
                    f"{self.options.page} is unchanged. For this table, add the lines "
                    f"{format_start_marker(self.label)} and {END_MARKER}, and pass --table-only."
                )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("shifts", nargs="*", metavar="SHIFT", help="names in the shift file; default: all")
    add("--shift-file", type=Path, default=REPOSITORY / "benchmarks/shifts.yaml")
    add("--data", type=Path, default=Path(), help="the directory of the shift file's datasets")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--preset", default="cpu")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `ddb init`")
    add("--work", type=Path, default=Path("outputs/accuracy"), help="projects and results.jsonl")
    add("--page", type=Path, default=REPOSITORY / "docs/results.md")
    add("--table-only", action="store_true", help="train nothing")
    options = parser.parse_args(arguments)
    with exit_on_user_error("run one shift at a time", "the same command resumes"):
        benchmark = AccuracyBenchmark(options)
        failed_runs = [] if options.table_only else benchmark.run_shifts()
        benchmark.write_table()
        if failed_runs:
            raise UserError(f"these runs failed: {'; '.join(failed_runs)}. Rerun to retry them")


if __name__ == "__main__":
    main()
