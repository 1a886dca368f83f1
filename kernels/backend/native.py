"""Compile a kernel to this machine's code with Numba. Only a kernel that is not in the cache needs this module."""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from . import vocabulary
from .simd import PRIMITIVES, address, call, repeat
from .vocabulary import Body, translate

# Kernels never allocate, so reference counting is off. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "reassoc", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "_nrt": False,
}


@intrinsic(prefer_literal=True)
def _dot(_: Any, a: Any, i: Any, b: Any, j: Any, count: Any) -> Any:
    """Two vector loads. Left to itself the compiler would gather each tap of many outputs, at a third of the speed."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), count.literal_value)
        addresses = address(context, builder, a, *args[:2]), address(context, builder, b, *args[2:4])
        product = builder.fmul(*(builder.load(builder.bitcast(p, vector.as_pointer()), align=4) for p in addresses))
        name = f"llvm.vector.reduce.fadd.v{count.literal_value}f32"
        return call(builder, name, ir.FloatType(), [ir.FloatType()(-0.0), product], fastmath=("reassoc",))

    return types.float32(a, types.int64, b, types.int64, count), generate


@intrinsic
def _bits_above(_: Any, values: Any, start: Any, threshold: Any) -> Any:
    """One comparison of vectors, whose result is the word."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        stored, floats = (ir.VectorType(kind, 64) for kind in (context.get_data_type(values.dtype), ir.FloatType()))
        pointer = builder.bitcast(address(context, builder, values, *args[:2]), stored.as_pointer())
        vector = builder.load(pointer, align=1)
        if stored != floats:
            vector = (builder.sitofp if values.dtype.signed else builder.uitofp)(vector, floats)
        return builder.bitcast(builder.fcmp_ordered(">", vector, repeat(builder, args[2], 64)), ir.IntType(64))

    return types.uint64(values, types.int64, types.float32), generate


@intrinsic
def _bits_changed(_: Any, values: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector, first = ir.VectorType(context.get_data_type(values.dtype), 64), address(context, builder, values, *args)
        pointers = (builder.bitcast(builder.gep(first, [cgutils.int32_t(n)]), vector.as_pointer()) for n in (0, 1))
        changed = builder.icmp_unsigned("!=", *(builder.load(pointer, align=1) for pointer in pointers))
        return builder.bitcast(changed, ir.IntType(64))

    return types.uint64(values, types.int64), generate


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = builder.bitcast(address(context, builder, array, *args), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *map(cgutils.int32_t, (0, 2, 1))])
        return context.get_dummy_value()

    return types.none(array, types.int64), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, array: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, address(context, builder, array, *args[:2]), args[2], "monotonic")

        return array.dtype(array, types.int64, array.dtype), generate

    return update


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def _lowest_bit(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def _leading_zeros(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctlz(args[0], cgutils.false_bit)


def _lanes(count: int) -> range:
    """Unsigned, which spares the test for a negative index that would keep a loop from vectorising."""
    return range(np.uint64(max(count, 0)))


_jit: Any = numba.njit
_helper = _jit(forceinline=True, **_OPTIONS)

_helpers: dict[Body, Any] = {
    vocabulary.lanes: _helper(_lanes),
    vocabulary.atomic_add: _atomic("add"),
    vocabulary.atomic_min: _atomic("min"),
    vocabulary.atomic_or: _atomic("or"),
    vocabulary.dot: _dot,
    vocabulary.bits_above: _bits_above,
    vocabulary.bits_changed: _bits_changed,
    vocabulary.prefetch: _prefetch,
    vocabulary.count_bits: _count_bits,
    vocabulary.lowest_bit: _lowest_bit,
    vocabulary.leading_zeros: _leading_zeros,
    **PRIMITIVES,
}


def compile_kernel(body: Body, args: tuple[Any, ...], parameters: int) -> tuple[list[Any], bytes]:
    """An object file for the types of `args`, and what a caller must know of it.

    That is the entry's name, the type code of its result or None, and whether it calls into Numba's runtime.
    """
    dispatcher, signature = _jit(**_OPTIONS)(translate(body, _helpers, _helper)), tuple(map(numba.typeof, args))
    dispatcher.compile(signature)
    done = dispatcher.overloads[signature]
    name, result = done.fndesc.mangled_name, done.signature.return_type
    code, bitcode = done.library.serialize_using_object_code()[2]
    module = binding.parse_bitcode(bitcode)
    if len(list(module.get_function(name).arguments)) != parameters:
        raise TypeError(f"Numba {numba.__version__} gives {body.__name__} other parameters than a launch passes")
    outside = (f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm."))
    needs_runtime = not all(hasattr(ctypes.CDLL(None), symbol) for symbol in outside)
    return [name, None if result == types.none else as_dtype(result).char, needs_runtime], code


def load_runtime() -> None:
    """Let object files that are loaded from now on call Numba's own C functions."""
    context: Any = cpu_target.target_context
    context.refresh()
