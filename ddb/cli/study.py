"""ddb study"""

from contextlib import chdir, suppress
from pathlib import Path

from ddb.core.console import log_info, print_table
from ddb.core.errors import UserError
from ddb.project.format import validate_project_format
from ddb.project.root import find_project_root
from ddb.studies.study import discover_studies, find_study, read_study


def list_studies() -> None:
    root = Path()
    with suppress(UserError):
        root = find_project_root()
    for name, path in discover_studies(root).items():
        try:
            log_info(f"{name:<9} {read_study(path).title}")
        except UserError as error:
            log_info(f"{name:<9} {error}")


def run_study(name: str, seed_count: int, job_count: int, overrides: list[str]) -> None:
    root = find_project_root()
    validate_project_format(root)
    path = find_study(name, root)
    study = read_study(path)

    from ddb.studies.plan import plan_runs
    from ddb.studies.results import RunResult, build_class_iou_tables, build_miou_table
    from ddb.studies.runner import StudyRunner

    with chdir(root):
        planned_runs = plan_runs(study, seed_count, overrides, path)
        runner = StudyRunner(path.stem, min(job_count, seed_count))
        input_fingerprint = runner.run_shared_stages()
        runner.run_experiments(planned_runs, input_fingerprint)
        results = runner.results_file.read_results()

    by_row: dict[str, list[RunResult]] = {label: [] for label in study.rows}
    for planned_run in planned_runs:
        by_row[planned_run.row_label].append(results[planned_run.compute_key(input_fingerprint)])
    header, rows = build_miou_table(study, by_row)
    if study.by_class:
        for target, table in build_class_iou_tables(by_row).items():
            print_table(f"Mean IoU by class on {target}, for the rows below", *table)
        rows = [[f"{number}. {label}", *rest] for number, (label, *rest) in enumerate(rows, 1)]
    print_table(study.title or path.stem, header, rows)
    if seed_count > 1:
        log_info("± is the standard deviation over seeds.")
    if study.note:
        log_info(study.note)
    if study.benchmark:
        log_info(f"The paper's figures are for {study.benchmark}.")
