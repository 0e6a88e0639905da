"""The frozen encoder's windows and encodings, and the decoder-only view of its network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ddb.core.errors import UserError
from ddb.models.config import ModelConfig
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.models.windowed_vit import build_merge_matrix, compute_window_indices
from tests.support.training import CPU, FROZEN, build_network


@pytest.mark.parametrize(
    ("length", "stride", "starts"),
    [
        (24, 24, [0]),
        (36, 24, [0, 12]),
        (48, 24, [0, 24]),
        (49, 24, [0, 12, 25]),
        (48, 12, [0, 12, 24]),
    ],
)
def test_window_starts_match_hand_computed_values(length, stride, starts):
    assert compute_window_indices(length, 24, stride, CPU.device)[:, 0].tolist() == starts


@pytest.mark.parametrize("seed", range(20))
def test_merging_windows_restores_any_signal(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 30))
    length, stride = size + int(rng.integers(100)), int(rng.integers(1, size + 1))
    indices, signal = compute_window_indices(length, size, stride, CPU.device), torch.rand(length)
    assert (indices[:, 0].diff() <= stride).all()
    torch.testing.assert_close(
        build_merge_matrix(indices, length) @ signal[indices].flatten(), signal
    )


def test_encoding_holds_normalized_block_outputs_and_downscaled_pixels():
    network, images = build_network(model=FROZEN).eval(), torch.rand(2, 3, 32, 64)
    model, outputs = network.encoder.model, []
    (encoding,) = network.encode(images)
    for index in (1, 5):
        model.blocks[index].register_forward_hook(lambda *call: outputs.append(call[2]))
    model.forward_features((images[..., 32:] - network.mean) / network.std)
    expected = [F.layer_norm(model.norm(tokens)[:, 1:], [model.embed_dim]) for tokens in outputs]
    expected = torch.cat(expected, 2).mT.unflatten(2, (4, 4))
    torch.testing.assert_close(encoding[:, :-48, :, 4:], expected, atol=1e-4, rtol=0)
    restored = DecoderOnlySegmenter(network).restore_images(encoding)
    torch.testing.assert_close(restored, F.avg_pool2d(images, 2))


def test_decoder_only_network_shares_weights_and_logits_with_the_whole_network():
    network, images = build_network(model=FROZEN).eval(), torch.rand(2, 3, 40, 56)
    decoder = DecoderOnlySegmenter(network)
    assert set(decoder.parameters()) == {w for w in network.parameters() if w.requires_grad}
    assert torch.equal(decoder(network.encode(images)[0]).logits, network(images).logits)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_decoder_only_network_keeps_the_precision_of_a_prepared_network(precision):
    network = replace(CPU, precision=precision).prepare_for_inference(
        build_network(model=FROZEN).eval()
    )
    encodings = network.encode(torch.rand(1, 3, 32, 32))[0].float()
    logits = DecoderOnlySegmenter(network)(encodings).logits
    assert torch.equal(logits, network.decode([encodings]).logits)


@pytest.mark.parametrize("blocks", [[0], [7], [1.5], "3", [True, "a"]])
def test_invalid_blocks_are_rejected(blocks):
    options = FROZEN.options | {"blocks": blocks}
    with pytest.raises(UserError, match="blocks must be a list of integers from 1 to 6"):
        build_network(model=ModelConfig(**FROZEN.model_dump() | {"options": options}))
