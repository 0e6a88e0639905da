"""A key is unused exactly while another setting turns it off."""

from functools import reduce

import pytest

from ddb.config.schema import validate_project_config
from ddb.project.template import load_preset
from ddb.project.unused_keys import find_unused_keys

GENERALIZATION = {
    "diga.mode": "generalisation",
    "rounds": {},
    "diga.distillation.enabled": False,
    "edge.enabled": False,
}
ALL_STAGES = {
    "diga.enabled": True,
    "diga.distillation.enabled": True,
    "edge.enabled": True,
    "rounds": {"r1": "large"},
    "ckd.start": "pretrained",
    "translator.weights.perceptual": 0.1,
    "weights": {use: f"/{use}.pth" for use in ("large", "distillation", "edge", "perceptual")},
}


def find_unused_keys_with(settings):
    values = load_preset("demo")
    for key, value in settings.items():
        *sections, name = key.split(".")
        reduce(dict.get, sections, values)[name] = value
    return find_unused_keys(validate_project_config(values, "the test"))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"translator.weights.perceptual": 0}, "weights.perceptual"),
        ({"large.model.pretrained": False}, "weights.large"),
        ({"diga.distillation.model.pretrained": False}, "weights.distillation"),
        ({"edge.model.pretrained": False}, "weights.edge"),
        ({"edge.enabled": False}, "edge.crop"),
        ({"diga.warm_up.distil_weight": 0}, "diga.warm_up.reverse_weight"),
        ({"diga.self_training.augment.blend": 0}, "diga.self_training.augment.grey_probability"),
        (GENERALIZATION, "sampling.target_margins.bottom"),
        (GENERALIZATION, "sampling.zoom.target"),
        (GENERALIZATION, "final.choose"),
    ],
)
def test_setting_makes_a_key_unused(settings, key):
    assert key not in find_unused_keys_with(ALL_STAGES)
    unused = find_unused_keys_with(ALL_STAGES | settings)
    assert key in unused and not settings.keys() <= unused.keys()
