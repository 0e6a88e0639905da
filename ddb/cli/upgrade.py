"""ddb upgrade"""

from difflib import unified_diff

from ddb.core.console import log_info
from ddb.project.format import PROJECT_FORMAT
from ddb.project.link import link_package
from ddb.project.root import find_project_root
from ddb.project.upgrade import BACKUP_DIRECTORY, UpgradePlan, apply_upgrade, plan_upgrade


def _print_plan(plan: UpgradePlan, show_diff: bool) -> None:
    original = UpgradePlan(plan.root, plan.project_format)
    for name, summary in plan.summaries.items():
        log_info(f"{name}: {summary}")
        if show_diff:
            old, new = (version.read_text(name).splitlines() for version in (original, plan))
            log_info("\n".join(unified_diff(old, new, f"a/{name}", f"b/{name}", lineterm="")))
    for note in plan.notes:
        log_info(f"Note: {note}")


def upgrade_project(dry_run: bool, keep_outputs: bool) -> None:
    plan = plan_upgrade(root := find_project_root())
    _print_plan(plan, show_diff=dry_run)  # first, so that an interruption hides no note
    if not plan.contents:
        log_info(f"The project's files are up to date (format {PROJECT_FORMAT}).")
    if dry_run:
        log_info("Dry run: no file was changed.")
        return
    link_package(root)
    apply_upgrade(plan)
    if plan.contents:
        log_info(
            f"Upgraded from format {plan.project_format} to {PROJECT_FORMAT}. The previous files "
            f"are in {BACKUP_DIRECTORY}/. Review the changes with `git diff`, and commit them."
        )
    if keep_outputs:
        from ddb.project.output_reuse import reuse_outputs

        names = reuse_outputs(root)
        log_info(f"Kept the outputs of {len(names)} stages: {', '.join(names) or 'none'}.")
        log_info("`dvc repro` runs the other stages; `dvc status` lists them.")
    elif (root / "dvc.lock").is_file():
        log_info(
            "After a change of ddb's code, `dvc repro` retrains. To keep the trained outputs, run:"
        )
        log_info("  ddb upgrade --keep-outputs && dvc repro")
