"""Settings and protocols that the benchmark presets take from their papers."""

import numpy as np
import pytest
import torch

from ddb.config.schema import validate_project_config
from ddb.core.batch import SampleContext
from ddb.core.classes import Classes
from ddb.data.prepared_dataset import UnlabeledSplit
from ddb.data.samplers import SamplingConfig
from ddb.data.unpadded_sampler import UnpaddedCropSampler
from ddb.engine.config import TrainConfig
from ddb.engine.optimizer import FlatOptimizer, build_segmenter_optimizer_spec
from ddb.evaluation.evaluator import score_predictions
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.project.template import list_preset_names, load_preset
from tests.data.test_samplers import write_dataset
from tests.support.training import CPU


def load_config(preset):
    return validate_project_config(load_preset(preset), preset)


@pytest.mark.parametrize(
    ("preset", "expected_iou"),
    [
        (name, 75 if name == "synthia-cityscapes" else 100)
        for name in list_preset_names()
        if "synthia" in name
    ],
)
def test_diga_protocol_ignores_the_classes_that_synthia_lacks(preset, expected_iou):
    names = ["road", "bus", "terrain", "truck", "train"]
    cityscapes = Classes(names=names, colors=["#000000"] * 5)
    synthia = Classes(names=names[:2], colors=["#000000"] * 2)
    model_classes = Classes(rename=load_config(preset).classes.rename).merge_classes([synthia])
    predicted, truth = np.uint8([[0, 1, 1, 1, 1]]), np.uint8([[0, 1, 1, 1, 3]])
    scores = score_predictions(model_classes, cityscapes, [(predicted, truth)])
    assert scores.iou["bus"] == expected_iou


def test_last_distillation_has_the_optimizer_of_proda():
    config = load_config("diga-gta5-cityscapes")
    train = config.diga.distillation.apply_to(config.train)
    assert (train.optimiser, train.encoder_lr, train.head_lr) == ("sgd", 6e-4, 6e-3)
    assert train.weight_decay == 2e-4


@pytest.mark.parametrize("encoder", ["mit_b0", "tu-test_resnet"])
@pytest.mark.parametrize("layer_decay", [1, 0.9])
def test_weight_decay_can_spare_only_the_encoder_norms(encoder, layer_decay):
    model = ModelConfig(architecture="fpn", encoder=encoder, pretrained=False)
    network = build_segmenter(model, 2, Normalization())
    for weight in network.parameters():
        torch.nn.init.ones_(weight)
    train = TrainConfig(
        encoder_lr=0.1, weight_decay=0.5, layer_decay=layer_decay, decay_encoder_norms=False
    )
    FlatOptimizer(build_segmenter_optimizer_spec(network, train), CPU).step(1)
    unchanged = {name for name, weight in network.named_parameters() if (weight == 1).all()}
    expected = {
        f"encoder.{layer_name}.{name}"
        for layer_name, layer in network.encoder.named_modules()
        if isinstance(layer, torch.nn.LayerNorm | torch.nn.BatchNorm2d)
        for name in ("weight", "bias")
    }
    assert expected and unchanged == expected


@pytest.mark.parametrize("shape", [(16, 16), (5, 40), (7, 3)])
def test_crops_for_target_statistics_have_no_padding(tmp_path, shape):
    dataset = write_dataset(tmp_path, ["a", "b"], [np.ones(shape, np.uint8)])
    sampling = SamplingConfig(
        crop=16, zoom={"target": [1, 0.5], "jitter": 0.3}, target_margins={"bottom": 0.25}
    )
    sampler = UnpaddedCropSampler(UnlabeledSplit([dataset]), sampling)
    for index in range(20):
        image = sampler(SampleContext(0, index)).images
        assert image.shape == (16, 16, 3) and (image[..., 0] == 1).all()
