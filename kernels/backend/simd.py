"""Packs on the CPU: LLVM vectors, which the compiler lays out in whatever registers the machine has."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from . import packs
from .packs import CELL_PACK, CPU_PACK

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


def _vector(element: Any) -> Any:
    return ir.VectorType(element, CELL_PACK)


def _every_other(builder: Any, vector: Any, first: int) -> Any:
    return builder.shuffle_vector(vector, vector, _vector(cgutils.int32_t)(list(range(first, 2 * CELL_PACK, 2))))


def _fetch_cells(context: Any, builder: Any, signature: Any, args: Any) -> tuple[list[Any], list[Any], Any]:
    """Four pairs of neighbours along x, each as one integer; the low words of the places; and which are in no cell."""
    source, places = (context.make_array(signature.args[n])(context, builder, args[n]) for n in (0, 1))
    shape, width = cgutils.unpack_tuple(builder, source.shape), builder.extract_value(places.shape, 1)
    at, is_left, fractions = _vector(cgutils.int32_t)(0), _vector(cgutils.bool_t)(0), []
    for axis, length in enumerate(shape):
        start = builder.gep(places.data, [builder.add(builder.mul(width, width.type(axis)), args[2])])
        words = builder.load(
            builder.bitcast(start, ir.VectorType(cgutils.int32_t, 2 * CELL_PACK).as_pointer()), align=4
        )
        count, index = (
            repeat(builder, builder.trunc(length, cgutils.int32_t), CELL_PACK),
            _every_other(builder, words, 1),
        )
        is_left = builder.or_(is_left, builder.icmp_unsigned(">=", index, builder.sub(count, count.type(1))))
        at = builder.add(builder.mul(at, count), index)
        fractions.append(_every_other(builder, words, 0))
    at, plane = builder.select(is_left, at.type(0), at), builder.mul(shape[1], shape[2])
    pair = ir.IntType(2 * signature.args[0].dtype.bitwidth)
    rows = [builder.gep(source.data, [skip]) for skip in (plane.type(0), shape[2], plane, builder.add(plane, shape[2]))]
    pairs = [_vector(pair)(None)] * 4
    for lane in map(cgutils.int32_t, range(CELL_PACK)):
        first = builder.zext(builder.extract_element(at, lane), plane.type)
        for n, row in enumerate(rows):
            value = builder.load(builder.bitcast(builder.gep(row, [first]), pair.as_pointer()), align=1)
            pairs[n] = builder.insert_element(pairs[n], value, lane)
    return pairs, fractions, is_left


def _put_cells(context: Any, builder: Any, signature: Any, args: Any, values: Any, is_left: Any) -> Any:
    start = address(context, builder, signature.args[3], args[3], args[2])
    builder.store(values, builder.bitcast(start, values.type.as_pointer()), align=1)
    return builder.zext(builder.bitcast(is_left, ir.IntType(CELL_PACK)), ir.IntType(64))


@intrinsic
def _blend_cells(_: Any, source: Any, places: Any, x: Any, out: Any) -> Any:
    floats, bits = _vector(ir.FloatType()), source.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def halves(pair: Any) -> list[Any]:
            if source.dtype == types.float32:
                both = builder.bitcast(pair, ir.VectorType(floats.element, 2 * CELL_PACK))
                return [_every_other(builder, both, n) for n in (0, 1)]
            wide, shift = (
                builder.zext(pair, _vector(cgutils.int32_t)),
                builder.ashr if source.dtype.signed else builder.lshr,
            )
            tops = (builder.shl(wide, wide.type(32 - n * bits)) for n in (1, 2))
            return [builder.sitofp(shift(top, wide.type(32 - bits)), floats) for top in tops]

        pairs, fractions, is_left = _fetch_cells(context, builder, signature, args)
        values = [half for pair in pairs for half in halves(pair)]
        for word in fractions[::-1]:
            t = builder.fmul(builder.sitofp(builder.lshr(word, word.type(1)), floats), floats(2.0**-31))
            terms = ([builder.fsub(b, a), t, a] for a, b in zip(values[::2], values[1::2], strict=True))
            values = [call(builder, f"llvm.fmuladd.v{CELL_PACK}f32", floats, own) for own in terms]
        return _put_cells(context, builder, signature, args, values[0], is_left)

    return types.uint64(source, places, types.int64, out), generate


@intrinsic
def _copy_cells(_: Any, source: Any, places: Any, x: Any, out: Any) -> Any:
    bits = source.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (first, *others), _, is_left = _fetch_cells(context, builder, signature, args)
        swapped = builder.or_(builder.shl(first, first.type(bits)), builder.lshr(first, first.type(bits)))
        for other in (swapped, *others):
            is_left = builder.or_(is_left, builder.icmp_unsigned("!=", first, other))
        return _put_cells(context, builder, signature, args, builder.trunc(first, _vector(ir.IntType(bits))), is_left)

    return types.uint64(source, places, types.int64, out), generate


PRIMITIVES = {
    packs.blend_cells: _blend_cells,
    packs.copy_cells: _copy_cells,
    packs.load: _load,
    packs.store: _store,
    packs.filled: _filled,
    packs.plus: _plus,
    packs.if_less: _if_less,
    packs.square_root: _square_root,
    packs.least: _extreme("smin"),
    packs.most: _extreme("smax"),
}
