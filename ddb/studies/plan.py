"""Plan a study's DVC experiments, and validate all of them before any runs."""

import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dvc.exceptions import DvcException
from dvc.utils.hydra import apply_overrides
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from ddb.config.model_validation import validate_models
from ddb.config.schema import ProjectConfig, validate_project_config
from ddb.core.errors import UserError
from ddb.core.model_names import LARGE, SOURCE_ONLY_BN, flatten_model_name
from ddb.core.params_file import PARAMS_PATH, read_yaml
from ddb.project.unused_keys import find_changed_keys, find_unused_keys
from ddb.studies.study import Study


class PlannedRun(NamedTuple):
    """One row of the study's table, with one seed."""

    row_label: str
    seed: int
    models: list[str]
    overrides: tuple[str, ...]
    config_json: str  # the resulting config, from `serialize_training_config`

    @property
    def score_name(self) -> str:
        """The run's key in the `scores` section."""
        return "_and_".join(map(flatten_model_name, self.models))

    @property
    def score_override(self) -> str:
        return _format_score_override(self.score_name, self.models)

    def compute_key(self, input_fingerprint: str) -> str:
        """Equal keys mean the same parameters, models, code and data."""
        content = f"{self.config_json}{self.models}{input_fingerprint}"
        return hashlib.sha256(content.encode()).hexdigest()[:16]


def _format_score_override(name: str, models: Sequence[str]) -> str:
    return f"++scores.{name}=[{','.join(models)}]"


def plan_runs(
    study: Study, seed_count: int, overrides: Sequence[str], origin: object
) -> list[PlannedRun]:
    """Order the runs by seed, so that an interrupted study still has a result for every row."""
    values, common_overrides = read_yaml(PARAMS_PATH), [*study.set, *overrides]
    input_paths = _list_input_paths(_apply_overrides(values, [], f"{origin}"))
    first_seed = _apply_overrides(values, common_overrides, f"{origin}").train.seed
    configs: dict[str, ProjectConfig] = {}
    for label, row in study.rows.items():
        location = f"{origin}, row {label!r}"
        if invalid_models := [model for model in row.model if not re.fullmatch(r"[\w/]+", model)]:
            raise UserError(
                f"{location}: {invalid_models[0]!r} is no model; name one such as r1/student"
            )
        # A row's own overrides take precedence.
        row_overrides = [*common_overrides, *row.set, _format_score_override("row", row.model)]
        config = _apply_overrides(values, row_overrides, location)
        if config.train.seed != first_seed:
            raise UserError(f"{location} sets train.seed; leave that to --seeds")
        if not _list_input_paths(config) <= input_paths:
            raise UserError(
                f"{location} reads files that {PARAMS_PATH} does not name; make a project for them"
            )
        unused = find_unused_keys(config)
        for other_label, other_config in configs.items():
            if unused.keys() >= set(changed := find_changed_keys(config, other_config)):
                reasons = "".join(f" ({key} has no effect: {unused[key]})" for key in changed)
                raise UserError(
                    f"{location} is the same run as row {other_label!r}{reasons}; "
                    "change one, or remove it"
                )
        configs[label] = config
    label_by_network = {
        _get_model_validation_key(config): label for label, config in configs.items()
    }
    for label in label_by_network.values():
        try:
            validate_models(configs[label])
        except UserError as error:
            raise UserError(f"{origin}, row {label!r}: {error}") from None
    return [
        PlannedRun(
            label,
            seed,
            row.model,
            (*common_overrides, *row.set, f"train.seed={seed}"),
            serialize_training_config(configs[label], seed),
        )
        for seed in range(first_seed, first_seed + seed_count)
        for label, row in study.rows.items()
    ]


def _get_model_validation_key(config: ProjectConfig) -> str:
    """Everything that `validate_models` depends on, so that each network is built once."""
    large_config = LARGE in config.rounds.values() and config.large
    freeze_statistics = SOURCE_ONLY_BN in config.scores["row"] and [config.train.freeze_statistics]
    networks = (config.model, large_config, config.diga.distillation)
    return repr((networks, config.sampling.crop_size, freeze_statistics))


def _list_input_paths(config: ProjectConfig) -> set[str]:
    """Dataset and weight paths. Only the project's own are checked before a run is skipped."""
    datasets = (*config.sources.values(), *config.targets.values())
    return {*(dataset.path for dataset in datasets), *config.weights.values()}


def serialize_training_config(config: ProjectConfig, seed: int) -> str:
    seeded = config.model_copy(update={"train": config.train.model_copy(update={"seed": seed})})
    return seeded.model_dump_json(exclude={"runtime", "scores", "report"})


def _apply_overrides(values: dict[str, Any], overrides: list[str], location: str) -> ProjectConfig:
    """The config of params.yaml after DVC has applied `overrides`."""
    if empty := [override for override in overrides if re.search(r"=\s*{\s*}\s*$", override)]:
        raise UserError(f"{location}: {empty[0]!r} does nothing, as DVC merges mappings; use ~KEY")
    with tempfile.TemporaryDirectory() as directory:
        # As JSON, which DVC rewrites many times faster than YAML with comments.
        (params_path := Path(directory, "params.json")).write_text(json.dumps(values, default=str))
        try:
            apply_overrides(params_path, overrides)
        except (DvcException, HydraException, OmegaConfBaseException) as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise UserError(
                f"{location}: DVC cannot apply the settings ({cause}); write KEY=VALUE with a key "
                f"of {PARAMS_PATH}, or +KEY=VALUE to add one"
            ) from None
        overridden_values = json.loads(params_path.read_bytes())
    return validate_project_config(
        overridden_values, f"{PARAMS_PATH} with the settings of {location}"
    )
