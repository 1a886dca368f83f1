"""Read a stored liver case back and check it against its source, using SciPy in place of the kernels."""

import numpy as np
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.distance import pdist

from ...storage.files import Digests, digest
from ...storage.grid import Array, Grid, corner
from ...storage.volume import Volume
from ...storage.zarr.shards import Shards
from ...storage.zarr.store import MAIN_LAYER, Store
from ..flow import Execution
from ..volumes.geometry import spacing_zyx
from ..volumes.reference import label_pieces, read_back_layer, require, verifying
from ..volumes.sample import describe_source, gather
from .inputs import Inputs
from .measurements import Row
from .plan import Plan
from .review.verify import verify_review
from .structures import LESION_LAYER, VALUES, VESSELS, mended
from .verify_links import verify_links, voxels_of

SAMPLES = 4096
TOLERANCE_MM = 0.002
_TOLERANCE_ML, _TOLERANCE_HU = 1e-5, 0.002
_DIRECTIONS = 32
_WIDTH_POINTS = 20_000


def verify(plan: Plan, inputs: Inputs, execution: Execution, store: Store) -> dict[str, object]:
    """Check the image, masks, links, lesions and review files. Returns how many masks, links and lesions there were."""
    rng, digests = np.random.default_rng(int(digest(plan.model_dump_json()), 16)), Digests()
    record, grid = execution.record, plan.target.crop(plan.box)
    with verifying(inputs.subject):
        names = [*plan.structures, *map(mended, plan.bridged)]
        layers = [MAIN_LAYER, *names, *[LESION_LAYER] * ("tumor" in names)]
        require(store.layers == layers, "a label layer is missing")
        _image(plan, inputs, store, digests, rng)
        stored = {layer: read_back_layer(store, layer, plan.target, plan.box, digests) for layer in layers}
        require(all(stored[name].max() <= 1 for name in names), "a mask is not binary")
        masks = {name: stored[name].view(bool) for name in names}
        for name, mask in masks.items():
            error = abs(np.count_nonzero(mask) * grid.voxel_ml - record["measurements"][f"{name}_ml"])
            require(error <= _TOLERANCE_ML, f"the volume of {name} differs from the record")
        for name in plan.structures:
            _original(name, inputs, masks[name], grid, rng)
        _combined(stored[MAIN_LAYER], {name: masks[name] for name in plan.structures}, rng)
        links = sum(verify_links(name, masks, grid, record["links"]) for name in plan.bridged)
        if "tumor" in masks:
            _lesions(plan, inputs, stored[LESION_LAYER], masks, record["lesions"], rng)
        if plan.review:
            verify_review(
                plan, inputs, masks, record["key_slices"], record["meshes"], record["lesions"], store, digests, rng
            )
        require(digests == execution.digests, "the stored bytes are not the ones that were written")
    source = {"source_spacing_zyx": spacing_zyx(inputs.grid).round(3).tolist()}
    source = source if inputs.image is None else describe_source(Volume(inputs.image, inputs.grid), 0)
    return {"masks": len(masks), "links": links, "lesions": len(record["lesions"]), **source}


def _at(array: Array, grid: Grid, world: Array) -> Array:
    """An array's values at LPS points, which must be voxel centres."""
    return array[tuple(_voxels_at(grid, world).T)]


def _voxels_at(grid: Grid, world: Array) -> Array:
    index = grid.index(world)
    nearest = np.rint(index).astype(int)
    is_on_grid = (np.abs(index - nearest) < 1e-3) & (nearest >= 0) & (nearest < grid.shape)
    require(is_on_grid.all(), "a point lies off the stored voxels")
    return nearest


def _image(plan: Plan, inputs: Inputs, store: Store, digests: Digests, rng: np.random.Generator) -> None:
    """The grid is the planned one, and sampled voxels of the image equal the source's."""
    require(store.grid() == plan.target, "the stored shape or affine is not the planned one")
    require(plan.target.axes_along() == ([0, 1, 2], [False] * 3), "the axes are not z, y, x in LPS")
    require(store.has_image == (inputs.image is not None), "the image is missing")
    if inputs.image is None:
        return
    index = rng.integers(inputs.grid.shape, size=(SAMPLES, 3))
    shards, at = Shards(store.array_path()), _voxels_at(plan.target, inputs.grid.world(index))
    found = np.zeros(SAMPLES, shards.dtype)
    for slab in shards.layout.slabs:
        here = (at[:, 0] >= slab[0].start) & (at[:, 0] < slab[0].stop)
        found[here] = shards.read(slab, digests)[tuple((at[here] - corner(slab)).T)]
    require((found == inputs.image[tuple(index.T)]).all(), "sampled voxels of the image differ from the source")


def _sample(mask: Array, rng: np.random.Generator) -> Array:
    """The flat indices of up to `SAMPLES` voxels of a mask."""
    found = np.flatnonzero(mask)
    return found if len(found) <= SAMPLES else found[rng.integers(len(found), size=SAMPLES)]


def _original(name: str, inputs: Inputs, stored: Array, grid: Grid, rng: np.random.Generator) -> None:
    """A stored mask has as many voxels as its source, and sampled ones are at the same place in the patient."""
    source = inputs.masks[name]
    index = np.transpose(np.unravel_index(_sample(source, rng), source.shape)) + corner(inputs.box)
    is_same = np.count_nonzero(source) == np.count_nonzero(stored) and _at(stored, grid, inputs.grid.world(index)).all()
    require(is_same, f"the stored {name} is not the original")


def _combined(stored: Array, masks: dict[str, Array], rng: np.random.Generator) -> None:
    """At sampled voxels, the main label map has the highest value among the masks."""
    at = np.concatenate([_sample(mask, rng) for mask in (stored != 0, *masks.values())])
    expected = np.max([mask.ravel()[at] * VALUES[name] for name, mask in masks.items()], axis=0)
    require((stored.ravel()[at] == expected).all(), "the map of every class differs from the masks")


def _lesions(
    plan: Plan, inputs: Inputs, stored: Array, masks: dict[str, Array], rows: list[Row], rng: np.random.Generator
) -> None:
    """The lesions are SciPy's components, with the recorded volumes, diameters, HU and distances to vessels."""
    grid, voxels = plan.target.crop(plan.box), voxels_of(masks["tumor"])
    sizes = [row["voxels"] for row in rows]
    require(np.count_nonzero(stored) == sum(sizes), "the lesion map differs from the record")
    if not len(voxels):
        require(not rows, "there are lesions, but no tumour")
        return
    box = tuple(map(slice, voxels.min(axis=0), voxels.max(axis=0) + 1))
    tumour = masks["tumor"][box]
    pieces, numbers = label_pieces(tumour, 1)[0][tumour], stored[box][tumour]
    counts = np.bincount(pieces)
    require(sorted(counts[counts >= plan.min_lesion_voxels], reverse=True) == sizes, "the lesions' sizes differ")
    order, bounds = np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=len(rows) + 1))
    trees = {}
    for name in (name for vessel in VESSELS for name in (vessel, mended(vessel)) if name in masks and rows):
        trees[name] = KDTree(grid.world(voxels_of(masks[name])), balanced_tree=False, compact_nodes=False)
    for number, row in enumerate(rows, 1):
        own, subject = order[bounds[number - 1] : bounds[number]], f"lesion {number}"
        require(len(own) == row["voxels"] == counts[pieces[own[0]]] and np.ptp(pieces[own]) == 0, f"{subject} is mixed")
        require(abs(len(own) * grid.voxel_ml - row["volume_ml"]) <= _TOLERANCE_ML, f"the volume of {subject} differs")
        points, ends = grid.world(voxels[own]), np.array(row["diameter_ends"])
        require((_at(stored, grid, ends) == number).all(), f"the diameter of {subject} ends outside it")
        _diameter(subject, points, ends, row["diameter_mm"], rng)
        _axes(subject, voxels[own], grid, row, plan.box[0].start)
        if inputs.image is not None:
            _hu(subject, gather(inputs.image, _voxels_at(inputs.grid, points)), inputs.trusted_hu, row)
        for name, tree in trees.items():
            claim = row[f"{name}_distance_mm"]
            require((claim is None) == (tree.n == 0), f"{subject} has a distance only to what is not there")
            if claim is not None:
                least = np.min(tree.query(points, distance_upper_bound=claim + 2 * TOLERANCE_MM)[0])
                require(abs(least - claim) <= TOLERANCE_MM, f"{subject} is not {claim:g} mm from {name}")


def _diameter(subject: str, points: Array, ends: Array, claim: float, rng: np.random.Generator) -> None:
    """The claimed chord exists, no voxel is farther from either end, and no random direction is wider."""
    directions = rng.normal(size=(_DIRECTIONS, 3))
    along = directions / np.linalg.norm(directions, axis=1)[:, None] @ points[:: len(points) // _WIDTH_POINTS + 1].T
    reach = max(np.einsum("ij,ij->i", offsets, offsets).max() ** 0.5 for offsets in (points - end for end in ends))
    is_real = abs(np.linalg.norm(ends[0] - ends[1]) - claim) <= TOLERANCE_MM
    is_longest = max(reach, np.ptp(along, axis=1).max()) <= claim + TOLERANCE_MM
    require(is_real and is_longest, f"the diameter of {subject} is not {claim:g} mm")


def _axes(subject: str, voxels: Array, grid: Grid, row: Row, first_slice: int) -> None:
    """Measure both axes again by brute force, from the two ends of every row of the lesion. `voxels` are in C order."""
    starts = np.flatnonzero(np.diff(voxels[:, :2], axis=0, prepend=-1).any(axis=1))
    rim = voxels[np.union1d(starts, np.append(starts[1:], len(voxels)) - 1)]
    sections = {level: grid.world(rim[rim[:, 0] == level]) for level in np.unique(rim[:, 0]).tolist()}
    claim, ends, level = (
        row["axial_diameter_mm"],
        np.array(row["axial_diameter_ends"]),
        row["widest_slice"] - first_slice,
    )
    widest = max(pdist(section).max(initial=0) for section in sections.values())
    require(abs(widest - claim) <= TOLERANCE_MM, f"the axial diameter of {subject} is not {claim:g} mm")
    is_there = level in sections and KDTree(sections[level]).query(ends)[0].max() <= TOLERANCE_MM
    is_there = is_there and abs(np.linalg.norm(ends[0] - ends[1]) - claim) <= TOLERANCE_MM
    require(is_there, f"{subject} is not widest in slice {row['widest_slice']}")
    longest = _longest_across(sections[level], ends, np.cross(*grid.steps.T[1:])) if claim else 0
    lengths = np.array([row["short_axis_mm"], np.linalg.norm(np.subtract(*row["short_axis_ends"]))])
    require(np.abs(lengths - longest).max() <= TOLERANCE_MM, f"the short axis of {subject} is not {lengths[0]:g} mm")


def _longest_across(points: Array, ends: Array, normal: Array) -> float:
    """The longest chord of the points' convex hull at a right angle to a line. One of its ends is a point."""
    frame = np.array([ends[1] - ends[0], np.cross(normal, ends[1] - ends[0])])
    flat = (points - ends[0]) @ (frame / np.linalg.norm(frame, axis=1)[:, None]).T
    if np.ptp(flat[:, 1]) <= TOLERANCE_MM:
        return 0
    sides = ConvexHull(flat).equations
    heights = -(flat[:, :1] * sides[:, 0] + sides[:, 2]) / np.where(sides[:, 1], sides[:, 1], 1)
    return float(np.max(heights[:, sides[:, 1] > 0].min(axis=1) - heights[:, sides[:, 1] < 0].max(axis=1)))


def _hu(subject: str, values: Array, trusted: tuple[float, float], row: Row) -> None:
    """The mean and standard deviation are those of the source's voxels, and absent only if those were clipped."""
    claim = [row["mean_hu"], row["sd_hu"]]
    if trusted[0] < float(values.min()) and float(values.max()) < trusted[1]:
        found = [values.mean(dtype=float), values.std(dtype=float)]
        require(None not in claim and np.allclose(claim, found, 0, _TOLERANCE_HU), f"the HU of {subject} differ")
    else:
        require(claim == [None, None], f"{subject} has HU from a clipped scan")
