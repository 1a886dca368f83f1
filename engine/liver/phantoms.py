"""Generated livers with vessels and lesions, so that the workspace can be tried without patient data."""

from collections.abc import Iterator

import numpy as np

from ...storage.grid import ZYX_TO_LPS, Array, Grid
from ..volumes.phantoms import phantom
from ..volumes.strokes import stroke

_SHAPE, _SPACING = np.array([96, 208, 272]), np.array([1.6, 1.25, 1.25])
_VESSEL_HU, _LESION_HU, _BRIGHT_HU = 75, -50, 145
_GAP_MM = 3.0
_TREES = {"portal": ((-2, 6, -30), (-0.9, -0.25, 0.35), 5.5), "hepatic": ((-22, 22, 46), (-0.55, -0.45, -0.6), 5.0)}
"""Each root in LPS millimetres, the direction of its trunk, and its radius."""


def liver_phantom(seed: int) -> tuple[Grid, Array, dict[str, Array]]:
    """A scan and its masks. As a model might, the masks leave gaps in the vessels and miss the smallest lesion."""
    rng, steps = np.random.default_rng(seed), ZYX_TO_LPS * _SPACING
    image, labels = phantom(grid := Grid.of(_SHAPE, steps, -steps @ (_SHAPE - 1) / 2), seed)
    image[labels == 2] -= _LESION_HU  # its own lesion lies where the vessels will
    masks = {"liver": (labels == 1) | (labels == 2)}
    masks |= {name: np.zeros(grid.shape, bool) for name in ("tumor", *_TREES)}

    def drawn(points: list[Array], radius_mm: float) -> Array:
        box, where = stroke(grid, np.rint(grid.index(points)).astype(int).clip(0, _SHAPE - 1), radius_mm)
        (mask := np.zeros(grid.shape, bool))[box] = where
        return mask

    for name, (root, direction, radius) in _TREES.items():
        vessel, gaps = masks[name], np.zeros(grid.shape, bool)
        for n, (start, stop, own) in enumerate(_branches(np.array(root, float), np.array(direction), radius, rng)):
            vessel |= drawn([start, stop], own) & (masks["liver"] | (n == 0))
            if n == 3:
                gaps = _slab(grid, (start + stop) / 2, stop - start, own + 2)
        image[vessel & (image < _BRIGHT_HU)] += _VESSEL_HU
        vessel &= ~gaps
    middle = grid.world(np.argwhere(masks["liver"]).mean(axis=0))[0]
    places = [((-40, -18, 6), 13), ((-8, 22, -34), 7), ((4, -40, 8), 6)]
    for n, (offset, radius) in enumerate(places):
        lesion = drawn(list(middle + offset + rng.uniform(-4, 4, (2, 3))), radius) & masks["liver"]
        lesion &= ~(masks["portal"] | masks["hepatic"])
        image[lesion] += _LESION_HU
        masks["tumor"] |= lesion & (n < len(places) - 1)
    return grid, image, masks


def _branches(
    start: Array, direction: Array, radius: float, rng: np.random.Generator
) -> Iterator[tuple[Array, Array, float]]:
    """The two ends and the radius of a trunk, and then of everything that grows from it."""
    direction = direction / np.linalg.norm(direction)
    yield start, (stop := start + direction * (11 + 3.5 * radius)), radius
    if radius > 1.8:
        aside = np.cross(direction, rng.standard_normal(3))
        for sign in (1, -1):
            yield from _branches(stop, direction + sign * 0.75 * aside / np.linalg.norm(aside), 0.72 * radius, rng)


def _slab(grid: Grid, centre: Array, direction: Array, radius_mm: float) -> Array:
    """A disc of voxels that cuts across a vessel."""
    box, _ = stroke(grid, np.rint(grid.index(centre)).astype(int).clip(0, _SHAPE - 1), radius_mm)
    (mask := np.zeros(grid.shape, bool))[box] = True
    offsets = grid.world(np.argwhere(mask)) - centre
    mask[mask.copy()] = np.abs(offsets @ direction) / np.linalg.norm(direction) < _GAP_MM / 2
    return mask
