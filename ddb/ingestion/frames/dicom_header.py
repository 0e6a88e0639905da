"""Parse the DICOM elements that locate and scale an image.

pydicom quotes element values in its warnings, log records and exceptions, and a damaged length can
put a patient's name into any element. So none of those reaches the user.
"""

import hashlib
import logging
import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

from ddb.core.errors import UserError
from ddb.ingestion.frames.file_types import import_extra
from ddb.ingestion.frames.frame import validate_frame_size, validate_volume_bytes

KEYWORDS = [
    *("SOPClassUID", "ImageType", "PatientID", "PatientName", "StudyInstanceUID"),
    *("SeriesInstanceUID", "SeriesNumber", "InstanceNumber", "SliceThickness", "PixelSpacing"),
    *("ImagePositionPatient", "ImageOrientationPatient", "RescaleSlope", "RescaleIntercept"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "NumberOfFrames"),
    *("Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "PixelRepresentation"),
    "PhotometricInterpretation",
]
# Segmentations and dose grids have pixel data, but are not images of the patient.
LABEL_SOP_CLASSES = ("1.2.840.10008.5.1.4.1.1.66.", "1.2.840.10008.5.1.4.1.1.481.2")
PLACEHOLDERS = ("anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "removed", "0")
MAX_INFLATED_BYTES = 2**28  # pydicom inflates a deflated file whole
CODEC_COMMAND = "`pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg`"
Vector = tuple[float, ...]


class SliceHeader(NamedTuple):
    position: Vector | None  # of the first pixel, in LPS millimeters
    orientation: Vector | None  # the directions of increasing column, then of increasing row
    spacing: Vector  # between rows, between columns, and the thickness
    scaling: Vector  # (slope, intercept)


class DicomHeader(NamedTuple):
    path: Path
    size: tuple[int, int]
    is_8_bit: bool
    slices: list[SliceHeader]
    series_key: str
    series_number: int | None
    instance_number: int | None
    patient_key: str | None
    transfer_syntax: str


def import_pydicom() -> ModuleType:
    pydicom = import_extra("pydicom", "DICOM")
    if (logger := logging.getLogger("pydicom")).level != logging.CRITICAL:
        logger.setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="pydicom")  # `catch_warnings` is not thread-safe
    return pydicom


@contextmanager
def translate_dicom_errors(path: Path, cause: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # any type, MemoryError included, for a damaged length
        cause = (isinstance(error, OSError) and error.strerror) or cause
        raise UserError(f"{path} cannot be read ({cause}); replace or remove it") from None


def read_dicom_header(path: Path) -> DicomHeader | None:
    """None for an object that is not an image, such as a report, a DICOMDIR or a localizer."""
    pydicom = import_pydicom()
    with (
        translate_dicom_errors(path, "its DICOM header is damaged"),
        path.open("rb") as file,
    ):
        syntax = _read_transfer_syntax(pydicom, file, path)
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=KEYWORDS)
        sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
        if "Rows" not in dataset and sop_class.is_valid and "Image Storage" not in sop_class.name:
            return None
        is_localizer = "LOCALIZER" in (dataset.get("ImageType") or ())
        if is_localizer or str(sop_class).startswith(LABEL_SOP_CLASSES):
            return None
        size, count = (dataset.Rows, dataset.Columns), int(dataset.get("NumberOfFrames") or 1)
        validate_frame_size(path, size, count)
        _validate_codec(pydicom, syntax, path)
        _validate_length(dataset, syntax, count, path.stat().st_size - file.tell(), path)
        slices = [_read_slice_header(dataset, index) for index in range(count)]
        is_8_bit = dataset.PhotometricInterpretation == "PALETTE COLOR" or (
            dataset.BitsAllocated <= 8
            and not dataset.get("PixelRepresentation")
            and all(header.scaling == (1, 0) for header in slices)
        )
        return DicomHeader(
            path,
            size,
            is_8_bit,
            slices,
            _hash_first_value(dataset, "SeriesInstanceUID") or "",
            _get_integer(dataset, "SeriesNumber"),
            _get_integer(dataset, "InstanceNumber"),
            _hash_first_value(
                dataset, "PatientID", "PatientName", "StudyInstanceUID", "SeriesInstanceUID"
            ),
            str(syntax),
        )


def _read_transfer_syntax(pydicom: ModuleType, file: IO[bytes], path: Path) -> Any:
    """Also refuse a deflated file that is too large, before pydicom inflates it."""
    pydicom.filereader.read_preamble(file, force=True)
    file_meta = pydicom.filereader.read_dataset(
        file, False, True, stop_when=lambda tag, *_: tag.group != 2
    )
    syntax = file_meta.get("TransferSyntaxUID") or pydicom.uid.ImplicitVRLittleEndian
    if syntax == pydicom.uid.DeflatedExplicitVRLittleEndian:
        inflater, byte_count = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while chunk := file.read(2**14):
            if (byte_count := byte_count + len(inflater.decompress(chunk))) > MAX_INFLATED_BYTES:
                raise UserError(
                    f"{path} inflates to more than {MAX_INFLATED_BYTES // 2**20} MiB; save it in "
                    "another transfer syntax than Deflated"
                )
    file.seek(0)
    return syntax


def _validate_codec(pydicom: ModuleType, syntax: Any, path: Path) -> None:
    name = syntax.name if syntax.keyword else "an unknown transfer syntax"
    try:
        decoder = pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise UserError(
            f"{path} is encoded in {name}, which pydicom does not decode; export it uncompressed"
        ) from None
    if not decoder.is_available:
        raise UserError(f"DICOM files in {name} need a codec; install it with {CODEC_COMMAND}")


def _validate_length(dataset: Any, syntax: Any, count: int, remaining: int, path: Path) -> None:
    """`remaining` is the number of bytes from the pixel data to the end of the file."""
    bit_count = dataset.Rows * dataset.Columns * dataset.BitsAllocated * count
    is_subsampled = dataset.PhotometricInterpretation == "YBR_FULL_422"
    byte_count = bit_count * (2 if is_subsampled else dataset.get("SamplesPerPixel", 1)) // 8
    validate_volume_bytes(path, byte_count)
    # Each compressed frame has an item header of 8 bytes.
    if not syntax.is_deflated and remaining < (8 * count if syntax.is_compressed else byte_count):
        raise UserError(f"{path} holds fewer pixels than its header declares; replace or remove it")


def _read_slice_header(dataset: Any, index: int) -> SliceHeader:
    """An enhanced file has these elements in functional groups, for each frame or for all."""
    groups = [
        *(dataset.get("SharedFunctionalGroupsSequence") or [])[:1],
        *([frames[index]] if (frames := dataset.get("PerFrameFunctionalGroupsSequence")) else []),
    ]

    def read_vector(sequence: str, keyword: str, length: int) -> Vector | None:
        items = [item for group in reversed(groups) for item in group.get(sequence) or []]
        for value in (item.get(keyword) for item in [*items, dataset]):
            if value is not None and value != "":
                vector = tuple(map(float, value if length > 1 else [value]))
                if len(vector) != length or not all(map(math.isfinite, vector)):
                    raise ValueError(keyword)
                return vector
        return None

    spacing = read_vector("PixelMeasuresSequence", "PixelSpacing", 2) or (1, 1)
    thickness = read_vector("PixelMeasuresSequence", "SliceThickness", 1) or (1,)
    (slope,) = read_vector("PixelValueTransformationSequence", "RescaleSlope", 1) or (1,)
    (intercept,) = read_vector("PixelValueTransformationSequence", "RescaleIntercept", 1) or (0,)
    return SliceHeader(
        read_vector("PlanePositionSequence", "ImagePositionPatient", 3),
        read_vector("PlaneOrientationSequence", "ImageOrientationPatient", 6),
        tuple(abs(value) or 1 for value in (*spacing, *thickness)),
        (slope or 1, intercept),
    )


def _get_integer(dataset: Any, keyword: str) -> int | None:
    value = dataset.get(keyword)
    return int(value) if isinstance(value, int) else None


def _hash_first_value(dataset: Any, *keywords: str) -> str | None:
    """A digest of the first element that is neither empty nor an anonymizer's placeholder."""
    for keyword in keywords:
        value = str(dataset.get(keyword) or "").strip(" ^")
        if value and not set(value.lower().split("^")) <= set(PLACEHOLDERS):
            return hashlib.sha256(ascii((keyword, value)).encode()).hexdigest()
    return None
