"""Kernels on the CPU: compiled without the GIL, one team to a call, spread over a thread pool.

A pool of our own, unlike `prange`, is safe to enter from several threads and after a fork, and compiles in
a fraction of the time.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils, types
from numba.extending import intrinsic

from . import teams
from .compiling import Compiler
from .device import get_threads, spread
from .teams import Body

_TEAMS_PER_THREAD = 4

# Kernels never allocate, so reference counting is off. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            data = context.make_array(array)(context, builder, args[0]).data
            return builder.atomic_rmw(operation, builder.gep(data, [args[1]]), args[2], "monotonic")

        return array.dtype(array, types.int64, array.dtype), generate

    return update


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def _lowest_bit(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


def _lanes(count: int) -> range:
    """Unsigned, which spares the test for a negative index that would keep a loop from vectorising."""
    return range(np.uint64(max(count, 0)))


_helper = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)

compiler = Compiler(
    binding.get_host_cpu_name() + binding.get_host_cpu_features().flatten(),
    {
        teams.lanes: _helper(_lanes),
        teams.atomic_add: _atomic("add"),
        teams.atomic_min: _atomic("min"),
        teams.count_bits: _count_bits,
        teams.lowest_bit: _lowest_bit,
    },
    _helper,
    lambda body, cached: numba.njit(nogil=True, cache=cached, **_OPTIONS)(body),
)


class Cpu:
    is_gpu = False
    xp: Any = np

    def teams(self, tasks: int) -> int:
        threads = get_threads()
        return 1 if threads == 1 else max(1, min(tasks, threads * _TEAMS_PER_THREAD))

    def launch(self, body: Body, teams: int, *args: Any) -> None:
        compiled = compiler.get(body, args)
        spread(lambda team: compiled((team, teams), *args), teams)
