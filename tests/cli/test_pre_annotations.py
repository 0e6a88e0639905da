"""`ddb predict --format`, and its export read back as a dataset."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image, ImageOps

from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.core.intensity import Band, IntensityFields
from ddb.inference.annotation_export.exporter import AnnotationExporter
from ddb.inference.annotation_export.images import encode_image
from ddb.inference.predictor import Predictor
from ddb.ingestion.config import DatasetConfig, TargetConfig
from ddb.ingestion.decoding.image_decoder import PixelData, read_pixels
from ddb.ingestion.diagnostics import DatasetDiagnostics
from ddb.ingestion.export_record import (
    ExportedImage,
    ExportRecord,
    insert_export_record,
    read_export_record,
)
from ddb.ingestion.exported_images import UNCORRECTED_NOTE
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import select_role_splits
from ddb.ingestion.sample_reader import SampleReader
from ddb.ingestion.scenes.resolution import compute_resize_factor
from ddb.models.config import Normalization
from ddb.models.serialization import ModelBundle, read_model_metadata, save_model
from tests.support.inference import copy_model, read_array, sample_scene, write_every_image_type
from tests.support.saved_models import build_classes

each_format = pytest.mark.parametrize("format_name", ["cvat", "coco", "labelme"])


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    (directory := tmp_path / "photos" / "val").mkdir(parents=True)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for path, options in (
        (directory.parent / "a.jpg", {}),
        (directory.parent / "A.png", {}),
        (directory / "#é <1>.jpg", {"exif": exif}),
    ):
        Image.fromarray((255 * sample_scene(rng)).astype(np.uint8)).save(path, **options)
    return directory.parent


def read_export(directory):
    """The index, and each image's sample by its file name."""
    dataset = scan_dataset(DatasetConfig(path=str(directory)))
    assert not dataset.problems and not dataset.unpaired and not dataset.splits["val"]
    read_sample = SampleReader.from_index(dataset)
    samples = {Path(entry.name).name: read_sample(entry) for entry in dataset.list_entries()}
    assert not any(sample.diagnostics.problems for sample in samples.values())
    return dataset, samples


@each_format
@pytest.mark.parametrize("has_background", [False, True])
def test_export_is_a_dataset_with_the_models_classes_and_predictions(
    ddb, model, photos, tmp_path, format_name, has_background
):
    predictor = Predictor(model)
    names = [f"{name}: <é>, 道" for name in predictor.classes]
    if has_background:
        names[np.bincount(predictor(photos / "a.jpg").ravel()).argmax()] = "background"
    classes = build_classes(names)
    renamed = copy_model(model, tmp_path / "renamed", classes=classes.model_dump())
    succeeded, output = ddb("predict", renamed, photos, "--out", "out", "--format", format_name)
    assert succeeded and "Wrote 3 images" in output, output

    dataset, samples = read_export(tmp_path / "out")
    assert set(dataset.table.classes.names) <= set(names)
    lookup_table = classes.build_lookup_table(dataset.table.classes.names)
    originals = {"A.png": "A.png", "a_2.jpg": "a.jpg", "val_é_1_.png": "val/#é <1>.jpg"}
    assert samples.keys() == originals.keys()
    for name, sample in samples.items():
        with Image.open(photos / originals[name]) as image:
            assert np.array_equal(sample.image, ImageOps.exif_transpose(image))
        assert np.array_equal(lookup_table[sample.mask], predictor(photos / originals[name]))
    assert len(dataset.notes[UNCORRECTED_NOTE]) == 3


def erase_annotations(directory, format_name):
    """As the user would in the tool, for the image A.png: all but those of one class."""
    if format_name == "cvat":
        colors = read_array(path := directory / "SegmentationClass/A.png")
        Image.fromarray(colors * (colors == colors[0, 0]).all(2, keepdims=True)).save(path)
        return
    path = directory / (
        "A.json" if format_name == "labelme" else "annotations/instances_default.json"
    )
    document = json.loads(path.read_bytes())
    if format_name == "labelme":
        document["shapes"] = document["shapes"][-1:]
    else:
        first, *others = document["annotations"]
        document["annotations"] = [first, *(a for a in others if a["image_id"] != 1)]
    path.write_text(json.dumps(document))


@each_format
@pytest.mark.parametrize("tolerance", [0, 1.5])
def test_unannotated_pixels_are_ignored_and_only_corrections_are_scored(
    ddb, model, photos, tmp_path, format_name, tolerance
):
    options = ["--format", format_name, "--simplify", tolerance]
    assert ddb("predict", model, photos, "--out", "out", *options)[0]
    erase_annotations(tmp_path / "out", format_name)
    dataset, samples = read_export(tmp_path / "out")
    assert "background" not in dataset.table.classes.names
    assert len(set(np.unique(samples["A.png"].mask)) - {IGNORE_INDEX}) == 1
    assert IGNORE_INDEX in samples["A.png"].mask
    diagnostics = DatasetDiagnostics(dataset)
    diagnostics.add_sample(dataset.list_entries()[0], samples["A.png"].diagnostics)
    assert diagnostics.finalize_problems() == []
    target = select_role_splits(dataset, TargetConfig(path="out", val_share=0))
    labeled = [entry for entry in target.list_entries() if entry.mask is not None]
    assert [Path(entry.name).name for entry in labeled] == ["A.png"]


def test_nothing_is_replaced_and_a_failure_leaves_no_files(ddb, model, photos, tmp_path):
    def export_to(directory, images=photos):
        return ddb("predict", model, images, "--out", directory, "--format", "labelme")

    assert "is inside" in export_to(photos / "out")[1]
    assert "is a file" in export_to(model / "model.json")[1]
    (broken := photos / "broken.png").write_bytes(b"text")
    assert "no image was exported" in export_to("out", broken)[1]
    assert not any((tmp_path / "out").iterdir())
    succeeded, output = export_to("out")
    assert not succeeded and "Wrote 3 images" in output and "broken.png cannot be read" in output
    (correction := tmp_path / "out/A.json").write_text("corrected")
    assert "is not empty" in export_to("out")[1] and correction.read_text() == "corrected"
    assert (
        "--simplify needs --format"
        in ddb("predict", model, photos, "--out", "x", "--simplify", 1)[1]
    )
    assert "need --out" in ddb("suggest", "--format", "coco")[1]


def export_file(source, pixels, directory):
    content, suffix, fields = encode_image(
        source, pixels, np.zeros((*pixels.values.shape[:2], 3), np.uint8), IntensityFields()
    )
    record = ExportRecord(has_background=True, label_digest="", **fields)
    (path := directory / f"{source.name}{suffix}").write_bytes(
        insert_export_record(content, record)
    )
    return ExportedImage(path, read_export_record(path))


def test_every_image_type_is_viewable_and_keeps_its_values(tmp_path):
    for source in write_every_image_type(tmp_path / "images", 0):
        expected = read_pixels(source)
        exported = export_file(source, expected, tmp_path)
        with Image.open(exported.path) as image:
            image.load()
            assert image.format in ("PNG", "JPEG") and image.mode[0] not in "IF"
            assert image.size[::-1] == expected.values.shape[:2]
            assert ExifTags.Base.Orientation not in image.getexif()
        actual = exported.read_pixels()
        assert actual.values.dtype == expected.values.dtype
        assert np.array_equal(actual.values, expected.values), source


def test_embedded_bands_and_nodata_survive_and_their_loss_is_reported(tmp_path):
    values = np.random.default_rng(0).random((300, 300, 5), np.float32)
    values[0] = np.nan
    fields = {"band_names": tuple("abcde"), "valid_mask": ~np.isnan(values[..., 0])}
    (source := tmp_path / "scene").touch()
    exported = export_file(source, PixelData(values, None, None, 1, np.nan, **fields), tmp_path)
    actual = exported.read_pixels()
    np.testing.assert_array_equal(actual.values, values)
    assert np.isnan(actual.nodata) and actual.band_names == tuple("abcde")
    assert np.array_equal(actual.valid_mask, fields["valid_mask"])
    Image.fromarray(read_array(exported.path)).save(exported.path)
    with pytest.raises(UserError, match="has lost the original pixels"):
        exported.read_pixels()


def test_dicom_slices_are_exported_without_patient_fields(ddb, model, tmp_path):
    pydicom = pytest.importorskip("pydicom")
    (directory := tmp_path / "scans").mkdir()
    shutil.copyfile(pydicom.examples.get_path("ct"), directory / "slice.dcm")
    header = pydicom.dcmread(directory / "slice.dcm")
    expected = pydicom.pixels.apply_modality_lut(header.pixel_array, header)
    scanner_model = copy_model(model, tmp_path / "ct", black=-1000, white=1000, bit_depth=16)
    succeeded, output = ddb("predict", scanner_model, directory, "--out", "out", "--format", "cvat")
    assert succeeded, output
    dataset, _ = read_export(tmp_path / "out")
    assert np.array_equal(read_pixels(dataset.splits["train"][0].image).values, expected)
    assert dataset.intensity.intensity_range == (-1000, 1000)
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        for value in (str(header.PatientName), header.InstitutionName, header.SOPInstanceUID):
            assert value.encode() not in path.read_bytes()


@pytest.mark.slow
def test_windows_of_a_scene_keep_their_bands_nodata_and_ground_sample_distance(
    ddb, model, tmp_path
):
    values = (4000 * sample_scene(np.random.default_rng(0), (64, 40_000))).astype(np.uint16) + 1
    values = np.dstack([values, 5000 - values[..., :1]])
    values[:10] = 0
    transform = rasterio.transform.from_origin(500_000, 4_000_000, 0.5, 0.5)
    profile = {"height": 64, "width": 40_000, "count": 4, "dtype": "uint16", "crs": "EPSG:32633"}
    with rasterio.open(
        tmp_path / "scene.tif", "w", transform=transform, nodata=0, **profile
    ) as scene:
        scene.write(values.transpose(2, 0, 1))
    bands = [Band(index=i, black=0, white=6000, mean=0.4, std=0.2) for i in range(1, 5)]
    intensity = IntensityFields(bands=bands, bit_depth=16, band_selection="auto", file_band_count=4)
    normalization = Normalization(mean=[0.4] * 4, std=[0.2] * 4, layout="no_rgb")
    fields = {**dict(intensity), "scale": Scale(gsd=0.5), "normalisation": normalization}
    metadata = read_model_metadata(model).model_copy(update=fields)
    save_model(ModelBundle(metadata.build_network(), metadata), tmp_path / "aerial")
    succeeded, output = ddb("predict", "aerial", "scene.tif", "--out", "out", "--format", "coco")
    assert succeeded, output

    dataset, samples = read_export(tmp_path / "out")
    assert dataset.intensity == intensity and len(samples) > 1
    first = min(dataset.list_entries(), key=lambda entry: entry.name)
    window = read_pixels(first.image).values
    assert np.array_equal(window, values[:, : window.shape[1]])
    mask = samples[Path(first.name).name].mask
    assert (mask[:10] == IGNORE_INDEX).all() and IGNORE_INDEX not in mask[10:]
    factor = compute_resize_factor(Scale(gsd=2), first.image, window.shape[:2])
    assert factor == pytest.approx(0.25, rel=0.01)


def test_each_video_frame_is_exported_under_its_number(ddb, model, tmp_path):
    av, rng = pytest.importorskip("av"), np.random.default_rng(0)
    frames = [(255 * sample_scene(rng)).astype(np.uint8) for _ in range(3)]
    with av.open(tmp_path / "clip.v1.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=5, height=40, width=56, pix_fmt="bgr0")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    succeeded, output = ddb("predict", model, "clip.v1.mkv", "--out", "out", "--format", "labelme")
    assert succeeded, output
    _, samples = read_export(tmp_path / "out")
    for number, frame in enumerate(frames):
        assert np.array_equal(samples[f"clip.v1_{number:06d}.png"].image, frame)


@pytest.mark.parametrize("exported_format", ["voc_segmentation", "coco_instances"])
def test_record_survives_import_and_export_by_cvats_library(
    ddb, model, photos, tmp_path, exported_format
):
    datumaro = pytest.importorskip("datumaro")
    assert ddb("predict", model, photos, "--out", "out", "--format", "cvat")[0]
    imported = datumaro.Dataset.import_from(str(tmp_path / "out"), "voc_segmentation")
    is_coco = exported_format == "coco_instances"
    options = {"segmentation_mode": "mask"} if is_coco else {"label_map": "source"}
    imported.export(str(tmp_path / "back"), exported_format, save_media=True, **options)
    dataset, _ = read_export(tmp_path / "back")
    assert "background" not in dataset.table.classes.names
    assert len(dataset.notes[UNCORRECTED_NOTE]) == 3


@pytest.mark.slow
@each_format
def test_memory_does_not_grow_with_the_image_count(model, tmp_path, format_name):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "noise.png")
    predictor, peaks = Predictor(model), []
    for count in (1, 8, 80):
        tracemalloc.start()
        exporter = AnnotationExporter(tmp_path / str(count), format_name)
        exporter.export_images([(predictor, [(str(index), path) for index in range(count)])])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * noise.nbytes
