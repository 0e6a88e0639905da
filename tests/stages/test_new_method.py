"""The steps of "Add a method" in docs/development.md, applied to a copy of the repository."""

import json
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.pipeline import (
    QUICK_SETTINGS,
    SMALL_DATASETS,
    build_set_arguments,
    read_mlflow_runs,
    read_summary,
    run_command,
)

CHECKOUT = Path(__file__).parents[2]
RUN_PIPELINE = "from tests.support.pipeline import *; run_pipeline_in_process('.')"


def copy_checkout_with_documented_method(destination):
    for name in ("ddb", "pipelines", "presets", "tests/support"):
        shutil.copytree(CHECKOUT / name, destination / name)
    (destination / ".dvc").mkdir()
    for name in ("dvc.yaml", ".gitignore", ".dvc/config", ".dvc/.gitignore", "tests/__init__.py"):
        shutil.copyfile(CHECKOUT / name, destination / name)

    page = (CHECKOUT / "docs/development.md").read_text()
    blocks = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL))
    assert len(blocks) == 6
    for name, block in blocks.items():
        path = destination / name
        text = path.read_text() if path.exists() else ""
        if name == "ddb/config/registry.py":
            entry = textwrap.indent(block.rstrip() + ",\n", "    ")
            text = text.replace('    StageSpec("score"', entry + '    StageSpec("score"')
        elif name == "ddb/config/schema.py":
            header = "class ProjectConfig(BaseConfig):\n"
            text = text.replace(header, f"{block}{header}    entropy: EntropyConfig\n")
        else:
            text += block
        path.write_text(text)


@pytest.mark.slow
def test_documented_method_is_trained_reported_and_selectable(tmp_path):
    copy_checkout_with_documented_method(checkout := tmp_path / "checkout")
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    settings = [*QUICK_SETTINGS, *SMALL_DATASETS, "rounds={}", "entropy.enabled=true"]
    command = [sys.executable, "-m", "ddb", "init", "project", *build_set_arguments(*settings)]
    run_command(tmp_path, *command, env=environment)
    run_command(root := tmp_path / "project", sys.executable, "-c", RUN_PIPELINE, env=environment)

    assert list(read_summary(root)) == ["source_only", "source_only_bn", "entropy", "final"]
    assert "entropy" in json.loads((root / "outputs/choice.json").read_text())["information"]
    assert "Entropy minimization" in (root / "reports/index.html").read_text()
    assert read_mlflow_runs(root)[1]["entropy (baseline)"].data.metrics["loss/entropy"] > 0
