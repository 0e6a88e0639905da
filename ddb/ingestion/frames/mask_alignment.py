"""Find the mask of each frame of a sequence. A mask that might be flipped is refused."""

from dataclasses import replace
from pathlib import Path

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import read_size
from ddb.ingestion.frames.file_types import is_nifti, is_sequence_file
from ddb.ingestion.frames.frame import Frame, FrameSequence, StillImage
from ddb.ingestion.frames.geometry import LPS_TO_RAS, PlaneTransform, VoxelGrid
from ddb.ingestion.frames.nifti import open_nifti
from ddb.ingestion.frames.sequences import open_sequence
from ddb.ingestion.image_source import ImageSource


def get_output_grid(sequence: FrameSequence) -> VoxelGrid:
    """Frames without a position get ITK's default, in which (i, j) is (column, row)."""
    height, width = sequence.frames[0].read_size()
    return sequence.grid or VoxelGrid((width, height, len(sequence.frames)), LPS_TO_RAS)


def align_volume_mask(sequence: FrameSequence, path: Path) -> list[ImageSource]:
    """The frames of one mask file that covers all of `sequence`."""
    if is_nifti(path):
        return list(_align_by_affine(sequence, path))
    mask = open_sequence(path) if is_sequence_file(path) else None
    if (count := len(mask.frames) if mask else 1) != len(sequence.frames):
        is_band_stack = sequence.kind == "stack" and count == 1
        hint = ". If its pages are bands, save it as OME-TIFF with the axes CYX" * is_band_stack
        raise UserError(
            f"{path} has {count} frame(s), and {sequence} has {len(sequence.frames)}; give each "
            f"frame a mask, or save masks as NAME/FRAME_NUMBER.png{hint}"
        )
    if mask and mask.grid:
        _validate_same_grid(sequence, mask)
        return list(mask.frames)
    _validate_displayed_as_stored(sequence, path)
    validate_certain_order(sequence, path)
    if mask is None:
        return [align_frame_mask(sequence, sequence.frames[0], path)]
    if sequence.kind == "video":  # masks are drawn on the upright frames
        return list(mask.frames)
    return [replace(frame, transform=sequence.frames[0].transform) for frame in mask.frames]


def align_frame_mask(sequence: FrameSequence, frame: Frame, path: Path) -> ImageSource:
    """A mask file for one frame. That of a DICOM slice has the layout of its pixel data."""
    _validate_displayed_as_stored(sequence, path)
    if is_sequence_file(path):
        if is_nifti(path) or len(frames := open_sequence(path).frames) > 1:
            raise UserError(
                f"{path} is a volume, but is named like {frame}; name it like the series"
            )
        return replace(frames[0], transform=frame.transform)
    if sequence.kind != "dicom" or frame.transform == PlaneTransform():
        return path
    return Frame(path, StillImage(path, read_size(path), True), 0, frame.transform)


def validate_certain_order(sequence: FrameSequence, mask_path: Path) -> None:
    if not sequence.has_certain_order:
        raise UserError(
            f"the slice order of {mask_path} is ambiguous, since the numbers of the slices in "
            f"{sequence} do not increase with their position; save the mask as NIfTI, or as one "
            "image for each DICOM file"
        )


def _validate_displayed_as_stored(sequence: FrameSequence, mask_path: Path) -> None:
    if sequence.kind == "nifti":
        raise UserError(
            f"{mask_path} has no affine, and tools export the slices of {sequence} in different "
            "orientations; save the mask as NIfTI, with the affine of its image"
        )


def _align_by_affine(sequence: FrameSequence, path: Path) -> list[Frame]:
    grid = get_output_grid(sequence)
    mask = open_nifti(path, path.name, grid.view_affine[:3, :3])
    assert mask.grid
    if sequence.grid:
        _validate_same_grid(sequence, mask)
    elif (mask.grid.shape, mask.grid.axes, any(mask.grid.flips)) != (grid.shape, grid.axes, False):
        raise UserError(
            f"{sequence} has no position to align {path} ({mask.grid.describe()}) with; save the "
            f"mask as a TIFF stack, or as {'x'.join(map(str, grid.shape))} voxels with axes LPS"
        )
    return mask.frames


def _validate_same_grid(sequence: FrameSequence, mask: FrameSequence) -> None:
    grid = get_output_grid(sequence)
    assert mask.grid
    if not grid.has_same_view(mask.grid):
        raise UserError(
            f"{mask} ({mask.grid.describe()}) is on another voxel grid than {sequence} "
            f"({grid.describe()}); save the mask with the affine of its image, or resample it"
        )
