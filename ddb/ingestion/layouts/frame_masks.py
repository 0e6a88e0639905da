"""Assign the mask files that were paired with a sequence's files to its frames."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ddb.core.errors import UserError, format_truncated_list, return_error_message
from ddb.ingestion.dataset_index import IndexEntry
from ddb.ingestion.frames.file_types import is_sequence_file
from ddb.ingestion.frames.frame import FrameSequence
from ddb.ingestion.frames.geometry import PlaneTransform
from ddb.ingestion.frames.mask_alignment import (
    align_frame_mask,
    align_volume_mask,
    validate_certain_order,
)
from ddb.ingestion.image_source import MaskSource, get_file_path
from ddb.ingestion.layouts.file_discovery import normalize_name, normalize_stem
from ddb.ingestion.layouts.sequence_pairing import parse_frame_number

FrameMasks = dict[int, MaskSource]  # by frame number
# `ddb predict` and CVAT name frames like this, and count from 0.
ZERO_BASED_STEM = re.compile(r"(frame_)?\d{6}")


class MaskAssigner:
    def __init__(self, entries: Sequence[IndexEntry], sequences: Sequence[FrameSequence]) -> None:
        """`entries` are whole files. An image file has one entry for each of its masks."""
        self._masks: dict[Path, list[MaskSource]] = defaultdict(list)
        for entry in entries:
            if entry.mask is not None:
                self._masks[get_file_path(entry.image)].append(entry.mask)
        masks = (mask for masks in self._masks.values() for mask in masks)
        self._image_counts = Counter(mask for mask in masks if isinstance(mask, Path))
        self._owners: dict[Path, FrameSequence] = {}  # of the volume masks that were assigned
        self._mismatches: dict[Path, str] = {}
        numbers = [(self._list_numbered_masks(item), len(item.frames)) for item in sequences]
        # FFmpeg numbers extracted frames from 1, which only a mask for the last frame reveals.
        has_zero = any(0 in masks.values() for masks, _ in numbers)
        has_last = any(frame_count in masks.values() for masks, frame_count in numbers)
        self.first_number = int(has_last and not has_zero)
        is_undecided = not (has_zero or has_last)
        numbered = [item for masks, _ in numbers for item in masks.items() if is_undecided]
        self._ambiguous_masks = [
            mask
            for mask, number in numbered
            if number == 1 or not ZERO_BASED_STEM.fullmatch(mask.stem)
        ]
        self.is_numbering_assumed = bool(numbered) and not self._ambiguous_masks

    def _list_numbered_masks(self, sequence: FrameSequence) -> dict[Path, int]:
        if len(sequence.frames) == 1 or (sequence.kind == "dicom" and len(sequence.files) > 1):
            return {}
        numbers = {
            mask: parse_frame_number(mask, sequence.path)
            for mask in self._masks[sequence.path]
            if isinstance(mask, Path) and not is_sequence_file(mask)
        }
        return {mask: number for mask, number in numbers.items() if number is not None}

    def assign_masks(self, sequence: FrameSequence) -> FrameMasks:
        numbered = self._list_numbered_masks(sequence)
        is_series = sequence.kind == "dicom" and len(sequence.files) > 1
        assigned: FrameMasks = {}
        volumes: dict[Path, None] = {}

        def assign_mask(number: int, mask: MaskSource) -> None:
            if not 0 <= number < len(sequence.frames):
                raise UserError(f"{mask} is past the {len(sequence.frames)} frames of {sequence}")
            frame = sequence.frames[number]
            if number in assigned:
                raise UserError(f"{frame} has several masks, among them {mask}; merge them")
            if isinstance(mask, Path):
                mask = align_frame_mask(sequence, frame, mask)
            elif frame.number is not None or frame.transform != PlaneTransform():
                raise UserError(f"the annotations of {frame} have no orientation; save a mask")
            assigned[number] = mask

        for number, path in enumerate(sequence.files):
            for mask in self._masks[path]:
                if not isinstance(mask, Path) or (is_series and self._image_counts[mask] == 1):
                    assign_mask(number, mask)
                elif mask in numbered:
                    validate_certain_order(sequence, mask)
                    assign_mask(numbered[mask] - self.first_number, mask)
                else:
                    volumes[mask] = None
        volume_masks = self._select_volume_mask(sequence, list(volumes))
        if assigned and volume_masks:
            raise UserError(f"{sequence} has both a volume mask and frame masks; remove one kind")
        return assigned or volume_masks

    def _select_volume_mask(self, sequence: FrameSequence, paths: list[Path]) -> FrameMasks:
        """A directory can hold several series, so its masks are matched by name and geometry."""
        name = normalize_name(PurePosixPath(sequence.name).name)
        named = [path for path in paths if normalize_stem(path.name) == name]
        matches = {}
        for path in named or paths:
            if isinstance(masks := return_error_message(align_volume_mask)(sequence, path), str):
                self._mismatches.setdefault(path, masks)
            else:
                matches[path] = masks
        for path in paths:
            self._mismatches.setdefault(path, f"{path} is a second mask of {sequence}; merge them")
        if len(matches) > 1:
            self._owners |= dict.fromkeys(matches, sequence)
            raise UserError(
                f"{format_truncated_list(list(matches))} all fit {sequence}; merge them into one "
                f"mask, named like {sequence.name}"
            )
        for path, masks in matches.items():
            if (
                owner := self._owners.setdefault(path, sequence)
            ).patient_key != sequence.patient_key:
                raise UserError(
                    f"{path} fits both {owner} and {sequence}, which are of different patients; "
                    "give each patient a directory, and name its mask like it"
                )
            return dict(enumerate(masks))
        return {}

    def list_problems(self) -> list[str]:
        """For the volume masks that fit no sequence, and for ambiguous frame numbers."""
        problems = [text for path, text in self._mismatches.items() if path not in self._owners]
        if self._ambiguous_masks:
            problems.append(
                f"the frame number of {self._ambiguous_masks[0]} may count from 0 or, as in FFmpeg "
                "and ImageJ, from 1; count all frames of the file from 0, and name the masks like "
                "NAME/000250.png. If frame 1 has a mask, give frame 0 one too"
            )
        return problems
