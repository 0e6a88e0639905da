"""Labels and confidence from chunks of classes, against the logits of all classes at once."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ddb.models import segmenter
from ddb.models.segmenter import (
    SegmenterOutput,
    ViewOutput,
    compute_labels,
    compute_labels_and_confidence,
)

SIZE = (20, 28)


def build_view(logits, size=SIZE, padded_size=SIZE, flipped_logits=None):
    return ViewOutput(SegmenterOutput(logits, logits), size, padded_size, flipped_logits)


def sample_views(class_count, device="cpu"):
    first, flipped, second = (3 * torch.randn(3, 2, class_count, 4, 6)).to(device)
    return [build_view(first, (14, 21), (16, 24), flipped), build_view(second)]


def set_cpu_chunk_size(monkeypatch, chunk_size):
    monkeypatch.setitem(segmenter.MAX_CHUNK_LOGITS, "cpu", chunk_size * 2 * SIZE[0] * SIZE[1])


@pytest.mark.parametrize("seed", range(12))
def test_any_chunk_size_gives_the_argmax_and_its_probability(monkeypatch, seed):
    torch.manual_seed(seed)
    class_count = [1, 2, 19, 255][seed % 4]
    views = sample_views(class_count)
    logits = torch.maximum(*(view.resize_logits(SIZE) for view in views))
    for chunk_size in (1, np.random.default_rng(seed).integers(2, 20), class_count):
        set_cpu_chunk_size(monkeypatch, int(chunk_size))
        labels, confidence = compute_labels_and_confidence(views, SIZE)
        assert labels.dtype == torch.uint8 and torch.equal(labels.long(), logits.argmax(1))
        torch.testing.assert_close(confidence, logits.softmax(1).amax(1))


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 6])
def test_ties_within_and_between_chunks_select_the_first_class(monkeypatch, chunk_size):
    set_cpu_chunk_size(monkeypatch, chunk_size)
    logits = torch.tensor([[0.0, 1, 1, 1, 0, 1], [0, 0, 0, 0, 2, 2]])[..., None, None]
    labels = compute_labels([build_view(logits.expand(-1, -1, *SIZE))], SIZE)
    assert [values.unique().tolist() for values in labels] == [[1], [4]]


def test_no_upsampled_chunk_exceeds_the_limit(monkeypatch):
    def record_interpolation(*arguments, **options):
        element_counts.append((result := interpolate(*arguments, **options)).numel())
        return result

    element_counts, interpolate = [], F.interpolate
    monkeypatch.setattr(F, "interpolate", record_interpolation)
    monkeypatch.setitem(segmenter.MAX_CHUNK_LOGITS, "cpu", 5 * 64 * 64)
    compute_labels([build_view(torch.randn(1, 19, 8, 8), (60, 60), (64, 64))], SIZE)
    assert max(element_counts) == 5 * 64 * 64 and len(element_counts) == 2 * 4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("class_count", [2, 150])
def test_cuda_labels_and_confidence_match_the_cpu(class_count):
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        outputs = compute_labels_and_confidence(sample_views(class_count, device), (500, 700))
        results.append([output.cpu() for output in outputs])
    (expected_labels, expected_confidence), (labels, confidence) = results
    assert (labels == expected_labels).float().mean() > 0.9999
    torch.testing.assert_close(confidence, expected_confidence, atol=1e-4, rtol=0)
