"""Sample crops, augment them and run the frozen encoder on them, once."""

from pathlib import Path

from torch import Tensor
from torch.nn import functional as F

from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch, to_float_images
from ddb.core.console import track_progress
from ddb.core.model_names import PRETRAINED
from ddb.core.paths import ProjectPaths
from ddb.data.feature_store import EncodingConfig, write_encoded_crops
from ddb.data.samplers import CropSampler
from ddb.engine.runtime import Runtime
from ddb.models.build import build_segmenter
from ddb.models.config import ModelConfig
from ddb.models.frozen_vit import GRID
from ddb.models.initial_model import find_initial_metadata
from ddb.models.pretrained import load_encoder
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import load_model
from ddb.training.input_normalization import resolve_normalization
from ddb.transforms.appearance import randomize_appearance


def _load_frozen_network(paths: ProjectPaths, model: ModelConfig) -> Segmenter:
    directory = paths.outputs / PRETRAINED
    normalization = resolve_normalization(paths, directory)  # which validates a trained model
    if find_initial_metadata(directory):
        return load_model(directory).network
    network = build_segmenter(model, 2, normalization).eval()
    load_encoder(network, model, directory)
    return network


def encode_crops(
    paths: ProjectPaths,
    model: ModelConfig,
    runtime: Runtime,
    sampler: CropSampler[LabeledBatch] | CropSampler[UnlabeledBatch],
    config: EncodingConfig,
    directory: Path,
) -> int:
    """Write the encoded crops to `directory`, and return their size in bytes.

    Labeled crops are augmented. Target crops stay as the model will see them.
    """
    network = runtime.prepare_for_inference(_load_frozen_network(paths, model))

    def encode_crop(index: int) -> tuple[Tensor, Tensor]:
        context = SampleContext(config.seed, index)
        crop = sampler(context)
        images, label_map = to_float_images(crop.images[None].to(runtime.device)), crop[1]
        if isinstance(crop, LabeledBatch):
            images = randomize_appearance(images, context.create_rng("appearance"), network.bands)
        (encoding,) = network.encode(images)
        size = [GRID * side for side in encoding.shape[-2:]]
        label_map = F.interpolate(label_map[None, None].byte(), size, mode="nearest-exact")
        return encoding[0].movedim(0, 2), label_map[0, 0]

    indices = track_progress(range(config.crops), f"encode {directory.name}", config.crops)
    write_encoded_crops(map(encode_crop, indices), directory)
    return sum(path.stat().st_size for path in directory.iterdir())
