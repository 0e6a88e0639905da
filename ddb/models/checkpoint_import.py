"""Import the checkpoints that DDB's authors released, without executing pickled code."""

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddb.core.classes import Classes
from ddb.core.errors import UserError, format_truncated_list
from ddb.core.image_scale import Scale
from ddb.models.config import ModelConfig, Normalization
from ddb.models.serialization import ModelBundle, ModelMetadata

KEY_PREFIXES = ("model.", "stu_model.", "")  # a teacher's online network, a student, a bare network
KEY_RENAMES = (
    (r"backbone\.stem\.7\.", "encoder.model.bn1."),
    (r"backbone\.stem\.", "encoder.model.conv1."),
    (r"backbone\.", "encoder.model."),
    (r"decode_head\.aspp_modules\.(\d)\.conv\.", r"decoder.branches.\1.0."),
    (r"decode_head\.aspp_modules\.(\d)\.bn\.", r"decoder.branches.\1.1."),
    (r"decode_head\.bottleneck\.conv\.", "decoder.fuse.0."),
    (r"decode_head\.bottleneck\.bn\.", "decoder.fuse.1."),
    (r"decode_head\.conv_seg\.", "classifier."),
)


class _PickleStub:
    """Replaces each class or function that a checkpoint's pickled metadata references."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _read_state_dict(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is not a file; check the path")
    try:
        is_zip = zipfile.is_zipfile(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        with torch.serialization.safe_globals([(_PickleStub, name) for name in names]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        return dict(content.get("state_dict", content))
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged, or cannot be read without running code in it "
            f"({type(error).__name__}); download it again"
        ) from None


def convert_state_dict(state: dict[str, Any]) -> dict[str, Tensor]:
    state = {str(key).removeprefix("module."): value for key, value in state.items()}
    prefix = next((p for p in KEY_PREFIXES if f"{p}decode_head.conv_seg.weight" in state), "")
    renamed = {}
    for key, value in state.items():
        for pattern, replacement in KEY_RENAMES:
            if match := re.match(re.escape(prefix) + pattern, key):
                renamed[match.expand(replacement) + key[match.end() :]] = value
                break
    return renamed


def import_checkpoint(path: Path, cityscapes: Classes) -> ModelBundle:
    metadata = ModelMetadata(
        model=ModelConfig(architecture="paper", encoder="tu-resnet101c"),
        classes=cityscapes,
        normalisation=Normalization(),
        scale=Scale(short=512, long=1024),
    )
    state, network = convert_state_dict(_read_state_dict(path)), metadata.build_network()
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    bad_keys = [
        key
        for key in sorted(shapes.keys() | state.keys())
        if getattr(state.get(key), "shape", None) != shapes.get(key)
        and not key.endswith("num_batches_tracked")
    ]
    if bad_keys:
        raise UserError(
            f"{path} is not a checkpoint of DDB's 19-class ResNet-101: {len(bad_keys)} tensors are "
            f"missing or differ ({format_truncated_list(bad_keys, 3)}); give one of the authors' "
            f".pth files"
        )
    network.load_state_dict(state)
    return ModelBundle(network.eval(), metadata)
