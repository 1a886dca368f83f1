"""Sort the frames of one series into the stacks that were acquired."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...grid import Array
from ..parts import Part
from .losses import LOST_RATIO
from .stacks import MIN_SLICES, ROUNDING_MM, SAME_POSITION_MM, normal

_SAME_COSINE = 2e-3
_SAME_SPACING = 1e-3
_KEY_SHARE = 0.2
_SEAM_SLICES = 2
"""Consecutive acquisitions may share this many positions, and still be one volume."""
_SEAM_SECONDS = 45


def by_plane(frames: Array, parts: Sequence[Part]) -> list[Array]:
    """Frames of one size, spacing and orientation; the largest group first."""
    groups: list[tuple[Array, list[int]]] = []
    for number in np.unique(frames["part"]).tolist():
        part = parts[number]
        assert part.encoding is not None
        plane = np.array([part.encoding.rows, part.encoding.columns, *part.spacing, *part.orientation])
        slack = np.array([0, 0, *np.abs(part.spacing) * _SAME_SPACING, *[_SAME_COSINE] * 6])
        home = next((members for first, members in groups if (np.abs(plane - first) <= slack).all()), None)
        groups.append((plane, [number])) if home is None else home.append(number)
    return sorted((frames[np.isin(frames["part"], members)] for _, members in groups), key=len, reverse=True)


def _levels(depth: Array) -> Array:
    """Number the distinct positions, from the lowest."""
    order, levels = np.argsort(depth, kind="stable"), np.empty(len(depth), int)
    levels[order] = np.cumsum(np.diff(depth[order], prepend=depth.min()) > SAME_POSITION_MM)
    return levels


def _repeats(depth: Array) -> bool:
    return _levels(depth).max() + 1 < len(depth)


def _layers(depth: Array) -> list[Array]:
    """The first frame at every position, the second, and so on; none unless all positions repeat equally often."""
    levels = _levels(depth)
    counts = np.bincount(levels)
    return list(np.argsort(levels, kind="stable").reshape(-1, counts[0]).T) if counts.min() == counts.max() > 1 else []


def drop_copies(frames: Array, parts: Sequence[Part]) -> tuple[Array, Array]:
    """The frames without copies; and pairs of a kept frame and its copy, for the reader to compare in full."""
    levels = _levels(frames["position"] @ normal(parts[frames["part"][0]]))
    if levels.max() + 1 == len(frames):
        return frames, np.empty((0, 2), frames.dtype)
    kept: dict[tuple[object, ...], list[int]] = {}
    pairs = []
    for n in np.argsort(frames["damaged"], kind="stable").tolist():
        frame, part = frames[n], parts[int(frames["part"][n])]
        peers = kept.setdefault((levels[n], part.variant, str(frame["acquisition"]), str(frame["time"])), [])
        for peer in peers:
            comparable = parts[frames["part"][peer]].encoding == part.encoding and not frame["damaged"]
            marks = ("sample",) if comparable else ("uid",) if frame["damaged"] else ("uid", "instance")
            if any(frame[mark] == frames[mark][peer] for mark in marks):
                pairs += [] if frame["damaged"] else [(peer, n)]
                break
        else:
            peers.append(n)
    return frames[sorted(n for peers in kept.values() for n in peers)], frames[np.array(pairs, int).reshape(-1, 2)]


def drop_key_images(frames: Array, parts: Sequence[Part]) -> Array:
    """A viewer may save a marked copy of a slice into its series."""
    is_original = np.array([parts[number].original for number in frames["part"].tolist()])
    if not 0 < (~is_original).sum() < _KEY_SHARE * len(frames):
        return frames
    levels = _levels(frames["position"] @ normal(parts[frames["part"][0]]))
    return frames[is_original | ~np.isin(levels, levels[is_original])]


def split(frames: Array, parts: Sequence[Part]) -> list[Array]:
    """Parallel frames to the stacks that were acquired, in that order. Each is sorted along the normal."""
    frames = frames[np.lexsort([np.nan_to_num(frames[key]) for key in ("instance", "time", "acquisition")])]
    part = parts[frames["part"][0]]
    depth, everything = frames["position"] @ normal(part), np.arange(len(frames))
    steps = np.diff(np.sort(depth))
    if np.ptp(depth) <= SAME_POSITION_MM:
        return [frames]
    if not _repeats(depth) and np.ptp(steps) <= 2 * ROUNDING_MM and steps.mean() > 0.75 * part.thickness:
        return [frames[np.argsort(depth)]]
    variants = np.array([parts[number].variant for number in frames["part"].tolist()])
    reach = LOST_RATIO * max(part.thickness, float(np.median(steps[steps >= min(steps.max(), SAME_POSITION_MM)])))
    runs = [run for block in _blocks(variants, frames["acquisition"]) for run in _passes(block, depth, frames)]
    runs = _turned(_joined(runs, depth, reach), depth, frames, variants)
    stacks = _by_variant(variants, depth) or _seamed(_joined(runs, depth), depth, frames["time"])
    positions = _levels(depth).max() + 1
    is_whole = any(len(stack) == positions and not _repeats(depth[stack]) for stack in stacks)
    if not is_whole or len(stacks[0]) == len(stacks[-1]) < max(map(len, stacks)):  # the latter: two stops of a cine
        stacks = _by_visit(frames, depth) or stacks
    if not _repeats(depth) and min(map(len, stacks)) < MIN_SLICES:  # the numbers say nothing about the order
        stacks = [everything]
    return [frames[stack[np.argsort(depth[stack], kind="stable")]] for stack in stacks]


def _blocks(variants: Array, acquisitions: Array) -> list[Array]:
    """The frames of each acquisition and variant. A variant that comes back starts anew, unless they alternate."""
    spells = np.cumsum(variants != np.roll(variants, 1))
    spells *= spells[-1] * MIN_SLICES < len(variants)
    blocks: dict[object, list[int]] = {}
    for n, key in enumerate(zip(variants.tolist(), acquisitions.astype(str), spells.tolist(), strict=True)):
        blocks.setdefault(key, []).append(n)
    return list(map(np.array, blocks.values()))


def _turned(runs: list[Array], depth: Array, frames: Array, variants: Array) -> list[Array]:
    """Where the couch turns back, the slice at the turn goes with the run whose step it keeps.

    If it keeps the step of both, the headers decide. If they do not, it goes with neither.
    """
    for n in range(1, len(runs)):
        if len(runs[n - 1]) > MIN_SLICES and len(runs[n]) >= MIN_SLICES:
            around = np.concatenate([runs[n - 1][-3:], runs[n][:2]])
            usual, last, turn, back = np.diff(depth[around])
            if usual * back < 0 and abs(turn - back) <= SAME_POSITION_MM:
                is_even = abs(last - usual) <= SAME_POSITION_MM
                side = _side(frames[around[1:4]], variants[around[1:4]]) if is_even else 1
                runs[n] = np.concatenate([runs[n - 1][-1:], runs[n]]) if side > 0 else runs[n]
                runs[n - 1] = runs[n - 1] if side < 0 else runs[n - 1][:-1]
    return runs


def _side(three: Array, variants: Array) -> int:
    """-1 if the middle frame was taken together with the one before it, 1 if with the one after it, 0 if unknown."""
    breaks = [np.abs(np.diff(three[key])) for key in ("acquisition", "time", "instance")]
    for before, after in [variants[1:] != variants[:-1], *breaks]:
        if after > 1.5 * before or before > 1.5 * after:
            return -1 if after > before else 1
    return 0


def _by_variant(variants: Array, depth: Array) -> list[Array]:
    """A stack for each, if each covers the same positions once: heartbeat phases, or energies."""
    levels, stacks = _levels(depth), [np.flatnonzero(variants == name) for name in dict.fromkeys(variants.tolist())]
    is_whole = (np.array_equal(np.sort(levels[stack]), np.arange(levels.max() + 1)) for stack in stacks)
    return stacks if len(stacks) > 1 and all(is_whole) else []


def _by_visit(frames: Array, depth: Array) -> list[Array]:
    """If every position was scanned equally often, and in a known order: a stack of first visits, of second ones..."""
    stamps = np.nan_to_num([frames[key] for key in ("acquisition", "time", "instance")])
    return _layers(depth) if np.diff(stamps).any(axis=0).all() else []


def _joined(runs: list[Array], depth: Array, reach: float = np.inf) -> list[Array]:
    """A run goes on from the stack before it, unless they overlap or it starts out of `reach` of where that ended."""
    stacks = runs[:1]
    for run in runs[1:]:
        if abs(depth[run[0]] - depth[stacks[-1][-1]]) <= reach and not _overlap(depth[stacks[-1]], depth[run]):
            stacks[-1] = np.concatenate([stacks[-1], run])
        else:
            stacks.append(run)
    return stacks


def _overlap(a: Array, b: Array) -> bool:
    return bool(min(a.max(), b.max()) >= max(a.min(), b.min()) - SAME_POSITION_MM)


def _seamed(stacks: list[Array], depth: Array, times: Array) -> list[Array]:
    """All the stacks as one, if each only just overlaps those before it and then goes on."""
    whole = stacks[0]
    for stack in stacks[1:]:
        low, high, z = depth[whole].min(), depth[whole].max(), depth[stack]
        margin = np.ptp(z) / len(z) / 4
        rest = stack[z > high + margin] if z.mean() > high else stack[z < low - margin]
        if len(stack) - len(rest) > _SEAM_SLICES or min(len(rest), len(whole)) <= 2 * _SEAM_SLICES:
            return stacks
        if times[stack].min() - times[whole].max() > _SEAM_SECONDS:  # by then the contrast is in another phase
            return stacks
        whole = np.concatenate([whole, rest])
    return [whole]


def _passes(block: Array, depth: Array, frames: Array) -> list[Array]:
    """Tell apart passes over the same range that share an acquisition number, by the order of their frames."""
    z, stamps = depth[block], np.nan_to_num([frames["time"][block], frames["instance"][block]])
    if len(block) < 2 * MIN_SLICES or not np.diff(stamps).any(axis=0).all():
        return [block]
    runs = list(_runs(z))
    if len(runs) > 1 and all(len(run) >= MIN_SLICES for run in runs):
        return [block[run] for run in runs]
    layers = _layers(z)
    if layers and all(abs(np.sign(np.diff(layer)).sum()) == len(layer) - 1 for layer in layers):
        return [block[layer] for layer in layers]
    return [block]


def _runs(z: Array) -> Iterator[Array]:
    """Stretches that move one way, and come back to no position."""
    start, heading = 0, 0.0
    for n, step in enumerate(np.diff(z).tolist(), 1):
        if abs(step) <= SAME_POSITION_MM or step * heading < 0:
            yield np.arange(start, n)
            start, step = n, 0.0
        heading = step
    yield np.arange(start, len(z))
