"""Training on bands other than RGB, and statistics that leave out nodata."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ddb.core.batch import LabeledBatch, to_float_images
from ddb.core.classes import IGNORE_INDEX
from ddb.engine.runtime import Runtime
from ddb.evaluation.model_selection import flatten_probabilities
from ddb.methods.diga.warm_labels import predict_image_labels
from ddb.methods.dpdb import Dpdb, DpdbConfig
from ddb.methods.prototypes import compute_prototypes
from ddb.methods.supervised import Supervised
from ddb.models.band_stem import list_band_parameters
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig, Normalization
from ddb.models.cyclegan import (
    Translator,
    TranslatorNetworkConfig,
    load_translator,
    save_translator,
)
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.models.discriminators import ImageDiscriminator
from ddb.models.segmenter import SegmenterOutput
from tests.support.bands import build_band_network, generate_field
from tests.support.training import (
    CPU,
    FIXED_MASK_BRIDGE,
    FROZEN,
    LIGHT,
    FullGraphRuntime,
    build_ddb_batches,
    train_steps,
)

UNET = ModelConfig(
    architecture="unet", encoder="tu-test_resnet", options={"decoder_channels": [8] * 5}
)


def sample_fields(seed, count, band_count, side=32):
    rng = np.random.default_rng(seed)
    images, labels = zip(*(generate_field(rng, side) for _ in range(count)), strict=True)
    return LabeledBatch(
        torch.tensor(np.stack(images)[..., :band_count]), torch.tensor(np.stack(labels))
    )


def measure_vegetation_accuracy(model, band_count):
    """Train with the encoder's pretrained part fixed; score on new images of turf and grass."""
    torch.manual_seed(0)
    batch, test_batch = sample_fields(0, 12, band_count), sample_fields(1, 12, band_count)
    std, mean = torch.std_mean(to_float_images(batch.images), (0, 2, 3))
    normalization = Normalization(mean=mean.tolist(), std=std.tolist(), layout="rgb_first")
    trained_part = network = build_segmenter(model, 3, normalization)
    if model == FROZEN:
        (encodings,) = network.encode(to_float_images(batch.images))
        batch = LabeledBatch(encodings.movedim(1, 3).half(), batch.labels[:, ::2, ::2])
        trained_part = DecoderOnlySegmenter(network)
    train_steps(Supervised(trained_part, CPU), batch, steps=40, encoder_lr=1e-9, head_lr=0.01)
    predictions = network.eval().predict(to_float_images(test_batch.images))
    return (predictions == test_batch.labels)[test_batch.labels > 0].float().mean()


@pytest.mark.parametrize("model", [UNET, FROZEN], ids=lambda model: model.architecture)
def test_classes_that_differ_only_in_fourth_band_are_learned(model):
    assert measure_vegetation_accuracy(model, band_count=4) > 0.85
    assert measure_vegetation_accuracy(model, band_count=3) < 0.65


@pytest.mark.slow
@pytest.mark.parametrize("runtime_type", [Runtime, FullGraphRuntime])
@pytest.mark.parametrize("model", [UNET, LIGHT, FROZEN], ids=lambda model: model.architecture)
def test_dpdb_trains_further_bands_in_bfloat16_and_without_graph_breaks(model, runtime_type):
    source, target = sample_fields(0, 2, 4, side=64), sample_fields(1, 2, 4, side=64)
    batch, _ = build_ddb_batches(*source, target.images, torch.rand(2, 64, 64) < 0.5)
    network = build_band_network(4, True, model)
    runtime = runtime_type(torch.device("cpu"), torch.bfloat16, runtime_type is FullGraphRuntime)
    method = Dpdb(network, FIXED_MASK_BRIDGE, DpdbConfig(distort_source=True), runtime)
    parameters = list_band_parameters(network.encoder) or network.decoder.band_decoder.parameters()
    initial_values = {parameter: parameter.detach().clone() for parameter in parameters}
    assert np.isfinite(train_steps(method, batch, 2, runtime)).all()
    assert not any(torch.equal(*pair) for pair in initial_values.items())


def test_translator_keeps_its_channel_count(tmp_path):
    translator = Translator(TranslatorNetworkConfig(width=2, blocks=0), channel_count=5)
    save_translator(translator, tmp_path)
    images = torch.rand(1, 5, 64, 64)
    translated = load_translator(tmp_path).transfer_style(images, "source")
    assert translated.shape == images.shape and len(ImageDiscriminator(2, 5)(translated)) == 3
    torch.testing.assert_close(translated, translator.transfer_style(images, "source"))


def test_prototypes_and_warm_labels_leave_out_nodata():
    network = build_band_network(4, True).eval()
    image = np.random.default_rng(0).integers(65536, size=(64, 64, 4), dtype=np.uint16)
    images, valid_mask = to_float_images(torch.tensor(image)[None]), torch.zeros(1, 64, 64).bool()
    valid_mask[:, :, :24] = True
    logits, features = network(images)
    labels = network.predict(images)[0]
    label = labels[valid_mask[0]].mode().values
    upsampled = F.interpolate(features, (64, 64), mode="bilinear")[0]
    centres, _ = compute_prototypes(network, [(images, valid_mask)], min_pixels=1)
    expected = upsampled[:, valid_mask[0] & (labels == label)].mean(1)
    torch.testing.assert_close(centres[int(label)], expected, atol=1e-4, rtol=1e-4)

    warm_labels, (means, _) = predict_image_labels(network, image, 1, valid_mask[0].numpy())
    assert np.array_equal(warm_labels, labels.where(valid_mask[0], IGNORE_INDEX))
    expected = features[0, :, :, :6][:, logits[0, :, :, :6].argmax(0) == label].mean(1)
    torch.testing.assert_close(means[0, int(label)], expected)


def test_selection_statistics_leave_out_nodata():
    logits = torch.tensor([[0.9, 0.2], [0.1, 0.8]]).log().view(1, 2, 1, 2)
    valid_mask = np.array([[False, False, False, True]] * 2)
    probabilities = flatten_probabilities(SegmenterOutput(logits, logits), valid_mask)
    torch.testing.assert_close(probabilities, torch.tensor([[0.2], [0.8]]))
