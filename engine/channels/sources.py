"""The voxels of a case's further channels: reading them, placing them on the first, and measuring them there."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...kernels import histogram, sample_image
from ...kernels.backend.device import to_host
from ...kernels.backend.vocabulary import Array
from ...kernels.masks.body import BODY_HU
from ...storage.cases import ChannelKind
from ...storage.errors import CaseError, Doubt
from ...storage.files import Digests
from ...storage.grid import Box, Grid, corner, shape_of, whole
from ...storage.volume import Volume
from ...storage.zarr.store import MAIN_LAYER
from ..prepare.inputs import Inputs, with_margin
from ..prepare.intensity import Knots, encode_histogram
from ..quality.reading import read_scan
from ..register.inputs import Scans
from ..register.options import Freedom
from ..volumes.reference import depth_inside
from ..volumes.resampling import resampled
from ..volumes.sample import extremes, gather, lattice
from ..volumes.verify_reader import verify_reader
from .choosing import Taken

_POINTS = 100_000
_STATISTICS_VOXELS = 2_000_000
_OUTSIDE = -1e30
_LEAST_COVER, _FULL_COVER = 0.05, {True: 0.98, False: 0.8}
"""The share of the first channel's foreground that a channel must show, and should: of labels, or else of the body."""
_LEAST_SIGNAL_IN_BODY = 0.7


@dataclass
class Source:
    """One further channel."""

    name: str
    kind: ChannelKind
    freedom: Freedom | None
    """How it is registered to the first channel, or None if its header places it."""
    own: Inputs
    first: Inputs

    @staticmethod
    def read(
        taken: Taken, kind: ChannelKind, freedom: Freedom | None, first: Inputs, digests: Digests, threads: int
    ) -> "Source":
        scan, notes = taken.scan, [*taken.notes, *taken.scan.header()[1]]
        if kind == "ct":
            checked = read_scan(scan, digests, threads)
            volume, notes = checked.volume, notes + checked.notes
        else:
            verify_reader(volume := scan.read(digests, threads), scan.subject)
        notes += ["its own labels are not used"] * bool(scan.masks)
        return Source(taken.name, kind, freedom, Inputs(scan.subject, volume, {}, notes, first.device), first)

    @cached_property
    def scans(self) -> Scans:
        return Scans((self.first.subject, self.own.subject), self.first.image, self.own.image, self.first.device)

    def knots(self, target: Grid, standardises: bool) -> Knots:
        """For a channel that is not CT: the line that gives it mean 0 and SD 1 on the target, or that keeps it."""
        low, high = extremes(self.own.image.array)
        mean, std, high = 0.0, 1.0, max(high, low + max(abs(low), 1) * (high == low))
        if standardises and self.kind == "other":
            step = max(1, int(np.ceil(np.cbrt(target.voxels / _STATISTICS_VOXELS))))
            coarse = Grid.of(-(-np.array(target.shape) // step), target.steps * step, target.origin)
            source = Volume(self.own.device_image, self.own.image.grid)
            values = to_host(
                resampled(source, coarse, lambda a, s: sample_image(a, s, 1, None, _OUTSIDE), self.own.device)
            )
            values = values[values > _OUTSIDE / 2]
            if not values.size or values.min() == values.max():
                raise CaseError(self.own.subject, "it is blank within the crop", "Check that it is this case's scan.")
            mean, std = float(values.mean(dtype=float)), float(values.std(dtype=float))
        return (float(low), (low - mean) / std), (float(high), (high - mean) / std)

    def doubts(self, placed: Grid, points: "Points") -> list[str]:
        """Refuse a channel that shows next to none of the first's foreground. Returns lesser doubts."""
        share = float(np.mean(depth_inside(placed.index(points.world), placed.shape) > 0)) if len(points.world) else 1
        cause = f"it covers only {share:.0%} of the first channel's {'labels' if points.labelled else 'body'}"
        if share < _LEAST_COVER:
            raise CaseError(self.own.subject, cause, "Check that the two are of one examination, in one frame.")
        doubts: list[str] = [Doubt(f"{cause}, and is empty elsewhere")] * (share < _FULL_COVER[points.labelled])
        if self.kind != "plain" and not self.freedom and (inside := self._signal_in_body()) < _LEAST_SIGNAL_IN_BODY:
            doubts.append(Doubt(f"its header places it with only {inside:.0%} of its signal in the body"))
        return doubts

    def _signal_in_body(self) -> float:
        """Where both scans reach: the share of this one's brighter voxels at which the first shows tissue."""
        image, first = self.own.image, self.first.image
        index = np.mgrid[_steps(whole(image.grid.shape), _POINTS // 10)[1]].reshape(3, -1).T
        values, at = gather(image.array, index), first.grid.index(image.grid.world(index))
        bright = values > (BODY_HU if self.kind == "ct" else values.mean())
        at = at[bright & (depth_inside(at, first.grid.shape) > 0)]
        return float(np.mean(gather(first.array, np.rint(at).astype(int)) > BODY_HU)) if len(at) else 1.0

    def histogram(self, placed: Grid, points: "Points") -> tuple[int, str]:
        """Of its voxels under the first channel's foreground."""
        index = placed.index(points.world)
        values = gather(self.own.image.array, np.rint(index[depth_inside(index, placed.shape) > 0]).astype(int))
        counts = histogram(values[None, None]) if len(values) else np.zeros(1, int)
        return encode_histogram(counts * points.voxels)


@dataclass
class Stacked(Inputs):
    """The first channel with its labels, and the further ones."""

    others: list[Source] = field(default_factory=list)


@dataclass(frozen=True)
class Points:
    """A lattice over the first channel's foreground: its labels within the crop or, if it has none, its tissue."""

    world: Array
    voxels: int
    """How many each point stands for."""
    labelled: bool

    @staticmethod
    def of(first: Inputs, margin: float, count: int = _POINTS) -> "Points":
        grid, regions = first.image.grid, first.regions.get(MAIN_LAYER)
        if regions and len(regions.present):
            box = with_margin(first.crop_box, grid, margin) if first.crop_box else regions.box(regions.present)
            for most in (count, 100 * count):  # small labels that lie far apart may slip through a coarse lattice
                step, steps = _steps(box, most)
                if len(found := np.argwhere(lattice(first.layers[MAIN_LAYER], steps))) > count // 1000 or step == 1:
                    break
            if len(found):
                return Points(grid.world(found * step + corner(box)), step**3, True)
        step, steps = _steps(whole(grid.shape), count)
        return Points(grid.world(np.argwhere(lattice(first.image.array, steps) > BODY_HU) * step), step**3, False)


def _steps(box: Box, most: int) -> tuple[int, tuple[slice, ...]]:
    step = max(1, int(np.ceil(np.cbrt(np.prod(shape_of(box), dtype=float) / most))))
    return step, tuple(slice(side.start, side.stop, step) for side in box)
