"""Logits, losses and pseudo-labels, compared with the outputs of the DDB authors' code."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.reference import ReferenceDdb
from ddb.core.batch import to_float_images
from ddb.methods.ckd import Ckd, CkdConfig, Teacher
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.prototypes import Prototypes
from ddb.models.build import build_segmenter
from ddb.models.checkpoint_import import convert_state_dict
from ddb.models.config import ModelConfig, Normalization
from tests.parity.seeded_checkpoint import build_seeded_state_dict
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    build_ddb_batches,
    get_reference_inputs,
    train_steps,
)

EXPECTED = dict(np.load(Path(__file__).parents[1] / "parity/expected.npz"))
INPUT_NAMES = ("source_images", "source_labels", "target_images", "mask")
DPDB_BATCH, CKD_BATCH = build_ddb_batches(
    *(torch.from_numpy(EXPECTED[name]) for name in INPUT_NAMES)
)


@cache
def build_weights(seed):
    return convert_state_dict(build_seeded_state_dict(seed))


def build_paper_network(seed):
    network = build_segmenter(ModelConfig(options={"decoder_dropout": 0}), 19, Normalization())
    network.load_state_dict(build_weights(seed))
    return network


@pytest.fixture(scope="module")
def teachers():
    return [
        Teacher(
            build_paper_network(seed).eval(),
            Prototypes(torch.from_numpy(EXPECTED[f"{path}_prototypes"]), torch.ones(19)),
        )
        for seed, path in ((1, "region"), (2, "class"))
    ]


def test_logits_match_authors_code():
    network = CPU.move_to_device(build_paper_network(0)).eval()
    assert sum(parameter.numel() for parameter in network.parameters()) == 47_833_715
    with torch.no_grad():
        logits = network(to_float_images(DPDB_BATCH.target.images)).logits
    np.testing.assert_allclose(logits, EXPECTED["eval_logits"], atol=1e-4, rtol=0)


def assert_dpdb_losses(losses):
    np.testing.assert_allclose(losses[0], EXPECTED["dpdb_losses"][0], rtol=1e-5)
    np.testing.assert_allclose(losses, EXPECTED["dpdb_losses"], rtol=0.01)


def test_dpdb_losses_match_authors_code():
    method = Dpdb(build_paper_network(0), FIXED_MASK_BRIDGE, DpdbConfig(), CPU)
    assert_dpdb_losses(train_steps(method, DPDB_BATCH, steps=3))


def test_reference_dpdb_losses_match_authors_code():
    reference_ddb, mask = ReferenceDdb(build_paper_network(0)), DPDB_BATCH.mask_params.long()
    assert_dpdb_losses(
        [reference_ddb.run_dpdb_step(*get_reference_inputs(DPDB_BATCH), mask) for _ in range(3)]
    )


@pytest.mark.parametrize("variant", ["hard_adaptive", "hard_plain", "soft_adaptive", "soft_plain"])
def test_ckd_losses_and_pseudo_labels_match_authors_code(teachers, variant):
    hard, adaptive = "hard" in variant, "adaptive" in variant
    ensemble = teachers if adaptive else [teacher._replace(prototypes=None) for teacher in teachers]
    method = Ckd(build_paper_network(0), ensemble, CkdConfig(hard=hard), CPU)
    np.testing.assert_allclose(
        train_steps(method, CKD_BATCH)[0], EXPECTED[f"ckd_{variant}_losses"], 1e-4
    )
    if hard:
        labels = method.compute_targets(CKD_BATCH.target, CKD_BATCH.strong_transform).labels.numpy()
        assert (labels == EXPECTED[f"ckd_{variant}_labels"]).mean() >= 0.999
