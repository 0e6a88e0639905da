"""Replace the volumes, stacks and videos in a dataset's index by their frames."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ddb.core.errors import UserError
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.dataset_index import IMAGES_WITHOUT_MASK, DatasetIndex, IndexEntry
from ddb.ingestion.frames.file_types import is_video
from ddb.ingestion.frames.frame import Frame, FrameSequence, format_frame_name
from ddb.ingestion.frames.sequences import scan_sequences
from ddb.ingestion.frames.video import VideoSource
from ddb.ingestion.layouts.frame_masks import FrameMasks, MaskAssigner
from ddb.ingestion.layouts.group_assignment import GroupAssigner

MAX_DEFAULT_FRAMES = 1000  # of one video


def expand_frames(dataset: DatasetIndex, config: DatasetConfig) -> None:
    """Also set each entry's group, and record a patient that is in both splits as a problem."""
    groups = GroupAssigner(config.group_pattern)
    for split, entries in dataset.splits.items():
        names = {entry.image: entry.name for entry in entries if isinstance(entry.image, Path)}
        keep_videos = bool(config.frame_step) or any(map(_is_labeled_video, entries))
        scan = scan_sequences([(name, path) for path, name in names.items()], keep_videos)
        dataset.problems += dict.fromkeys(scan.problems.values())
        _note_skipped_files(dataset, scan.skipped)
        expanded_files = scan.list_files()
        assigner = MaskAssigner([e for e in entries if e.image in expanded_files], scan.sequences)
        entries = [
            entry._replace(group=groups.add_image(split, entry))
            for entry in entries
            if entry.image not in expanded_files
        ]
        for sequence in scan.sequences:
            for note in sequence.notes:
                dataset.notes[note].append(str(sequence))
            try:
                masks = assigner.assign_masks(sequence)
            except UserError as error:
                dataset.problems.append(str(error))
                continue
            group = groups.add_sequence(split, sequence)
            frames = _select_frames(sequence, masks, config.frame_step, dataset)
            is_single = len(sequence.frames) == 1
            entries += [
                IndexEntry(
                    names[frame.path] if is_single else format_frame_name(sequence.name, number),
                    frame,
                    _set_step(mask, frame)
                    if isinstance(mask := masks.get(number), Frame)
                    else mask,
                    group,
                )
                for number, frame in frames.items()
            ]
        dataset.splits[split] = entries
        dataset.problems += assigner.list_problems()
        if assigner.is_numbering_assumed:
            dataset.notes["masks of single frames are taken to be numbered from 0"].append(split)
        counts = Counter(sequence.name for sequence in scan.sequences if len(sequence.frames) > 1)
        dataset.problems += [
            f"several files are named {name}, apart from their extensions; rename one"
            for name, count in counts.items()
            if count > 1
        ]
    groups.merge_groups(dataset)


def _is_labeled_video(entry: IndexEntry) -> bool:
    return isinstance(entry.image, Path) and isinstance(entry.mask, Path) and is_video(entry.image)


def _note_skipped_files(dataset: DatasetIndex, notes: dict[Path, str]) -> None:
    for path, note in notes.items():
        dataset.notes[note].append(str(path))
    if skipped := set(map(str, notes)):
        unlabeled = dataset.unpaired.pop(IMAGES_WITHOUT_MASK, [])
        if unlabeled := [path for path in unlabeled if path not in skipped]:
            dataset.unpaired[IMAGES_WITHOUT_MASK] = unlabeled


def _select_frames(
    sequence: FrameSequence, masks: FrameMasks, frame_step: int | None, dataset: DatasetIndex
) -> dict[int, Frame]:
    """Every n-th frame. Labeled frames are counted separately, so sparse labels are kept."""

    def compute_step(count: int) -> int:
        default = math.ceil(count / MAX_DEFAULT_FRAMES) if sequence.kind == "video" else 1
        return frame_step or max(1, default)

    step = compute_step(len(sequence.frames))
    is_sparse = len(masks) * step <= len(sequence.frames)
    labeled = sorted(masks)[:: 1 if is_sparse else compute_step(len(masks))]
    unlabeled = set(range(0, len(sequence.frames), step)) - masks.keys()
    if step > 1 and not frame_step:
        note = f"only one frame in {step} is read; frame_step sets that number"
        dataset.notes[note].append(str(sequence))
    frames = {number: sequence.frames[number] for number in sorted({*labeled, *unlabeled})}
    if isinstance(source := sequence.frames[0].source, VideoSource):
        source = replace(source, step=step)
        return {number: replace(frame, source=source) for number, frame in frames.items()}
    return frames


def _set_step(mask: Frame, image: Frame) -> Frame:
    """A mask video is decoded at the step of its video."""
    if isinstance(mask.source, VideoSource) and isinstance(image.source, VideoSource):
        return replace(mask, source=replace(mask.source, step=image.source.step))
    return mask
