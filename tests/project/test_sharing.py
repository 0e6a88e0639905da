"""Local weight files, hosts without a git identity or network access, and cloned projects."""

import shutil

import pytest
import timm
import torch
from dvc.repo import Repo
from safetensors.torch import load_file, save_file

from tests.support.pipeline import (
    build_set_arguments,
    edit_params,
    patch_stage_runner,
    read_weight_files,
    run_command,
    run_pipeline_in_process,
)


@pytest.mark.parametrize("architecture", ["fpn", "paper"])
def test_pretrained_weights_load_from_file_tracked_by_dvc(project, streets, tmp_path, architecture):
    weights_path = tmp_path / ("my weights.safetensors" if architecture == "fpn" else "weights.pth")
    settings = [f"weights.model={weights_path}", "model.pretrained=true", "model.options={}"]
    root = project(*streets, *build_set_arguments(*settings, f"model.architecture={architecture}"))
    for _ in range(2):
        state = timm.create_model("test_resnet").state_dict()
        (save_file if architecture == "fpn" else torch.save)(state, weights_path)
        run_pipeline_in_process(root, "pretrained")
        saved_state = load_file(root / "outputs/pretrained/model.safetensors")
        assert torch.equal(saved_state["model.conv1.0.weight"], state["conv1.0.weight"])
    (save_file if architecture == "fpn" else torch.save)({"other": torch.zeros(1)}, weights_path)
    with pytest.raises(SystemExit, match="is not a file of weights for tu-test_resnet"):
        run_pipeline_in_process(root, "pretrained")


def test_offline_error_explains_how_to_provide_weights(project, streets, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    root = project(*streets)
    edit_params(root, "model.pretrained=true")
    with pytest.raises(SystemExit, match=r"did not download.*set weights\.model to its path"):
        run_pipeline_in_process(root, "pretrained")


def test_missing_git_identity_is_reported_and_project_still_runs(
    ddb, streets, tmp_path, monkeypatch
):
    for role in ("AUTHOR", "COMMITTER"):
        for field in ("NAME", "EMAIL"):
            monkeypatch.delenv(f"GIT_{role}_{field}")
    (tmp_path / "gitconfig").write_text("[user]\nuseConfigOnly = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    succeeded, output = ddb("init", "p", *streets)
    assert succeeded and "Set user.name and user.email" in output
    assert "catalog" in run_pipeline_in_process(tmp_path / "p", "catalog")


@pytest.mark.slow
def test_clone_pulls_all_outputs_and_retrains_nothing(project, streets, tmp_path, monkeypatch):
    root, clone = (
        project(*streets, *build_set_arguments("~rounds.r2", "diga.enabled=true")),
        tmp_path / "clone",
    )
    run_pipeline_in_process(root)
    run_command(root, "dvc", "remote", "add", "--default", "team", tmp_path / "storage")
    run_command(root, "git", "add", "--all")
    run_command(root, "git", "commit", "-m", "Run")
    run_command(root, "dvc", "push")
    run_command(tmp_path, "git", "clone", root, clone)
    run_command(clone, "dvc", "pull")
    assert (
        read_weight_files(clone) == read_weight_files(root)
        and (clone / "data/prepared/targets/dusk").is_dir()
    )
    assert run_pipeline_in_process(clone) == ["check", "register"]

    # A clone without the raw data can still train a variant.
    for name in ("day", "dusk"):
        shutil.rmtree(tmp_path / name)
    edit_params(clone, "ckd.hard=false")
    monkeypatch.chdir(clone)
    with patch_stage_runner() as executed_stages, Repo(".") as repo:
        repo.reproduce(allow_missing=True)
    assert executed_stages == [
        "check",
        "student@r1",
        "final",
        "register",
        "report",
        "edge",
        "edge_scores",
    ]
