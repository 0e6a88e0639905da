"""Device selection and error messages when torch cannot use the installed GPU."""

import pytest
import torch

from ddb.core.errors import UserError
from ddb.engine import gpu_diagnostics
from ddb.engine.config import RuntimeConfig
from ddb.project.template import list_preset_names, load_preset
from ddb.training.device import select_runtime, validate_training_device

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update"
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
EXPECTED_REMEDIES = {
    "old driver": "too old .found version 12020.*update the NVIDIA driver",
    "old gpu": "compute capability 6.1, and this torch is built for sm_75, sm_90; install",
    "cpu build": "built without CUDA; install",
    "no driver": "Found no NVIDIA driver.*install or update the NVIDIA driver",
}


def raise_error(message):
    raise RuntimeError(message)


@pytest.fixture(params=EXPECTED_REMEDIES)
def expected_remedy(request, monkeypatch, tmp_path):
    """Simulate a GPU fault and yield the pattern that its error message must match."""
    fault = request.param
    if fault == "no driver":
        (pci_device := tmp_path / "0000:01:00.0").mkdir()
        (pci_device / "vendor").write_text("0x10de\n")
        (pci_device / "class").write_text("0x030200\n")
    else:
        (tmp_path / "nvidia0").touch()
    message = NO_DRIVER if fault == "no driver" else OLD_DRIVER
    monkeypatch.setattr(gpu_diagnostics, "PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu_diagnostics, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpu_diagnostics, "_run_kernel", lambda index: raise_error(NO_KERNEL))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: fault != "cpu build")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(fault.startswith("old")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: fault == "old gpu")
    monkeypatch.setattr(torch.cuda, "init", lambda: fault == "old gpu" or raise_error(message))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    gpu_diagnostics.find_gpu_problem.cache_clear()
    yield EXPECTED_REMEDIES[fault]
    gpu_diagnostics.find_gpu_problem.cache_clear()


@pytest.fixture(scope="module")
def presets():
    return {name: load_preset(name) for name in list_preset_names()}


def start_training(preset, **overrides):
    config = RuntimeConfig(**preset["runtime"] | overrides)
    crop = preset["sampling"]["crop"]
    runtime = select_runtime(config)
    validate_training_device(config, runtime, preset["train"]["steps"], (crop, crop))
    return runtime


def test_unusable_gpu_fails_gpu_presets_with_remedy_and_is_logged_for_cpu_presets(
    expected_remedy, presets, capsys
):
    for name, preset in presets.items():
        if name.startswith(("cpu", "demo")):
            assert start_training(preset).device.type == "cpu"
        else:
            with pytest.raises(UserError, match=f"{expected_remedy}.*runtime.device to cpu"):
                start_training(preset)
        assert "Device: cpu (the GPU is not used: " in capsys.readouterr().out


def test_explicit_device_overrides_automatic_selection(expected_remedy, presets, capsys):
    start_training(presets["gpu"], device="cpu", precision="fp32")
    assert capsys.readouterr().out == "Device: cpu. Precision: fp32.\n"
    with pytest.raises(UserError, match=expected_remedy):
        start_training(presets["cpu"], device="cuda")
