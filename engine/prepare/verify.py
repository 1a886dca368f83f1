"""Reopen a stored case and check it against the source, by other logic than the executor's."""

from typing import Any

import numpy as np

from ...storage.errors import CaseError
from ...storage.files import Digests, digest
from ...storage.grid import ZYX_TO_LPS, Array, Grid
from ...storage.shards import DamagedStore, Layout, read_array, read_chunks
from ...storage.store import Store
from ...storage.volume import AIR_HU, Volume
from .. import reference
from ..flow import Execution
from .plan import Plan

SAMPLES = {"linear": 4096, "cubic": 256}
"""At least this many image voxels are recomputed, and some from every chunk."""
LABEL_SAMPLES = 1024
TOLERANCE_HU = 0.05
TOLERANCE_OF_CONTRAST = 2e-4
"""Added to the tolerance, as a share of the local range: float32 weights and positions err by about this."""
_TIE = 1e-3
_RIM = 1e-3
_TISSUE_HU = -500
_TISSUE_KEPT = 0.65


class _Wrong(Exception):
    pass


def _require(condition: Any, finding: str) -> None:
    if not condition:
        raise _Wrong(finding)


def verify(
    plan: Plan, subject: str, source: Volume, layers: dict[str, Array], execution: Execution, store: Store
) -> dict[str, Any]:
    rng = np.random.default_rng(int(digest(plan.model_dump_json()), 16))
    digests: Digests = {}
    try:
        grid = _geometry(plan, store, None)
        findings = _image(plan, source, grid, store, digests, rng)
        if plan.whole:
            _coverage(plan, source, grid, rng)
        _require(store.layers == list(layers), "a label layer is missing")
        for layer, original in layers.items():
            stored = Volume(read_array(store.array_path(layer), digests), _geometry(plan, store, layer))
            claims = execution.record["labels"][layer]
            _require(store.classes(layer) == {c["value"]: c["name"] for c in claims}, "the class names differ")
            findings["label_samples"] += _labels(Volume(original, source.grid), stored, claims, plan.whole, rng)
        _require(digests == execution.digests, "the stored bytes are not the ones that were written")
    except (_Wrong, DamagedStore, FileNotFoundError) as finding:
        remedy = "Nothing was stored. Run the command again; if this repeats, report it as a fault in ctprep."
        raise CaseError(subject, f"verification failed: {finding}", remedy, "verification") from None
    return findings


def _geometry(plan: Plan, store: Store, layer: str | None) -> Grid:
    grid = store.grid(layer)
    _require(grid == plan.target, "the stored shape or affine is not the planned one")
    scale, translation = store.ome_transforms(layer)
    agree = np.allclose(scale, grid.spacing) and np.allclose(translation[::-1], grid.origin)
    _require(agree, "the OME scale or translation disagrees with the affine")
    _require(grid.axes_along() == ([0, 1, 2], [False] * 3), "the axes are not z, y, x in LPS")
    if plan.recipe.spacing != "native":
        _require(np.array_equal(grid.steps, ZYX_TO_LPS * plan.recipe.spacing), "the spacing is not the recipe's")
    return grid


def _image(
    plan: Plan, source: Volume, grid: Grid, store: Store, digests: Digests, rng: np.random.Generator
) -> dict[str, Any]:
    method = plan.recipe.interpolation if plan.resampled else "linear"
    chunks = np.prod(np.ceil(np.divide(grid.shape, Layout.read(store.array_path()).chunk)))
    each = int(SAMPLES[method] // chunks) + 1
    points, values = [], []
    for box, chunk in read_chunks(store.array_path(), digests):
        at = (rng.random((each, 3)) * chunk.shape).astype(int)
        points.append(at + np.array([side.start for side in box]))
        values.append(chunk[at[:, 0], at[:, 1], at[:, 2]])
    points, stored = np.concatenate(points), np.concatenate(values).astype(float)
    index = source.grid.index(grid.world(points))
    depth = reference.depth_inside(index, source.grid.shape)
    hu, contrast = np.full(len(index), float(AIR_HU)), np.zeros(len(index))
    interpolate = reference.linear if method == "linear" else reference.cubic
    hu[depth > 0], contrast[depth > 0] = interpolate(source.array, index[depth > 0])
    tolerance = TOLERANCE_HU + TOLERANCE_OF_CONTRAST * contrast + 1e-5 * np.abs(hu)
    low, expected, high, rounding = hu - tolerance, hu, hu + tolerance, 0.0
    if knots := plan.recipe.knots:
        low, expected, high = np.interp([low, hu, high], *np.transpose(knots))
        rounding = 1e-5 * max(abs(value) for _, value in knots)
    _require(store.attributes["knots"] == (knots and [list(knot) for knot in knots]), "the stored map differs")
    decided = np.abs(depth) > _RIM
    wrong = decided & ~((stored >= low - rounding) & (stored <= high + rounding))
    n = wrong.argmax()
    _require(
        not wrong.any(),
        f"{wrong.sum()} of {len(wrong)} sampled voxels differ from the source; "
        f"voxel {points[n].tolist()} is {stored[n]:.6g}, not {expected[n]:.6g}",
    )
    error = float(np.abs(stored - expected)[decided].max(initial=0))
    return {"image_samples": int(decided.sum()), "largest_error": error, "label_samples": 0}


def _is_covered(source: Grid, index: Array, grid: Grid) -> Array:
    return reference.depth_inside(grid.index(source.world(index)), grid.shape) > -0.5


def _reaches_outside(source: Grid, runs: reference.Runs, value: int, grid: Grid) -> bool:
    starts, lengths = runs.starts[runs.values == value], runs.lengths[runs.values == value]
    ends = np.column_stack(np.unravel_index(np.concatenate([starts, starts + lengths - 1]), source.shape))
    return bool((reference.depth_inside(grid.index(source.world(ends)), grid.shape) < _RIM).any())


def _coverage(plan: Plan, source: Volume, grid: Grid, rng: np.random.Generator) -> None:
    index = rng.integers(source.grid.shape, size=(SAMPLES["linear"], 3))
    covered = _is_covered(source.grid, index, grid)
    tissue = source.array[index[:, 0], index[:, 1], index[:, 2]] > _TISSUE_HU
    _require(plan.recipe.crop or covered.all(), "part of the scan is missing")
    _require(tissue.sum() < 200 or covered[tissue].mean() >= _TISSUE_KEPT, "the crop cuts off much of the body")


def _labels(source: Volume, stored: Volume, claims: list[dict[str, Any]], whole: bool, rng: np.random.Generator) -> int:
    """Check the classes, their volumes, and voxels where an error shows most: on the boundaries."""
    before, after = reference.Runs.of(source.array), reference.Runs.of(stored.array)
    sizes = after.sizes()
    changed = sorted(set(before.sizes()) ^ set(sizes))
    changed = [value for value in changed if whole or not _reaches_outside(source.grid, before, value, stored.grid)]
    _require(not changed, f"labels {changed[:10]} were lost or invented")
    _require(sizes == {c["value"]: c["voxels"] for c in claims}, "label volumes differ from the record")
    outline = np.column_stack(np.unravel_index(before.edges(LABEL_SAMPLES, rng), source.grid.shape))
    _require(not whole or _is_covered(source.grid, outline, stored.grid).all(), "the crop cuts off labelled voxels")
    points = np.concatenate(
        [
            rng.integers(stored.grid.shape, size=(LABEL_SAMPLES, 3)),
            np.column_stack(np.unravel_index(after.edges(LABEL_SAMPLES, rng), stored.grid.shape)),
            np.clip(np.rint(stored.grid.index(source.grid.world(outline))), 0, np.array(stored.grid.shape) - 1),
        ]
    ).astype(int)
    found = stored.array[points[:, 0], points[:, 1], points[:, 2]]
    index = source.grid.index(stored.grid.world(points))
    depth = reference.depth_inside(index, source.grid.shape)
    labels, weights = reference.neighbours(source.array, index)
    best = np.einsum("nij,nj->ni", labels[:, :, None] == labels[:, None, :], weights).max(axis=1)
    right = np.where(depth > 0, ((labels == found[:, None]) * weights).sum(axis=1) >= best - _TIE, found == 0)
    rescued = np.isin(found, [c["value"] for c in claims if "rescued_at" in c and c["voxels"] == 1])
    wrong = ~right & ~rescued & (np.abs(depth) > _RIM)
    _require(not wrong.any(), f"{wrong.sum()} of {len(wrong)} sampled label voxels differ from the source")
    return len(points)
