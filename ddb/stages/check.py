"""Validate params.yaml before anything trains, and write each stage's switch and fingerprint."""

from ddb.config.model_validation import validate_models
from ddb.config.registry import STAGES
from ddb.config.schema import validate_project_config
from ddb.core.model_names import STYLES
from ddb.core.params_file import StageConfig, validate_no_aliases
from ddb.core.paths import ProjectPaths
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.dvcignore import find_dvcignore_problems
from ddb.project.link import link_package
from ddb.stages.entry import compute_stage_fingerprint
from ddb.stages.switches import write_switches
from ddb.stages.variant_validation import validate_variant
from ddb.training.device import select_runtime, validate_training_device


def check_project(config: StageConfig, paths: ProjectPaths) -> None:
    validate_no_aliases(paths.params)
    project = validate_project_config(config.values, config.origin)
    for dataset in (*project.sources.values(), *project.targets.values()):
        # DVC itself fails on these before `prepare` starts.
        problems = find_dvcignore_problems(paths.workspace / dataset.path, paths.workspace)
        raise_for_problems(problems, dataset.path)
    runtime = select_runtime(project.runtime)
    validate_training_device(
        project.runtime, runtime, project.train.steps, project.sampling.crop_size
    )
    validate_variant(paths, project, validate_models(project))
    link_package(paths.workspace)
    write_switches(paths, project.get_optional_stages())

    # A teacher depends on the directory of its style, and only the CycleGAN's has weights.
    styles = (paths.outputs / STYLES / name for name in ("none", "fda", "reinhard"))
    contents = dict.fromkeys(styles, "This style needs no training.\n")
    contents[paths.outputs / "weights/README"] = "Copies of the files named in `weights`.\n"
    for spec in STAGES.values():
        if spec.name != "check":
            path = paths.fingerprints / f"{spec.name}.txt"
            contents[path] = compute_stage_fingerprint(spec, paths)
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", newline="\n")
