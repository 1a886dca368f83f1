"""The vocabulary in which a kernel is written once for CPU and CUDA.

A kernel is run by a crew of teams, and a team is made of lanes. On the CPU a team is one call on one
thread, and its single lane walks whole rows, which the compiler vectorises. On CUDA a team is a block and
its lanes are threads, so the same rows are read coalesced. The functions below give the CPU meaning;
`native.py` and `ptx.py` substitute their own where a device needs to.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array, or a CuPy array in its place."""

Crew: TypeAlias = tuple[int, int]
"""This team's number and the number of teams: every kernel's first argument."""

Body: TypeAlias = Callable[..., Any]

ArgumentType: TypeAlias = "tuple[ArgumentType, ...] | str"
"""A tuple's members; or a NumPy type code, which for an array is followed by a colon for each axis."""

KERNELS: list[Body] = []


def kernel(body: Body) -> Body:
    """Mark an entry point that may be launched on CUDA. The tests insist on checking each one there."""
    KERNELS.append(body)
    return body


def cpu_kernel(body: Body) -> Body:
    """Mark an entry point for the CPU alone: a GPU has another schedule for this work, or is slower at it."""
    return body


def team(crew: Crew) -> int:
    """This team's number, which picks its scratch memory."""
    return crew[0]


def share(crew: Crew, count: Any) -> range:
    """The tasks of this team. All of its lanes enter each one."""
    return range(count * crew[0] // crew[1], count * (crew[0] + 1) // crew[1])


def lanes(count: Any) -> range:
    """This lane's part of a task."""
    return range(count)


def items(crew: Crew, count: Any) -> range:
    """The tasks of this lane, for work that a lane does alone."""
    return share(crew, count)


def sync() -> None:
    """Wait until the team's other lanes have got this far."""


def tally(counts: Array, index: Any) -> None:
    """Add one to a counter. On the CPU no other team may use the array."""
    counts[index] += 1


def atomic_add(array: Array, index: Any, value: Any) -> Any:
    """Add to an element that other teams also change, and return what it held."""
    old = array[index]
    array[index] = old + value
    return old


def atomic_min(array: Array, index: Any, value: Any) -> Any:
    """Lower an element that other teams also change, and return what it held."""
    old = array[index]
    array[index] = min(old, value)
    return old


def atomic_or(array: Array, index: Any, value: Any) -> Any:
    """Set bits of an element that other teams also change, and return what it held."""
    old = array[index]
    array[index] = old | value
    return old


def dot(a: Array, i: Any, b: Array, j: Any, count: int) -> Any:
    """The dot product of `count` float32 values from `a[i]` and from `b[j]`. `count` must be a constant."""
    total = a[i] * b[j]
    for n in range(1, count):
        total += a[i + n] * b[j + n]
    return total


def bits_above(values: Array, start: Any, threshold: Any) -> Any:
    """A uint64 with a bit for each of the 64 values from `values[start]`, set if it exceeds a float32."""
    word = np.uint64(0)
    for bit in range(64):
        word |= np.uint64(np.float32(values[start + bit]) > threshold) << np.uint64(bit)
    return word


def bits_changed(values: Array, start: Any) -> Any:
    """A uint64 with a bit for each of the 64 integers from `values[start]`, set if the one after it differs."""
    word = np.uint64(0)
    for bit in range(64):
        word |= np.uint64(values[start + bit] != values[start + bit + 1]) << np.uint64(bit)
    return word


def prefetch(array: Array, index: Any) -> None:
    """Hint that an element of a row will be read soon. It need not exist."""


def count_bits(word: Any) -> int:
    """The number of set bits in a uint64."""
    return int(word).bit_count()


def lowest_bit(word: Any) -> int:
    """The position of the lowest set bit of a non-zero uint64."""
    return (int(word) & -int(word)).bit_length() - 1


def leading_zeros(word: Any) -> int:
    """The number of clear bits above the highest set bit of a uint64."""
    return 64 - int(word).bit_length()


def translate(body: Body, done: dict[Body, Any], compile_helper: Callable[[Body], Any]) -> FunctionType:
    """Copy `body` so that every function it calls is one device's version.

    `done` maps plain functions to their versions, and gains those that are compiled on the way.
    """
    names = dict(body.__globals__)
    for name in body.__code__.co_names:
        helper = names.get(name)
        if isinstance(helper, FunctionType):
            if helper not in done:
                done[helper] = compile_helper(translate(helper, done, compile_helper))
            names[name] = done[helper]
    return FunctionType(body.__code__, names, body.__name__)
