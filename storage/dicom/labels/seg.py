"""Draw the segments of a DICOM SEG on a scan."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...grid import Array, Grid
from ...volume import Volume
from ...zarr.spill import allocate
from ..headers.encoding import encoding_of
from ..headers.tags import Extent, Tags
from ..pixels import open_frames
from .objects import frame_sources, frames_of, is_placed
from .planes import ON_SLICE, Drawing, by_reference, displaced, is_beyond, on_slices, referred_slice

_SAME_PIXEL = 0.05
_SAME_PLANE_MM = 0.015

Plane = Callable[[int], Array]
"""From a frame's number to one segment's pixels in it."""


class Segmentation:
    """A SEG's frames, and where each lies in a scan. `slices` has the scan's slice for each instance key."""

    def __init__(self, tags: Tags, data: bytes, extent: Extent | None, image: Grid, slices: Mapping[int, int]) -> None:
        if extent is None:
            raise EOFError
        encoding, self._frames, self._image = encoding_of(tags), tags.frames(), image
        self._stored, self._owned = open_frames(data, extent[0], encoding), frames_of(tags, self._frames)
        self._size, kind = (encoding.rows, encoding.columns), tags.text("SegmentationType")
        is_graded = kind == "FRACTIONAL" and any(self._stored(n).max() > 1 for n in range(len(self._frames)))
        self._least = tags.number("MaximumFractionalValue", 1) / 2 if is_graded else 0.5
        self._is_map = kind == "LABELMAP"
        referred = [referred_slice(sources, slices) for sources in frame_sources(tags)]
        self._starts = np.array([self._start(frame, k) for frame, k in zip(self._frames, referred, strict=True)])
        """The scan's index of each frame's first pixel."""
        self._referred = by_reference(zip(self._starts[:, 0].tolist(), referred, strict=True))

    def _start(self, frame: Tags, referred: int | None) -> Array:
        """A frame without a position of its own covers the slice that it refers to."""
        if is_placed(frame):
            return self._image.index(frame.numbers("ImagePositionPatient"))[0]
        return np.array([referred if referred is not None and self._size == self._image.shape[1:] else np.nan, 0, 0])

    def drawing(self, number: int, is_own: bool) -> Drawing:
        """`is_own` says that the segment was drawn on this scan, and not on another in the same space."""
        own, image = self._owned[number], self._image
        blank = Drawing(lambda: Volume(allocate(image.shape, np.uint8), image), len(own), 0)

        def plane(n: int) -> Array:
            return self._stored(n) == number if self._is_map else self._stored(n) >= self._least

        if not own:
            return blank
        if np.isnan(self._starts[own]).any():
            return blank._replace(misfit="its frames have no position, and do not match the slices")
        first = self._frames[own[0]]
        axes = _axes(first) if is_placed(first) else image.steps.T[1:]
        upward, steps = np.cross(*axes) / np.linalg.norm(np.cross(*axes)), np.linalg.solve(image.steps, axes.T)
        is_across = np.abs(steps[0]) @ self._size > ON_SLICE
        stated = self._starts[:, 0]
        levels = np.array([self._referred.get(round(level, 1), level) for level in stated.tolist()])
        outside = is_beyond(levels, image) & ~is_across
        kept = [n for n in own if not outside[n] or plane(n).any()]
        beyond, filled = int(outside[kept].sum()), (bool(plane(n).any()) for n in kept)
        planes = sum(filled) if beyond else len(kept) * any(filled)
        inside, cut = np.sum([(0, 0), *(self._overhang(plane, n, steps, is_across) for n in kept)], axis=0)
        if cut and (is_own or cut > inside):
            return blank._replace(misfit="it reaches outside the image")
        doubts = (f"{cut / (inside + cut):.0%} of it lies outside the image and was left out",) if cut else ()
        if is_across:
            return Drawing(partial(self._across, own, plane, axes, upward), planes, 0, doubts)
        doubts += displaced(stated[own].tolist(), self._referred, image)
        chosen = {k: kept[n] for k, n in on_slices(levels[kept], self._reach(first, upward, is_own), image).items()}
        return Drawing(partial(self._along, chosen, plane, steps[1:]), planes, beyond, doubts)

    def _gaps(self, upward: Array) -> Array:
        """The distances in mm between the planes of all segments."""
        gaps = np.diff(np.sort(self._image.world(self._starts[~np.isnan(self._starts[:, 0])]) @ upward))
        return gaps[gaps > _SAME_PLANE_MM]

    def _step(self, frame: Tags, upward: Array) -> float:
        stated = abs(frame.number("SpacingBetweenSlices", frame.number("SliceThickness", 0)))
        return min([*self._gaps(upward), *[stated] * bool(stated)], default=1.0)

    def _reach(self, frame: Tags, upward: Array, is_own: bool) -> float:
        """How many slices a frame holds for, each way.

        Writers copy the spacing from the scan's header, where it is often wrong. So on its own scan a SEG is coarser
        than the slices only if it refers to none, and its frames lie between slices or really are that far apart.
        """
        step, levels = self._step(frame, upward), self._starts[:, 0]
        is_spaced = (
            np.isclose(self._gaps(upward), step, atol=0.11).any() or np.abs(levels - levels.round()).max() > ON_SLICE
        )
        if self._referred or (is_own and not (is_spaced and frame.number("SpacingBetweenSlices", 0))):
            return 0.5
        return step / 2 / abs(float(self._image.steps[:, 0] @ upward))

    def _overhang(self, plane: Plane, n: int, steps: Array, is_across: bool) -> tuple[int, int]:
        """How many of a frame's pixels lie inside the image and how many outside, not counting planes beyond it."""
        if not is_across and self._is_slice(n, steps[1:]):
            return 0, 0
        voxels, size = np.argwhere(plane(n)) @ steps.T + self._starts[n], np.array(self._image.shape)
        is_outside = np.abs(voxels - (size - 1) / 2) > size / 2 + 1
        cut = int(is_outside[:, 0 if is_across else 1 :].any(axis=1).sum())
        return len(voxels) - cut, cut

    def _is_slice(self, n: int, steps: Array) -> bool:
        """Whether a frame has the same pixels as a slice."""
        shape = self._image.shape[1:]
        apart = np.abs(steps - np.eye(2)) @ shape + np.abs(self._starts[n, 1:])
        return self._size == shape and apart.max() < _SAME_PIXEL

    def _along(self, chosen: dict[int, int], plane: Plane, steps: Array) -> Volume:
        """Each slice takes its `chosen` frame, by nearest neighbour. `steps` take a frame's indices to a slice's."""
        out, inverse = allocate(self._image.shape, np.uint8), np.linalg.inv(steps)
        for k, n in chosen.items():
            pixels = plane(n)
            if not self._is_slice(n, steps):
                pixels = _nearest(pixels.view(np.uint8), inverse, -inverse @ self._starts[n, 1:], self._image.shape[1:])
            out[k : k + 1] = pixels[None]
        return Volume(out, self._image)

    def _across(self, own: list[int], plane: Plane, axes: Array, upward: Array) -> Volume:
        """Frames that cut across the slices make a volume of their own, from which each slice takes its voxels."""
        origins, step = self._image.world(self._starts[own]), self._step(self._frames[own[0]], upward)
        depth = origins @ upward
        levels = np.rint((depth - depth.min()) / step).astype(int)
        stacked, image = np.zeros((levels.max() + 1, *self._size), np.uint8), self._image
        for n, level in zip(own, levels, strict=True):
            stacked[level] |= plane(n)
        grid = Grid.of(stacked.shape, np.column_stack([upward * step, *axes]), origins[depth.argmin()])
        out, matrix = allocate(image.shape, np.uint8), np.linalg.solve(grid.steps, image.steps)
        for k in range(image.shape[0]):
            out[k : k + 1] = _nearest(stacked, matrix, grid.index(image.world([k, 0, 0]))[0], (1, *image.shape[1:]))
        return Volume(out, image)


def _nearest(mask: Array, matrix: Array, offset: Any, shape: tuple[int, ...]) -> Array:
    from scipy.ndimage import affine_transform

    return affine_transform(mask, matrix, offset, shape, order=0, mode="grid-constant")


def _axes(frame: Tags) -> Array:
    """The steps in mm from one row to the next, and from one column to the next."""
    return np.reshape(frame.numbers("ImageOrientationPatient"), (2, 3))[::-1] * np.c_[frame.numbers("PixelSpacing")]
