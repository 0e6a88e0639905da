"""Open the volumes, stacks and videos among a list of files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ddb.core.errors import UserError, return_error_message
from ddb.ingestion.frames.channel_files import find_channel_files, open_channel_files
from ddb.ingestion.frames.dicom_header import read_dicom_header
from ddb.ingestion.frames.dicom_series import assemble_series
from ddb.ingestion.frames.file_types import (
    is_dicom,
    is_nifti,
    is_sequence_file,
    is_video,
    remove_extension,
)
from ddb.ingestion.frames.frame import Frame, FrameSequence
from ddb.ingestion.frames.nifti import open_nifti
from ddb.ingestion.frames.tiff_stack import open_tiff_stack
from ddb.ingestion.frames.video import open_video
from ddb.ingestion.image_source import ImageSource

NON_IMAGE_NOTE = "skipped: a DICOM report, index, localizer, segmentation or dose"
STRAY_VIDEO_NOTE = (
    "skipped: a video among still images; to read it, move it to a directory of videos"
)


@dataclass
class SequenceScan:
    """Each file that is not a still image is in exactly one of the three fields."""

    sequences: list[FrameSequence] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # with a note for the user
    problems: dict[Path, str] = field(default_factory=dict)

    def list_files(self) -> set[Path]:
        opened = (path for sequence in self.sequences for path in sequence.files)
        return {*opened, *self.skipped, *self.problems}


def scan_sequences(files: Sequence[tuple[str, Path]], keep_videos: bool = False) -> SequenceScan:
    """Read the headers of (relative name, path) pairs. Still images are left out.

    Without `keep_videos`, videos are read only if they are most of the files. Among photographs,
    a video is usually a Live Photo's, or the one that they were extracted from.
    """
    scan, headers = SequenceScan(), []
    videos = [path for _, path in files if is_video(path)]
    if not keep_videos and 2 * len(videos) <= len(files):
        scan.skipped = dict.fromkeys(videos, STRAY_VIDEO_NOTE)

    def add_sequence(paths: list[Path], open_files: Callable[[], FrameSequence]) -> None:
        if isinstance(sequence := return_error_message(open_files)(), str):
            scan.problems |= dict.fromkeys(paths, sequence)
        else:
            scan.sequences.append(sequence)

    for case in find_channel_files(files):
        add_sequence(case.paths, partial(open_channel_files, case))
    scanned_paths = scan.list_files()
    for name, path in files:
        if path in scanned_paths or not is_sequence_file(path):
            continue
        if not is_dicom(path):
            reader = open_nifti if is_nifti(path) else open_video if is_video(path) else None
            add_sequence([path], partial(reader or open_tiff_stack, path, remove_extension(name)))
        elif isinstance(header := return_error_message(read_dicom_header)(path), str):
            scan.problems[path] = header
        elif header:
            headers.append(header)
        else:
            scan.skipped[path] = NON_IMAGE_NOTE
    scan.sequences += assemble_series(headers, {path: name for name, path in files})
    scan.sequences.sort(key=lambda sequence: sequence.name)
    return scan


def open_sequence(path: Path) -> FrameSequence:
    """The frames of one file, for which `is_sequence_file` holds."""
    scan = scan_sequences([(path.name, path)])
    if scan.problems:
        raise UserError(scan.problems[path])
    if not scan.sequences:
        raise UserError(f"{path} is a DICOM object that is not an image; give an image's path")
    if len(scan.sequences) > 1:
        raise UserError(f"{path} holds {len(scan.sequences)} volumes; give its directory's path")
    return scan.sequences[0]


def sample_frames(path: Path, count: int) -> list[ImageSource]:
    """Up to `count` frames of a file; the path of a still image."""
    return [*select_frames(open_sequence(path), count)] if is_sequence_file(path) else [path]


def select_frames(sequence: FrameSequence, count: int) -> list[Frame]:
    """The middle frames of up to `count` equal parts."""
    frames = sequence.frames
    count = min(count, len(frames))
    return [frames[(2 * part + 1) * len(frames) // (2 * count)] for part in range(count)]
