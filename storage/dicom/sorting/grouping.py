"""Group frames into series and studies by their UIDs, and rejoin a series whose UIDs an anonymiser split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ...grid import Array
from ..index import Listing
from .losses import HOLE_RATIO
from .stacks import ROUNDING_MM, SAME_POSITION_MM

Key = tuple[str, str]
"""The hashed UIDs of a study and a series."""


def group_series(listing: Listing) -> tuple[dict[Key, Array], dict[str, str]]:
    """The frames of each series; and for each study that became part of another, that other study."""
    keys: dict[Key, int] = defaultdict(lambda: len(keys))
    owners = np.array([keys[part.study, part.series] for part in listing.parts], int)[listing.frames["part"]]
    ordered = listing.frames[np.argsort(owners, kind="stable")]
    series = dict(zip(keys, np.split(ordered, np.cumsum(np.bincount(owners))[:-1]), strict=False))
    links, pairs = {key: listing.part(frames[0]).links for key, frames in series.items()}, []
    for level in range(max(map(len, links.values()), default=0)):
        linked: dict[str, list[Key]] = defaultdict(list)
        for key in series:
            if links[key]:
                linked[links[key][level]].append(key)
        for pieces in linked.values():
            if len(pieces) > 1 and _are_one([series[key] for key in pieces], share_uid=level == 0):
                main, *others = sorted(pieces, key=lambda key: (-len(series[key]), key))
                series[main] = np.concatenate([series[main], *map(series.pop, others)])
                pairs += [(main[0], study) for study, _ in others if study != main[0]]
    return series, leaders(pairs)


def leaders(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each name in the pairs, the one name that stands for all that are linked to it: the earliest."""
    groups: dict[str, list[str]] = {}  # SciPy's DisjointSet would take a fifth of a second to import
    for pair in pairs:
        smaller, larger = sorted((groups.setdefault(name, [name]) for name in pair), key=len)
        if smaller is not larger:
            larger += smaller
            groups |= dict.fromkeys(smaller, larger)
    first: dict[str, str] = {}
    return {name: first.setdefault(group[0], name) for name, group in groups.items()}


def _are_one(pieces: Sequence[Array], share_uid: bool) -> bool:
    """Whether pieces that look alike are one series, and not several of the same protocol or two exports of one."""
    if max(map(len, pieces)) == 1:
        return True
    frames, owners = np.concatenate(pieces), np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
    is_placed = ~np.isnan(frames["position"][:, 0])
    frames, owners = frames[is_placed], owners[is_placed]
    if len(np.unique(owners)) < 2:  # a damaged file, or no CT
        return share_uid
    positions, numbers = frames["position"], frames["instance"]
    is_numbered = not np.isnan(numbers).any() and len(np.unique(numbers)) == len(numbers)
    if is_numbered and share_uid:
        return True
    order = np.argsort(numbers if is_numbered else positions[:, np.ptp(positions, axis=0).argmax()], kind="stable")
    steps, is_seam = np.linalg.norm(np.diff(positions[order], axis=0), axis=1), np.diff(owners[order]) != 0
    if is_numbered:
        usual = np.median(steps[steps >= min(steps.max(), SAME_POSITION_MM)])
        return bool(np.mean(steps[is_seam] <= HOLE_RATIO * usual) > 0.5)
    is_even = steps.min() > SAME_POSITION_MM and np.ptp(steps) <= 2 * ROUNDING_MM
    return bool(is_even and (share_uid or is_seam.sum() < len(pieces)))
