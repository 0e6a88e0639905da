"""The input normalization of a stage's network."""

from pathlib import Path

from ddb.core.paths import ProjectPaths
from ddb.data.catalog import read_catalog
from ddb.models.band_adaptation import compute_band_normalization
from ddb.models.config import Normalization
from ddb.models.initial_model import find_initial_metadata, validate_initial_bands
from ddb.models.pretrained import read_normalization


def resolve_normalization(paths: ProjectPaths, directory: Path) -> Normalization:
    """For a network that starts from the encoder, or the trained model, in `directory`.

    Photographs are normalized as in pretraining, and bands by the statistics of the sources.
    """
    catalog = read_catalog(paths)
    if initial := find_initial_metadata(directory):
        validate_initial_bands(initial, catalog.get_inference_manifest(paths))
        return initial.normalisation
    sources = catalog.open_datasets(paths, "sources")
    normalization = compute_band_normalization([source.manifest for source in sources])
    return normalization or read_normalization(directory)
