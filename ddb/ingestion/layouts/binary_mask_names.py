"""Pair binary masks with images, and extract their classes, by path alone."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ddb.ingestion.layouts.file_discovery import normalize_name
from ddb.ingestion.layouts.image_lookup import SPLIT_DIRECTORY, NamedPath, get_directory_split
from ddb.ingestion.layouts.mask_detection import MASK_WORD
from ddb.ingestion.layouts.pairing import AUXILIARY_MASK_SUFFIX

IMAGE_DIRECTORY = re.compile(r"(?<![a-z])(images?|imgs?|jpegimages|rgb|photos?)(?![a-z])")
# These words number an object, as in `_object1` and `_mask_2`, but name no class.
GENERIC_WORD = re.compile(r"objects?|obj|instances?|inst|roi|all|dir|binary|[0-9a-f]{16,}")
NUMBERED_CLASS = re.compile(r"(?i)(?<![a-z])(class|cls|category|label)[_\- ]?\d+")
SEPARATOR = re.compile(r"[_\-. ]")


class MaskName(NamedTuple):
    """The parts of a mask's path that are not in its image's."""

    path: Path
    directory: str  # car, in masks/car/1.png
    suffix: str  # car_2, in masks/1_car_2.png
    mask_directory: str  # masks_car, in masks_car/1.png


class MaskPairs(NamedTuple):
    images: list[NamedPath]
    masks: dict[str, list[MaskName]]  # by the name of the image
    unpaired: list[Path]
    auxiliary: list[Path]


class _ParsedPath(NamedTuple):
    name: str
    path: Path
    directories: tuple[str, ...]  # below those that all files share
    stem: str


def extract_class_name(text: str, keep_numbers: bool = False) -> str:
    """`Soft Exudates` from `4. Soft Exudates`, `car` from `car_mask_2`, and none from `object1`."""
    if match := NUMBERED_CLASS.search(text):
        return match[0]
    words = SEPARATOR.split(re.sub(r"^\w{1,2}\. ", "", text))
    words = [word for word in words if not GENERIC_WORD.fullmatch(word.lower())]
    words = words if keep_numbers else [re.sub(r"\d+$", "", word) for word in words]
    return " ".join(
        word
        for word in words
        if word and not (MASK_WORD.fullmatch(word.lower()) or GENERIC_WORD.fullmatch(word.lower()))
    )


def _is_mask_directory(name: str) -> bool:
    name = name.lower()
    return bool(MASK_WORD.search(name)) and not IMAGE_DIRECTORY.search(name)


def _list_stem_prefixes(stem: str) -> list[tuple[str, str]]:
    """(normalized prefix, rest) at each separator, the longest prefix first."""
    ends = [len(stem), *(match.start() for match in reversed(list(SEPARATOR.finditer(stem))))]
    return [(normalize_name(stem[:end]), stem[end + 1 :]) for end in ends]


def _parse_paths(files: list[NamedPath]) -> list[_ParsedPath]:
    parts = [name.split("/") for name, _ in files]
    depth = 0
    while parts and all(len(p) > depth + 1 and p[depth] == parts[0][depth] for p in parts):
        depth += 1
    return [
        _ParsedPath(name, path, tuple(p[depth:-1]), p[-1].rpartition(".")[0])
        for (name, path), p in zip(files, parts, strict=True)
    ]


def _separate_masks(files: list[_ParsedPath]) -> tuple[list[_ParsedPath], list[_ParsedPath]]:
    """(images, masks). Masks have directories of their own, or else extend their image's name."""
    is_mask = [any(map(_is_mask_directory, file.directories)) for file in files]
    if all(is_mask) or not any(is_mask):
        stems = {(file.directories, normalize_name(file.stem)) for file in files}
        is_mask = [
            any((file.directories, stem) in stems for stem, _ in _list_stem_prefixes(file.stem)[1:])
            or (bool(MASK_WORD.match(file.stem.lower())) and bool(file.directories))
            for file in files
        ]
    return (
        [file for file, flag in zip(files, is_mask, strict=True) if not flag],
        [file for file, flag in zip(files, is_mask, strict=True) if flag],
    )


Match = tuple[_ParsedPath, MaskName]  # (image, its mask)


class _ImageIndex:
    """Images by their directories, without those named like `images`."""

    def __init__(self, images: list[_ParsedPath]) -> None:
        self.by_stem: dict[str, list[_ParsedPath]] = defaultdict(list)
        self.by_path: dict[tuple[str, ...], list[_ParsedPath]] = defaultdict(list)
        self.by_directory: dict[tuple[str, ...], list[_ParsedPath]] = defaultdict(list)
        for image in images:
            stem, directories = normalize_name(image.stem), self._get_key(image)
            self.by_stem[stem].append(image)
            self.by_path[*directories, stem].append(image)
            self.by_directory[directories].append(image)

    @staticmethod
    def _get_key(image: _ParsedPath) -> tuple[str, ...]:
        key = []
        for name in map(normalize_name, image.directories):
            if (match := SPLIT_DIRECTORY.fullmatch(name)) or not IMAGE_DIRECTORY.search(name):
                key.append(str(match.lastgroup) if match else name)
        return tuple(key)

    @staticmethod
    def _split_directories(mask: _ParsedPath) -> tuple[list[tuple[str, str]], str]:
        """(key, name) of each directory but those named like `masks`, and the last of those."""
        directories, mask_directory = [], ""
        for name in mask.directories:
            match = SPLIT_DIRECTORY.fullmatch(name.lower())
            if _is_mask_directory(name) and not match:
                mask_directory = name
            else:
                directories.append((str(match.lastgroup) if match else normalize_name(name), name))
        return directories, mask_directory

    def match_by_stem(self, mask: _ParsedPath) -> Match | None:
        """As masks/1_car.png or masks/car/1.png."""
        directories, mask_directory = self._split_directories(mask)
        keys = [key for key, _ in directories]
        for stem, suffix in _list_stem_prefixes(mask.stem):
            if stem not in self.by_stem:
                continue
            # At most one directory names the class.
            for position in reversed(range(len(keys) + 1)):
                images = self.by_path.get((*keys[:position], *keys[position + 1 :], stem), [])
                if len(images) == 1:
                    directory = directories[position][1] if position < len(keys) else ""
                    return images[0], MaskName(mask.path, directory, suffix, mask_directory)
            image, *others = self.by_stem[stem][:2]
            splits = {get_directory_split(file.name) for file in (image, mask)} - {None}
            if not others and len(splits) < 2:
                rest = [name for key, name in directories if key not in self._get_key(image)]
                return image, MaskName(mask.path, "".join(rest[-1:]), suffix, mask_directory)
        return None

    def match_by_directory(self, mask: _ParsedPath) -> Match | None:
        """As masks/1/car.png, or 1/masks/car.png beside a single image."""
        directories, mask_directory = self._split_directories(mask)
        for end in reversed(range(1, len(directories) + 1)):
            key = tuple(key for key, _ in directories[:end])
            images = self.by_path.get(key, [])
            if not images and not SPLIT_DIRECTORY.fullmatch(key[-1]):
                images = self.by_directory.get(key, [])
            if len(images) == 1:
                directory = "".join(name for _, name in directories[end:][-1:])
                suffix = re.sub(rf"(?i)^{re.escape(images[0].stem)}(?![a-z\d])", "", mask.stem)
                return images[0], MaskName(mask.path, directory, suffix, mask_directory)
        return None


def pair_binary_masks(files: list[NamedPath]) -> MaskPairs:
    images, masks = _separate_masks(_parse_paths(files))
    auxiliary = {mask for mask in masks if AUXILIARY_MASK_SUFFIX.search(mask.stem.lower())}
    masks = [mask for mask in masks if mask not in auxiliary]
    index = _ImageIndex(images)
    # masks/1/2.png is class 1 of image 2, or object 2 of image 1: the reading that pairs more wins.
    preferred, fallback = sorted(
        (list(map(match, masks)) for match in (index.match_by_stem, index.match_by_directory)),
        key=lambda matches: (-sum(map(bool, matches)), -len({m[0] for m in matches if m})),
    )
    pairs = MaskPairs(
        [(image.name, image.path) for image in images],
        defaultdict(list),
        [],
        sorted(mask.path for mask in auxiliary),
    )
    for mask, first, second in zip(masks, preferred, fallback, strict=True):
        if match := first or second:
            pairs.masks[match[0].name].append(match[1])
        else:
            pairs.unpaired.append(mask.path)
    return pairs
