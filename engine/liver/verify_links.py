"""Check the links of a mended vessel against the rules of bridging, from the stored voxels."""

from itertools import product

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ...kernels.vessels.pairing import MAX_ANGLE, MAX_ANGLE_TOLERANCE, MAX_GAP_MM, MIN_RADIUS_RATIO, NEVER_ACROSS_MM
from ...kernels.vessels.tubes import MAX_ADDED_SHARE, MIN_INSIDE, volume_limit
from ...storage.grid import Array, Grid
from ..volumes.reference import label_pieces, require
from .measurements import Row
from .structures import mended

_AROUND = np.array(list(product((-1, 0, 1), repeat=3)))
_ROUNDING = 0.002


def voxels_of(mask: Array) -> Array:
    """As `numpy.argwhere`, but faster."""
    return np.transpose(np.unravel_index(np.flatnonzero(mask), mask.shape))


def verify_links(name: str, masks: dict[str, Array], grid: Grid, audit: list[Row]) -> int:
    """Check one vessel's links against its rows of bridges.csv, and return their number.

    Directions and radii are estimates that cannot be measured again, so only their recorded values are checked.
    """
    original, result, spacing = masks[name], masks[mended(name)], grid.spacing
    claims = [row for row in audit if row["vessel"] == name and row["accepted"]]
    added = voxels_of(result > original)
    require(not (original > result).any(), f"the mended {name} does not contain the original")
    require(len(added) <= MAX_ADDED_SHARE * np.count_nonzero(original) + _ROUNDING, f"links add too much to {name}")
    for other in masks.keys() - {"liver", name, mended(name)}:
        require(not masks[other][tuple(added.T)].any(), f"a link of {name} crosses {other}")
    count, groups = _components(KDTree(added).query_pairs(1, p=np.inf, output_type="ndarray"), len(added))
    require(count == len(claims), f"{name} has {count} links, and its audit has {len(claims)}")
    if not count:
        return 0
    pieces, total = label_pieces(original, 3)
    by_pieces = {frozenset((row["start_piece"], row["stop_piece"])): row for row in claims}
    liver, joined = masks["liver"] if "liver" in masks and masks["liver"].any() else None, []
    for voxels in np.split(added[np.argsort(groups)], np.cumsum(np.bincount(groups))[:-1]):
        subject = f"the link of {name} at voxel {voxels[0].tolist()}"
        near = np.clip((voxels[:, None] + _AROUND).reshape(-1, 3), 0, np.array(pieces.shape) - 1)
        near = np.unique(np.ravel_multi_index(near.T, pieces.shape))
        near, owners = np.transpose(np.unravel_index(near, pieces.shape)), pieces.ravel()[near]
        pair = sorted({*owners.tolist()} - {0})
        require(
            frozenset(pair) in by_pieces and len(pair) == 2, f"{subject} does not touch just two pieces, as audited"
        )
        require(liver is None or liver[tuple(voxels.T)].mean() >= MIN_INSIDE, f"{subject} leaves the liver")
        claim = by_pieces[frozenset(pair)]
        _gap(subject, near[owners == pair[0]], near[owners == pair[1]], spacing, claim["gap_mm"])
        _claim(subject, claim, len(voxels) * spacing.prod(), spacing)
        joined.append(pair)
    require(_components(np.array(joined), total + 1)[0] == total + 1 - count, f"the links of {name} close a loop")
    return count


def _components(edges: Array, nodes: int) -> tuple[int, Array]:
    graph = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (nodes, nodes))
    return sparse.csgraph.connected_components(graph, directed=False)


def _gap(subject: str, first: Array, second: Array, spacing: Array, claim: float) -> None:
    """The two pieces have voxels beside the link that are as far apart as was recorded, and no farther than allowed."""
    apart = np.abs(first[:, None] - second).reshape(-1, 3) * spacing
    centres, surfaces = np.linalg.norm(apart, axis=1), np.linalg.norm(np.clip(apart - spacing, 0, None), axis=1)
    allowed = np.maximum(MAX_GAP_MM, 2 * np.linalg.norm(apart * spacing, axis=1) / centres)
    is_sound = (surfaces <= allowed + _ROUNDING) & (centres < NEVER_ACROSS_MM)
    require((is_sound & (np.abs(surfaces - claim) <= _ROUNDING)).any(), f"{subject} spans another gap than is allowed")


def _claim(subject: str, claim: Row, volume: float, spacing: Array) -> None:
    """A link's recorded volume is true, and its recorded angles and radii are within the limits."""
    start, stop = claim["start_radius_mm"], claim["stop_radius_mm"]
    require(abs(volume - claim["added_mm3"]) <= _ROUNDING, f"{subject} has another volume than was audited")
    require(volume <= volume_limit(min(start, stop) + _ROUNDING, spacing), f"{subject} adds too much volume")
    for side in ("start", "stop"):
        limit = MAX_ANGLE + min(claim[f"{side}_tolerance"], MAX_ANGLE_TOLERANCE)
        require(claim[f"{side}_angle"] <= limit + _ROUNDING, f"{subject} turns too sharply")
    thin, thick = sorted((start, stop)) if claim["kind"] == "end_to_end" else (stop, start)
    require(thin + spacing.min() / 2 + _ROUNDING >= MIN_RADIUS_RATIO * thick, f"{subject} joins unlike radii")
