"""Put the planes of a structure, a SEG's frames or an RTSTRUCT's contours, on the slices of a scan."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...grid import Array, Grid
from ...volume import Volume

ON_SLICE = 0.1
"""In slices: a plane this close to a slice was drawn on it."""


class Drawing(NamedTuple):
    """One structure, placed on a scan but not yet drawn."""

    draw: Callable[[], Volume]
    planes: int
    """0 if it is empty."""
    beyond: int
    """How many of its planes lie before the first slice or after the last."""
    doubts: tuple[str, ...] = ()
    """What a person should check, as clauses about "it"."""
    misfit: str = ""
    """Why it cannot be drawn on this scan."""


def is_beyond(levels: Array, image: Grid) -> Array:
    """`levels` are planes' positions, as slice indices that may be fractional."""
    return np.abs(levels - (image.shape[0] - 1) / 2) > image.shape[0] / 2


def on_slices(levels: Array, reach: float, image: Grid) -> dict[int, int]:
    """For each slice, the nearest plane if one lies within `reach` slices of it."""
    distance = np.abs(np.arange(image.shape[0], dtype=float)[:, None] - levels)
    near = np.flatnonzero(distance.min(axis=1, initial=np.inf) <= max(reach, ON_SLICE) + 1e-3)
    chosen = {k: int(distance[k].argmin()) for k in near.tolist()}
    if not chosen and not is_beyond(levels, image).all():  # thinner than a slice, and between two
        k, n = divmod(int(distance.argmin()), len(levels))
        chosen[k] = n
    return chosen


def referred_slice(instances: Iterable[int], slices: Mapping[int, int]) -> int | None:
    """The slice that a plane refers to, if that is exactly one of this scan's."""
    found = {slices[key] for key in instances if key in slices}
    return found.pop() if len(found) == 1 else None


def by_reference(planes: Iterable[tuple[float, int | None]]) -> dict[float, int]:
    """From each plane's level, to one decimal, and the slice that it refers to: the slice for each level.

    Some writers give every plane the same reference. So references count only if planes and slices pair off.
    """
    pairs = {(round(level, 1), k) for level, k in planes if k is not None}
    return dict(pairs) if len(pairs) == len(dict(pairs)) == len({k for _, k in pairs}) else {}


def displaced(levels: Iterable[float], referred: Mapping[float, int], image: Grid) -> tuple[str, ...]:
    """A doubt, if references and coordinates put a structure on different slices."""
    most = max((abs(referred.get(round(level, 1), level) - level) for level in levels), default=0)
    doubt = f"it was put on the slices that it refers to, up to {most * image.spacing[0]:.1f} mm from its coordinates"
    return (doubt,) if most > 0.5 + ON_SLICE else ()
