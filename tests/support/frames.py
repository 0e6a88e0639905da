"""Volumes and videos, written by their formats' own libraries."""

from fractions import Fraction

import av
import nibabel
import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from ddb.ingestion.decoding.image_decoder import read_pixels
from tests.support.ingestion import index_dataset

AXIAL = (1, 0, 0, 0, 1, 0)
# Of a (slice, row, column) array that `write_series` stores with its defaults.
SERIES_AFFINE = np.array([[-0.8, 0, 0, 10], [0, -0.5, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])


def sample_volume(seed=0, shape=(4, 6, 5), high=1000, dtype=np.int16):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def build_dicom(values, photometric="MONOCHROME2", bits_stored=None, **elements):
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = CTImageStorage, generate_uid()
    if values is not None:
        dataset.set_pixel_data(values, photometric, bits_stored or 8 * values.itemsize)
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    return dataset


def save_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_dicom(path, values, **options):
    return save_dicom(path, build_dicom(values, **options))


def write_series(
    directory, volume, name="{}.dcm", orientation=AXIAL, origin=(-10, 20, 5), **fields
):
    """Slices 3 mm apart. Neither the names nor the instance numbers are in their order."""
    normal, paths = np.cross(orientation[:3], orientation[3:]), []
    fields = {"SeriesInstanceUID": generate_uid(), "PixelSpacing": [0.5, 0.8], **fields}
    for index, number in enumerate(np.random.default_rng(3).permutation(len(volume)).tolist()):
        geometry = {
            "ImagePositionPatient": (origin + 3 * index * normal).round(6).tolist(),
            "ImageOrientationPatient": list(orientation),
            "InstanceNumber": number,
        }
        paths.append(
            write_dicom(directory / name.format(number), volume[index], **geometry | fields)
        )
    return paths


def write_nifti(path, volume, affine=SERIES_AFFINE, axis_codes=None):
    """`volume` is (slice, row, column, ...). With `axis_codes`, nibabel reorders its voxels."""
    image = nibabel.Nifti1Image(volume.swapaxes(0, 2), affine, dtype=volume.dtype)
    if axis_codes:
        current, new = nibabel.io_orientation(affine), nibabel.orientations.axcodes2ornt(axis_codes)
        image = image.as_reoriented(nibabel.orientations.ornt_transform(current, new))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def write_video(path, images, codec="libx264", milliseconds=None, rotation=None, **options):
    """(N, H, W, 3) or (N, H, W) uint8 `images`, by default at 25 frames a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options)
        context, is_gray = stream.codec_context, images[0].ndim == 2
        context.height, context.width = images[0].shape[:2]
        lossless_formats = {"ffv1": "gray" if is_gray else "bgr0", "libx264rgb": "rgb24"}
        context.pix_fmt = lossless_formats.get(codec, "yuv420p")
        context.time_base = Fraction(1, 1000 if milliseconds else 25)
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "gray" if is_gray else "rgb24")
            frame.pts = milliseconds[index] if milliseconds else index
            frame.time_base = context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_class_table(root):
    (root / "classes.csv").write_text("name,value\nbackground,0\norgan,1\nlesion,2\n")


def read_frames(root, split="train", **params):
    """The physical values of a dataset's frames, and of their masks, as two lists."""
    dataset = index_dataset(root, **params)
    assert not dataset.problems
    entries = dataset.splits[split]
    return (
        [read_pixels(entry.image).values for entry in entries],
        [entry.mask and read_pixels(entry.mask, is_mask=True).values for entry in entries],
    )
