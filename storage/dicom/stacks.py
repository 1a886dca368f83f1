"""Geometry: the frames of one series to stacks of slices, and a stack to its grid."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ..grid import Array, Grid
from .parts import Part

MIN_SLICES = 3
SAME_POSITION_MM = 0.01
ROUNDING_MM = 0.11
"""Positions rounded to one decimal are at most this far from their regular grid."""
_SAME_COSINE = 2e-3
_SAME_SPACING = 1e-3
_LOST_RATIO, _HOLE_RATIO = 1.6, 2.5
_LOST_SHARE = 0.03
_KEY_SHARE = 0.2
_SEAM_SLICES = 2
"""Consecutive acquisitions may share this many positions, and still be one volume."""
_SEAM_SECONDS = 45
_WINDOW = 5
_WIDEST_STEP = 12
"""In units of the usual step: wider is a hole, however many such steps follow each other."""


class NotAVolume(Exception):
    """The cause and the remedy."""


def normal(part: Part) -> Array:
    vector = np.cross(part.orientation[:3], part.orientation[3:])
    return vector / (np.linalg.norm(vector) or 1)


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
    blocks: dict[tuple[str, str], list[int]] = {}
    for n, (number, acquisition) in enumerate(zip(frames["part"], frames["acquisition"].astype(str), strict=True)):
        blocks.setdefault((parts[number].variant, acquisition), []).append(n)
    runs = [run for members in blocks.values() for run in _passes(everything[members], depth, frames)]
    variants = np.array([parts[number].variant for number in frames["part"].tolist()])
    reach = _LOST_RATIO * max(part.thickness, float(np.median(steps[steps > SAME_POSITION_MM])))
    stacks = _by_variant(variants, depth) or _seamed(_joined(_joined(runs, depth, reach), depth), depth, frames["time"])
    is_whole = any(len(stack) == _levels(depth).max() + 1 and not _repeats(depth[stack]) for stack in stacks)
    if not is_whole or len(stacks[0]) == len(stacks[-1]) < max(map(len, stacks)):  # the latter: two stops of a cine
        stacks = _by_visit(frames, depth) or stacks
    if not _repeats(depth) and min(map(len, stacks)) < MIN_SLICES:  # the numbers say nothing about the order
        stacks = [everything]
    return [frames[stack[np.argsort(depth[stack], kind="stable")]] for stack in stacks]


def _by_variant(variants: Array, depth: Array) -> list[Array]:
    """A stack for each, if each covers the same positions once: heartbeat phases, or energies."""
    levels, stacks = _levels(depth), [np.flatnonzero(variants == name) for name in dict.fromkeys(variants.tolist())]
    is_whole = (np.array_equal(np.sort(levels[stack]), np.arange(levels.max() + 1)) for stack in stacks)
    return stacks if len(stacks) > 1 and all(is_whole) else []


def _by_visit(frames: Array, depth: Array) -> list[Array]:
    """If every position was scanned equally often, and in a known order: a stack of first visits, of second ones..."""
    levels, stamps = _levels(depth), np.nan_to_num([frames[key] for key in ("acquisition", "time", "instance")])
    counts = np.bincount(levels)
    if not (counts.min() == counts.max() > 1 and np.diff(stamps).any(axis=0).all()):
        return []
    return list(np.argsort(levels, kind="stable").reshape(-1, counts[0]).T)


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
    levels = _levels(z)
    counts = np.bincount(levels)
    if counts.min() == counts.max() > 1:
        layers = np.argsort(levels, kind="stable").reshape(-1, counts[0]).T
        if all(abs(np.sign(np.diff(layer)).sum()) == len(layer) - 1 for layer in layers):
            return list(block[layers])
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


def grid_of(stack: Array, parts: Sequence[Part]) -> tuple[Grid, list[str]]:
    """The grid of a sorted stack, from its positions alone, and remarks on it."""
    part, positions, notes = parts[stack["part"][0]], stack["position"], []
    assert part.encoding is not None
    axes, upward = np.reshape(part.orientation, (2, 3))[::-1], normal(part)
    again = "Export the whole series again."
    if np.abs(axes @ axes.T - np.eye(2)).max() > 0.02:
        raise NotAVolume("its ImageOrientationPatient is not two perpendicular unit vectors", again)
    if min(part.spacing) <= 0:
        raise NotAVolume("its PixelSpacing is zero or negative", again)
    depth = (positions - positions[0]) @ upward
    gaps = np.diff(depth)
    direction = (positions[-1] - positions[0]) / depth[-1]
    astray = np.linalg.norm(positions - positions[0] - np.outer(depth, direction), axis=1).max()
    if astray > max(1.5 * ROUNDING_MM, min(part.spacing) / 4):
        raise NotAVolume(f"its slices do not lie along one line (one is {astray:.1f} mm off)", again)
    if np.linalg.norm(direction - upward) * depth[-1] <= 1.5 * ROUNDING_MM:
        direction = upward
    elif (tilt := np.degrees(np.arccos(1 / np.linalg.norm(direction)))) >= 0.1:
        notes.append(f"a gantry tilt of {tilt:.1f}° was corrected")
    step, slices = depth[-1] / len(gaps), None
    if np.abs(depth - step * np.arange(len(depth))).max() > min(ROUNDING_MM, step / 4):
        step = float(np.quantile(gaps, 0.25, method="higher" if len(gaps) > 3 else "lower"))
        notes.append(_uneven(depth, step, [parts[n].thickness for n in stack["part"]]))
        slices = depth / step
    in_plane = axes / np.linalg.norm(axes, axis=1, keepdims=True) * np.array(part.spacing)[:, None]
    shape = (len(stack), part.encoding.rows, part.encoding.columns)
    return Grid.of(shape, np.column_stack([direction * step, *in_plane]), positions[0], slices), notes


def _uneven(depth: Array, step: float, thicknesses: list[float]) -> str:
    """Tell a change of step from a lost slice, and that from a hole, by the steps on either side."""
    gaps, lost = np.diff(depth), []
    for n, (gap, pair) in enumerate(zip(gaps, pairwise(thicknesses), strict=True)):
        sides = gaps[max(n - _WINDOW, 0) : n], gaps[n + 1 : n + 1 + _WINDOW]
        usual = max(np.sort(side)[(len(side) - 1) // 2] for side in sides if len(side))
        usual = max(usual, max(pair) if max(pair) > min(thicknesses) else 0)
        if gap > _HOLE_RATIO * usual or gap > _WIDEST_STEP * step:
            cause = f"slices are missing: there is a hole of {gap:.1f} mm after slice {n + 1} of {len(depth)}"
            raise NotAVolume(cause, "Export the whole series again.")
        lost += [n + 1] if gap > _LOST_RATIO * usual else []
    if len(lost) > max(2, _LOST_SHARE * len(depth)):
        raise NotAVolume(f"slices are missing in {len(lost)} places", "Export the whole series again.")
    if lost:
        return f"a missing slice was interpolated after slice {' and '.join(map(str, lost))} of {len(depth)}"
    return f"uneven steps of {gaps.min():.3g} to {gaps.max():.3g} mm were interpolated from the true positions"
