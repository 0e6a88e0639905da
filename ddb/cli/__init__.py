"""The `ddb` command. Each subcommand imports its implementation lazily, so --help is fast."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ddb.core.errors import UserError, exit_on_user_error
from ddb.inference.tiling import WINDOW
from ddb.startup import collect_garbage_rarely, ignore_pillow_warnings

app = typer.Typer(
    help="Adapt a segmentation model to images that have no labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ModelDirectory = Annotated[
    Path, Argument(metavar="MODEL", help="A model directory: outputs/final.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[
    str,
    Option(help="auto, int8, bf16, fp16 or fp32. See docs/models.md for what auto selects."),
]
ScaleFactorOption = Annotated[
    list[float] | None, Option(help="A test-time scale factor. Repeatable. Default: the model's.")
]
Flip = Annotated[bool, Option("--flip", help="Add a horizontal flip as test-time augmentation.")]
ResizeFactor = Annotated[
    float | None, Option(help="Resize by this factor, not to the training scale.")
]
WindowSize = Annotated[int, Option(help="The side of a sliding window, in resized pixels.")]
IntensityLevels = Annotated[
    tuple[float, float] | None,
    Option(
        metavar="BLACK WHITE",
        help="The values that map to 0 and 255 in images that are not 8-bit. Default: the model's.",
    ),
]
InputBands = Annotated[
    str | None,
    Option(help="The input's band for each of the model's channels, by number or name: 3,2,1,4."),
]
TargetName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The target whose bands and ranges apply, if the model's targets differ.",
    ),
]
LayoutName = Annotated[str, Option(help="The dataset's layout; see docs/data.md.")]
Subset = Annotated[str | None, Option(help="ACDC's condition, or LoveDA's area.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a parameter. Repeatable.")
]
Tolerance = Annotated[
    float,
    Option(
        "--simplify",
        metavar="PIXELS",
        min=0,
        max=100,
        help="Drop small regions, and simplify polygons by this distance. 0 keeps every pixel.",
    ),
]
MaskSuffix = Annotated[str | None, Option(help="The suffix that mask names add to image names.")]


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="The new project's directory.")],
    source: Annotated[list[Path] | None, Option(help="A labeled dataset. Repeatable.")] = None,
    target: Annotated[list[Path] | None, Option(help="Images to adapt to. Repeatable.")] = None,
    preset: Annotated[str | None, Option(help="Default: gpu or cpu; demo without data.")] = None,
    settings: Overrides = None,
) -> None:
    """Create a git and DVC project in which `dvc repro` works."""
    from ddb.cli.init import run_init

    run_init(folder, source or [], target or [], preset, settings or [])


@app.command()
def check(
    paths: Annotated[
        list[Path] | None, Argument(metavar="PATH...", help="Default: those in params.yaml.")
    ] = None,
    out: Annotated[Path, Option(help="The directory for contact sheets.")] = Path("ddb-check"),
    layout: LayoutName = "auto",
    subset: Subset = None,
    mask_suffix: MaskSuffix = None,
    bands: Annotated[
        str | None, Option(help="auto, rgb, or numbers and names, such as 4,3,2 or red,nir.")
    ] = None,
    intensity_window: Annotated[
        tuple[float, float] | None,
        Option(metavar="LOW HIGH", help="The stored values that map to black and white."),
    ] = None,
    frame_step: Annotated[
        int | None, Option(metavar="N", help="Read every Nth frame of a video or volume.")
    ] = None,
    group_pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="The part of a file's name that is its patient or clip."),
    ] = None,
) -> None:
    """Read datasets in full, and list every problem. Exits with 1 if there is one."""
    from ddb.cli.check import run_check

    options = {
        "layout": layout,
        "subset": subset,
        "mask_suffix": mask_suffix,
        "bands": bands,
        "intensity_window": intensity_window,
        "frame_step": frame_step,
        "group_pattern": group_pattern,
    }
    run_check(paths or [], out, {key: v for key, v in options.items() if v is not None})


@app.command()
def predict(
    model: ModelDirectory,
    images: Annotated[Path, Argument(metavar="IMAGES", help="An image file or directory.")],
    out: Annotated[Path, Option(help="The directory for masks/, overlays/ and confidence/.")],
    overlays: Annotated[bool, Option(help="Draw each mask on its image.")] = True,
    confidence: Annotated[
        bool, Option("--confidence", help="Write probabilities, as 0 to 255.")
    ] = False,
    format_name: Annotated[
        Literal["masks", "cvat", "coco", "labelme"],
        Option("--format", help="Other than masks: the images with pre-annotations for a tool."),
    ] = "masks",
    tolerance: Tolerance = 0,
    resize: ResizeFactor = None,
    zoom: ScaleFactorOption = None,
    flip: Flip = False,
    window: WindowSize = WINDOW,
    intensity_range: IntensityLevels = None,
    bands: InputBands = None,
    target: TargetName = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Write a class-index mask for each image: a GeoTIFF for a GeoTIFF, else a PNG."""
    options = {
        "device": device,
        "precision": precision,
        "resize": resize,
        "zooms": zoom or None,
        "flip": flip,
        "window": window,
        "intensity_range": intensity_range,
        "bands": bands,
        "target": target,
    }
    if format_name == "masks":
        if tolerance:
            raise UserError("--simplify needs --format cvat, coco or labelme")
        from ddb.cli.predict import run_predict

        run_predict(model, images, out, overlays, confidence, options)
        return
    if confidence:
        raise UserError(f"--format {format_name} cannot hold --confidence; omit one of them")
    from ddb.cli.pre_annotations import run_prediction_export
    from ddb.inference.annotation_export.exporter import AnnotationExporter

    run_prediction_export(model, images, AnnotationExporter(out, format_name, tolerance), options)


@app.command()
def export(
    model: ModelDirectory,
    out: Annotated[Path, Option(metavar="FILE", help="model.onnx")],
    int8: Annotated[
        Path | None,
        Option(metavar="DIR", help="Quantize to int8, calibrated and verified on these images."),
    ] = None,
    intensity_range: IntensityLevels = None,
    bands: InputBands = None,
    target: TargetName = None,
) -> None:
    """Write an ONNX file for any batch and image size, and check it against torch."""
    options = {"intensity_range": intensity_range, "bands": bands, "target": target}
    if int8 is None and any(value is not None for value in options.values()):
        raise UserError("--intensity-range, --bands and --target apply to the images of --int8 DIR")
    from ddb.cli.export import run_export

    run_export(model, out, int8, options)


@app.command()
def evaluate(
    model: ModelDirectory,
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A labeled dataset.")],
    json: Annotated[Path | None, Option(help="Also write the scores to this file.")] = None,
    without: Annotated[
        list[str] | None, Option(help="A class to exclude from the mIoU. Repeatable.")
    ] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a dataset class. Repeatable.")
    ] = None,
    short: Annotated[
        int | None, Option(help="The input's short side. Default: as trained.")
    ] = None,
    resize: ResizeFactor = None,
    zoom: ScaleFactorOption = None,
    flip: Flip = False,
    window: WindowSize = WINDOW,
    intensity_range: IntensityLevels = None,
    bands: InputBands = None,
    target: TargetName = None,
    mask_scale: Annotated[float, Option(help="Scale masks by this factor for scoring.")] = 1,
    layout: LayoutName = "auto",
    subset: Subset = None,
    mask_suffix: MaskSuffix = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Score a model on a dataset's val split, or on all of a dataset that has none."""
    from ddb.cli.evaluate import run_evaluate

    values = {"path": str(dataset), "layout": layout, "subset": subset, "mask_suffix": mask_suffix}
    sizes = {"val_scale": None if short is None else {"short": short}, "val_mask_scale": mask_scale}
    options = {
        "device": device,
        "precision": precision,
        "resize": resize,
        "zooms": zoom or None,
        "flip": flip,
        "window": window,
        "intensity_range": intensity_range,
        "bands": bands,
        "target": target,
    }
    run_evaluate(model, values | sizes, without or [], rename or [], json, options)


@app.command()
def rank(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Model directories.")],
    images: Annotated[Path, Option(metavar="DIR", help="Images of the target domain.")],
    intensity_range: IntensityLevels = None,
    bands: InputBands = None,
    target: TargetName = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Rank models by InfoMax, without labels, and compare their class fractions to the first's."""
    from ddb.cli.rank import run_rank

    options = {"intensity_range": intensity_range, "bands": bands, "target": target}
    run_rank(models, images, options | {"device": device, "precision": precision})


@app.command()
def suggest(
    count: Annotated[int, Option(min=1, help="How many images to list.")] = 10,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new directory for the images, with pre-annotations."),
    ] = None,
    format_name: Annotated[
        Literal["cvat", "coco", "labelme"] | None,
        Option("--format", help="Of the pre-annotations in --out. Default: cvat."),
    ] = None,
    tolerance: Tolerance = 0,
    device: Device = "auto",
) -> None:
    """List the target images to label next, by the disagreement of the last round's teachers."""
    if out is None and (format_name or tolerance):
        raise UserError("--format and --simplify need --out DIR, the directory to write to")
    from ddb.cli.suggest import run_suggest
    from ddb.inference.annotation_export.exporter import AnnotationExporter

    exporter = None if out is None else AnnotationExporter(out, format_name or "cvat", tolerance)
    run_suggest(count, device, exporter)


@app.command()
def update(
    model: Annotated[
        Path | None, Argument(metavar="MODEL", help="A model directory. Default: outputs/final.")
    ] = None,
    source: Annotated[
        list[Path] | None, Option(help="A labeled dataset to add. Repeatable.")
    ] = None,
    target: Annotated[
        list[Path] | None, Option(help="Images to add to the targets. Repeatable.")
    ] = None,
    settings: Overrides = None,
) -> None:
    """Add new labels or images, and make the next `dvc repro` a short update of a model."""
    from ddb.cli.update import run_update

    run_update(model, source or [], target or [], settings or [])


@app.command()
def import_checkpoint(
    file: Annotated[Path, Argument(metavar="FILE", help="A .pth file of DDB's authors.")],
    out: Annotated[Path, Option(metavar="MODEL", help="The new model directory.")],
) -> None:
    """Convert a released DDB checkpoint to a model directory."""
    from ddb.cli.import_checkpoint import run_import_checkpoint

    run_import_checkpoint(file, out)


@app.command()
def study(
    name: Annotated[
        str | None, Argument(metavar="NAME", help="A study, or its file. Default: list them.")
    ] = None,
    seeds: Annotated[int, Option(min=1, max=100, help="Runs of each row.")] = 3,
    jobs: Annotated[int, Option(min=1, help="Seeds to run in parallel.")] = 1,
    settings: Overrides = None,
) -> None:
    """Run a table's variants as DVC experiments, and print it. A restart skips finished runs."""
    from ddb.cli.study import list_studies, run_study

    run_study(name, seeds, jobs, settings or []) if name else list_studies()


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on this project's runs, on 127.0.0.1."""
    from ddb.cli.project import run_ui

    run_ui(port)


@app.command()
def sync(
    here: Annotated[bool, Option("--here", help="Also upload other stores' entries.")] = False,
) -> None:
    """Upload pending entries to MLflow, close killed runs, and repair the registry's alias `final`.

    Afterwards the alias is on this project's outputs/final, which is registered if necessary.
    """
    from ddb.cli import project

    project.run_sync(here)


@app.command()
def checkpoints(
    remove: Annotated[
        list[str] | None, Option(metavar="NAME", help="Delete this one. Repeatable.")
    ] = None,
    remove_all: Annotated[bool, Option("--remove-all", help="Delete all not in use.")] = False,
) -> None:
    """List or delete the checkpoints of interrupted stages."""
    from ddb.cli.checkpoints import run_checkpoints

    run_checkpoints(remove or [], remove_all)


@app.command()
def link() -> None:
    """Link this project to the running ddb package, after changing Python environments."""
    from ddb.cli.project import run_link

    run_link()


@app.command()
def upgrade(
    dry_run: Annotated[bool, Option("--dry-run", help="Print a diff, and change nothing.")] = False,
    keep_outputs: Annotated[
        bool, Option("--keep-outputs", help="Do not retrain stages if only ddb's code changed.")
    ] = False,
) -> None:
    """Migrate a project from an earlier release, keeping your values, stages and comments."""
    from ddb.cli.upgrade import upgrade_project

    upgrade_project(dry_run, keep_outputs)


def main() -> None:
    collect_garbage_rarely()
    ignore_pillow_warnings()
    with exit_on_user_error("close other programs, or give predict or evaluate a smaller --window"):
        app(prog_name="ddb")
