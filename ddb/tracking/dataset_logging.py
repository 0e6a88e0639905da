"""Log a prepared dataset's statistics and sample images to MLflow."""

from ddb.core.paths import ProjectPaths
from ddb.core.subsampling import select_evenly_spaced
from ddb.core.visualization import make_thumbnail, overlay_mask, render_contact_sheet
from ddb.data.prepared_dataset import MANIFEST_NAME, PreparedDataset
from ddb.tracking.run import start_run


def log_dataset(
    paths: ProjectPaths, name: str, dataset: PreparedDataset, params: dict[str, object]
) -> str:
    """Return the key of the MLflow run."""
    manifest = dataset.manifest
    images = dataset.open_images("train")
    masks = dataset.open_masks("train")
    labeled_indices = set(dataset.list_labeled_indices("train"))
    thumbnails = [
        make_thumbnail(
            overlay_mask(images[index], masks[index], manifest.classes)
            if index in labeled_indices
            else images[index]
        )
        for index in select_evenly_spaced(len(images), 8)
    ]
    with start_run(paths, name, "prepare", params) as run:
        run.log_metrics({f"images/{split}": len(names) for split, names in manifest.names.items()})
        if labeled_indices:
            pixel_counts = dataset.load_pixel_counts("train").sum(0)
            run.log_class_metrics(
                "class_share", manifest.classes.names, pixel_counts / pixel_counts.sum()
            )
        run.log_image("samples", render_contact_sheet(thumbnails, manifest.classes))
        run.log_file(dataset.root / MANIFEST_NAME)
    return run.key
