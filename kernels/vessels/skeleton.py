"""Curve skeletons, by peeling simple voxels from each of six sides in turn.

A voxel is simple if removing it changes no component, tunnel or cavity (Bertrand and Malandain, 1994). Words
that are peeled at once are never neighbours, so the result is the same on every device and thread count.
"""

from typing import Any

import numpy as np

from ..backend.device import device_of, get_device
from ..backend.vocabulary import Array, Crew, atomic_or, cpu_kernel, items, lowest_bit
from ..masks.bits import Bits

_WORDS_A_TEAM = 10_000


def _where(condition: Array) -> int:
    """Part of a 3×3×3 neighbourhood, in which the voxel at (z, y, x) is bit 9z + 3y + x."""
    return sum(1 << int(bit) for bit in np.flatnonzero(condition))


_OFFSETS = np.indices((3, 3, 3)) - 1
_STEPS = np.abs(_OFFSETS).sum(axis=0)
_AROUND, _FACES, _FACES_AND_EDGES = _where(_STEPS > 0), _where(_STEPS == 1), _where((_STEPS == 1) | (_STEPS == 2))
_NOT_FIRST_Y, _NOT_LAST_Y = _where(_OFFSETS[1] > -1), _where(_OFFSETS[1] < 1)
_NOT_FIRST_X, _NOT_LAST_X = _where(_OFFSETS[2] > -1), _where(_OFFSETS[2] < 1)
_EVEN = np.uint64(0x5555555555555555)

# A side, and the layer behind a voxel on that side. A voxel with nothing behind it is left for another side,
# or else a ribbon one voxel thick would be eaten away along its length. What is left at the end has no side.
_SIDES = [
    (tuple(sign * int(axis == n) for n in range(3)), _where(_OFFSETS[axis] == -sign))
    for axis in (1, 2, 0)
    for sign in (-1, 1)
]
_NO_SIDE = [((0, 0, 0), _AROUND)]


def skeletonize(mask: Array) -> Array:
    """Thin a mask to its centrelines, one voxel thick.

    They keep the mask's 26-connected pieces, tunnels and cavities; a cavity keeps a shell. Thinning counts voxels, not
    millimetres, and everything beyond the volume is background.

    Args:
        mask: A 3-D array, in which every voxel that is not zero counts.

    Returns:
        A boolean mask of the same shape.

    >>> tube = np.zeros((20, 5, 5), bool)
    >>> tube[:, 1:4, 1:4] = True
    >>> np.argwhere(skeletonize(tube)[10]).tolist()
    [[2, 2]]
    """
    bits = Bits.of(mask)
    if not (box := bits.box()):
        return bits.unpack()
    thinned = skeleton(bits.crop(box).on_host())
    return Bits(device_of(mask).xp.asarray(thinned.words), thinned.width).unpack_into(bits.shape, box)


def skeleton(bits: Bits) -> Bits:
    """As `skeletonize`, for a mask on the host."""
    if axes := bits.wider_axes():
        return skeleton(bits.transposed(axes)).transposed(axes)
    device, padded = get_device("cpu"), _padded(bits)
    words, strides = padded.reshape(-1), _strides(padded)
    untested, exposed = words.copy(), np.zeros(words.shape, np.uint64)
    # Words whose three indices are alike in being odd or even are never neighbours.
    parities = [np.arange(n, dtype=np.uint8) % 2 for n in padded.shape]
    filled = np.flatnonzero(words)
    kinds = (parities[0][:, None, None] * 4 + parities[1][:, None] * 2 + parities[2]).reshape(-1)[filled]
    groups = [filled[kinds == kind] for kind in range(8)]
    for sides in (_SIDES, _NO_SIDE):
        changed = np.ones(1, np.uint8)
        while changed[0]:
            changed[0] = 0
            active = [group[(words[group] & untested[group]) != 0] for group in groups]
            listed = np.concatenate(active)
            teams = device.teams(len(listed) // _WORDS_A_TEAM)
            if teams == 1:  # one thread takes the groups in turn by itself
                active = [listed]
            for side, behind in sides:
                device.launch(_expose, teams, words, untested, listed, strides, side, exposed)
                for group in filter(len, active):
                    device.launch(_peel, teams, words, untested, exposed, group, strides, behind, changed)
            exposed[listed] = 0
    return _unpadded(padded, bits.width)


def ends(bits: Bits) -> Bits:
    """The voxels that have at most one neighbour."""
    device, padded = get_device("cpu"), _padded(bits)
    out = np.zeros(padded.shape, np.uint64)
    device.launch(_find_ends, device.teams(len(bits.rows)), padded.reshape(-1), _strides(padded), out.reshape(-1))
    return _unpadded(out, bits.width)


def _padded(bits: Bits) -> Array:
    words = np.zeros(tuple(n + 2 for n in bits.words.shape), np.uint64)
    words[1:-1, 1:-1, 1:-1] = bits.words
    return words


def _unpadded(words: Array, width: int) -> Bits:
    return Bits(words[1:-1, 1:-1, 1:-1].copy(), width)


def _strides(words: Array) -> tuple[int, int]:
    return words.shape[1] * words.shape[2], words.shape[2]


@cpu_kernel
def _expose(crew: Crew, words: Array, untested: Array, listed: Array, strides: Any, side: Any, exposed: Array) -> None:
    """Mark the voxels that are open to one side, unless they have been tested since their neighbours changed."""
    step = side[0] * strides[0] + side[1] * strides[1] + side[2]
    for n in items(crew, listed.size):
        at = listed[np.uint64(n)]
        word, cover = words[np.uint64(at)], words[np.uint64(at + step)] if step else np.uint64(0)
        if side[2] > 0:
            cover = word >> np.uint64(1) | cover << np.uint64(63)
        elif side[2] < 0:
            cover = word << np.uint64(1) | cover >> np.uint64(63)
        exposed[np.uint64(at)] = word & untested[np.uint64(at)] & ~cover


@cpu_kernel
def _peel(
    crew: Crew, words: Array, untested: Array, exposed: Array, listed: Array, strides: Any, behind: int, changed: Array
) -> None:
    """Remove the exposed voxels that may go: in each word the even ones, and then the odd."""
    for n in items(crew, listed.size):
        at = listed[np.uint64(n)]
        todo, gone = exposed[np.uint64(at)], np.uint64(0)
        while todo:
            marked = todo & _EVEN if todo & _EVEN else todo
            todo ^= marked
            gone |= _peel_word(words, untested, exposed, at, strides, marked, behind)
        if gone:
            _retest(words, untested, at, strides, gone | gone << np.uint64(1) | gone >> np.uint64(1))
            _retest(words, untested, at - 1, strides, gone << np.uint64(63))
            _retest(words, untested, at + 1, strides, gone >> np.uint64(63))
            if not changed[0]:
                changed[0] = 1


def _peel_word(words: Array, untested: Array, exposed: Array, at: int, strides: Any, marked: Any, behind: int) -> Any:
    """An end stays, but not a voxel that has only just become one: that would grow a spur from every bump."""
    gone = kept = np.uint64(0)
    while marked:
        bit = lowest_bit(marked)
        voxel = np.uint64(1) << np.uint64(bit)
        marked ^= voxel
        around = _neighbours(words, at, strides, bit)
        if around & behind:
            if _is_simple(around) if around & (around - 1) else _neighbours(exposed, at, strides, bit) & ~around != 0:
                gone |= voxel
            else:
                kept |= voxel
    untested[np.uint64(at)] &= ~kept
    words[np.uint64(at)] &= ~gone
    return gone


def _retest(words: Array, untested: Array, at: int, strides: Any, voxels: Any) -> None:
    if voxels:
        for k in range(-1, 2):
            for j in range(-1, 2):
                near = at + k * strides[0] + j * strides[1]
                if voxels & words[np.uint64(near)] & ~untested[np.uint64(near)]:
                    atomic_or(untested, near, voxels)


def _neighbours(words: Array, at: int, strides: Any, bit: int) -> Any:
    around = 0
    for k in range(3):
        for j in range(3):
            near = at + (k - 1) * strides[0] + (j - 1) * strides[1]
            word = words[np.uint64(near)]
            if bit == 0:
                three = word << np.uint64(1) | words[np.uint64(near - 1)] >> np.uint64(63)
            elif bit == 63:
                three = word >> np.uint64(62) | words[np.uint64(near + 1)] << np.uint64(2)
            else:
                three = word >> np.uint64(bit - 1)
            around |= np.int64(three & np.uint64(7)) << (9 * k + 3 * j)
    return around & _AROUND


def _is_simple(around: int) -> bool:
    """Whether the neighbours are one 26-connected piece, and the open faces lie in one 6-connected piece."""
    faces, air = ~around & _FACES, ~around & _FACES_AND_EDGES
    solid = around & _FACES if around & _FACES else around
    piece, gap = _touching(solid & -solid, around), _facing(faces & -faces, air)
    while True:
        wider_piece, wider_gap = (
            _touching(_touching(piece, around), around),
            _facing(_facing(_facing(gap, air), air), air),
        )
        if (wider_piece == around) & (wider_gap & faces == faces):
            return faces != 0
        if (wider_piece == piece) & (wider_gap == gap):
            return False
        piece, gap = wider_piece, wider_gap


def _touching(piece: int, within: int) -> int:
    piece |= _beside_in_x(piece)
    piece |= _beside_in_y(piece)
    return (piece | piece << 9 | piece >> 9) & within


def _facing(piece: int, within: int) -> int:
    return (piece | _beside_in_x(piece) | _beside_in_y(piece) | piece << 9 | piece >> 9) & within


def _beside_in_x(piece: int) -> int:
    return piece << 1 & _NOT_FIRST_X | piece >> 1 & _NOT_LAST_X


def _beside_in_y(piece: int) -> int:
    return piece << 3 & _NOT_FIRST_Y | piece >> 3 & _NOT_LAST_Y


@cpu_kernel
def _find_ends(crew: Crew, words: Array, strides: Any, out: Array) -> None:
    for at in items(crew, words.size):
        left = words[at]
        while left:
            bit = lowest_bit(left)
            left &= left - np.uint64(1)
            around = _neighbours(words, at, strides, bit)
            if not around & (around - 1):
                out[at] |= np.uint64(1) << np.uint64(bit)
