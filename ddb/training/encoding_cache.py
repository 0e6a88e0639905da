"""A frozen encoder's outputs on disk, by content. All of a project's models share them.

It only saves time: a hit and a miss give the same values, so no stage depends on it.
"""

import hashlib
import inspect
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ddb.core.filesystem import ensure_resume_directory, write_atomically
from ddb.models import band_features, frozen_vit, windowed_vit
from ddb.models.decoder_only import has_frozen_encoder
from ddb.models.segmenter import Segmenter

MAX_BYTES = 8 * 2**30
MIN_FREE_BYTES = 2 * 2**30  # of the disk, for the outputs of later stages


def _compute_encoder_digest(network: Segmenter) -> bytes:
    encoder = network.encoder
    settings = [encoder.window, encoder.blocks, encoder, network.precision, network.device.type]
    code = [
        torch.__version__,
        timm.__version__,
        inspect.getsource(frozen_vit.FrozenEncoder),
        inspect.getsource(windowed_vit),
        inspect.getsource(band_features.BandEncoder),
    ]
    digest = hashlib.sha256(repr([settings, code]).encode())
    for weights in encoder.parameters():
        digest.update(weights.detach().flatten().cpu().view(torch.uint8).numpy())
    return digest.digest()


class CachedEncoder(nn.Module):
    def __init__(self, network: Segmenter, directory: Path, max_bytes: int) -> None:
        super().__init__()
        self.encoder, self.digest = network.encoder, _compute_encoder_digest(network)
        self.directory, self.max_bytes, self.start_time = directory, max_bytes, time.time()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (B, C, H, W) to one (B, D, h, w) encoding, rounded to float16."""
        digest = hashlib.sha256(self.digest + repr(images.shape).encode())
        digest.update(images.flatten().cpu().numpy())
        path = self.directory / f"{digest.hexdigest()}.safetensors"
        try:
            os.utime(path)
            encoding = load_file(path)["encoding"].to(images.device)
        except (OSError, SafetensorError):  # missing, inaccessible or damaged
            encoding = self.encoder(images)[-1].movedim(1, 3).half().contiguous()
            with suppress(OSError):  # a full disk, or another process has evicted a listed file
                if self._evict_entries(encoding.nbytes):
                    write_atomically(path, save({"encoding": encoding.cpu()}), concurrent=True)
        return [encoding.float().movedim(3, 1)]

    def _evict_entries(self, required_bytes: int) -> bool:
        """Delete the least recently used entries, and return whether `required_bytes` now fit.

        Those used since `start_time` stay, or a pass over many images would evict its own start.
        """
        entries = {path: path.stat() for path in self.directory.glob("*.safetensors")}
        excess = required_bytes + max(
            sum(status.st_size for status in entries.values()) - self.max_bytes,
            MIN_FREE_BYTES - shutil.disk_usage(self.directory).free,
        )
        for path, status in sorted(entries.items(), key=lambda entry: entry[1].st_mtime):
            if excess <= 0 or status.st_mtime >= self.start_time:
                break
            path.unlink()
            excess -= status.st_size
        return excess <= 0


def cache_encodings(network: Segmenter, root: Path, max_bytes: int = MAX_BYTES) -> Segmenter:
    """Make a network that is prepared for inference use the cache of the project `root`."""
    if has_frozen_encoder(network):
        directory = ensure_resume_directory(root, "encodings")
        network.encoder = CachedEncoder(network, directory, max_bytes)
    return network
