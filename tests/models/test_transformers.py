"""Sliding-window ViT encoder and layer-wise learning rate decay."""

import pytest
import torch

from ddb.core.errors import UserError
from ddb.engine.config import TrainConfig
from ddb.engine.optimizer import build_segmenter_optimizer_spec
from ddb.methods.ckd import CkdConfig
from ddb.methods.offline_distillation import OfflineDistillation
from ddb.models.config import ModelConfig
from tests.support.methods import OFFLINE_BATCH
from tests.support.training import CPU, LIGHT, TINY, FullGraphRuntime, build_network, train_steps


def test_window_blending_matches_reference_loop():
    encoder, images = build_network(model=LIGHT).eval().encoder, torch.rand(2, 3, 96, 160)
    triangular_weights = torch.tensor([1.0, 3, 5, 7, 7, 5, 3, 1])
    weighted_sum, weight_sum = torch.zeros(2, encoder.model.embed_dim, 12, 20), torch.zeros(12, 20)
    for row in (0, 4):
        for column in (0, 4, 8, 12):
            window = images[..., 8 * row :, 8 * column :][..., :64, :64]
            tokens = encoder.model.forward_features(window)[:, 1:].mT.unflatten(2, (8, 8))
            weighted_sum[..., row : row + 8, column : column + 8] += (
                tokens * triangular_weights.outer(triangular_weights)
            )
            weight_sum[row : row + 8, column : column + 8] += triangular_weights.outer(
                triangular_weights
            )
    torch.testing.assert_close(encoder(images)[0], weighted_sum / weight_sum, atol=1e-4, rtol=0)


def test_transformer_step_traces_without_graph_break():
    eager, traced = (
        train_steps(
            OfflineDistillation(
                build_network(model=LIGHT), CkdConfig(label_once={"source_weight": 0.5}), runtime
            ),
            OFFLINE_BATCH,
        )
        for runtime in (CPU, FullGraphRuntime(CPU.device))
    )
    torch.testing.assert_close(traced, eager)


@pytest.mark.parametrize("model", [LIGHT, TINY])
def test_layer_decay_covers_all_parameters_and_decreases_towards_input(model):
    network = build_network(model=model)
    groups = build_segmenter_optimizer_spec(
        network, TrainConfig(encoder_lr=1, layer_decay=0.5, head_lr=0.3)
    ).groups
    lr_by_weight = {weight: group.lr for group in groups for weight in group.parameters}
    assert (
        sum(len(group.parameters) for group in groups)
        == len(lr_by_weight)
        == len([*network.parameters()])
    )
    encoder_lrs = [lr_by_weight[weight] for weight in network.encoder.parameters()]
    assert (
        encoder_lrs == sorted(encoder_lrs)
        and encoder_lrs[-1] == 1
        and lr_by_weight[network.classifier.weight] == 0.3
    )
    if model is LIGHT:
        blocks = network.encoder.model.blocks
        assert lr_by_weight[blocks[-2].norm1.weight] == 0.5 and encoder_lrs[0] == 0.5 ** len(blocks)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"encoder": "tu-resnet18"}, "vision transformers"),
        ({"options": {"window": 100}}, "multiple of twice the patch_size"),
        ({"options": {"patch_size": 0}}, "multiple of twice the patch_size"),
    ],
)
def test_light_architecture_rejects_unsupported_encoder_or_window(overrides, message):
    with pytest.raises(UserError, match=message):
        build_network(model=ModelConfig(**LIGHT.model_dump() | overrides))
