"""Tensors, batches and class probabilities."""

import numpy as np
import pytest
import torch

import ddb
from ddb.inference.predictor import _compute_probabilities
from ddb.models.segmenter import SegmenterOutput, ViewOutput, compute_labels
from tests.support.inference import sample_scene

IMAGES = np.stack([255 * sample_scene(np.random.default_rng(n)) for n in (0, 1)]).astype(np.uint8)


def test_tensors_and_batches_give_the_masks_of_single_arrays(model_directory):
    model, batch = ddb.load(model_directory), torch.tensor(IMAGES).permute(0, 3, 1, 2)
    expected = np.stack([model(image) for image in IMAGES])
    assert (expected[0] != expected[1]).any()
    for images in (IMAGES, batch, (batch / 255).requires_grad_(), (batch / 255).half()):
        np.testing.assert_array_equal(model(images), expected)
    np.testing.assert_array_equal(model(batch[1]), expected[1])
    np.testing.assert_array_equal(model(batch[0, :1]), model(IMAGES[0, ..., 0]))
    assert model((batch / 255).bfloat16()).shape == expected.shape
    for images, message in [
        (torch.tensor(IMAGES), r"shape \(40, 56, 3\); expected \(C, H, W\)"),
        (batch.numpy(), r"shape \(3, 40, 56\)"),
        (batch[:0], "no images"),
    ]:
        with pytest.raises(ddb.UserError, match=message):
            model(images)
    with pytest.raises(ddb.UserError, match="one image"):
        model.predict(batch)


@pytest.mark.parametrize("options", [{}, {"window": 64, "zooms": [0.75, 1], "flip": True}])
def test_probabilities_agree_with_the_mask_and_the_confidence(model_directory, options):
    model, image = ddb.load(model_directory, **options), np.hstack(IMAGES)
    assert (len(model.preprocessor.list_tiles(image)) > 1) == bool(options)
    prediction = model.predict(image, confidence=True)
    (probabilities,) = model(image[None], probabilities=True)
    assert prediction.probabilities is None
    assert probabilities.shape == (len(model.classes), 40, 112)
    np.testing.assert_array_equal(probabilities.argmax(0), prediction.mask)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities.max(0), prediction.confidence, atol=1e-5)


def test_argmax_survives_logits_that_the_softmax_rounds_to_a_tie():
    logits = torch.tensor([0, 1e-10]).view(1, 2, 1, 1)
    views = [ViewOutput(SegmenterOutput(logits, logits), (1, 1), (1, 1))]
    assert _compute_probabilities(views, compute_labels(views, (1, 1))).argmax(1).item() == 1
