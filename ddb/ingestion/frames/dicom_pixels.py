"""Decode DICOM pixel data to physical values, in which higher is brighter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddb.ingestion.decoding.image_decoder import PixelData
from ddb.ingestion.frames.dicom_header import CODEC_COMMAND, import_pydicom, translate_dicom_errors
from ddb.ingestion.frames.frame import FrameSource
from ddb.ingestion.frames.reader_cache import cache_reader
from ddb.ingestion.frames.rescaling import rescale_values
from ddb.ingestion.frames.spool import SliceSpool

JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"  # Pillow is listed as its decoder, but reads only 8 bits


@dataclass(frozen=True)
class DicomFile(FrameSource):
    frame_count: int
    transfer_syntax: str

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        """Without the rescaling, which `DicomSlice` applies."""
        with translate_dicom_errors(self.path, self.describe_failure()):
            if self.frame_count == 1:
                dataset = _read_dataset(self)
                values = dataset.pixel_array
            else:
                dataset, spool = _spool_frames(self)
                values = spool.read_slice(index)
            return _interpret_values(values, dataset, is_mask)

    def describe_failure(self) -> str:
        hint = f", or need {CODEC_COMMAND}" if self.transfer_syntax == JPEG_EXTENDED else ""
        return f"its pixels are damaged{hint}"


@dataclass(frozen=True)
class DicomSlice(FrameSource):
    """Each frame of an enhanced file has its own slope and intercept."""

    file: DicomFile
    scaling: tuple[float, ...]

    def read_frame(self, index: int, is_mask: bool) -> PixelData:
        pixels = self.file.read_frame(index, is_mask)
        if pixels.values.ndim == 3:
            return pixels
        return pixels._replace(values=rescale_values(pixels.values, *self.scaling))


def _read_dataset(file: DicomFile) -> Any:
    """Unlike reading from a path, this tolerates a header in another VR encoding than declared."""
    dataset = import_pydicom().dcmread(file.path, force=True)
    dataset.file_meta.TransferSyntaxUID = file.transfer_syntax
    return dataset


def _decode_frames(file: DicomFile) -> tuple[Any, Iterator[np.ndarray]]:
    """The Image Pixel elements, which are filled when the first frame is read, and the frames."""
    pydicom = import_pydicom()
    if pydicom.uid.UID(file.transfer_syntax).is_deflated:
        dataset = _read_dataset(file)
        return dataset, pydicom.pixels.iter_pixels(dataset)
    dataset = pydicom.Dataset()
    options = {"ds_out": dataset, "transfer_syntax_uid": file.transfer_syntax}
    return dataset, pydicom.pixels.iter_pixels(file.path, **options)


@cache_reader(4)
def _spool_frames(file: DicomFile) -> tuple[Any, SliceSpool]:
    """pydicom would parse the header, and search the fragments, again for each frame."""
    with translate_dicom_errors(file.path, file.describe_failure()):
        dataset, frames = _decode_frames(file)
        return dataset, SliceSpool(frames, file.frame_count)


def _interpret_values(values: np.ndarray, dataset: Any, is_mask: bool) -> PixelData:
    """pydicom has already converted YBR to RGB."""
    if is_mask or values.ndim == 3:
        return PixelData(values, None, None, 1)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = import_pydicom().pixels.apply_color_lut(values, dataset)[..., :3]
        colors = colors >> 8 if colors.dtype.itemsize > 1 else colors
        return PixelData(colors.astype(np.uint8), None, None, 1)
    valid_mask = _find_valid_pixels(values, dataset)
    if dataset.PhotometricInterpretation == "MONOCHROME1" and values.dtype.kind in "iu":
        is_signed = values.dtype.kind == "i"
        values = ~values if is_signed else 2**dataset.BitsStored - 1 - values
    return PixelData(values, None, None, 1, valid_mask=valid_mask)


def _find_valid_pixels(values: np.ndarray, dataset: Any) -> np.ndarray | None:
    """(H, W) bool: outside the range of padding values. None if there is no padding."""
    if dataset.get("PixelPaddingValue") is None:
        return None
    limits = [dataset.PixelPaddingValue, dataset.get("PixelPaddingRangeLimit")]
    # The cast corrects a negative value that was written with an unsigned VR.
    padding = np.array([limit for limit in limits if limit is not None]).astype(values.dtype)
    valid_mask = (values < padding.min()) | (values > padding.max())
    return None if valid_mask.all() else valid_mask
