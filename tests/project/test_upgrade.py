"""ddb upgrade, on the files of a format 1 or format 2 project."""

import json
import subprocess
from pathlib import Path

import pytest

from ddb.config.schema import validate_project_config
from ddb.core.errors import UserError
from ddb.core.params_file import read_yaml
from ddb.project import upgrade
from ddb.project.format import PROJECT_FORMAT, validate_project_format
from ddb.project.output_reuse import find_edited_new_keys
from ddb.project.template import TEMPLATE_DIRECTORY
from tests.support.pipeline import edit_params

FORMAT_1 = Path(upgrade.__file__).with_name("formats") / "1"
OLD_INIT_SCRIPT = """\
import ddb.stages.parent  # noqa: F401 (notes who DVC is, before the slow imports)
from ddb.startup import collect_garbage_rarely

collect_garbage_rarely()
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr("ddb.project.link.compileall.compile_dir", lambda *_, **__: None)
    files = {
        "dvc.yaml": (FORMAT_1 / "pipeline.yaml").read_text(),
        ".gitignore": (FORMAT_1 / "gitignore.txt").read_text(),
        ".dvc/config": '[cache]\n    type = "reflink,hardlink,copy"\n[core]\n    remote = mine\n',
        "params.yaml": (TEMPLATE_DIRECTORY / "params.yaml").read_text(),
        "pipelines/__init__.py": OLD_INIT_SCRIPT,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def read_files(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def test_unedited_project_gets_the_template_and_a_second_run_changes_nothing(ddb, root):
    with pytest.raises(UserError, match="run `ddb upgrade`"):
        validate_project_format(root)
    original = read_files(root)
    assert "+++ b/dvc.yaml" in ddb("upgrade", "--dry-run")[1] and read_files(root) == original
    succeeded, output = ddb("upgrade")
    assert succeeded and "dvc.yaml: updated" in output and "Note" not in output
    validate_project_format(root)
    files = read_files(root)
    for path in (TEMPLATE_DIRECTORY / "dvc.yaml", *TEMPLATE_DIRECTORY.glob("pipelines/*.py")):
        assert files[str(path.relative_to(TEMPLATE_DIRECTORY))] == path.read_bytes()
    assert files["params.yaml"] == original["params.yaml"]
    kept, *aliases = files[".dvc/config"].split(b"['remote ")
    assert kept == original[".dvc/config"].replace(b"reflink,", b"") and len(aliases) == 3
    assert "are up to date" in ddb("upgrade")[1] and read_files(root) == files


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_omitted_keys_get_the_defaults_that_were_in_effect(ddb, root, newline):
    path = root / "params.yaml"
    replace_text(path, "  ema_momentum: 0.9 ", "  # my note\n  # ema_momentum: 0.9 ")
    replace_text(path, "share: 0.7, block: 16}", "block: 16}")
    replace_text(path, "soft_weight: 1.0", "soft_weight: 0.1")
    old_lines = [line for line in path.read_text().splitlines() if "masking:" not in line]
    path.write_text(path.read_text(), newline=newline)
    succeeded, output = ddb("upgrade")
    assert succeeded and "dpdb.ema_momentum" in output and "presets now use 1.0" in output
    params = validate_project_config(read_yaml(path), path)
    assert (params.dpdb.ema_momentum, params.ckd.soft_weight) == (0.99, 0.1)
    assert (params.dpdb.masking.share, params.dpdb.masking.block) == (0.7, 16)
    lines = path.read_bytes().decode().removesuffix(newline).split(newline)
    assert [
        line for line in lines if "masking:" not in line and line != "  ema_momentum: 0.99"
    ] == old_lines


def test_edits_of_the_pipeline_and_scripts_are_merged_or_backed_up(ddb, root):
    path = root / "dvc.yaml"
    own_stage = "  # my stage\n  mine:\n    cmd: python -m pipelines.mine  # why\n\n"
    replace_text(path, "  catalog:\n", own_stage + "  catalog:\n")
    replace_text(path, "data/prepared]", "data/prepared, extra.txt]")
    replace_text(
        path, "python -m pipelines.check", "nice python -m pipelines.check\n    meta: text"
    )
    (root / "pipelines/mine.py").write_text("from ddb.stages.entry import stage\n")
    (root / "pipelines/teacher.py").write_text("print('edited')\n")
    succeeded, output = ddb("upgrade")
    assert succeeded and "teacher.py had your edits" in output and "mine.py is yours" in output
    assert own_stage in path.read_text()
    stages, expected = (
        read_yaml(path)["stages"],
        read_yaml(TEMPLATE_DIRECTORY / "dvc.yaml")["stages"],
    )
    assert set(stages["catalog"]["deps"]) == {*expected["catalog"]["deps"], "extra.txt"}
    assert stages["check"]["cmd"].startswith("nice ")
    assert stages["check"]["meta"] == {"description": "text", "ddb_project_format": PROJECT_FORMAT}
    assert all(stages[name] == expected[name] for name in expected.keys() - {"check", "catalog"})
    assert (root / "pipelines/mine.py").read_text() == "from ddb.stages.entry import stage\n"
    assert (root / ".ddb-upgrade/pipelines/teacher.py.1.bak").read_text() == "print('edited')\n"


def test_edit_of_an_anchored_value_keeps_its_aliases_and_reports_lost_comments(ddb, root):
    path = root / "dvc.yaml"
    replace_text(path, "deps: [outputs/code/catalog.txt", "deps: &inputs [outputs/code/catalog.txt")
    path.write_text(path.read_text() + "  mine:\n    cmd: ls\n    deps: *inputs\n")
    succeeded, output = ddb("upgrade")
    assert succeeded and "some comments could not be kept" in output
    stages = read_yaml(path)["stages"]
    assert stages["mine"]["deps"] == ["outputs/code/catalog.txt", "data/prepared"]
    assert "class_order.yaml" in stages["catalog"]["deps"]


def test_merge_keeps_the_users_value_in_a_conflict():
    base = {"cmd": "a", "deps": ["x", "y", "z"], "old": 1}
    user = {"cmd": "b", "deps": ["x", "z", "mine"], "old": 1}
    conflicts = []
    merged = upgrade.merge_values(base, user, {"cmd": "c", "deps": ["x", "y", "n"]}, "s", conflicts)
    assert (merged, conflicts) == ({"cmd": "b", "deps": ["x", "mine", "n"]}, ["s.cmd"])


def test_git_ignores_new_patterns_and_datasets_but_not_the_users_exceptions(ddb, root):
    replace_text(root / ".gitignore", "/docker/.env\n", "/docker/.env\n!logo.png\n")
    replace_text(root / "params.yaml", "data/generated/day", str(root / "my data"))
    assert ddb("upgrade")[0]
    subprocess.run(["git", "init", "--quiet"], check=True)
    names = ["a.png", "my data/a.txt", ".ddb-upgrade/a", "logo.png", "class_order.yaml"]
    ignored = subprocess.check_output(["git", "check-ignore", *names], text=True)
    assert ignored.splitlines() == names[:3]


def test_class_order_is_that_of_the_trained_model(ddb, root):
    classes = {"names": ["sky", "car"], "colors": ["#000001", "#000002"]}
    (root / "outputs/final").mkdir(parents=True)
    (root / "outputs/final/model.json").write_text(json.dumps({"classes": classes}))
    assert ddb("upgrade")[0]
    assert list(read_yaml(root / "class_order.yaml")) == ["sky", "car"]


@pytest.mark.parametrize("failing_name", ["config", "teacher.py", "dvc.yaml"])
def test_interrupted_upgrade_is_completed_by_the_next(ddb, root, monkeypatch, failing_name):
    expected, write = upgrade.plan_upgrade(root).contents, upgrade.write_atomically

    def write_or_interrupt(path, content):
        if path.name == failing_name:
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(upgrade, "write_atomically", write_or_interrupt)
        upgrade.apply_upgrade(upgrade.plan_upgrade(root))
    with pytest.raises(UserError, match="ddb upgrade"):
        validate_project_format(root)
    assert ddb("upgrade")[0]
    assert expected.items() <= read_files(root).items()
    assert (root / ".ddb-upgrade/pipelines/__init__.py.1.bak").read_text() == OLD_INIT_SCRIPT


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "dvc.yaml",
            "  check:\n",
            "  check:\n    meta: {ddb_project_format: 99}\n",
            "newer release",
        ),
        ("dvc.yaml", "  check:\n", "  other:\n", "has no stage `check`"),
        ("dvc.yaml", "stages:\n", "stages: [\n", "is not valid YAML"),
        ("params.yaml", "  steps:", "  stpes:", "did you mean steps?"),
    ],
)
def test_invalid_project_is_rejected_and_unchanged(ddb, root, name, old, new, message):
    replace_text(root / name, old, new)
    original = read_files(root)
    succeeded, output = ddb("upgrade")
    assert not succeeded and message in output and read_files(root) == original


def test_soft_student_keeps_computing_its_targets_in_each_step(ddb, root):
    edit_params(root, "ckd.hard=false", "ckd.label_once.enabled=true", "~train.seed")
    succeeded, output = ddb("upgrade")
    assert succeeded and "set ckd.label_once.enabled to false" in output
    assert "added train.seed" in output
    ckd = read_yaml(root / "params.yaml")["ckd"]
    assert (ckd["hard"], ckd["label_once"]["enabled"]) == (False, False)


def test_format_2_gets_new_sections_and_keeps_what_only_format_1_would_lose(ddb, root):
    (root / "dvc.yaml").write_text((FORMAT_1.with_name("2") / "pipeline.yaml").read_text())
    (root / ".gitignore").write_text((FORMAT_1.with_name("2") / "gitignore.txt").read_text())
    (root / "pipelines/teacher.py").write_text("print('edited')\n")
    edit_params(root, "ckd.hard=false", "ckd.label_once.enabled=true", "~edge", "~train.seed")
    with pytest.raises(UserError, match="project format 2"):
        validate_project_format(root)
    succeeded, output = ddb("upgrade")
    assert succeeded and "added train.seed, edge, with" in output and "Note" not in output
    params = validate_project_config(read_yaml(root / "params.yaml"), "params.yaml")
    assert params.ckd.label_once.enabled and not params.edge.enabled
    assert (root / "dvc.yaml").read_bytes() == (TEMPLATE_DIRECTORY / "dvc.yaml").read_bytes()
    assert (root / "pipelines/teacher.py").read_text() == "print('edited')\n"


def test_key_of_an_unrecorded_section_is_edited_if_it_differs_from_its_default():
    values = read_yaml(TEMPLATE_DIRECTORY / "params.yaml")
    recorded = dict.fromkeys(values.keys() - {"edge", "rounds", "train"} | {"train.seed"})
    lock = {
        "check": {"params": {"params.yaml": values}},
        "mine": {"params": {"params.yaml": recorded}},
    }
    assert find_edited_new_keys(lock, values) == set()
    values["edge"]["rates"]["head_lr"] = 0.5
    assert find_edited_new_keys(lock, values) == {"edge.rates.head_lr"}
