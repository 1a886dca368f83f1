"""Device arrays, and the array functions."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

counts = Counter()
current = [0]
"""The last is the number of the current card."""

CREATORS = "empty empty_like zeros zeros_like ones full arange"
QUEUED = """copyto count_nonzero cumsum where clip amin amax min max sum any all
moveaxis take_along_axis diff packbits putmask"""
WAITING = "flatnonzero nonzero argwhere unique array_equal"
"""The size of the result, or the result itself, is needed on the host."""
VIEWS = "reshape view transpose squeeze"
METHODS = "astype compress copy ravel min max sum any all argmax clip cumsum fill mean round"
LACKED_OPTIONS = {"initial", "where", "like", "subok", "axes", "signature"}
"""NumPy's keywords that CuPy's functions do not take. Only `copyto` has `where`."""


def _plain(value, allow_host=False):
    if type(value) in (list, tuple):
        return type(value)(_plain(member, allow_host) for member in value)
    if isinstance(value, np.ndarray):
        if not allow_host:
            raise TypeError("a host array was mixed with a device array")
        counts["bytes to device"] += value.nbytes
    return value.memory if isinstance(value, ndarray) else value


def _wrapped(value):
    if type(value) is tuple:
        return tuple(map(_wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic | bool | int) else value


def _operands(*values):
    """CuPy makes no array from a list, or from anything else that is not a number."""
    for value in values:
        if not isinstance(value, ndarray | np.generic | int | float):
            raise TypeError(f"a {type(value).__name__} from the host was mixed with a device array")
    return values


def _operation(function, **costs):
    def call(*args, **options):
        if lacked := LACKED_OPTIONS & options.keys() - ({"where"} if function is np.copyto else set()):
            raise TypeError(f"CuPy's {function.__name__} does not take {lacked}")
        counts.update(costs)
        return _wrapped(function(*_plain(args), **{name: _plain(value) for name, value in options.items()}))

    return call


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, memory):
        if memory.dtype.kind not in "biufc" or memory.dtype.char in "gG":
            raise ValueError(f"CuPy has no arrays of {memory.dtype}")
        self.memory, self.card = memory, current[-1]

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags", "strides"):
            return getattr(self.memory, name)
        if name in VIEWS.split() or name in METHODS.split():
            method = _operation(getattr(np.ndarray, name), launches=name in METHODS.split())
            return lambda *args, **options: method(self, *args, **options)
        raise AttributeError(name)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data)

    @property
    def device(self):
        return SimpleNamespace(id=self.card)

    @property
    def T(self):
        return ndarray(self.memory.T)

    def get(self, out=None):
        counts.update({"waits": 1, "bytes to host": self.nbytes})
        if out is None:
            return self.memory.copy()
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self.memory
        return out

    def set(self, values):
        assert (values.shape, values.dtype, self.flags.c_contiguous) == (self.shape, self.dtype, True)
        self.memory[...] = _plain(values, allow_host=True)

    def tolist(self):
        return self.get().tolist()

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, style):
        return format(self.get(), style)

    def __len__(self):
        return len(self.memory)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def _key(self, key):
        parts = _plain(key if type(key) is tuple else (key,), allow_host=True)
        arrays = [part for part in parts if isinstance(part, np.ndarray | list)]
        counts.update(launches=bool(arrays), waits=any(np.asarray(part).dtype == bool for part in arrays))
        return parts if any(part is ... for part in parts) else (*parts, ...)

    def __getitem__(self, key):
        return _wrapped(self.memory[self._key(key)])

    def __setitem__(self, key, values):
        counts["launches"] += 1
        self.memory[self._key(key)] = _plain(*_operands(values))

    def __array__(self, *_, **__):
        raise TypeError("a device array was turned into a host array without .get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" or "where" in options or ufunc is np.bitwise_count:
            raise TypeError(f"CuPy has no {ufunc.__name__}.{method} with {list(options)}")
        return _operation(ufunc, launches=1)(*_operands(*inputs), **options)

    def __array_function__(self, function, _, args, options):
        if function.__name__ not in FUNCTIONS:
            raise TypeError(f"numpy.{function.__name__} was given a device array")
        return FUNCTIONS[function.__name__](*args, **options)


def asarray(values, dtype=None):
    if isinstance(values, ndarray):
        return values if dtype is None or values.dtype == dtype else values.astype(dtype)
    values = np.asarray(values, dtype)
    counts["bytes to device"] += values.nbytes
    return ndarray(values.astype(values.dtype.newbyteorder("="), "A"))


def _uninitialised(function):
    def create(*args, **options):
        array = function(*args, **options)
        array.reshape(-1).view(np.uint8)[...] = 0xA5
        return array

    return create


def _packbits(array, bitorder="big"):
    return np.packbits(array, bitorder=bitorder)  # CuPy's has no axis


def _ascontiguousarray(array, dtype=None):
    if not isinstance(array, ndarray):
        raise TypeError("CuPy's ascontiguousarray takes only device arrays")
    is_ready = array.flags.c_contiguous and array.dtype == (dtype or array.dtype)
    return array if is_ready else _operation(np.ascontiguousarray, launches=1)(array, dtype)


def _joining(function):
    return lambda arrays, *args, **options: _operation(function, launches=1)(_operands(*arrays), *args, **options)


FUNCTIONS = {name: _operation(getattr(np, name), launches=1) for name in (CREATORS + " " + QUEUED).split()}
FUNCTIONS |= {name: _operation(getattr(np, name), launches=3, waits=1) for name in WAITING.split()}
FUNCTIONS |= {name: _operation(_uninitialised(getattr(np, name))) for name in ("empty", "empty_like")}
FUNCTIONS["packbits"] = _operation(_packbits, launches=1)
FUNCTIONS |= {function.__name__: _joining(function) for function in (np.concatenate, np.stack)}
FUNCTIONS["ascontiguousarray"] = _ascontiguousarray
