import pytest
import torch

from ddb.core.errors import UserError
from ddb.core.intensity import Band, IntensityFields
from ddb.models.initial_model import (
    load_initial_weights,
    match_classes,
    validate_initial_bands,
    validate_initial_model,
)
from ddb.models.serialization import ModelBundle, load_model
from tests.support.saved_models import build_classes


def build_model_with_classes(metadata, classes):
    metadata = metadata.model_copy(update={"classes": classes})
    return ModelBundle(metadata.build_network().eval(), metadata)


def test_classes_are_matched_by_name_after_renaming():
    old = build_classes(["Traffic_Light", "car", "bus", "sky", "bird"], unseen=["sky"])
    new = build_classes(
        ["vehicle", "sky", "traffic light", "boat"], rename={"car": "vehicle", "bus": "vehicle"}
    )
    assert match_classes(old, new) == [[1, 2], [], [0], []]


@pytest.mark.parametrize("new_names", [[], ["boat"]])
def test_each_known_class_keeps_its_logits_in_another_order(model, new_names):
    initial = load_model(model)
    names = [*new_names, *reversed(initial.metadata.classes.names)]
    updated = build_model_with_classes(initial.metadata, build_classes(names))
    random_rows = updated.network.classifier.weight[: len(new_names)].clone()
    load_initial_weights(updated, model)
    images = torch.rand(1, 3, 64, 64)
    logits = updated.network(images).logits[:, len(new_names) :]
    torch.testing.assert_close(logits.flip(1), initial.network(images).logits)
    assert torch.equal(updated.network.classifier.weight[: len(new_names)], random_rows)


def test_merged_classes_get_the_mean_of_their_logits(model):
    initial = load_model(model)
    first, second, third = initial.metadata.classes.names[:3]
    classes = build_classes([third, "both"], rename={first: "both", second: "both"})
    updated = build_model_with_classes(initial.metadata, classes)
    load_initial_weights(updated, model)
    images = torch.rand(1, 3, 64, 64)
    old = initial.network(images).logits
    expected = torch.stack([old[:, 2], (old[:, 0] + old[:, 1]) / 2], 1)
    torch.testing.assert_close(updated.network(images).logits, expected)


def test_another_network_or_a_missing_model_is_refused(model, tmp_path):
    config = load_model(model).metadata.model
    validate_initial_model(model, config.model_copy(update={"test_zooms": [2]}))
    with pytest.raises(UserError, match=r"model.architecture = '\w+', not 'unet'"):
        validate_initial_model(model, config.model_copy(update={"architecture": "unet"}))
    with pytest.raises(UserError, match=r"weights.initial: .* has no model.json"):
        validate_initial_model(tmp_path, config)


def build_intensity(*names):
    statistics = {"black": 0, "white": 1, "mean": 0.5, "std": 0.2}
    bands = [Band(index=i, name=name, **statistics) for i, name in enumerate(names, start=1)]
    return IntensityFields(bands=bands or None, band_selection="auto")


@pytest.mark.parametrize("names", [(), ("vv", "vh", "dem", "slope"), ("vh", "vv", "dem")])
def test_other_bands_are_refused(names):
    initial = build_intensity("vv", "vh", "dem")
    validate_initial_bands(initial, initial.override_range(5, 9))
    with pytest.raises(UserError, match=r"weights\.initial is a model for other bands \(1 \(vv\)"):
        validate_initial_bands(initial, build_intensity(*names))
