"""Voxel grids, and the canonical orientation in which their slices are shown to the network.

An affine maps a voxel index (i, j, k), with i fastest in the file, to RAS+ millimeters.
"""

from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import NamedTuple, Self

import numpy as np

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
PLANE_NAMES = ("sagittal", "coronal", "axial")  # by the RAS axis that is normal to the plane
# DICOM's usual directions of increasing column, row and slice, as the columns of a matrix.
PLANE_DIRECTIONS = np.array(
    [
        [[0, -1, 0], [0, 0, -1], [1, 0, 0]],
        [[-1, 0, 0], [0, 0, -1], [0, -1, 0]],
        [[-1, 0, 0], [0, -1, 0], [0, 0, 1]],
    ],
    float,
).transpose(0, 2, 1)
MIN_ANISOTROPY = 1.5  # the ratio of spacings above which a volume is cut along its thick slices
MAX_VOXEL_OFFSET = 0.25  # between two grids that count as equal, in voxels


class PlaneTransform(NamedTuple):
    """A transposition, followed by flips."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def apply(self, values: np.ndarray) -> np.ndarray:
        return self._flip(values.swapaxes(0, 1) if self.transpose else values)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return self._flip(values).swapaxes(0, 1) if self.transpose else self._flip(values)

    def _flip(self, values: np.ndarray) -> np.ndarray:
        return values[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """A volume as stored, and the view of it whose axes are (column, row, frame)."""

    shape: tuple[int, ...]  # (i, j, k)
    affine: np.ndarray  # (4, 4)
    axes: tuple[int, ...] = (0, 1, 2)  # the stored axis of each axis of the view
    flips: tuple[bool, ...] = (False, False, False)  # for each axis of the view

    @property
    def plane_transform(self) -> PlaneTransform:
        """From a stored slice, whose faster axis is its columns, to a frame."""
        return PlaneTransform(self.axes[0] > self.axes[1], self.flips[1], self.flips[0])

    @property
    def frame_direction(self) -> int:
        return -1 if self.flips[2] else 1

    @property
    def view_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def view_affine(self) -> np.ndarray:
        view_to_stored = np.diag([0.0, 0.0, 0.0, 1.0])
        for view_axis, (axis, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            view_to_stored[axis, view_axis] = -1 if flip else 1
            view_to_stored[axis, 3] = flip * (self.shape[axis] - 1)
        return self.affine @ view_to_stored

    @property
    def plane_name(self) -> str:
        return PLANE_NAMES[self._find_world_axis(self.axes[2])]

    def orient_to(self, directions: np.ndarray) -> Self:
        """The view whose axes are closest to the columns of the (3, 3) `directions`."""
        cosines = _normalize_columns(directions).T @ _normalize_columns(self.affine[:3, :3])
        axes = max(permutations(range(3)), key=lambda axes: abs(cosines[range(3), axes]).sum())
        return replace(self, axes=axes, flips=tuple((cosines[range(3), axes] < 0).tolist()))

    def orient_canonically(self, slice_axis: int | None = None) -> Self:
        """By default, slice along a much coarser axis if there is one, and otherwise axially."""
        spacings = np.linalg.norm(self.affine[:3, :3], axis=0)
        if slice_axis is None and 1 in self.shape:
            slice_axis = 2 - self.shape[::-1].index(1)
        if slice_axis is None and spacings.max() >= MIN_ANISOTROPY * np.median(spacings):
            slice_axis = int(spacings.argmax())
        plane = 2 if slice_axis is None else self._find_world_axis(slice_axis)
        view = self.orient_to(np.eye(3))
        # One assignment of axes serves all planes, so that a tie at 45 degrees is broken once.
        directions = PLANE_DIRECTIONS[plane]
        world_axes = abs(directions).argmax(0)
        flips = np.array(view.flips)[world_axes] ^ (directions.sum(0) < 0)
        return replace(
            self, axes=tuple(view.axes[axis] for axis in world_axes), flips=tuple(flips.tolist())
        )

    def _find_world_axis(self, stored_axis: int) -> int:
        return self.orient_to(np.eye(3)).axes.index(stored_axis)

    def has_same_view(self, other: "VoxelGrid") -> bool:
        if self.view_shape != other.view_shape:
            return False
        corners = np.array([*product(*((0, size - 1) for size in self.view_shape), [1])]).T
        mapped = np.linalg.solve(self.view_affine, other.view_affine @ corners)
        return bool(abs(mapped - corners).max() <= MAX_VOXEL_OFFSET)

    def describe(self) -> str:
        """As in `512x512x40 voxels of 0.7x0.7x5 mm, first voxel at (-180, 12, 40), axes LPS`."""
        view = self.orient_to(np.eye(3))
        world_axes = [view.axes.index(axis) for axis in range(3)]
        codes = "".join(("RL", "AP", "SI")[axis][view.flips[axis]] for axis in world_axes)
        spacing = "x".join(f"{size:.4g}" for size in np.linalg.norm(self.affine[:3, :3], axis=0))
        origin = ", ".join(f"{value + 0:.5g}" for value in self.affine[:3, 3])
        shape = "x".join(map(str, self.shape))
        return f"{shape} voxels of {spacing} mm, first voxel at ({origin}), axes {codes}"


def is_valid_affine(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _normalize_columns(matrix: np.ndarray) -> np.ndarray:
    return matrix / np.linalg.norm(matrix, axis=0)
