"""Detection of a GPU that is present but that torch cannot use."""

import os
from functools import cache
from pathlib import Path

import torch

DEVICE_DIRECTORY, PCI_DEVICES = Path("/dev"), Path("/sys/bus/pci/devices")
NVIDIA_VENDOR_ID, DISPLAY_CLASS_PREFIX = "0x10de", "0x03"
INSTALL_HINT = "install a build of torch for this GPU and driver (https://pytorch.org/get-started)"


@cache
def find_gpu_problem(index: int = 0) -> str | None:
    """Return the cause and its fix, or None if GPU `index` runs a kernel or there is no GPU."""
    if not _has_nvidia_gpu():
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA; {INSTALL_HINT}"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"CUDA {torch.version.cuda} does not start ({_summarize_error(error)}); install or "
            f"update the "
            f"NVIDIA driver (a container also needs --gpus), or {INSTALL_HINT}"
        )
    try:
        _run_kernel(index)
    except RuntimeError as error:
        if "no kernel image" not in str(error):  # a busy GPU must not cause a CPU fallback
            raise
        major, minor = torch.cuda.get_device_capability(index)
        return (
            f"the GPU has compute capability {major}.{minor}, and this torch is built for "
            f"{', '.join(torch.cuda.get_arch_list())}; {INSTALL_HINT}"
        )
    return None


def _has_nvidia_gpu() -> bool:
    """torch counts devices through NVML, which works even if the driver is too old for CUDA."""
    if torch.cuda.device_count():
        return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and (any(DEVICE_DIRECTORY.glob("nvidia[0-9]*")) or _has_pci_gpu())


def _has_pci_gpu() -> bool:
    """Without a loaded driver, as after a kernel update, a GPU has no device file."""
    return any(
        path.read_text().strip() == NVIDIA_VENDOR_ID
        and path.with_name("class").read_text().startswith(DISPLAY_CLASS_PREFIX)
        for path in PCI_DEVICES.glob("*/vendor")
    )


def _run_kernel(index: int) -> None:
    torch.ones(1, device=torch.device("cuda", index)).item()


def _summarize_error(error: RuntimeError) -> str:
    return str(error).split(". ")[0].splitlines()[0]
