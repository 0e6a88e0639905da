"""What the report and the summary run state for given scores."""

import html
import json
import os
import re
import shutil
import subprocess
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest

from ddb.core.classes import Classes
from ddb.evaluation.accuracy_estimate import AccuracyEstimate, Interval
from ddb.evaluation.metrics import NO_GROUND_TRUTH, Scores, mean_or_none
from ddb.evaluation.model_selection import SelectionResult
from ddb.report.blocks import ReportHeader
from ddb.report.class_collapse import CollapseFilter
from ddb.report.estimate_sections import describe_estimate
from ddb.report.findings import (
    describe_better_model,
    describe_regressions,
    describe_score,
    describe_selection,
)
from ddb.report.page import write_page
from ddb.report.score_sections import (
    build_class_iou_section,
    build_confusion_section,
    build_miou_section,
)
from ddb.report.selection_sections import build_selection_section
from ddb.report.summary import build_class_iou_table, build_model_table
from ddb.tracking.run import RunLogger
from ddb.tracking.summary_run import log_summary
from ddb.tracking.training_logging import TrainingLogger


def build_results(final_model, **iou_by_model):
    """One target, `dusk`, from each model's IoU by class."""
    results = {
        model: {
            "dusk": Scores(
                miou=mean_or_none(iou.values()),
                iou=iou,
                not_scored={name: NO_GROUND_TRUTH for name in iou if iou[name] is None},
                images=2,
                confusion=np.eye(len(iou), dtype=int).tolist(),
            )
        }
        for model, iou in iou_by_model.items()
    }
    return results | {"final": results[final_model]}


def build_classes(*names):
    return Classes(names=list(names), colors=["#808080"] * len(names))


def test_every_printed_score_is_rounded_once_and_every_difference_adds_up():
    rng = np.random.default_rng(0)
    pairs = [(20.0, 26.252), (26.251, 26.249), (26.26, 26.34), *rng.uniform(20, 30, (200, 2))]
    for before, after in ((float(a), float(b)) for a, b in pairs):
        results = build_results("r1_student", source_only={"a": before}, r1_student={"a": after})
        old, new = (Decimal(value).quantize(Decimal("0.1")) for value in (before, after))
        gain = f"{new - old:+}"
        stage_row = build_miou_section(results, "r1_student", {}, {}).blocks[0].rows[1]
        class_row = build_class_iou_section(results, "dusk", build_classes("a")).blocks[0].rows[0]
        assert [cell.text for cell in stage_row[1:]] == [str(new), gain]
        assert [cell.text for cell in class_row[1:4]] == [str(old), str(new), gain]
        assert (
            build_model_table(results)[1][-1][-1]
            == build_class_iou_table(results, "dusk")[1][0][3]
            == gain
        )
        direction = "above" if new > old else "below"
        relation = "the same as" if new == old else f"{abs(new - old)} {direction}"
        assert f"{new} mIoU, {relation} source-only ({old})" in describe_score(
            results, "r1_student"
        )
        assert (f"a ({gain})" in "".join(describe_regressions(results, "dusk"))) == (old - new >= 1)


def test_selection_of_lower_scoring_model_is_explained():
    results = build_results(
        "r1_student", source_only={"a": 30}, r1_student={"a": 25}, oracle={"a": 80}
    )
    last = SelectionResult(model="r1/student")
    assert "because final.choose: last" in describe_selection(last, is_generalization=False)
    assert "final.choose" not in describe_selection(SelectionResult(model="diga/warm_up"), True)
    assert "final.choose" not in describe_selection(SelectionResult(model="source_only"), False)
    (sentence,) = describe_better_model(results, ["source_only", "r1/student", "oracle"])
    assert "(outputs/source_only) scores higher, 30.0" in sentence
    assert describe_better_model(results, ["r1/student", "oracle"]) == []


def test_class_that_source_only_over_predicted_has_not_collapsed():
    names = ["corrected", "improved", "absent", "lost"]
    source_fractions = dict(zip(names, [0.05, 0.3, 0.3, 0.3], strict=True))
    fractions = dict.fromkeys(names, 0.04)
    unlabeled = CollapseFilter(source_fractions, {"source_only": {}, "r1_student": {}})
    assert unlabeled.select_classes("r1_student", fractions, ["dusk"]) == names[1:]

    results = build_results(
        "r1_student",
        source_only=dict(zip(names, [10, 10, None, 30], strict=True)),
        r1_student=dict(zip(names, [10, 31, None, 2], strict=True)),
    )
    choice = SelectionResult(
        model="r1/student",
        information={"source_only": 1, "r1/student": 2},
        faded={"source_only": [], "r1/student": [0, 1, 2, 3]},
        shares={"r1/student": [0.04] * 4},
    )
    labeled = CollapseFilter(source_fractions, results)
    section = build_selection_section(choice, build_classes(*names), labeled, ["dusk"])
    assert [row[-1] for row in section.blocks[0].rows] == ["", "lost"]


@pytest.fixture
def recorded_run():
    """A Run, and the (kind, values, step) of each of its outbox transactions."""
    transactions = []

    def add(key, kind, values, step):
        transactions.append((kind, dict(values), step))

    return RunLogger(
        SimpleNamespace(outbox=SimpleNamespace(add_entries=add), start_upload=list), "key"
    ), transactions


@pytest.mark.parametrize("final_model", ["source_only", "r1_class", "r1_student", "r3_student"])
def test_highest_step_of_each_score_is_the_final_models(recorded_run, final_model):
    run, transactions = recorded_run
    kinds = [f"{name}_{kind}" for name in ("r1", "r3") for kind in ("region", "class", "student")]
    miou = dict(zip(["source_only", *kinds], [40, 41, 42, 70, 44, 45, 63], strict=True))
    iou = {model: {"a": value - 1, "b": value + 1} for model, value in miou.items()}
    choice = SelectionResult(model=re.sub(r"^(r\d)_", r"\1/", final_model))
    log_summary(run, build_results(final_model, **iou), {}, ["r1", "r3"], choice)
    history = {}
    for kind, values, step in transactions:
        for key, value in values.items() if kind == "metric" else ():
            assert step not in history.setdefault(key, {})  # the outbox would drop a repeat
            history[key][step] = value
    latest = {key: points[max(points)] for key, points in history.items()}
    expected = miou[final_model]
    assert latest["miou"] == latest["target_miou/dusk"] == latest["iou/dusk/a"] + 1 == expected
    assert latest["gain"] == expected - 40
    assert history["round_miou"] == {0: 40, 1: 70, 3: 63}
    assert history["miou"].items() >= history["round_miou"].items()
    (tags,) = transactions[-1][1].values()
    assert tags == {"final_model": final_model, "scored_classes": "dusk: 2 of 2"}


def test_metric_snapshot_is_one_outbox_transaction(recorded_run):
    run, transactions = recorded_run
    metrics = {"loss": 2.0, "share": [0.25, float("nan")], "coverage": [1.0, 0.5]}
    log = TrainingLogger(run, build_classes("a", "b/c"), total_steps=10)
    log.log_snapshot(SimpleNamespace(metrics=metrics, step=3, previews={}))
    expected = {"loss": 2, "share/a": 0.25, "coverage/a": 1, "coverage/b_c": 0.5}
    assert transactions == [("metric", expected, 3)]


MEASURE_LAYOUT = """
const page = document.querySelector("iframe").contentDocument, problems = [];
if (page.documentElement.scrollWidth > 390) problems.push("the page scrolls sideways");
for (const cell of page.querySelectorAll("th, td")) {
  const isChange = ["Change", "Against source-only", "+20.0"].includes(cell.textContent);
  if (isChange && cell.getBoundingClientRect().right > 390) problems.push(cell.textContent);
  const walker = page.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
      const range = page.createRange();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      const isClipped = cell.closest(".matrix");
      if (!isClipped && range.getClientRects().length > 1) problems.push(word[0]);
    }
  }
}
document.title = JSON.stringify({cellCount: page.querySelectorAll("td").length, problems});
"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_at_390_pixels_no_word_breaks_and_the_changes_are_on_screen(tmp_path):
    names = ["sky", "vegetation", "Fahrbahnbegrenzungsmarkierung", "person in a wheelchair"]
    results = build_results(
        "r1_student", source_only=dict.fromkeys(names, 80), r1_student=dict.fromkeys(names, 100)
    )
    sections = [
        build_miou_section(results, "r1_student", {}, {}),
        build_class_iou_section(results, "dusk", build_classes(*names)),
        build_confusion_section(results, "dusk"),
    ]
    path = tmp_path / "index.html"
    write_page(ReportHeader("p" * 60, "Variant baseline."), [], {"Scores": sections}, path)
    # A headless window is at least 500 pixels wide, so a frame sets the width.
    path.write_text(
        f'<iframe width="390" onload="{html.escape(MEASURE_LAYOUT)}" '
        f'srcdoc="{html.escape(path.read_text("utf-8"))}"></iframe>',
        "utf-8",
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (not os.geteuid())
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", path.as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    measured = json.loads(re.search("<title>(.*?)</title>", output)[1])
    assert measured["cellCount"] > 20 and measured["problems"] == []


@pytest.mark.parametrize(
    ("model", "student_miou", "expected"),
    [
        ("r1/student", 61.0, "61.0 mIoU, probably 55 to 67. Source-only's estimate is 60.0."),
        ("r1/student", 60.9, "is 60.0. Adaptation is unlikely to have helped."),
        ("source_only", 52.0, "model's estimate is 52.0. Adaptation is unlikely to have helped."),
    ],
)
def test_estimate_says_when_adaptation_is_unlikely_to_have_helped(model, student_miou, expected):
    estimates = {
        name: AccuracyEstimate(miou=Interval(value=miou, low=miou - 5.5, high=miou + 5.5), iou={})
        for name, miou in (("source_only", 60.0), ("r1/student", student_miou))
    }
    (sentence,) = describe_estimate(SelectionResult(model=model, estimates=estimates))
    assert sentence.endswith(expected)
