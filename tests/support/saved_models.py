import torch

from ddb.core.classes import Classes
from ddb.core.image_scale import Scale
from ddb.models.config import Normalization
from ddb.models.serialization import ModelBundle, ModelMetadata, save_model
from tests.support.sample_datasets import STREET
from tests.support.training import TINY


def build_classes(names, **fields):
    colors = [f"#{13 * index:02x}80{255 - 13 * index:02x}" for index in range(len(names))]
    return Classes(names=list(names), colors=colors, **fields)


def save_random_model(directory, params=TINY):
    """Save an untrained model whose predictions contain many classes."""
    torch.manual_seed(0)
    metadata = ModelMetadata(
        model=params,
        classes=build_classes(STREET),
        normalisation=Normalization(),
        scale=Scale(short=64),
    )
    network = metadata.build_network()
    network.classifier.weight.data -= network.classifier.weight.data.mean(1, keepdim=True)
    save_model(ModelBundle(network, metadata), directory)
    return directory
