import io

import numpy as np
import pydicom
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image
from pydicom import uid

from ddb.ingestion.frames.sequences import NON_IMAGE_NOTE, open_sequence
from tests.support.frames import (
    AXIAL,
    SERIES_AFFINE,
    build_dicom,
    read_frames,
    sample_volume,
    save_dicom,
    write_class_table,
    write_dicom,
    write_nifti,
    write_series,
)
from tests.support.ingestion import index_dataset


def read_file(path):
    return [frame.read_pixels() for frame in open_sequence(path).frames]


def build_item(**elements):
    item = pydicom.Dataset()
    item.update(elements)
    return [item]


@pytest.mark.parametrize("name", ["{}.dcm", "IM{}", "1.2.840.{}", "{}.IMA"])
def test_series_is_ordered_by_position_and_rescaled(tmp_path, name):
    volume = sample_volume()
    write_series(tmp_path / "images/p1", volume, name, RescaleSlope=0.5, RescaleIntercept=-1024)
    (tmp_path / "images/p1/README").write_text("not DICOM")
    write_nifti(tmp_path / "masks/p1.nii.gz", volume % 3, axis_codes="SRA")
    write_class_table(tmp_path)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, volume / 2 - 1024)
    assert_array_equal(masks, volume % 3)


@pytest.mark.parametrize(
    ("orientation", "expected"),
    [
        ((-1, 0, 0, 0, -1, 0), lambda volume: volume[:, ::-1, ::-1]),  # prone
        ((-1, 0, 0, 0, 1, 0), lambda volume: volume[::-1, :, ::-1]),  # feet first
        ((0, 1, 0, 1, 0, 0), lambda volume: volume[::-1].swapaxes(1, 2)),
        ((1, 0, 0, 0, 0, -1), lambda volume: volume),  # coronal
        ((0, 1, 0, 0, 0, -1), lambda volume: volume),  # sagittal
    ],
)
def test_series_and_its_nifti_give_the_same_canonical_frames(tmp_path, orientation, expected):
    volume, affine = sample_volume(), np.eye(4)
    across, down = np.reshape(orientation, (2, 3))
    affine[:3] = np.c_[0.8 * across, 0.5 * down, 3 * np.cross(across, down), (-10, 20, 5)]
    write_nifti(tmp_path / "nifti/a.nii", volume, np.diag([-1, -1, 1, 1]) @ affine, "RAS")
    assert_array_equal(read_frames(tmp_path / "nifti")[0], expected(volume))

    paths = write_series(tmp_path / "dicom/images", volume, orientation=orientation)
    write_class_table(tmp_path / "dicom")
    (tmp_path / "dicom/masks").mkdir()
    for path, plane in zip(paths, volume, strict=True):
        Image.fromarray(np.uint8(plane % 3)).save(tmp_path / f"dicom/masks/{path.stem}.png")
    images, masks = read_frames(tmp_path / "dicom")
    assert_array_equal(images, expected(volume))
    assert_array_equal(masks, expected(volume) % 3)


def test_series_in_one_directory_are_separated_and_get_their_own_masks(tmp_path):
    first, second = sample_volume(1), sample_volume(2)
    directory, fields = tmp_path / "images/p1", {"PatientID": "7"}
    write_series(directory, first, "a{}", SeriesNumber=2, **fields)
    write_series(directory, second, "b{}", origin=(-10, 20, 50), SeriesNumber=3, **fields)
    write_dicom(directory / "report", None, SOPClassUID=uid.BasicTextSRStorage)
    write_dicom(directory / "scout", first[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_dicom(directory / "seg", first[0], SOPClassUID=uid.SegmentationStorage)
    affine = SERIES_AFFINE.copy()
    affine[2, 3] = 50
    write_nifti(tmp_path / "masks/p1_seg.nii.gz", second % 3, affine)
    write_class_table(tmp_path)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, [*first, *second])
    assert masks[:4] == [None] * 4
    assert_array_equal(masks[4:], second % 3)
    dataset = index_dataset(tmp_path)
    entries = dataset.splits["train"]
    assert [entry.name for entry in entries[3:5]] == ["p1/series-2/000003", "p1/series-3/000000"]
    assert len({entry.group for entry in entries}) == 1
    assert len(dataset.notes[NON_IMAGE_NOTE]) == 3


def test_mask_that_fits_two_patients_is_refused(tmp_path):
    for patient in "ab":
        write_series(tmp_path / "images", sample_volume(), patient + "{}.dcm", PatientID=patient)
    write_nifti(tmp_path / "masks/liver.nii", sample_volume(high=3))
    write_class_table(tmp_path)
    assert "different patients" in index_dataset(tmp_path).problems[0]


def test_repeated_positions_are_separate_volumes(tmp_path):
    volumes = sample_volume(shape=(2, 4, 6, 5))
    for time, volume in enumerate(volumes):
        write_series(tmp_path, volume, f"{time}-{{}}", SeriesInstanceUID="1.2", InstanceNumber=time)
    assert_array_equal(read_frames(tmp_path)[0], np.concatenate(volumes))


def test_stack_mask_needs_an_unambiguous_slice_order(tmp_path):
    volume = sample_volume()
    write_class_table(tmp_path)
    paths = write_series(tmp_path / "images/p1", volume)
    (tmp_path / "masks").mkdir()
    tifffile.imwrite(tmp_path / "masks/p1.tif", np.uint8(volume % 3), photometric="minisblack")
    assert "is ambiguous" in index_dataset(tmp_path).problems[0]
    for number, path in enumerate(paths):
        dataset = pydicom.dcmread(path)
        dataset.InstanceNumber = number
        save_dicom(path, dataset)
    assert_array_equal(read_frames(tmp_path)[1], volume % 3)


def test_missing_slice_is_noted(tmp_path):
    write_series(tmp_path, sample_volume())[1].unlink()
    assert any("unevenly spaced" in note for note in index_dataset(tmp_path).notes)


def test_enhanced_file_has_a_position_and_a_slope_for_each_frame(tmp_path):
    volume, order = sample_volume(), [2, 0, 3, 1]
    groups = [
        build_item(
            PlanePositionSequence=build_item(ImagePositionPatient=[-10, 20, 5 + 3 * index]),
            PixelValueTransformationSequence=build_item(RescaleSlope=index + 1, RescaleIntercept=2),
        )[0]
        for index in order
    ]
    shared = build_item(
        PlaneOrientationSequence=build_item(ImageOrientationPatient=list(AXIAL)),
        PixelMeasuresSequence=build_item(PixelSpacing=[0.5, 0.8]),
    )
    elements = {
        "PerFrameFunctionalGroupsSequence": groups,
        "SharedFunctionalGroupsSequence": shared,
    }
    write_dicom(tmp_path / "images/a.dcm", volume[order], **elements)
    write_nifti(tmp_path / "masks/a.nii.gz", volume % 3, axis_codes="RAS")
    write_class_table(tmp_path)
    images, masks = read_frames(tmp_path)
    assert_array_equal(images, volume * np.arange(1, 5)[:, None, None] + 2)
    assert_array_equal(masks, volume % 3)


def test_monochrome1_is_inverted_and_padding_is_nodata(tmp_path):
    values = np.array([[0, 1, 4095], [100, 4000, 4090]], np.uint16)
    dataset = build_dicom(values, "MONOCHROME1", 12)
    dataset.add_new("PixelPaddingValue", "US", 4095)
    dataset.add_new("PixelPaddingRangeLimit", "US", 4090)
    (pixels,) = read_file(save_dicom(tmp_path / "a.dcm", dataset))
    assert pixels.values[:, :2].tolist() == [[4095, 4094], [3995, 95]]
    assert pixels.valid_mask.tolist() == [[True, True, False]] * 2


def test_color_images(tmp_path):
    clip = sample_volume(shape=(2, 6, 4, 3), high=256, dtype=np.uint8)
    frames = read_file(write_dicom(tmp_path / "rgb.dcm", clip, photometric="RGB"))
    assert_array_equal([pixels.values for pixels in frames], clip)

    red = np.full((2, 2, 3), [76, 85, 255], np.uint8)
    (pixels,) = read_file(write_dicom(tmp_path / "ybr.dcm", red, photometric="YBR_FULL"))
    assert abs(pixels.values - np.array([255, 0, 0])).max() <= 1

    dataset = build_dicom(np.array([[0, 1]], np.uint8), "PALETTE COLOR")
    for color, levels in {"Red": [0, 255], "Green": [10, 20], "Blue": [30, 0]}.items():
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [2, 0, 16])
        dataset.add_new(
            f"{color}PaletteColorLookupTableData", "OW", (np.uint16(levels) * 257).tobytes()
        )
    (pixels,) = read_file(save_dicom(tmp_path / "palette.dcm", dataset))
    assert pixels.values.tolist() == [[[0, 10, 30], [255, 20, 0]]]


@pytest.mark.parametrize(
    "syntax",
    [
        uid.RLELossless,
        uid.JPEG2000Lossless,
        uid.DeflatedExplicitVRLittleEndian,
        uid.ImplicitVRLittleEndian,
    ],
)
def test_lossless_transfer_syntaxes(tmp_path, syntax):
    volume = sample_volume(dtype=np.uint16)
    dataset = build_dicom(volume)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax == uid.JPEG2000Lossless:
        buffers = [io.BytesIO() for _ in volume]
        for plane, buffer in zip(volume, buffers, strict=True):
            Image.fromarray(plane).save(buffer, "JPEG2000", no_jp2=True)
        dataset.PixelData = pydicom.encaps.encapsulate([buffer.getvalue() for buffer in buffers])
    dataset.file_meta.TransferSyntaxUID = syntax
    frames = read_file(save_dicom(tmp_path / "a.dcm", dataset))
    assert_array_equal([pixels.values for pixels in frames], volume)


def test_file_without_a_preamble(tmp_path):
    dataset = build_dicom(values := sample_volume()[0])
    del dataset.file_meta
    dataset.save_as(tmp_path / "a.dcm", implicit_vr=True, little_endian=True)
    assert_array_equal(read_file(tmp_path / "a.dcm")[0].values, values)


def test_missing_codec_gives_its_install_command(tmp_path):
    if pydicom.pixels.get_decoder(uid.JPEGLosslessSV1).is_available:
        pytest.skip("a codec is installed")
    for name in "ab":
        dataset = build_dicom(sample_volume()[0])
        dataset.PixelData = pydicom.encaps.encapsulate([b"\xff\xd8"])
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
        save_dicom(tmp_path / f"{name}.dcm", dataset)
    (problem,) = index_dataset(tmp_path).problems
    assert "pip install pylibjpeg pylibjpeg-libjpeg" in problem
