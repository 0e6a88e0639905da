import math

import pytest
import torch

from ddb.evaluation.model_selection import (
    average_prediction_statistics,
    compute_prediction_statistics,
    find_collapsed_classes,
)
from ddb.ingestion.synthetic import SyntheticConfig, write_synthetic_dataset
from ddb.models.serialization import load_model, save_model
from tests.support.sample_datasets import write_photo
from tests.support.saved_models import build_classes


def test_infomax_matches_expected_values():
    confident, collapsed = (
        compute_prediction_statistics(torch.eye(2)),
        compute_prediction_statistics(torch.tensor([[1.0, 1], [0, 0]])),
    )
    assert confident.infomax == pytest.approx(math.log(2))
    assert collapsed.infomax == compute_prediction_statistics(torch.full((2, 2), 0.5)).infomax == 0
    averaged = average_prediction_statistics([confident, collapsed])
    assert averaged.infomax == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    assert (
        find_collapsed_classes(confident, collapsed) == [1]
        and find_collapsed_classes(confident, averaged) == []
    )


def test_collapsed_and_uncertain_models_rank_below_original(ddb, model, tmp_path):
    for name, size in (("a.png", (64, 96)), ("b/c.jpg", (1, 900))):
        write_photo(tmp_path / "in" / name, size)
    collapsed, uncertain = load_model(model), load_model(model)
    collapsed.network.classifier.bias.data[0] += 100
    uncertain.network.classifier.weight.data *= 0.01
    save_model(collapsed, tmp_path / "collapsed")
    save_model(uncertain, tmp_path / "[unsure]")
    succeeded, output = ddb("rank", "[unsure]", "model", "collapsed", "--images", "in")
    assert succeeded and "On 2 images" in output and output.endswith("the best: model\n")
    assert output.index("model ", output.index("InfoMax")) < output.index("[unsure]")
    assert "over-predicts it" in output and "faded" not in output


def test_rank_excludes_dataset_masks_from_images(ddb, model, tmp_path):
    write_synthetic_dataset(SyntheticConfig(look="dusk", train=2, val=1, seed=0), tmp_path / "in")
    assert "On 3 images" in ddb("rank", "model", "--images", "in")[1]


def test_class_mismatch_and_unreadable_images_are_reported(ddb, model, tmp_path):
    write_photo(tmp_path / "in/a.png", (64, 96))
    metadata = (loaded := load_model(model)).metadata
    reordered_metadata = metadata.model_copy(
        update={"classes": build_classes(metadata.classes.names[::-1])}
    )
    save_model(loaded._replace(metadata=reordered_metadata), tmp_path / "other")
    succeeded, output = ddb("rank", "model", "other", "--images", "in")
    assert not succeeded and "other has the classes" in output
    (tmp_path / "in/broken.png").write_bytes(b"?")
    succeeded, output = ddb("rank", "model", "--images", "in")
    assert not succeeded and "broken.png cannot be read" in output
