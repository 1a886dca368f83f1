"""Reopen a stored case and check it against the source, by other logic than the executor's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...storage.errors import CaseError
from ...storage.files import Digests, digest
from ...storage.grid import ZYX_TO_LPS, Array, Box, Grid, corner, intersection, relative, shape_of, within
from ...storage.volume import AIR_HU, Volume
from ...storage.zarr.shards import Shards
from ...storage.zarr.spill import slabs
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from ..hardware import each
from ..volumes import reference
from ..volumes.preview import plane_boxes
from ..volumes.reference import require, verifying
from ..volumes.sample import describe_source, gather
from .plan import Plan
from .verify_derived import verify_derived

SAMPLES = {"linear": 4096, "cubic": 256}
"""At least this many image voxels are recomputed, and some from every chunk."""
LABEL_SAMPLES = 1024
TOLERANCE_HU = 0.05
TOLERANCE_OF_CONTRAST = 2e-4
"""Added to the tolerance, as a share of the local range: float32 weights and positions err by about this."""
_TOLERANCE_OF_RANGE = 2e-5
"""In place of `TOLERANCE_HU`, for a channel that is not CT."""
_TIE = 1e-3
_RIM = 1e-3
_TISSUE_HU = -500
_TISSUE_KEPT = 0.65


def verify(
    plan: Plan,
    subject: str,
    source: Volume,
    layers: dict[str, Array],
    execution: Execution,
    store: Store,
    crop_box: Box | None = None,
    merged_sizes: Mapping[int, int] | None = None,
    others: Sequence[tuple[Plan, Volume]] = (),
) -> dict[str, Any]:
    """`crop_box` and `merged_sizes` are as in `Inputs`. `others` are further channels, each with its plan."""
    seed, digests, findings = int(digest(plan.model_dump_json()), 16), Digests(), Counter[str]()
    with verifying(subject):
        grid, errors, filled = _geometry(plan, store, None), [], []
        require(len(store.channels) == 1 + len(others), "a channel is missing")
        for number, (own, volume) in enumerate([(plan, source), *others]):
            knots, stored, levels = own.recipe.knots, Shards(store.array_path(), number), set[float]()
            require(store.channels[number].knots == (knots and list(map(list, knots))), "the stored map differs")
            is_ct = number == 0 or plan.recipe.channels[number].kind == "ct"
            least = TOLERANCE_HU if is_ct or not knots else _TOLERANCE_OF_RANGE * (knots[-1][0] - knots[0][0])
            planes = plane_boxes(grid.shape, execution.focus) if number == 0 else []
            execution.planes.update({axis: np.empty(shape_of(box), stored.dtype) for axis, box in enumerate(planes)})
            check = partial(_image, own, volume, stored, grid, seed, least, planes)
            for read, samples, error, extremes, cuts in each(volume.array, check, stored.layout.slabs):
                for axis, box, voxels in cuts:
                    execution.planes[axis][box] = voxels
                digests |= read
                findings["image_samples"] += samples
                errors.append(error)
                levels.update(extremes)
            if is_ct and len(levels) == 1 and all(_is_filled(stored, s, min(levels)) for s in stored.layout.slabs):
                filled += levels
        if plan.whole:
            _coverage(plan, source, grid, np.random.default_rng(seed))
        if crop_box:
            _margin(source.grid, crop_box, plan.recipe.margin, grid)
        require(store.layers == list(layers), "a label layer is missing")
        kept = plan.recipe.selection.crop_classes
        for layer, original in layers.items():
            claims = execution.record["labels"][layer]
            require(store.classes(layer) == {c["value"]: c["name"] for c in claims}, "the class names differ")
            labels = _Labels(
                Volume(original, source.grid), Shards(store.array_path(layer)), grid, claims, seed, plan.whole
            )
            _geometry(plan, store, layer)
            findings["label_samples"] += labels.verify(digests, kept, merged_sizes if layer == MAIN_LAYER else None)
        for claim in execution.record.get("derived", ()):
            verify_derived(claim, source.array, store, digests)
        require(digests == execution.digests, "the stored bytes are not the ones that were written")
    if filled:
        cause = f"every voxel of the result would be {filled[0]:.3g}: the intensity map leaves nothing of this scan"
        raise CaseError(subject, cause, "Check that it suits the --task, or choose another --intensity.")
    return {"label_samples": 0, **findings, "largest_error": max(errors), **describe_source(source, seed)}


def _is_filled(image: Shards, slab: Box, level: float) -> bool:
    return all((chunk == level).all() for _, chunk in image.chunks(slab, {}))


def _geometry(plan: Plan, store: Store, layer: str | None) -> Grid:
    grid = store.grid(layer)
    require(grid == plan.target, "the stored shape or affine is not the planned one")
    scale, translation = store.ome_transforms(layer)
    agree = np.allclose(scale, grid.spacing) and np.allclose(translation[::-1], grid.origin)
    require(agree, "the OME scale or translation disagrees with the affine")
    require(grid.axes_along() == ([0, 1, 2], [False] * 3), "the axes are not z, y, x in LPS")
    if plan.recipe.spacing != "native":
        require(
            np.array_equal(grid.steps, ZYX_TO_LPS * np.array(plan.recipe.spacing)), "the spacing is not the recipe's"
        )
    return grid


def _image(
    plan: Plan, source: Volume, image: Shards, grid: Grid, seed: int, least: float, planes: list[Box], slab: Box
) -> tuple[Digests, int, float, tuple[float, float], list[tuple[int, Box, Array]]]:
    """Check one shard. Return its digest, the number of samples, their largest error and range, and its `planes`."""
    rng, digests = np.random.default_rng([seed, slab[0].start]), Digests()
    method = plan.recipe.interpolation if plan.resampled else "linear"
    count = int(SAMPLES[method] // np.prod(np.ceil(np.divide(grid.shape, image.layout.chunk)))) + 1
    points, values, cuts = [], [], []
    for box, chunk in image.chunks(slab, digests):
        at = (rng.random((count, 3)) * chunk.shape).astype(int)
        points.append(at + corner(where := within(slab, box)))
        values.append(chunk[at[:, 0], at[:, 1], at[:, 2]])
        for axis, plane in enumerate(planes):
            if where[axis].start <= plane[axis].start < where[axis].stop and (cut := intersection(where, plane)):
                cuts.append((axis, relative(plane, cut), chunk[relative(where, cut)].copy()))
    points, stored = np.concatenate(points), np.concatenate(values).astype(float)
    index = source.grid.index(grid.world(points))
    depth = reference.depth_inside(index, source.grid.shape)
    hu, contrast = np.full(len(index), float(AIR_HU)), np.zeros(len(index))
    interpolate = reference.linear if method == "linear" else reference.cubic
    hu[depth > 0], contrast[depth > 0] = interpolate(source.array, index[depth > 0])
    tolerance = least + TOLERANCE_OF_CONTRAST * contrast + 1e-5 * np.abs(hu)
    low, expected, high, rounding = hu - tolerance, hu, hu + tolerance, 0.0
    if knots := plan.recipe.knots:
        turns = [np.clip(at, low, high) for at, _ in knots]  # a map may fall as well as rise
        mapped = np.interp([hu, low, high, *turns], *np.transpose(knots))
        low, expected, high = mapped.min(axis=0), mapped[0], mapped.max(axis=0)
        rounding = 1e-5 * max(abs(value) for _, value in knots)
    decided = np.abs(depth) > _RIM
    wrong = decided & ~((stored >= low - rounding) & (stored <= high + rounding))
    n = wrong.argmax()
    require(
        not wrong.any(),
        f"{wrong.sum()} of {len(wrong)} sampled voxels differ from the source; "
        f"voxel {points[n].tolist()} is {stored[n]:.6g}, not {expected[n]:.6g}",
    )
    return (
        digests,
        int(decided.sum()),
        float(np.abs(stored - expected)[decided].max(initial=0)),
        (stored.min(), stored.max()),
        cuts,
    )


def _is_covered(source: Grid, index: Array, grid: Grid) -> Array:
    return reference.depth_inside(grid.index(source.world(index)), grid.shape) > -0.5


def _coverage(plan: Plan, source: Volume, grid: Grid, rng: np.random.Generator) -> None:
    index = rng.integers(source.grid.shape, size=(SAMPLES["linear"], 3))
    covered = _is_covered(source.grid, index, grid)
    tissue = gather(source.array, index) > _TISSUE_HU
    require(plan.recipe.crop or covered.all(), "part of the scan is missing")
    require(tissue.sum() < 200 or covered[tissue].mean() >= _TISSUE_KEPT, "the crop cuts off much of the body")


def _margin(source: Grid, box: Box, margin: float, grid: Grid) -> None:
    """The result must reach `margin` mm beyond a box of the source or else to the scan's edge, to within a voxel."""
    inner, scan = (grid.index(source.corners(part, 0)) for part in (box, None))
    low = np.maximum(inner.min(axis=0) - margin / grid.spacing, scan.min(axis=0))
    high = np.minimum(inner.max(axis=0) + margin / grid.spacing, scan.max(axis=0))
    require((low >= -1).all() and (high <= grid.shape).all(), "the crop cuts into the margin")


@dataclass(frozen=True)
class _Labels:
    source: Volume
    stored: Shards
    grid: Grid
    claims: list[dict[str, Any]]
    seed: int
    is_whole: bool

    def verify(self, digests: Digests, kept: list[int], merged_sizes: Mapping[int, int] | None) -> int:
        """Check the classes, their volumes, and voxels where an error shows most: on the boundaries.

        The classes in `kept` must be whole, even where others may be cut.
        """
        home, sizes, samples = self.source.array, Counter[int](), 0
        before = each(home, self._outline, slabs(home))
        given = sum((Counter(counts) for counts, _ in before), Counter[int]())
        require(merged_sizes in (None, dict(given)), "the merged classes are not the sums of their parts")
        outline = np.concatenate([points for _, points in before])
        is_covered = _is_covered(self.source.grid, outline, self.grid)
        if not self.is_whole:
            is_covered = is_covered[np.isin(gather(home, outline), kept)] if kept and len(outline) else is_covered[:0]
        require(is_covered.all(), "the crop cuts off labelled voxels")
        near = np.clip(np.rint(self.grid.index(self.source.grid.world(outline))), 0, np.array(self.grid.shape) - 1)
        tasks = [(s, near[(near[:, 0] >= s[0].start) & (near[:, 0] < s[0].stop)]) for s in self.stored.layout.slabs]
        for read, counts, checked in each(home, self._slab, tasks):
            digests |= read
            sizes.update(counts)
            samples += checked
        changed = sorted(set(given) ^ set(sizes))
        changed = [value for value in changed if self.is_whole or not self._reaches_outside(value)]
        require(not changed, f"labels {changed[:10]} were lost or invented")
        require(sizes == {c["value"]: c["voxels"] for c in self.claims}, "label volumes differ from the record")
        return samples

    def _reaches_outside(self, value: int) -> bool:
        for slab in slabs(self.source.array):
            runs = reference.Runs.of(self.source.array[slab])
            starts, lengths = runs.starts[runs.values == value], runs.lengths[runs.values == value]
            ends = np.column_stack(np.unravel_index(np.concatenate([starts, starts + lengths - 1]), shape_of(slab)))
            places = self.source.grid.world(ends + corner(slab))
            if (reference.depth_inside(self.grid.index(places), self.grid.shape) < _RIM).any():
                return True
        return False

    def _outline(self, slab: Box) -> tuple[dict[int, int], Array]:
        runs, rng = reference.Runs.of(self.source.array[slab]), np.random.default_rng([self.seed, slab[0].start])
        points = np.column_stack(np.unravel_index(runs.edges(LABEL_SAMPLES, rng), shape_of(slab)))
        return runs.sizes(), points + corner(slab)

    def _slab(self, task: tuple[Box, Array]) -> tuple[Digests, dict[int, int], int]:
        (slab, near), digests = task, Digests()
        voxels, rng = self.stored.read(slab, digests), np.random.default_rng([self.seed, slab[0].start])
        runs = reference.Runs.of(voxels)
        edges = np.column_stack(np.unravel_index(runs.edges(LABEL_SAMPLES, rng), voxels.shape))
        anywhere = rng.integers(voxels.shape, size=(LABEL_SAMPLES, 3))
        points = np.concatenate([anywhere, edges, near - corner(slab)]).astype(int)
        found = voxels[points[:, 0], points[:, 1], points[:, 2]]
        index = self.source.grid.index(self.grid.world(points + corner(slab)))
        depth = reference.depth_inside(index, self.source.grid.shape)
        labels, weights = reference.neighbours(self.source.array, index)
        own = ((labels == found[:, None]) * weights).sum(axis=1)
        best, doubt = own.copy(), own < 0.5
        alike = labels[doubt, :, None] == labels[doubt, None, :]
        best[doubt] = np.einsum("nij,nj->ni", alike, weights[doubt]).max(axis=1)
        right = np.where(depth > 0, own >= best - _TIE, found == 0)
        rescued = np.isin(found, [c["value"] for c in self.claims if "rescued_at" in c and c["voxels"] == 1])
        wrong = ~right & ~rescued & (np.abs(depth) > _RIM)
        require(not wrong.any(), f"{wrong.sum()} of {len(wrong)} sampled label voxels differ from the source")
        return digests, runs.sizes(), len(points)
