"""Exact digests and perceptual signatures, for finding copies of an image."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from ddb.data.image_signatures import SIGNATURE_DTYPE, THUMBNAIL_SIDE
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.decoding.image_conversion import is_blank


def compute_image_digest(image: np.ndarray, entry: IndexEntry) -> str:
    """A hash of the pixels. Blank images are equal by chance, so theirs includes the name."""
    if isinstance(entry.image, Path):
        name = is_blank(image) and entry.image.stem
    else:
        name = _is_empty_part(image) and f"{entry.group}/{entry.name}"
    digest = hashlib.sha256(np.ascontiguousarray(image).data)
    digest.update(ascii((image.shape, name)).encode())
    return digest.hexdigest()[:32]


def _is_empty_part(image: np.ndarray) -> bool:
    """At most two values, as in a slice of air inside a scanner's circular field of view."""
    channel = image[..., 0]
    return bool(((channel == channel.min()) | (channel == channel.max())).all())


def compute_signature(image: np.ndarray) -> np.ndarray:
    """A scalar of dtype SIGNATURE for an (H, W, 3) uint8 image."""
    import imagehash  # imports SciPy

    gray = Image.fromarray(image).convert("L")
    thumbnail = gray.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BICUBIC)
    coarse, fine = (
        np.packbits(imagehash.phash(thumbnail, hash_size).hash).view("<u8") for hash_size in (8, 16)
    )
    return np.array((coarse[0], fine, min(gray.size), np.asarray(thumbnail)), SIGNATURE_DTYPE)
