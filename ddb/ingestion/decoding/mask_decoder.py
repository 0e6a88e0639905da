"""Decode mask files to class indices, by an interpretation that the class table fully covers."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError, format_truncated_list
from ddb.ingestion.class_tables.class_table import MAX_VALUE, MIN_VALUE, ClassTable
from ddb.ingestion.decoding.image_decoder import PixelData, read_pixels
from ddb.ingestion.decoding.lossy_masks import threshold_lossy_mask
from ddb.ingestion.image_source import ImageSource, get_file_path


class MaskInterpretation(NamedTuple):
    """The value or color of each unique code of a mask, under one interpretation of the file."""

    is_color: bool
    codes: list[int]

    def get_class_mapping(self, table: ClassTable) -> dict[int, int]:
        return table.colors if self.is_color else table.values

    def list_unmapped_codes(self, table: ClassTable) -> list[str]:
        codes = sorted(set(self.codes) - self.get_class_mapping(table).keys())
        return [f"#{code:06x}" if self.is_color else str(code) for code in codes]


class DecodedMask(NamedTuple):
    labels: np.ndarray  # (H, W) uint8 class indices
    unmapped_codes: list[str]  # those that the layout ignores
    class_by_color: dict[int, int]  # color -> class index, to compare across files
    is_thresholded: bool = False


def read_mask(path: ImageSource, table: ClassTable) -> DecodedMask:
    """Nodata is ignored, unless `table` lists its value."""
    pixels = read_pixels(path, is_mask=True)
    is_nodata = _find_nodata(pixels, table.values.keys(), bool(table.colors))
    if is_nodata is None:
        return _decode_mask(pixels, table, path)
    if is_nodata.all():
        return DecodedMask(np.full(is_nodata.shape, IGNORE_INDEX, np.uint8), [], {})
    mask = _decode_mask(_fill_nodata(pixels, is_nodata), table, path)
    return mask._replace(labels=np.where(is_nodata, np.uint8(IGNORE_INDEX), mask.labels))


def _find_nodata(
    pixels: PixelData, listed_values: Container[float], has_colors: bool
) -> np.ndarray | None:
    """(H, W) bool, or None if the mask has no such pixel. A color is never nodata."""
    is_nodata = None if pixels.valid_mask is None else ~pixels.valid_mask
    is_color = pixels.values.ndim == 3 or (has_colors and pixels.values.dtype == np.uint8)
    if pixels.nodata is not None and pixels.nodata not in listed_values and not is_color:
        matches = (
            np.isnan(pixels.values) if np.isnan(pixels.nodata) else pixels.values == pixels.nodata
        )
        is_nodata = matches if is_nodata is None else is_nodata | matches
    return is_nodata if is_nodata is not None and is_nodata.any() else None


def _fill_nodata(pixels: PixelData, is_nodata: np.ndarray) -> PixelData:
    """With the first valid value, so that the file's codes are those of its valid pixels."""
    values = pixels.values.copy()
    values[is_nodata] = values[np.unravel_index(is_nodata.argmin(), is_nodata.shape)]
    return pixels._replace(values=values)


def _decode_mask(pixels: PixelData, table: ClassTable, path: ImageSource) -> DecodedMask:
    pixels = _convert_to_integers(pixels, path)
    if pixels.is_lossy:
        labels = threshold_lossy_mask(pixels.values, table, get_file_path(path))
        return DecodedMask(labels, [], {}, is_thresholded=True)
    code_map = _extract_codes(pixels, table.red_only, path)
    unique_codes = _find_unique_values(code_map)
    interpretations = list(_list_interpretations(pixels, unique_codes, table.red_only))
    interpretation = _select_interpretation(interpretations, pixels, table, path)
    mapping = interpretation.get_class_mapping(table)
    indices = [mapping.get(code, IGNORE_INDEX) for code in interpretation.codes]
    # Negative codes index from the end.
    lookup = np.zeros(max(unique_codes[-1], 0) + 1 - min(unique_codes[0], 0), np.uint8)
    lookup[unique_codes] = indices
    labels = lookup.take(code_map)
    if pixels.alpha is not None and not pixels.alpha.all():
        transparent, opaque = labels[pixels.alpha == 0], labels[pixels.alpha != 0]
        if np.intersect1d(_find_unique_values(transparent), _find_unique_values(opaque)).size:
            raise UserError(
                f"{path} has transparent and opaque pixels of one color, so its classes are "
                "ambiguous; save it on a solid background"
            )
    class_by_color = {}
    if interpretations[0].is_color and not table.is_benchmark:
        class_by_color = dict(zip(interpretations[0].codes, indices, strict=True))
    if pixels.palette is not None:
        # A color that occurs twice in the palette does not identify a class.
        colors = _pack_rgb(pixels.palette[: unique_codes[-1] + 1]).tolist()
        class_by_color = {
            color: index for color, index in class_by_color.items() if colors.count(color) == 1
        }
    return DecodedMask(labels, interpretation.list_unmapped_codes(table), class_by_color)


def list_mask_codes(path: ImageSource) -> list[str]:
    """The values or colors in a mask, for an error that says what the class table must list."""
    pixels = read_pixels(path, is_mask=True)
    if (
        pixels.values.dtype.kind == "f"
        and (is_nodata := _find_nodata(pixels, (), False)) is not None
    ):
        if is_nodata.all():
            return []
        pixels = _fill_nodata(pixels, is_nodata)
    pixels = _convert_to_integers(pixels, path)
    code_map = _extract_codes(pixels, False, path)
    unique_codes = _find_unique_values(code_map)
    if pixels.is_lossy:  # all but the two most frequent values are compression noise
        unique_codes, counts = np.unique(code_map, return_counts=True)
        unique_codes = np.sort(unique_codes[counts.argsort()[-2:]]).astype(np.int64)
    interpretations = list(_list_interpretations(pixels, unique_codes, False))
    is_color, codes = min(interpretations, key=lambda interpretation: interpretation.is_color)
    return [f"#{code:06x}" if is_color else str(code) for code in codes]


def _convert_to_integers(pixels: PixelData, path: ImageSource) -> PixelData:
    values = pixels.values
    if values.dtype in (bool, np.uint8, np.uint16):
        return pixels
    if (
        not MIN_VALUE <= values.min() <= values.max() <= MAX_VALUE
        or (values != values.round()).any()
    ):
        raise UserError(
            f"{path} holds values other than integers from {MIN_VALUE} to {MAX_VALUE}; "
            "store one integer for each class, and for `ignore`"
        )
    if values.ndim == 3 and values.min() < 0:
        if (values != values[..., :1]).any():
            raise UserError(f"{path} holds negative colors; save it with one channel")
        values = values[..., 0]
    return pixels._replace(values=values.astype(np.int32))


def _extract_codes(pixels: PixelData, red_only: bool, path: ImageSource) -> np.ndarray:
    """(H, W) integers: values, palette indices or packed RGB colors."""
    values = pixels.values
    if values.ndim == 3 and red_only:
        return values[..., 0]
    if values.ndim == 3:
        return _pack_rgb(values if values.dtype == np.uint8 else _reduce_to_8_bit(values, path))
    return values.astype(np.uint8) if values.dtype == bool else values


def _reduce_to_8_bit(colors: np.ndarray, path: ImageSource) -> np.ndarray:
    if colors.max() < 256:
        return colors
    if (colors % 257).any() and (colors % 256).any():
        raise UserError(f"{path} holds 16-bit colors; save it with 8 bits, or with one channel")
    return colors >> 8


def _pack_rgb(colors: np.ndarray) -> np.ndarray:
    red, green, blue = (colors[..., channel].astype(np.uint32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _find_unique_values(code_map: np.ndarray) -> np.ndarray:
    # Masks consist of long runs, so only the first code of each run needs sorting.
    flat = code_map.ravel()
    return np.unique(np.append(flat[:1], flat[1:][flat[1:] != flat[:-1]])).astype(np.int64)


def _list_interpretations(
    pixels: PixelData, unique_codes: np.ndarray, red_only: bool
) -> Iterator[MaskInterpretation]:
    """The possible interpretations of a file, the most likely first."""
    if pixels.palette is not None:
        yield MaskInterpretation(True, _pack_rgb(pixels.palette[unique_codes]).tolist())
        # Encoders renumber the palette of a grayscale image, whose gray levels are the values.
        if not np.ptp(pixels.palette, axis=1).any() and pixels.palette.any():
            yield MaskInterpretation(False, pixels.palette[unique_codes, 0].tolist())
        yield MaskInterpretation(False, unique_codes.tolist())
    elif pixels.values.ndim == 3 and not red_only:
        yield MaskInterpretation(True, unique_codes.tolist())
        if not (unique_codes % 0x010101).any():
            yield MaskInterpretation(False, (unique_codes & 255).tolist())
    else:
        yield MaskInterpretation(False, unique_codes.tolist())
        if pixels.values.dtype == bool:
            unique_codes = unique_codes * 255
            yield MaskInterpretation(False, unique_codes.tolist())
        if unique_codes[0] >= 0 and unique_codes[-1] < 256:
            yield MaskInterpretation(True, (unique_codes * 0x010101).tolist())


def _select_interpretation(
    interpretations: list[MaskInterpretation],
    pixels: PixelData,
    table: ClassTable,
    path: ImageSource,
) -> MaskInterpretation:
    usable = [option for option in interpretations if option.get_class_mapping(table)]
    if not usable:
        codes = format_truncated_list(interpretations[0].list_unmapped_codes(table))
        raise UserError(
            f"{path} holds {codes}, but {table.origin} lists "
            f"{'colors' if table.colors else 'values'}; list what the masks hold"
        )
    complete = [option for option in usable if not option.list_unmapped_codes(table)]
    if (
        pixels.palette is not None
        and len(complete) > 1
        and get_file_path(path).suffix.lower() != ".gif"
    ):
        _validate_white_index(complete, table, path)
    if complete:
        return complete[0]
    closest = min(usable, key=lambda option: len(option.list_unmapped_codes(table)))
    if table.ignore_unlisted:
        return closest
    is_smoothed = len(closest.list_unmapped_codes(table)) > 50
    raise UserError(
        f"{path} holds {format_truncated_list(closest.list_unmapped_codes(table))}, which "
        f"{table.origin} does not list; "
        + (
            "export the masks as PNG, without smoothing"
            if is_smoothed
            else "add a row for each, with the name `ignore` for unlabeled pixels"
        )
    )


def _validate_white_index(
    interpretations: list[MaskInterpretation], table: ClassTable, path: ImageSource
) -> None:
    grays, palette_indices = interpretations[0], interpretations[-1]
    is_black_and_white = not grays.is_color and set(grays.codes) <= {0, 255}
    if is_black_and_white and 255 in grays.codes and grays.codes != palette_indices.codes:
        index = palette_indices.codes[grays.codes.index(255)]
        if table.values[index] != table.values[255]:
            raise UserError(
                f"{path} shows palette index {index} as white, and {table.origin} lists both "
                f"{index} and 255; remove the row that does not apply, or save it as grayscale"
            )
