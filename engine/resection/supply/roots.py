"""Find where the portal vein enters the liver and where the hepatic veins leave it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ....kernels.backend.vocabulary import Array
from ....kernels.masks.bits import Bits
from ....kernels.masks.components import Components
from ....kernels.masks.distance import distances, signed_distance
from ....storage.grid import corner
from ..anatomy import Anatomy
from .walls import Walls

PORTAL, HEPATIC = "portal", "hepatic"
SPECK_ML = 0.03
"""A smaller piece of a vessel mask is noise, and gets no territory."""

_USUAL_PLACES = {PORTAL: (0.24, -0.08, -0.17), HEPATIC: (0.33, 0.06, 0.36)}
"""Where each root usually lies, in LPS from the liver's centroid. The unit is the cube root of the liver's volume."""
_SPREAD = 0.25
"""How far from there it may well be, in that unit."""
_DEPTH_MM, _FADE_MM = (-10, 25), 20
"""Between these depths under the liver's surface, a place's score falls by e for each `_FADE_MM`."""
_SECOND_RADIUS_MM, _SECOND_DEPTH_MM, _SECOND_APART_MM = 2.5, 3.0, 30.0
_SLIDE_MM, _SLIDE_RADIUS = 20.0, 0.55
"""From its thickest place, a root moves outwards by up to this far, while the vessel keeps this share of its radius."""
_PULL_MM = 10.0
"""In that move, being in the usual place counts as being this much less deep."""
_OUTLETS_MM, _OUTLET_RADIUS_MM, _OUTLET_DEPTH_MM = 35.0, 2.0, 3.0
"""Within this distance of the hepatic root, another vein this thick that comes this near the surface leaves there."""
_OUTLET_WITHOUT_CAVA_MM = 6.5
"""A thicker root is the cava itself, which the veins join within the mask."""


@dataclass(frozen=True)
class Vessels:
    """The voxels of one vessel mask, without its specks, in C order."""

    voxels: Array
    points: Array
    """In LPS."""
    radii: Array
    """Each voxel's distance to the vessel's wall, in millimetres."""
    pieces: Array
    """The number of each voxel's 26-connected piece."""
    piece_ml: Array
    """By piece number."""
    walled: Array
    """The numbers of the voxels that are in the liver, though not in its mask."""

    @staticmethod
    def of(mask: Array, anatomy: Anatomy) -> "Vessels":
        bits, grid = Bits.of(mask), anatomy.grid
        _, lengths, owners = (parts := Components.of(bits)).listed()
        pieces, piece_ml = owners.repeat(lengths), parts.measure().sizes * grid.voxel_ml
        is_kept = piece_ml[pieces] >= SPECK_ML
        voxels, box = bits.voxels()[is_kept], bits.box(margin=1) or (slice(0, 1),) * 3
        radii = distances(bits.crop(box), grid.spacing)[tuple((voxels - corner(box)).T)]
        walled = Walls.of(voxels, mask, anatomy).numbers
        return Vessels(voxels, grid.world(voxels), radii.astype(float), pieces[is_kept], piece_ml, walled)

    def apart(self, voxel: int) -> Array:
        """Each voxel's distance from one of them, in millimetres."""
        return np.linalg.norm(self.points - self.points[voxel], axis=1)

    def parts(self, some: Array) -> Array:
        """For some of the voxels, in order, the number of the connected part that each is in without the others."""
        voxels = self.voxels[some] - self.voxels[some].min(axis=0)
        mask = np.zeros(voxels.max(axis=0) + 1, bool)
        mask[tuple(voxels.T)] = True
        _, lengths, owners = Components.of(Bits.of(mask)).listed()
        return owners.repeat(lengths)


def find_roots(vessels: Vessels, anatomy: Anatomy, kinds: tuple[str, ...]) -> dict[str, list[int]]:
    """For each kind of vein in a mask, the voxels that are its roots, the main one first.

    A root is a thick place in a large piece, at or beyond the liver's surface. The usual anatomy tips the balance.
    Of two kinds, the less certain needs all of this and its usual place too, or it is left out.
    """
    cells, grid = anatomy.coarse
    filled = np.pad(cells, 1)
    filled[tuple(np.rint(grid.index(vessels.points[vessels.walled])).astype(int).T + 1)] = True
    field = signed_distance(filled, grid.spacing)
    depths = -ndimage.map_coordinates(field, grid.index(vessels.points).T + 1, order=1, mode="nearest")
    depths -= vessels.radii + grid.spacing.mean()
    scores = vessels.radii**2 * vessels.piece_ml[vessels.pieces] ** 0.25 * np.exp(-depths.clip(*_DEPTH_MM) / _FADE_MM)
    inside = Bits.of(cells).voxels()
    offsets = (vessels.points - grid.world(inside.mean(axis=0))) / np.cbrt(len(inside) * grid.voxel_ml * 1000)
    usual = {kind: np.exp(-np.square((offsets - _USUAL_PLACES[kind]) / _SPREAD).sum(axis=1) / 2) for kind in kinds}
    ranked = {kind: scores * (0.25 + usual[kind]) for kind in kinds}
    first = max(kinds, key=lambda kind: ranked[kind].max())
    found = {first: int(ranked[first].argmax())}
    for kind in set(kinds) - {first}:
        is_fit = (vessels.radii >= _SECOND_RADIUS_MM) & (depths <= _SECOND_DEPTH_MM)
        is_fit &= (usual[kind] > np.maximum(usual[first], 0.3)) & (vessels.apart(found[first]) >= _SECOND_APART_MM)
        if is_fit.any():
            found[kind] = int((ranked[kind] * is_fit).argmax())
    roots = {kind: [_outermost(vessels, root, depths - _PULL_MM * usual[kind])] for kind, root in found.items()}
    if HEPATIC in roots and vessels.radii[found[HEPATIC]] < _OUTLET_WITHOUT_CAVA_MM:
        is_fit = (vessels.radii >= _OUTLET_RADIUS_MM) & (depths <= _OUTLET_DEPTH_MM)
        is_fit &= usual[HEPATIC] > usual.get(PORTAL, 0)
        roots[HEPATIC] += _other_outlets(vessels, roots[HEPATIC][0], is_fit)
    return roots


def _outermost(vessels: Vessels, root: int, depths: Array) -> int:
    """The least deep place of the same vessel near a root."""
    near = np.flatnonzero((vessels.apart(root) <= _SLIDE_MM) & (vessels.radii >= _SLIDE_RADIUS * vessels.radii[root]))
    parts = vessels.parts(near)
    near = near[parts == parts[np.searchsorted(near, root)]]
    return int(near[depths[near].argmin()])


def _other_outlets(vessels: Vessels, root: int, is_fit: Array) -> list[int]:
    """Where the mask has no cava, each hepatic vein leaves by itself, even if it touches another one elsewhere."""
    near = np.flatnonzero(vessels.apart(root) <= _OUTLETS_MM)
    parts = vessels.parts(near)
    others = set(parts[is_fit[near]].tolist()) - {parts[np.searchsorted(near, root)]}
    places = (near[(parts == part) & is_fit[near]] for part in sorted(others))
    return [int(own[np.argmin(vessels.apart(root)[own] - 2 * vessels.radii[own])]) for own in places]
