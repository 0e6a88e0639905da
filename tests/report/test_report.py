import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from ddb.core.classes import Classes
from ddb.core.image_scale import Scale
from ddb.core.params_file import StageConfig, read_yaml
from ddb.core.paths import ProjectPaths
from ddb.data.prepared_dataset import Manifest, PreparedDataset
from ddb.data.shards import ShardWriter
from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset
from ddb.models.config import Normalization
from ddb.models.segmenter import Segmenter
from ddb.models.windowed_vit import WindowedEncoder
from ddb.report.embedding import compute_tsne
from ddb.report.image_sections import (
    build_gallery_section,
    build_teacher_disagreement_section,
    list_collapse_candidates,
)
from ddb.report.inspection import TargetPredictions, analyze_target
from ddb.stages.select_model import select_final_model
from tests.support.pipeline import (
    build_set_arguments,
    read_mlflow_runs,
    read_summary,
    run_pipeline_in_process,
)

CLASSES = Classes(names=["a", "b", "c"], colors=["#ff0000", "#00ff00", "#0000ff"])


class ChannelClassifier(torch.nn.Module):
    """Predicts the class index that is stored in one color channel."""

    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, images):
        values = (255 * images[:, self.index]).round().long()
        return torch.nn.functional.one_hot(values, 3).movedim(-1, 1).float()


def build_channel_segmenter(channel):
    identity_normalization = Normalization(mean=(0, 0, 0), std=(1, 1, 1))
    return Segmenter(
        ChannelClassifier(channel), torch.nn.Identity(), torch.nn.Identity(), identity_normalization
    )


@pytest.fixture
def predictions(tmp_path):
    region_labels = [[0, 0, 1, 1, 2, 2], [0, 0, 0, 0, 0, 0]]
    class_labels = [[0, 1, 1, 2, 0, 1], [0, 0, 0, 0, 0, 0]]
    student_labels = [[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]]
    ground_truth = np.array([[0, 0, 1, 2, 1, 255], [0, 0, 0, 0, 0, 0]], np.uint8)
    with (
        ShardWriter(tmp_path / "val-images") as images,
        ShardWriter(tmp_path / "val-masks") as masks,
    ):
        for image, mask in zip(
            np.dstack([region_labels, class_labels, student_labels]), ground_truth, strict=True
        ):
            images.append(image[None].astype(np.uint8))
            masks.append(mask[None])
    np.save(tmp_path / "val-pixels.npy", np.ones((2, 3)))
    names = {"val": ["hard", "easy"]}
    manifest = Manifest(classes=CLASSES, scale=Scale(short=16), names=names, notes={})
    (tmp_path / "manifest.json").write_text(manifest.model_dump_json())
    channel_by_model = {"source_only": 0, "r1_region": 0, "r1_class": 1, "r1_student": 2}
    return TargetPredictions(
        {name: build_channel_segmenter(channel) for name, channel in channel_by_model.items()},
        CLASSES,
        PreparedDataset(tmp_path),
    )


def test_target_analysis_matches_expected_values(predictions, two_threads):
    teachers = ("r1_region", "r1_class")
    analysis = analyze_target(predictions, "r1_student", teachers)
    assert analysis.teacher_outcomes.tolist() == [[7, 1, 0, 0], [1, 0, 0, 1], [0, 0, 1, 0]]
    assert analysis.image_scores.tolist() == pytest.approx([0.4, 1])
    assert analysis.class_fractions["r1_student"].tolist() == [0.5, 0.5, 0]
    assert list_collapse_candidates(predictions, analysis, "r1_student") == ["c"]
    assert 255 not in analysis.feature_classes
    note = build_teacher_disagreement_section(predictions, analysis, teachers).note
    assert "differ on 33.3%" in note and "region teacher gets 33% right" in note
    captions = [
        caption
        for caption, _ in build_gallery_section(predictions, analysis, "r1_student").blocks[1].rows
    ]
    assert captions == ["Worst: hard, 40% pixel accuracy", "Best: easy, 100% pixel accuracy"]


def test_few_images_are_inspected_with_a_transformer_on_a_cpu(predictions):
    labeled_masks, predictions.masks = predictions.masks, None
    assert predictions.max_image_count == 500
    predictions.networks["r1_student"].encoder = WindowedEncoder("tu-test_vit", None, 32, 16, 16)
    assert predictions.max_image_count == 22
    predictions.masks = labeled_masks
    assert predictions.max_image_count == 22


def test_tsne_separates_clusters_and_skips_degenerate_input():
    features = np.random.default_rng(0).normal(size=(60, 8)) + 20 * (np.arange(60) % 2)[:, None]
    points = compute_tsne(features)
    nearest = (np.linalg.norm(points[:, None] - points, axis=2) + 9 * np.eye(60)).argmin(1)
    assert (nearest % 2 == np.arange(60) % 2).all() and points.min() == 0 and points.max() == 1
    assert compute_tsne(features[:3]) is None and compute_tsne(np.ones((60, 8))) is None


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("is_labeled", [True, False])
def test_report_is_self_contained_and_escapes_names(
    project, streets, tmp_path, monkeypatch, is_labeled
):
    monkeypatch.setattr("ddb.evaluation.selection_crops.MAX_COUNT_FACTOR", 1)
    for path in (tmp_path / "dusk/val/images").iterdir():
        for subdirectory in ("images", "masks"):
            old_path = next((tmp_path / "dusk/val" / subdirectory).glob(f"{path.stem}.*"))
            old_path.rename(old_path.with_stem(f"<script>{old_path.stem}"))
    datasets = streets if is_labeled else ["--source", "day", "--target", "dusk/val/images"]
    rename = "classes.rename={road: '<b>a,b (c)</b>'}"
    settings = ["~rounds.r2", "diga.enabled=true", rename]
    if not is_labeled:
        write_synthetic_dataset(
            SyntheticConfig(look="day", train=8, val=0, seed=5), tmp_path / "more"
        )
        settings += [f"+sources.more.path={tmp_path}/more", "final.holdout_share=0.25"]
    root = project(*datasets, *build_set_arguments(*settings))
    run_pipeline_in_process(root)
    page = ParsedPage(root / "reports/index.html")
    assert "<b>a,b (c)</b>" in page.text and "<script>" in page.text
    assert "Variant baseline-" in page.text and "because final.choose: last" in page.text
    assert not page.tags & {"b", "script", "link"} and {"svg", "img"} <= page.tags
    assert all(re.match("data:image/|#part-", link) for link in page.links)
    common_titles = [
        "The worst images",
        "Where the teachers disagree",
        "Target features",
        "Consensus",
    ]
    assert all(
        text in page.text for text in [*common_titles, "bridged crops", "their translations"]
    )
    for text in ("mIoU by stage", "Confusion", "Who is right"):
        assert (text in page.text) == is_labeled
    assert ("IoU by class" in page.text.replace("Estimated IoU by class", "")) == is_labeled
    assert ("Estimated IoU by class" in page.text) != is_labeled
    if not is_labeled:
        assert_estimate_is_reported_and_selects(root, page)


def assert_estimate_is_reported_and_selects(root, page):
    paths, summary = ProjectPaths(root, root), read_summary(root)
    estimates = json.loads(paths.selection.read_bytes())["estimates"]
    final = estimates["r1/student"]["miou"]
    assert summary == {
        "estimated_final": round(final["value"], 2),
        "estimated_final_low": round(final["low"], 2),
        "estimated_final_high": round(final["high"], 2),
        "estimated_source_only": round(estimates["source_only"]["miou"]["value"], 2),
    }
    assert page.text.index(f"scores {final['value']:.1f} mIoU") < page.text.index("No target has")
    runs = read_mlflow_runs(root)[1]
    (metrics,) = (run.data.metrics for name, run in runs.items() if name.startswith("summary"))
    assert metrics["estimated_miou/r1_student"] == pytest.approx(final["value"])

    params = read_yaml(paths.params)
    params["final"]["choose"] = "estimate"
    paths.selection.unlink()
    select_final_model(StageConfig(params), paths)
    selection = json.loads(paths.selection.read_bytes())
    assert selection["estimates"] == estimates
    assert selection["model"] == max(estimates, key=lambda name: estimates[name]["miou"]["value"])
