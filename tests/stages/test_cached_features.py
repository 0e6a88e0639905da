"""The pipeline on a frozen encoder, and the cache of whole images' encodings."""

import json
import os
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import load_file

from ddb.cli.suggest import _predict_masks
from ddb.models.frozen_vit import FrozenEncoder
from ddb.models.serialization import load_model
from ddb.training.encoding_cache import MIN_FREE_BYTES, cache_encodings
from tests.support.pipeline import (
    FROZEN_SETTINGS,
    build_set_arguments,
    edit_params,
    read_summary,
    read_weight_files,
    run_pipeline_in_process,
)
from tests.support.training import CPU, FROZEN, build_network


def count_encoder_calls():
    return patch.object(
        FrozenEncoder, "encode_windows", autospec=True, side_effect=FrozenEncoder.encode_windows
    )


def build_cached_network(root, seed=0, **options):
    network = CPU.prepare_for_inference(build_network(seed, FROZEN).eval())
    return cache_encodings(network, root, **options)


def test_cache_is_keyed_by_image_and_encoder_weights(tmp_path):
    network, image = build_cached_network(tmp_path), torch.rand(1, 3, 32, 48)
    expected = build_network(0, FROZEN).eval().encode(image)[0].half().float()
    with count_encoder_calls() as encode:
        miss, hit = network.encode(image)[0], build_cached_network(tmp_path).encode(image)[0]
        assert encode.call_count == 1 and torch.equal(miss, hit)
        torch.testing.assert_close(hit, expected, atol=5e-3, rtol=0)
        network.encode(image.view(1, 3, 48, 32))
        build_cached_network(tmp_path, seed=1).encode(image)
        assert encode.call_count == 3


def test_full_cache_keeps_entries_in_use_and_evicts_those_of_earlier_stages(tmp_path):
    images, max_bytes = torch.rand(3, 1, 3, 32, 32), 2.5 * (16 * (2 * 64 + 48) * 2)
    network = build_cached_network(tmp_path, max_bytes=max_bytes)
    with count_encoder_calls() as encode:
        for image in [*images, *images]:
            network.encode(image)
        assert encode.call_count == 4
        for path in tmp_path.rglob("*.safetensors"):
            os.utime(path, (0, 0))
        network.encode(images[2])
        network.encode(images[2])
        assert encode.call_count == 5
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_cache_leaves_disk_space_for_the_outputs_of_stages(tmp_path):
    with patch("shutil.disk_usage", return_value=Mock(free=MIN_FREE_BYTES)):
        build_cached_network(tmp_path).encode(torch.rand(1, 3, 32, 32))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_damaged_cache_entry_is_encoded_again(tmp_path):
    network, image = build_cached_network(tmp_path), torch.rand(1, 3, 32, 32)
    (expected,) = network.encode(image)
    (path,) = tmp_path.rglob("*.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:100])
    assert torch.equal(network.encode(image)[0], expected) and path.read_bytes() == content


def test_ablations_reuse_encodings_and_change_only_their_own_models(ddb, streets, tmp_path):
    settings = build_set_arguments(*FROZEN_SETTINGS, "oracle.enabled=true")
    succeeded, output = ddb("init", "p", "--preset", "cpu", *streets, *settings)
    assert succeeded, output
    run_pipeline_in_process(root := tmp_path / "p")
    weights, encoder = (
        read_weight_files(root),
        load_file(root / "outputs/pretrained/model.safetensors"),
    )
    final = load_file(root / "outputs/r1/student/model.safetensors")
    assert encoder and all(torch.equal(final[f"encoder.{key}"], encoder[key]) for key in encoder)
    assert ddb("evaluate", "p/outputs/r1/student", "dusk", "--json", "scores.json")[0]
    miou = json.loads((tmp_path / "scores.json").read_text())["miou"]
    assert miou == pytest.approx(read_summary(root)["r1_student"], abs=0.3)
    networks = [load_model(root / "outputs/r1" / name).network for name in ("region", "class")]
    image = torch.rand(1, 3, 37, 50)
    for network, mask in zip(networks, _predict_masks(networks, image), strict=True):
        network.scale_factors = [1]
        assert torch.equal(mask, network.predict(image))

    cached_files = sorted(root.glob(".resume/encodings/*.safetensors"))
    for setting, models in (
        ("ckd.hard=false", {"r1/student"}),
        ("ckd.adaptive=false", {"r1/student"}),
        ("bridges.class.mask=mixup", {"r1/class", "r1/student"}),
    ):
        edit_params(root, setting)
        stages = run_pipeline_in_process(root, "student@r1")
        assert not {"encode_source", "encode_target", "source_only"} & set(stages)
        previous, weights = weights, read_weight_files(root)
        changed = {name for name in weights if weights[name] != previous[name]}
        assert {name for name in changed if "prototypes" not in name} == {
            f"{model}/model.safetensors" for model in models
        }
    assert cached_files and cached_files == sorted(root.glob(".resume/encodings/*.safetensors"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.architecture=light", "features.enabled needs frozen"),
        ("bridges.class.style=fda", "bridges.class.style: this value needs pixels"),
        ("dpdb.flip_teacher=true", "dpdb.flip_teacher: this value needs pixels"),
        ("ckd.label_once.enabled=true", "ckd.label_once.enabled: this value needs pixels"),
    ],
)
def test_options_that_need_pixels_are_rejected(ddb, streets, setting, message):
    succeeded, output = ddb("init", "p", "--preset", "cpu", *streets, "--set", setting)
    assert not succeeded and message in " ".join(output.split())
