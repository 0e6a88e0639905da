"""What the threads of `map_with_replicas` share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ddb import load
from ddb.core.filesystem import write_atomically
from ddb.core.inference_pool import map_with_replicas
from ddb.models.ensemble import Ensemble
from ddb.report.inspection import _NetworkGroup

HOLDERS = {
    "network": (lambda predictor: predictor.network, lambda holder: holder),
    "predictor": (lambda predictor: predictor, lambda holder: holder.network),
    "ensemble": (
        lambda predictor: Ensemble([predictor.network]),
        lambda holder: holder.networks[0],
    ),
    "report": (
        lambda predictor: _NetworkGroup({"final": predictor.network}, predictor.device),
        lambda holder: holder.networks["final"],
    ),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_replicas_share_weights_but_no_modules(kind, model, two_threads):
    build_holder, get_network = HOLDERS[kind]
    predictor = load(model, "cpu")
    (replica,) = map_with_replicas(
        lambda holder, _: get_network(holder), build_holder(predictor), [0], 2
    )
    assert not set(replica.modules()) & set(predictor.network.modules())
    assert list(map(id, replica.parameters())) == list(map(id, predictor.network.parameters()))


def test_threads_write_one_file_concurrently(tmp_path, monkeypatch):
    """As two replicas do in the encoding cache, if their images are equal."""
    barrier, path = threading.Barrier(2, timeout=60), tmp_path / "entry"
    monkeypatch.setattr("ddb.core.filesystem.fsync_path", lambda _: barrier.wait())
    contents = [b"first", b"second"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda content: write_atomically(path, content, concurrent=True), contents))
    assert path.read_bytes() in contents and list(tmp_path.iterdir()) == [path]
