"""Pair images with masks by file name."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ddb.core.errors import UserError, format_truncated_list
from ddb.ingestion.dataset_index import (
    IMAGES_WITHOUT_MASK,
    MASKS_WITHOUT_IMAGE,
    DatasetIndex,
    IndexEntry,
)
from ddb.ingestion.frames.file_types import is_sequence_file, is_video, remove_extension
from ddb.ingestion.layouts.file_discovery import normalize_name, normalize_stem
from ddb.ingestion.layouts.sequence_pairing import pair_sequence_masks

NamedPaths = list[tuple[str, Path]]  # (relative name, path)
# Written beside the real masks by the benchmarks themselves, and by other projects' converters.
AUXILIARY_MASK_SUFFIX = re.compile(
    r"_(labeltrainids|labelids|labelcolor|color|instanceids|invids|invgray|train_color"
    r"|vis|viz|overlay|preview)$"
)
AUXILIARY_MASK_NOTE = "skipped: another rendering of the labels"


class SplitFiles(NamedTuple):
    images: NamedPaths
    masks: NamedPaths


def find_suffixes(
    splits: Sequence[SplitFiles], mask_suffix: str | None, root: Path
) -> tuple[str, str]:
    """The (image, mask) name suffixes whose removal pairs the most files."""
    splits = [_exclude_sequences(files, pair_sequence_masks(*files)) for files in splits]
    for image_suffix in ("", "*"):
        votes: Counter[str] = Counter()
        for images, masks in splits:
            stems = {_remove_suffix(normalize_stem(name), image_suffix) for name, _ in images}
            for name, _ in masks:
                stem = remove_extension(name)
                ends = [len(stem), *(match.start() for match in re.finditer(r"[_\-. ]", stem))]
                votes.update(stem[end:] for end in ends if normalize_name(stem[:end]) in stems)
        if mask_suffix is not None:
            if any(normalize_name(suffix) == normalize_name(mask_suffix) for suffix in votes):
                return image_suffix, mask_suffix
        elif votes:
            best = [suffix for suffix in votes if 2 * votes[suffix] > max(votes.values())]
            best = [s for s in best if not AUXILIARY_MASK_SUFFIX.search(normalize_name(s))] or best
            if len(best) > 1 and "" not in best:
                raise UserError(
                    f"{root} has several masks for each image, ending in "
                    f"{format_truncated_list(sorted(best))}; "
                    "choose one with mask_suffix in params.yaml, or with --mask-suffix. If they "
                    "are binary masks of different objects or classes, choose the layout "
                    "`binary-masks`"
                )
            return image_suffix, min(best)
    return "", mask_suffix or ""


def _exclude_sequences(files: SplitFiles, pairs: dict[Path, list[Path]]) -> SplitFiles:
    """Without the masks in `pairs`. Their images stay, since they may have other masks too."""
    return SplitFiles(files.images, [file for file in files.masks if file[1] not in pairs])


def _remove_suffix(key: str, suffix: str) -> str:
    """The suffix `*` matches the last word, as in 21_training."""
    if suffix == "*":
        return re.sub(r"[_\-][^_\-/]+$", "", key)
    return key.removesuffix(normalize_name(suffix))


def _is_additional_object(suffix: str, mask_suffix: str, is_partial: bool) -> bool:
    """`_object1` beside `_object0` for some images. A second annotator's set covers them all."""
    return is_partial and re.sub(r"[\W\d_]", "", suffix) == re.sub(
        r"[\W\d_]", "", normalize_name(mask_suffix)
    )


def pair_images_with_masks(
    files: SplitFiles,
    image_suffix: str,
    mask_suffix: str,
    dataset: DatasetIndex,
    *,
    is_explicit_suffix: bool,
) -> list[IndexEntry]:
    """Build one split's entries, and record the unpaired files in `dataset`.

    `is_explicit_suffix`: the user or the layout set `mask_suffix`, so it was not inferred.
    A volume or video has an entry for each of its mask files.
    """
    pairs = pair_sequence_masks(*files)
    sequence_masks = _select_sequence_masks(
        pairs, mask_suffix if is_explicit_suffix else "", dataset
    )
    images: dict[str, NamedPaths] = defaultdict(list)
    for name, path in files.images:
        if image_suffix == "*" or normalize_stem(name).endswith(normalize_name(image_suffix)):
            images[_remove_suffix(normalize_stem(name), image_suffix)].append((name, path))
        else:
            dataset.notes[f"skipped: the name does not end in {image_suffix}"].append(str(path))

    unpaired = dataset.notes if dataset.repairs.allow_unpaired_files else dataset.unpaired
    masks: dict[str, list[Path]] = defaultdict(list)
    other_masks: dict[str, list[Path]] = defaultdict(list)  # by their name suffix
    for name, path in _exclude_sequences(files, pairs).masks:
        key = normalize_stem(name)
        has_suffix = key.endswith(normalize_name(mask_suffix))
        ends = [*(match.start() for match in re.finditer(r"[_\-. /]", key)), len(key)]
        end = max((end for end in ends if key[:end] in images), default=None)
        if has_suffix and _remove_suffix(key, mask_suffix) in images:
            masks[_remove_suffix(key, mask_suffix)].append(path)
        elif AUXILIARY_MASK_SUFFIX.search(key) and not (mask_suffix and has_suffix):
            dataset.notes[AUXILIARY_MASK_NOTE].append(str(path))
        elif end is not None and not dataset.repairs.allow_unpaired_files:
            other_masks[key[end:]].append(path)
        else:
            unpaired[MASKS_WITHOUT_IMAGE].append(str(path))
    for suffix, paths in other_masks.items():
        is_partial = len(paths) < len(masks)
        if is_explicit_suffix and not _is_additional_object(suffix, mask_suffix, is_partial):
            dataset.notes[AUXILIARY_MASK_NOTE].extend(map(str, paths))
        else:
            dataset.problems.append(
                f"{format_truncated_list(paths, 3)} would be dropped, since an image has one "
                f"mask, named with mask_suffix = {mask_suffix!r}; if they are binary masks of "
                "different objects or classes, choose the layout `binary-masks`; otherwise move "
                "them out of the dataset"
            )

    entries = []
    for key, image_files in images.items():
        mask_paths = masks.get(key, [])
        owners = _select_mask_owners([path for _, path in image_files], mask_paths)
        if mask_paths and len(mask_paths) + len(owners) > 2:
            paths = owners + mask_paths
            dataset.problems.append(
                f"cannot tell which of {format_truncated_list(paths)} belong together; "
                "remove the extra ones"
            )
            continue
        for name, path in image_files:
            all_masks = (mask_paths if path in owners else []) + sequence_masks.get(path, [])
            entries += [IndexEntry(name, path, mask) for mask in all_masks or (None,)]
            if files.masks and not all_masks:
                unpaired[IMAGES_WITHOUT_MASK].append(str(path))
    return entries


def _select_mask_owners(images: list[Path], masks: list[Path]) -> list[Path]:
    """Of `images` with one stem, those that `masks` can label: not the video of a Live Photo."""
    if len(images) == 1 or any(map(is_sequence_file, masks)):
        return images
    return [path for path in images if not is_video(path)] or images


def _select_sequence_masks(
    pairs: dict[Path, list[Path]], mask_suffix: str, dataset: DatasetIndex
) -> dict[Path, list[Path]]:
    """By image file, the masks in `pairs` whose names end in `mask_suffix`."""
    masks = defaultdict(list)
    for mask, images in pairs.items():
        if not normalize_stem(mask.name).endswith(normalize_name(mask_suffix)):
            dataset.notes[AUXILIARY_MASK_NOTE].append(str(mask))
            continue
        for image in images:
            masks[image].append(mask)
    return masks
