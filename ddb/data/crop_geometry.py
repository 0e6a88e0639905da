"""The geometry of one crop: its position in the image, its resizing and its padding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.batch import Size


class CropWindow(NamedTuple):
    rows: slice
    columns: slice
    resized_size: Size  # of the window after resizing; the rest of the crop is padding
    crop_size: Size

    def slice_array(self, array: np.ndarray) -> np.ndarray:
        return array[self.rows, self.columns]

    def crop_image(
        self,
        image: np.ndarray,
        flip: bool,
        fill_color: np.ndarray,
        valid_mask: np.ndarray | None = None,
    ) -> Tensor:
        """(*crop_size, C) from the whole (H, W, C) image and its (H, W) `valid_mask`.

        The (C,) `fill_color` gives the crop its dtype, and its value at padding and nodata.
        """
        patch = self.slice_array(image)
        if patch.dtype != fill_color.dtype:  # an 8-bit dataset beside a 16-bit one
            patch = patch * np.uint16(257)
        if patch.shape[:2] != self.resized_size:
            if valid_mask is None or (is_valid := self.slice_array(valid_mask)).all():
                patch = self._resize_image(patch)
            else:
                patch = self._resize_valid_pixels(patch, is_valid)
                patch[~self._resize_labels(is_valid)] = fill_color
        return self._flip_and_pad(patch, flip, fill_color)

    def _resize_image(self, patch: np.ndarray) -> np.ndarray:
        if patch.dtype == np.uint16:  # which torch cannot interpolate
            return self._resize_image(patch.astype(np.float32)).round().astype(np.uint16)
        planes = torch.tensor(patch)[None].permute(0, 3, 1, 2)
        resized = F.interpolate(planes, self.resized_size, mode="bilinear", antialias=True)
        return resized[0].permute(1, 2, 0).numpy()

    def _resize_valid_pixels(self, patch: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
        """A weighted mean in which nodata has a weight of zero."""
        weights = is_valid.astype(np.float32)[..., None]
        mean = self._resize_image(patch * weights) / self._resize_image(weights).clip(min=1e-12)
        return mean.round().clip(0, np.iinfo(patch.dtype).max).astype(patch.dtype)

    def fit_labels(self, patch: np.ndarray, flip: bool, padding: object) -> Tensor:
        """Resize (nearest), flip and pad a result of `slice_array` to (*crop_size, ...)."""
        return self._flip_and_pad(self._resize_labels(patch), flip, padding)

    def _resize_labels(self, patch: np.ndarray) -> np.ndarray:
        for axis, (old, new) in enumerate(zip(patch.shape[:2], self.resized_size, strict=True)):
            if old != new:
                patch = patch.take(((np.arange(new) + 0.5) * old / new).astype(int), axis)
        return patch

    def _flip_and_pad(self, patch: np.ndarray, flip: bool, padding: object) -> Tensor:
        """Copy `patch`, flipped horizontally if `flip`, to the top left of the crop."""
        padded = np.empty((*self.crop_size, *patch.shape[2:]), patch.dtype)
        if self.resized_size != self.crop_size:
            padded[:] = padding
        padded[: patch.shape[0], : patch.shape[1]] = patch[:, ::-1] if flip else patch
        return torch.from_numpy(padded)


def sample_crop_window(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    crop_size: Size,
    scale_factors: tuple[float, float],
    anchor: tuple[int, ...] | None = None,
) -> CropWindow:
    """Sample a window uniformly, as if (height, width) were multiplied by `scale_factors`.

    With an `anchor` (row, column), it is uniform among the windows that contain that pixel.
    """
    slices, resized_size = [], []
    for axis, (side, crop_side, factor) in enumerate(
        zip(shape[:2], crop_size, scale_factors, strict=True)
    ):
        extent = max(1, round(crop_side / factor))
        first, last = 0, max(side - extent, 0)
        if anchor is not None:
            first, last = max(first, anchor[axis] - extent + 1), min(last, anchor[axis])
        start = int(rng.integers(first, last + 1))
        slices.append(slice(start, start + extent))
        resized_size.append(
            crop_side if side >= extent else min(crop_side, max(1, round(side * factor)))
        )
    return CropWindow(slices[0], slices[1], (resized_size[0], resized_size[1]), crop_size)
