import gzip
import logging
import sys
import tracemalloc

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile

from ddb.core.errors import UserError
from ddb.ingestion.frames import dicom_header
from ddb.ingestion.frames.sequences import open_sequence
from ddb.ingestion.validation import validate_dataset
from tests.support.frames import (
    build_dicom,
    sample_volume,
    save_dicom,
    write_dicom,
    write_nifti,
    write_video,
)
from tests.support.ingestion import index_dataset

VOLUME = sample_volume(shape=(6, 32, 32), high=256, dtype=np.uint8)
WRITERS = {
    "a.nii": write_nifti,
    "a.nii.gz": write_nifti,
    "a.dcm": write_dicom,
    "a.tif": lambda path, values: tifffile.imwrite(path, values, compression="zlib", metadata=None),
    "imagej.tif": lambda path, values: tifffile.imwrite(path, values, imagej=True),
    "a.mp4": write_video,
    "a.mkv": write_video,
}


def read_all_frames(path):
    return [frame.read_pixels() for frame in open_sequence(path).frames]


def assert_refused_in_little_memory(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read_all_frames(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7])
def test_truncated_file_gives_one_problem(tmp_path, capfd, name, fraction):
    WRITERS[name](path := tmp_path / name, VOLUME)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    (problem,) = validate_dataset(index_dataset(tmp_path)).problems
    assert str(path) in problem
    assert capfd.readouterr() == ("", "")


def test_wrong_gzip_checksum_is_detected(tmp_path):
    content = bytearray(write_nifti(path := tmp_path / "a.nii.gz", VOLUME).read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    assert_refused_in_little_memory(path, "cannot be read")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [3, 30000, 30000, 1, 1, 1, 1, 1]}, "64 megapixels"),
        ({"dim": [3, 4000, 4000, 4000, 1, 1, 1, 1]}, "limit is 4 GiB"),
        ({"dim": [3, 1000, 1000, 1000, 1, 1, 1, 1]}, "fewer voxels"),
        ({"dim": [3, -4, 4, 4, 1, 1, 1, 1]}, "no pixels"),
        ({"vox_offset": 1e12}, "fewer voxels"),
        ({"sform_code": 1}, "singular"),
        ({"datatype": 32}, "complex64"),
    ],
)
def test_invalid_nifti_header(tmp_path, fields, message):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4, 4, 4))
    for field, value in fields.items():
        header[field] = value
    (path := tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(10**5)))
    assert_refused_in_little_memory(path, message)


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ({"Rows": 65535, "Columns": 65535}, "64 megapixels"),
        ({"Rows": 7000, "Columns": 7000}, "fewer pixels"),
        ({"NumberOfFrames": 2**30}, "more than 1000000 frames"),
        ({"NumberOfFrames": 10**5}, "fewer pixels"),
    ],
)
def test_invalid_dicom_header(tmp_path, elements, message):
    assert_refused_in_little_memory(write_dicom(tmp_path / "a.dcm", VOLUME, **elements), message)


def test_deflated_dicom_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_header, "MAX_INFLATED_BYTES", 2**20)
    dataset = build_dicom(np.zeros((1024, 1024), np.uint16))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    assert_refused_in_little_memory(save_dicom(tmp_path / "a.dcm", dataset), "more than 1 MiB")


def test_oversized_stack(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", VOLUME, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            page.tags["ImageWidth"].overwrite(4_000_000)
    assert_refused_in_little_memory(path, "64 megapixels")


def test_damaged_dicom_never_quotes_a_patient_field(tmp_path, caplog, recwarn):
    """A changed length or VR moves the following elements into another element's value."""
    caplog.set_level(logging.DEBUG)
    elements = {"PatientName": "SECRET^NAME", "PatientID": "SECRET1", "ImageType": ["ORIGINAL"]}
    path = write_dicom(tmp_path / "a.dcm", VOLUME[0], SpecificCharacterSet="ISO_IR 100", **elements)
    content, messages = path.read_bytes(), []
    for offset in range(132, content.index(b"SECRET1") + 8, 2):
        path.write_bytes(content[:offset] + b"\xf0" + content[offset + 1 :])
        try:
            read_all_frames(path)
        except UserError as error:
            messages.append(str(error))
    assert len(messages) > 10
    messages += [caplog.text, *(str(warning.message) for warning in recwarn)]
    assert "secret" not in "".join(messages).lower()


@pytest.mark.parametrize(
    ("name", "package"), [("a.nii", "nibabel"), ("a.dcm", "pydicom"), ("a.mp4", "av")]
)
def test_missing_extra_gives_the_install_command_once(tmp_path, monkeypatch, name, package):
    for directory in "ab":
        WRITERS[name](tmp_path / directory / name, VOLUME)
    monkeypatch.setitem(sys.modules, package, None)
    (problem,) = index_dataset(tmp_path).problems
    assert f"`pip install {package}`" in problem
