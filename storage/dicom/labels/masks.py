"""DICOM SEG and RTSTRUCT objects as masks on their image's grid."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...cases import MaskVolume
from ...errors import CaseError
from ...files import Digests
from ...grid import Array, Grid
from ...volume import Volume
from ...zarr.spill import allocate
from ..pixels import check_decoder, open_frames
from ..privacy import name_file
from ..series import blaming, read_file

if TYPE_CHECKING:
    from ..headers.tags import Tags

_ON_SLICE = 0.1
"""In slices: a plane this close to a slice was drawn on it."""
_NEAR_MM = 10.5
_SAME_PIXEL = 0.05
_REDRAW = "Check that the labels belong to this series, and export them again on its grid."


Drawn = tuple[Volume, int, int]
"""A structure, how many of its planes lie beyond the scan, and how many it has."""


class _Astray(Exception):
    pass


@dataclass(frozen=True)
class Labels:
    path: str
    modality: str
    structures: tuple[str, ...]
    """In the file's order."""
    is_own: bool
    """Whether it refers to this series. If not, it may have been drawn on a coarser one."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (Path(self.path),)

    def read(self, image: Grid, digests: Digests) -> Iterator[MaskVolume]:
        reader = import_module("..headers.tags", __package__)
        with blaming(self.path, self.modality), reader.quietly():
            data = read_file(self.path, digests)
            tags, extent = reader.read_tags(BytesIO(data))
            is_seg, is_own = self.modality == "SEG", self.is_own
            masks = _segments(tags, data, extent, image, is_own) if is_seg else _regions(tags, image, is_own)
            try:
                astray = []
                for name, (volume, outside, planes) in zip(self.structures, masks, strict=True):
                    astray += [2 * outside > planes] * bool(planes)
                    cut = f"{self.modality}: {outside} planes of {name} lie beyond the scan and were left out"
                    yield MaskVolume(f"{self.modality} {name}", name, volume, (cut,) * bool(outside))
                if 2 * sum(astray) > len(astray):
                    raise _Astray("most of its structures lie beyond the scan")
            except _Astray as error:
                raise CaseError(f"{self.modality}, {name_file(self.path)}", str(error), _REDRAW) from None


def _headers() -> Any:
    return import_module("..headers.entries", __package__)


def _on_slices(levels: Array, reach: float, image: Grid) -> tuple[dict[int, int], int]:
    """For each slice, the plane that labels it; and how many planes lie beyond the scan.

    `levels` are the planes' slice indices. Planes that were not drawn on slices hold for `reach` slices each way.
    """
    inside = np.abs(levels - (image.shape[0] - 1) / 2) <= image.shape[0] / 2
    distance = np.abs(np.arange(image.shape[0])[:, None] - levels)
    near = np.flatnonzero(distance.min(axis=1, initial=np.inf) <= max(reach, _ON_SLICE) + 1e-6)
    chosen = {k: int(distance[k].argmin()) for k in near.tolist()}
    if inside.any() and not chosen:  # thinner than a slice, and between two
        k, n = divmod(int(distance.argmin()), len(levels))
        chosen[k] = n
    return chosen, int((~inside).sum())


def _segments(tags: "Tags", data: bytes, extent: tuple[int, int] | None, image: Grid, is_own: bool) -> Iterator[Drawn]:
    if extent is None:
        raise EOFError
    encoding, frames = _headers().encoding_of(tags), _headers().each_frame(tags)
    check_decoder(encoding)
    stored, kind = open_frames(data, extent[0], encoding), tags.text("SegmentationType")
    is_graded = kind == "FRACTIONAL" and any(stored(n).max() > 1 for n in range(len(frames)))
    least = tags.number("MaximumFractionalValue", 1) / 2 if is_graded else 0.5
    for number in _headers().segments(tags):
        own = [n for n, f in enumerate(frames) if kind == "LABELMAP" or f.number("ReferencedSegmentNumber") == number]

        def plane(n: int, own: list[int] = own, number: int = number) -> Array:
            return stored(own[n]) == number if kind == "LABELMAP" else stored(own[n]) >= least

        yield _stack([frames[n] for n in own], plane, image, is_own)


def _stack(frames: list["Tags"], plane: Callable[[int], Array], image: Grid, is_own: bool) -> Drawn:
    """One segment's frames as a volume."""
    out = allocate(image.shape, np.uint8)
    if not frames:
        return Volume(out, image), 0, 0
    first, origins = frames[0], np.array([frame.numbers("ImagePositionPatient") for frame in frames])
    axes = np.reshape(first.numbers("ImageOrientationPatient"), (2, 3))[::-1] * np.c_[first.numbers("PixelSpacing")]
    upward = np.cross(*axes) / np.linalg.norm(np.cross(*axes))
    depth = (origins - origins[0]) @ upward
    gaps = np.diff(np.unique(depth.round(2)))
    stated = abs(first.number("SpacingBetweenSlices", first.number("SliceThickness", 0)))
    step = min([*gaps, stated or np.inf]) if len(gaps) or stated else 1.0
    steps, size = np.linalg.solve(image.steps, axes.T), plane(0).shape
    if np.abs(steps[0]) @ size > _ON_SLICE:  # frames cut across the slices: a volume of their own, for reorienting
        levels = np.rint((depth - depth.min()) / step).astype(int)
        out = np.zeros((levels.max() + 1, *size), np.uint8)
        for n, level in enumerate(levels):
            out[level] |= plane(n)
        grid = Grid.of(out.shape, np.column_stack([upward * step, *axes]), origins[depth.argmin()])
        return Volume(out, grid), 0, len(frames)
    starts = image.index(origins)
    beyond = np.abs(starts[:, 0] - (image.shape[0] - 1) / 2) > image.shape[0] / 2
    filled = [n for n in range(len(frames)) if not beyond[n] or plane(n).any()]
    is_thickness = is_own and not first.number("SpacingBetweenSlices", 0)  # slices may be thicker than their step
    reach = 0.5 if is_thickness else step / 2 / abs(float(image.steps[:, 0] @ upward))
    (chosen, outside), drawn = _on_slices(starts[filled, 0], reach, image), set()
    for k, n in chosen.items():
        out[k : k + 1] = mask = _resized(plane(filled[n]), steps[1:], starts[filled[n], 1:], image.shape[1:])[None]
        drawn |= {n} if mask.any() else set()
    return Volume(out, image), outside, outside + len(drawn)


def _resized(plane: Array, steps: Array, start: Array, shape: tuple[int, ...]) -> Array:
    """A frame on a slice's pixels, by nearest neighbour. `steps` and `start` take its indices to the slice's."""
    if plane.shape == shape and (np.abs(steps - np.eye(2)) @ shape + np.abs(start)).max() < _SAME_PIXEL:
        return plane
    voxels = np.argwhere(plane) @ steps.T + start
    if len(voxels) and (np.abs(voxels - (np.array(shape) - 1) / 2) > np.array(shape) / 2 + 1).any():
        raise _Astray("a segment reaches outside the image")
    inverse = np.linalg.inv(steps)
    transform = import_module("scipy.ndimage").affine_transform
    return transform(plane.view(np.uint8), inverse, -inverse @ start, shape, order=0, mode="grid-constant")


def _regions(tags: "Tags", image: Grid, is_own: bool) -> Iterator[Drawn]:
    if not tags.items("RTROIObservationsSequence") and _is_cut_short(tags):
        raise EOFError
    for _, contours in _headers().outlined(tags):
        planes: dict[float, list[tuple[Array, bool]]] = defaultdict(list)
        for contour in contours:
            points = image.index(np.reshape(contour.numbers("ContourData"), (-1, 3)))
            if np.ptp(points[:, 0]) > 0.5:
                raise _Astray("its contours do not lie in the planes of the slices")
            planes[round(points[:, 0].mean(), 1)].append((points[:, 1:], "XOR" in contour.text("ContourGeometricType")))
        levels, out = np.array(list(planes)), allocate(image.shape, np.uint8)
        chosen, outside = _on_slices(levels, max(0.5, _usual_step(planes, image, is_own) / 2), image)
        for k, n in chosen.items():
            out[k : k + 1] = _draw(planes[levels[n]], image.shape[1:])[None]
        yield Volume(out, image), outside, len(levels)


def _is_cut_short(tags: "Tags") -> bool:
    """A file that was cut inside its contours lacks some of the regions that it lists."""
    contours = tags.inside("ROIContourSequence", "ContourSequence")[-1:]
    is_whole = all(len(c.numbers("ContourData")) == 3 * c.number("NumberOfContourPoints") for c in contours)
    return not is_whole or len(tags.items("ROIContourSequence")) < len(tags.items("StructureSetROISequence"))


def _usual_step(planes: dict[float, list[tuple[Array, bool]]], image: Grid, is_own: bool) -> float:
    """Contours drawn on a coarser series skip slices evenly. A few far apart are separate pieces.

    On their own series, contours that skip slices are one piece only if they are near and lie over each other.
    """
    gaps = np.diff(levels := sorted(planes))
    if len(gaps) < 3 or np.median(gaps) > 1.2 * gaps.min():
        return 1.0
    outlines = [np.concatenate([points for points, _ in planes[level]]) for level in levels]
    stacked = [(a.min(0) <= b.max(0)).all() and (b.min(0) <= a.max(0)).all() for a, b in pairwise(outlines)]
    is_one_piece = np.mean(stacked) > 0.5 and gaps.min() * image.spacing[0] <= _NEAR_MM
    return float(gaps.min()) if is_one_piece or not is_own else 1.0


def _draw(contours: list[tuple[Array, bool]], shape: tuple[int, ...]) -> Array:
    """Fill the contours of one plane, the largest first. One that lies inside another is a hole in it."""
    filled = [(*_fill(points, shape), toggles) for points, toggles in contours]
    plane, drawn = np.zeros(shape, bool), set()
    for box, inside, toggles in sorted(filled, key=lambda polygon: -np.count_nonzero(polygon[1])):
        if (key := (repr(box), inside.tobytes())) not in drawn:
            plane[box] = plane[box] ^ inside if toggles or plane[box][inside].all() else plane[box] | inside
            drawn.add(key)
    return plane


def _fill(points: Array, shape: tuple[int, ...]) -> tuple[tuple[slice, ...], Array]:
    """A polygon's box, and the pixels in it whose centres are inside, by the even-odd rule."""
    points = points.round(6)
    low, high = (np.clip(np.ceil(end), 0, shape).astype(int) for end in (points.min(axis=0), points.max(axis=0)))
    a, b = points - low, np.roll(points, -1, axis=0) - low
    height, width = high - low
    first, stop = (np.clip(np.ceil(end(a[:, 0], b[:, 0])), 0, height).astype(int) for end in (np.minimum, np.maximum))
    edge = np.repeat(np.arange(len(a)), stop - first)
    y = np.arange(len(edge)) + (stop - np.cumsum(stop - first))[edge]
    x = a[edge, 1] + (y - a[edge, 0]) * (b - a)[edge, 1] / (b - a)[edge, 0]
    crossings = np.zeros((height, width + 1), np.uint8)
    np.add.at(crossings, (y, np.clip(np.ceil(x), 0, width).astype(int)), 1)
    return tuple(map(slice, low, high)), (np.cumsum(crossings[:, :-1], axis=1, dtype=np.uint8) & 1).view(bool)
