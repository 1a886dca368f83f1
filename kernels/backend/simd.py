"""Packs on the CPU: LLVM vectors, which the compiler lays out in whatever registers the machine has."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from . import packs
from .packs import CPU_PACK

_FLOATS = ir.VectorType(ir.FloatType(), CPU_PACK)
_INTEGERS = ir.VectorType(ir.IntType(32), CPU_PACK)
_ALIGNMENT = cgutils.int32_t(4)


class _Pack(types.Type):
    pass


_pack = _Pack("pack")
register_model(_Pack)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def call(builder: Any, name: str, result: Any, args: list[Any], **flags: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def repeat(builder: Any, value: Any, count: int = CPU_PACK) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, count)(None))


def _first(builder: Any, count: Any) -> Any:
    limit = repeat(builder, builder.trunc(count, cgutils.int32_t))
    return builder.icmp_signed("<", _INTEGERS(list(range(CPU_PACK))), limit)


def _is_whole(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(">=", count, count.type(CPU_PACK))


@intrinsic
def _load(_: Any, array: Any, index: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = address(context, builder, array, *args[:2])
        pointer, result = builder.bitcast(start, _FLOATS.as_pointer()), cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(_is_whole(builder, args[2])) as (whole, part):
            with whole:
                builder.store(builder.load(pointer, align=4), result)
            with part:
                masked = [pointer, _ALIGNMENT, _first(builder, args[2]), repeat(builder, builder.load(start))]
                builder.store(call(builder, f"llvm.masked.load.v{CPU_PACK}f32.p0", _FLOATS, masked), result)
        return builder.load(result)

    return _pack(array, types.int64, types.int64), generate


@intrinsic
def _store(_: Any, array: Any, index: Any, count: Any, pack: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = builder.bitcast(address(context, builder, array, *args[:2]), _FLOATS.as_pointer())
        with builder.if_else(_is_whole(builder, args[2])) as (whole, part):
            with whole:
                builder.store(args[3], pointer, align=4)
            with part:
                masked = [args[3], pointer, _ALIGNMENT, _first(builder, args[2])]
                call(builder, f"llvm.masked.store.v{CPU_PACK}f32.p0", ir.VoidType(), masked)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, _pack), generate


@intrinsic
def _filled(_: Any, value: Any) -> Any:
    return _pack(types.float32), lambda _, builder, __, args: repeat(builder, args[0])


@intrinsic
def _plus(_: Any, a: Any, b: Any) -> Any:
    return _pack(_pack, _pack), lambda _, builder, __, args: builder.fadd(*args)


@intrinsic
def _if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return _pack(_pack, _pack, _pack, _pack), generate


@intrinsic
def _square_root(_: Any, pack: Any) -> Any:
    return _pack(_pack), lambda _, builder, __, args: call(builder, f"llvm.sqrt.v{CPU_PACK}f32", _FLOATS, [*args])


def _extreme(operation: str) -> Any:
    """Floats that are not negative are ordered as their bits are, and integers need no care for NaN."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.{operation}.v{CPU_PACK}i32"
        bits = call(builder, name, cgutils.int32_t, [builder.bitcast(args[0], _INTEGERS)])
        return builder.bitcast(bits, ir.FloatType())

    return intrinsic(lambda _, pack: (types.float32(_pack), generate))


PRIMITIVES = {
    packs.load: _load,
    packs.store: _store,
    packs.filled: _filled,
    packs.plus: _plus,
    packs.if_less: _if_less,
    packs.square_root: _square_root,
    packs.least: _extreme("smin"),
    packs.most: _extreme("smax"),
}
