"""Decode one image and its mask, and repair the known defects of the layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from ddb.core.classes import IGNORE_INDEX
from ddb.core.errors import UserError
from ddb.core.intensity import IntensityFields
from ddb.core.parallel import parallel_map, threaded_map
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.dataset_index import DatasetIndex, IndexEntry, RepairPolicy
from ddb.ingestion.decoding.band_selection import (
    count_bands,
    create_band_error,
    may_alpha_hold_data,
)
from ddb.ingestion.decoding.image_conversion import (
    BandSelector,
    is_blank,
    map_intensity,
    measure_range_fit,
    resize_mask,
)
from ddb.ingestion.decoding.image_decoder import PixelData, apply_orientation, read_pixels
from ddb.ingestion.decoding.intensity_range import MAX_FLAT_SPAN, MIN_GRAY_LEVELS
from ddb.ingestion.decoding.mask_decoder import read_mask
from ddb.ingestion.decoding.value_statistics import compute_value_statistics
from ddb.ingestion.frames.frame import has_multi_frame_files
from ddb.ingestion.image_source import Annotations, ImagePart, ImageSource

ASPECT_RATIO_TOLERANCE = 0.01  # relative
NOTED_CLIPPED_FRACTION, MAX_CLIPPED_FRACTION = 0.01, 0.5
MAX_RANGE_DISTANCE = 3  # in spans of the intensity range; values beyond are on another scale
NODATA_NOTE = "has nodata pixels, which are neither trained on nor scored"
UNUSED_ALPHA_NOTE = "the alpha band is not used; if it holds data, list its number in `bands`"
ALL_NODATA_NOTE = "skipped: every pixel of the image is nodata"


@dataclass
class SampleDiagnostics:
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    size: tuple[int, int] = (0, 0)  # (height, width) of the image before it is resized
    nodata_count: int = 0  # of the ignored pixels in `pixel_counts`
    image_digest: str = ""  # from `compute_image_digest`
    class_by_color: dict[int, int] = field(default_factory=dict)  # color in the mask -> class index
    # (256,), by class index
    pixel_counts: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))


class DecodedSample(NamedTuple):
    image: np.ndarray | None  # (H, W, C) uint8 or uint16; None if it is unreadable
    mask: np.ndarray | None  # (H, W) uint8 class indices; None without usable labels
    diagnostics: SampleDiagnostics
    valid_mask: np.ndarray | None = None  # (H, W) bool, False at nodata; None without nodata


@dataclass(frozen=True)
class SampleReader:
    table: ClassTable | None = None
    repairs: RepairPolicy = field(default_factory=RepairPolicy)
    intensity: IntensityFields = field(default_factory=IntensityFields)
    masks_nodata: bool = True  # whether labels become IGNORE_INDEX at nodata

    @classmethod
    def from_index(cls, dataset: DatasetIndex) -> "SampleReader":
        return cls(dataset.table, dataset.repairs, dataset.intensity)

    def __call__(self, entry: IndexEntry) -> DecodedSample:
        """Problems are returned instead of raised, so that one pass can list them all."""
        pixels = image = valid_mask = None
        orientation, diagnostics = 1, SampleDiagnostics()
        try:
            pixels = self._read_bands(entry.image)
            image = map_intensity(pixels, self.intensity, entry.image)
            orientation, valid_mask = pixels.orientation, pixels.valid_mask
            diagnostics.size = image.shape[0], image.shape[1]
            diagnostics.notes += pixels.notes
        except UserError as error:
            diagnostics.problems.append(str(error))
        mask = self.read_labels(entry, image, orientation, valid_mask, diagnostics)
        if pixels is not None and image is not None:
            self._check_intensity_range(pixels, entry, diagnostics)
        return DecodedSample(image, mask, diagnostics, valid_mask)

    def read_labels(
        self,
        entry: IndexEntry,
        image: np.ndarray | None,
        orientation: int,
        valid_mask: np.ndarray | None,
        diagnostics: SampleDiagnostics,
    ) -> np.ndarray | None:
        """The (H, W) mask of a decoded `image`, with IGNORE_INDEX at nodata; None if unusable.

        Notes, problems and pixel counts are added to `diagnostics`.
        """
        if valid_mask is not None:
            diagnostics.notes.append(NODATA_NOTE if valid_mask.any() else ALL_NODATA_NOTE)
        try:
            mask = self._read_mask(entry, diagnostics)
            if image is not None and mask is not None:
                mask = self._align_mask(mask, image, orientation, entry, diagnostics)
        except UserError as error:
            diagnostics.problems.append(str(error))
            return None
        if mask is None:
            return None
        if valid_mask is not None and self.masks_nodata:
            mask = np.where(valid_mask, mask, np.uint8(IGNORE_INDEX))
            diagnostics.nodata_count = int(np.count_nonzero(~valid_mask))
        diagnostics.pixel_counts = count_class_pixels(mask)
        if diagnostics.pixel_counts[IGNORE_INDEX] < mask.size:
            return mask
        if valid_mask is None or valid_mask.any():
            diagnostics.notes.append("labels not used: every pixel of the mask is ignored")
        return None

    def _read_bands(self, source: ImageSource) -> PixelData:
        pixels = read_pixels(source)
        selector = BandSelector.from_pixels(pixels, self.intensity, source, "dataset")
        # `auto` drops no band. An alpha band may be a photograph's, whatever it holds.
        if self.intensity.band_selection == "auto" and len(set(selector.indices)) < count_bands(
            pixels
        ):
            raise create_band_error(pixels, self.intensity, source, "dataset")
        if not selector.has_alpha_band and may_alpha_hold_data(pixels):
            pixels = pixels._replace(notes=(*pixels.notes, UNUSED_ALPHA_NOTE))
        selected = selector(pixels)
        # The dataset's summary names the bands of a list.
        return selected._replace(notes=pixels.notes) if self.intensity.bands else selected

    def _check_intensity_range(
        self, pixels: PixelData, entry: IndexEntry, diagnostics: SampleDiagnostics
    ) -> None:
        """Report an image whose content the range clips, or merges into a few gray levels."""
        if (fit := measure_range_fit(pixels, self.intensity)) is None:
            return
        black, white = fit.intensity_range
        is_clipped = fit.clipped_fraction > MAX_CLIPPED_FRACTION
        if not is_clipped and not fit.is_low_contrast:
            if fit.clipped_fraction > NOTED_CLIPPED_FRACTION:
                diagnostics.notes.append(
                    f"over {NOTED_CLIPPED_FRACTION:.0%} of the image is outside the intensity range"
                )
            return
        statistics = compute_value_statistics(fit.pixels)
        assert statistics
        effect = "is mostly clipped" if is_clipped else f"has under {MIN_GRAY_LEVELS} gray levels"
        # An empty or overexposed frame, such as open water or a cloud, is valid training data.
        has_objects = np.count_nonzero(diagnostics.pixel_counts[:IGNORE_INDEX]) > 1
        is_normalized = pixels.values.dtype.kind == "f" and statistics.high <= 1 < 255 <= white
        is_constant = statistics.low == statistics.high
        distance = max(statistics.upper_quartile - white, black - statistics.lower_quartile)
        is_distant = distance > MAX_RANGE_DISTANCE * (white - black)
        # A night frame among day frames is dim, but still shows its objects.
        is_flat = (statistics.high - statistics.low) * 255 / (white - black) <= MAX_FLAT_SPAN
        has_lost_objects = has_objects and (is_clipped or is_flat)
        # A window or slice shares its scale with the rest of its file.
        is_whole_file = not isinstance(entry.image, ImagePart)
        if has_lost_objects or (
            is_whole_file and not is_constant and (is_distant or is_normalized)
        ):
            diagnostics.problems.append(
                f"{entry.image} holds values from {statistics.low:g} to {statistics.high:g}, and "
                f"{effect} in the {fit.label}; store all images on one scale, set "
                "intensity_window, or move this one out of the dataset"
            )
        else:
            diagnostics.notes.append(f"the image {effect} in the intensity range")

    def _read_mask(self, entry: IndexEntry, diagnostics: SampleDiagnostics) -> np.ndarray | None:
        if isinstance(entry.mask, Annotations):
            return entry.mask.rasterize(entry.image)
        if entry.mask is None or self.table is None:
            return None
        mask = read_mask(entry.mask, self.table)
        diagnostics.class_by_color = mask.class_by_color
        if mask.is_thresholded:
            diagnostics.notes += ["repaired: the mask has lossy compression, and was thresholded"]
        if mask.unmapped_codes:
            diagnostics.notes.append("repaired: unlisted mask values are ignored")
        return mask.labels

    def _align_mask(
        self,
        mask: np.ndarray,
        image: np.ndarray,
        orientation: int,
        entry: IndexEntry,
        diagnostics: SampleDiagnostics,
    ) -> np.ndarray | None:
        height, width = image.shape[:2]
        add_note = diagnostics.notes.append

        def matches_aspect_ratio(rows: int, columns: int) -> bool:
            # One extra pixel, for rounding when the image or the mask was resized.
            tolerance = ASPECT_RATIO_TOLERANCE + 1 / min(rows, columns, height, width)
            return abs(rows * width / (columns * height) - 1) <= tolerance

        if self.repairs.skip_blank_images and is_blank(image):
            add_note("skipped: the image is blank")
            return None
        is_transposed = matches_aspect_ratio(*mask.T.shape) and not matches_aspect_ratio(
            *mask.shape
        )
        if orientation >= 5 and is_transposed:
            add_note("repaired: the mask was rotated like its image (EXIF)")
            mask = np.ascontiguousarray(apply_orientation(mask, orientation))
        elif orientation != 1 and not isinstance(entry.mask, Annotations):
            add_note("the image was rotated upright (EXIF), and its mask is assumed upright")
        if mask.shape == (height, width):
            return mask
        if self.repairs.shape_mismatch == "stretch" and not mask.any():
            add_note("skipped: an empty mask of another size, so nothing was annotated")
            return None
        if matches_aspect_ratio(*mask.shape) or self.repairs.shape_mismatch == "stretch":
            add_note("repaired: the mask was resized to its image")
            return resize_mask(mask, (height, width))
        if self.repairs.shape_mismatch == "skip":
            add_note("skipped: image and mask differ in shape")
            return None
        raise UserError(
            f"{entry.image} is {width}x{height} but its mask is {mask.shape[1]}x{mask.shape[0]}; "
            "export the mask again, or remove the pair"
        )


def map_entries[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    entries: Sequence[IndexEntry],
    use_processes: bool = True,
) -> Iterator[Result]:
    """Map `jobs`, which read `entries`, in parallel.

    Frames take threads, since every process would decode the whole video or volume.
    """
    if use_processes and not has_multi_frame_files(entry.image for entry in entries):
        return parallel_map(function, jobs)
    return threaded_map(function, jobs)


def count_class_pixels(mask: np.ndarray) -> np.ndarray:
    """(256,) pixel counts of an (H, W) mask."""
    return np.array(Image.fromarray(mask).histogram() if mask.size else [0] * 256, np.int64)
