"""Write the results for a sequence's frames to a file, without holding them in memory.

Each function consumes an iterator. A header gets the input's geometry or timing, and nothing else.
"""

import gzip
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ddb.ingestion.frames.file_types import import_extra
from ddb.ingestion.frames.frame import FrameSequence
from ddb.ingestion.frames.mask_alignment import get_output_grid
from ddb.ingestion.frames.nifti import read_nifti_header
from ddb.ingestion.frames.spool import SliceSpool
from ddb.ingestion.frames.video import read_timing

NIFTI_GEOMETRY_FIELDS = [
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
]
MAX_NIFTI_1_LENGTH = 32767
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**28
BT_601 = 6  # FFmpeg's code for the matrix with which it converts RGB by default


def write_nifti(path: Path, volumes: Sequence[FrameSequence], slices: Iterable[np.ndarray]) -> None:
    """`slices` are uint8, in stored order and orientation. Several `volumes` form a fourth axis."""
    grid, header = get_output_grid(volumes[0]), _build_nifti_header(volumes)
    if (slice_axis := grid.axes[2]) != 2:  # the file's slowest axis runs along their rows
        spool = SliceSpool(slices, grid.shape[slice_axis], axis=1)
        slices = (plane.T if slice_axis == 0 else plane for plane in spool)
    with path.open("wb") as file, gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
        header.write_to(stream)
        for plane in slices:
            stream.write(plane.tobytes())


def _build_nifti_header(volumes: Sequence[FrameSequence]) -> Any:
    nibabel, grid = import_extra("nibabel", "NIfTI"), get_output_grid(volumes[0])
    if volumes[0].kind == "nifti":
        original = read_nifti_header(volumes[0].path)
        header = type(original)()
        header.set_data_shape(original.get_data_shape()[:3])
        for field in NIFTI_GEOMETRY_FIELDS:
            header[field] = original[field]
    else:
        is_long = max(grid.shape) > MAX_NIFTI_1_LENGTH
        header = nibabel.Nifti2Header() if is_long else nibabel.Nifti1Header()
        header.set_data_shape(grid.shape + (len(volumes),) * (len(volumes) > 1))
        header.set_qform(grid.affine, "scanner")
        header.set_sform(grid.affine, "scanner")
        header.set_xyzt_units("mm")
    header.set_data_dtype(np.uint8)
    return header


def write_tiff_stack(path: Path, stack: FrameSequence, pages: Iterable[np.ndarray]) -> None:
    """With the stack's axes but for its channels, which ImageJ reads if they are time and depth."""
    import tifffile

    height, width = stack.frames[0].read_size()
    axes = "".join(name for name, _ in stack.page_axes)
    is_large = len(stack.frames) * height * width > MAX_CLASSIC_TIFF_BYTES
    with tifffile.TiffFile(stack.path, _multifile=False) as original:
        page, calibration = original.pages.first, original.imagej_metadata or {}
        resolution, resolution_unit = page.resolution, page.resolutionunit
    is_imagej = axes in ("T", "Z", "TZ") and not is_large
    keys = ("spacing", "unit", "finterval") if is_imagej else ()
    tifffile.imwrite(
        path,
        iter(pages),
        shape=(*(length for _, length in stack.page_axes), height, width),
        dtype=np.uint8,
        photometric="minisblack",
        compression="zlib",
        bigtiff=is_large,
        imagej=is_imagej,
        resolution=resolution,
        resolutionunit=resolution_unit,
        metadata={"axes": f"{axes}YX", **{k: calibration[k] for k in keys if k in calibration}},
    )


def write_video(path: Path, video: FrameSequence, images: Iterable[np.ndarray]) -> None:
    """Upright (H, W, 3) uint8 `images` as H.264, each at the time of its frame in `video`."""
    av, timing = import_extra("av", "video"), read_timing(video.path)
    timestamps = timing.timestamps - timing.timestamps[0]
    durations = np.diff(timestamps).tolist()
    durations.append(timing.last_duration or (durations or [1])[-1])
    rate = (len(durations) / (sum(durations) * timing.time_base)).limit_denominator(1001)
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        # Without B-frames, packets come in the order of `durations`.
        options = {"crf": "20", "preset": "veryfast", "bf": "0"}
        stream = container.add_stream("libx264", rate or 1, options)
        codec = stream.codec_context
        codec.height, codec.width = height, width = video.frames[0].read_size()
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        codec.colorspace = BT_601
        codec.time_base = stream.time_base = timing.time_base
        is_transposed = video.frames[0].transform.transpose
        codec.sample_aspect_ratio = timing.pixel_aspect_ratio ** (-1 if is_transposed else 1)

        def encode_image(image: np.ndarray, timestamp: int) -> Any:
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = timestamp, timing.time_base
            return stream.encode(frame)

        def flush_encoder() -> Iterable[Any]:
            yield from stream.encode(None)

        encoded = (encode_image(*pair) for pair in zip(images, timestamps.tolist(), strict=True))
        packets = chain(chain.from_iterable(encoded), flush_encoder())
        for packet, duration in zip(packets, durations, strict=True):
            packet.duration = duration
            container.mux(packet)
