"""A stand-in for CuPy over host memory, so that Numba's simulator can run the real CUDA launchers.

It is as strict as CuPy about mixing host and device arrays, and offers only functions that CuPy has.
"""

import os
import sys
import types
from contextlib import nullcontext
from functools import cache

import numpy as np

FUNCTIONS = "asarray ascontiguousarray empty empty_like zeros ones full cumsum flatnonzero concatenate"
LAUNCHED = set()


class DeviceArray(np.ndarray):
    __cuda_array_interface__ = None

    def get(self):
        return self.view(np.ndarray).copy()

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        assert not any(type(value) is np.ndarray and value.ndim for value in inputs), "a host array met a device array"
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        return result.view(DeviceArray) if isinstance(result, np.ndarray) else result

    def __array_function__(self, function, *_):
        raise AssertionError(f"numpy.{function.__name__} was given a device array")


def _plain(value):
    if type(value) is list:
        return list(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, DeviceArray) else value


def _wrap(name):
    def function(*args, **options):
        result = getattr(np, name)(*map(_plain, args), **options)
        if name.startswith("empty"):
            result.view(np.uint8)[...] = 0xA5
        return result.view(DeviceArray)

    return function


@cache
def install():
    assert os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    cupy.ndarray = DeviceArray
    cupy.cuda = types.SimpleNamespace(
        get_current_stream=lambda: types.SimpleNamespace(ptr=0),
        Stream=lambda non_blocking: nullcontext(),
        runtime=types.SimpleNamespace(memGetInfo=lambda: (2**36, 2**36)),
    )
    for name in FUNCTIONS.split():
        setattr(cupy, name, _wrap(name))

    from ctprep.kernels.backend import cuda

    launch = cuda.Cuda.launch

    def checked_launch(self, body, teams, *args):
        for arg in args:
            assert not isinstance(arg, np.ndarray) or (isinstance(arg, DeviceArray) and arg.flags.c_contiguous)
        LAUNCHED.add(body)
        launch(self, body, teams, *map(_plain, args))

    cuda.LANES, cuda.MAX_TEAMS, cuda.Cuda.launch = 3, 2, checked_launch
