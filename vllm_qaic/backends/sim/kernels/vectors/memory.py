"""Load and store tiles. A step counts the pointer's elements, and no address need be aligned.

A pointer's type says how its elements become lanes:

    float32, int32   as they are
    uint8            16 numbers, each widened to int32
    int16            the same, with their signs
    uint16           16 float16, widened to float32
    int8             32 numbers, widened to the two int16 of each lane
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from vllm_qaic.backends.sim.kernels.vectors.pointers import Pointer, as_integer
from vllm_qaic.backends.sim.kernels.vectors.primitive import (
    INT16,
    INT32,
    INT64,
    Code,
    Definition,
    primitive,
)
from vllm_qaic.backends.sim.kernels.vectors.processor import HOST
from vllm_qaic.backends.sim.kernels.vectors.tiles import LANES, Tile, repeated


def _lane_type(source: Pointer) -> types.Type:
    return types.float32 if source.dtype in (types.float32, types.uint16) else types.int32


def _as_vectors(code: Code, at: ir.Value, count: int = LANES) -> ir.Value:
    return code.builder.bitcast(at, ir.VectorType(at.type.pointee, count).as_pointer())


def _read(code: Code, source: Pointer, at: ir.Value) -> ir.Value:
    builder = code.builder
    lanes = Tile(_lane_type(source)).vector
    count = 2 * LANES if source.dtype == types.int8 else LANES
    stored = builder.load(_as_vectors(code, at, count), align=1)
    if source.dtype == types.uint16:
        return HOST.widen_halves(code, stored)
    if source.dtype == types.int8:
        return builder.bitcast(builder.sext(stored, ir.VectorType(INT16, count)), lanes)
    return (builder.zext if source.dtype == types.uint8 else builder.sext)(stored, lanes)


def _read_one(code: Code, source: Pointer, at: ir.Value) -> ir.Value:
    return repeated(code, code.builder.load(at))


def _write(code: Code, vector: ir.Value, at: ir.Value) -> None:
    target = _as_vectors(code, at)
    code.builder.store(code.builder.trunc(vector, target.type.pointee), target, align=1)


def _along(source: Pointer, step: types.Type, result: Tile, read: Callable) -> Definition:
    def emit(code: Code, start: ir.Value, by: ir.Value, _: ir.Value) -> ir.Value:
        by = as_integer(code, by, step)
        offsets = (code.builder.mul(by, INT64(index)) for index in range(len(result.cells())))
        return result.join(
            code, [read(code, source, code.builder.gep(start, [n])) for n in offsets]
        )

    return result, emit


@primitive
def load(source: Pointer) -> Definition:
    """One vector."""
    result = Tile(_lane_type(source))
    return result, lambda code, at: result.join(code, [_read(code, source, at)])


@primitive
def load_across(source: Pointer, step: types.Integer, like: Tile) -> Definition:
    """A vector for each column of `like`, `step` apart."""
    return _along(source, step, Tile(_lane_type(source), 1, like.columns), _read)


@primitive
def load_down(source: Pointer, step: types.Integer, like: Tile) -> Definition:
    """A vector for each row of `like`, `step` apart."""
    return _along(source, step, Tile(_lane_type(source), like.rows, 1), _read)


@primitive
def splat_down(source: Pointer, step: types.Integer, like: Tile) -> Definition:
    """A number for each row of `like`, `step` apart. Each fills its vector."""
    return _along(source, step, Tile(source.dtype, like.rows, 1), _read_one)


@primitive
def store(target: Pointer, tile: Tile, *row_step: types.Integer) -> Definition:
    """Store a tile, whose rows are `row_step` apart. A narrower integer gets a lane's low bits."""

    def emit(code: Code, start: ir.Value, value: ir.Value, *by: ir.Value) -> None:
        step = as_integer(code, by[0], row_step[0]) if by else INT64(0)
        for row, column in tile.cells():
            offset = code.builder.add(code.builder.mul(step, INT64(row)), INT64(column * LANES))
            _write(code, tile.pick(code, value, row, column), code.builder.gep(start, [offset]))

    return types.none, emit


def _whole_or_masked(
    code: Code, start: ir.Value, count: ir.Value, columns: int, whole: Callable, masked: Callable
) -> None:
    """Call `whole` or `masked` for each column. Masks are slow on some processors."""
    builder = code.builder
    starts = [builder.gep(start, [INT64(column * LANES)]) for column in range(columns)]
    with builder.if_else(builder.icmp_signed(">=", count, INT64(columns * LANES))) as (yes, no):
        with yes:
            for column, at in enumerate(starts):
                whole(column, at)
        with no:
            limit = repeated(code, builder.trunc(count, INT32))
            for column, at in enumerate(starts):
                numbers = limit.type(list(range(column * LANES, (column + 1) * LANES)))
                masked(column, _as_vectors(code, at), builder.icmp_signed("<", numbers, limit))


@primitive
def load_part(source: Pointer, count: types.Integer, *like: Tile) -> Definition:
    """At most `count` float32, and then zeros: one vector, or one for each column of `like`."""
    result = Tile(types.float32, 1, like[0].columns if like else 1)

    def emit(code: Code, start: ir.Value, limit: ir.Value, *_: ir.Value) -> ir.Value:
        builder = code.builder
        slots = [cgutils.alloca_once(builder, result.vector) for _ in result.cells()]

        def whole(column: int, at: ir.Value) -> None:
            builder.store(_read(code, source, at), slots[column])

        def masked(column: int, at: ir.Value, mask: ir.Value) -> None:
            name = f"llvm.masked.load.v{LANES}f32.p0"
            loaded = code.call(name, result.vector, at, INT32(1), mask, result.vector(None))
            builder.store(loaded, slots[column])

        _whole_or_masked(code, start, as_integer(code, limit, count), len(slots), whole, masked)
        return result.join(code, [builder.load(slot) for slot in slots])

    return result, emit


@primitive
def store_part(target: Pointer, tile: Tile, count: types.Integer) -> Definition:
    """Store at most `count` float32 of a tile with one row."""

    def emit(code: Code, start: ir.Value, value: ir.Value, limit: ir.Value) -> None:
        vectors = [tile.pick(code, value, 0, column) for column in range(tile.columns)]

        def whole(column: int, at: ir.Value) -> None:
            _write(code, vectors[column], at)

        def masked(column: int, at: ir.Value, mask: ir.Value) -> None:
            name = f"llvm.masked.store.v{LANES}f32.p0"
            code.call(name, ir.VoidType(), vectors[column], at, INT32(1), mask)

        _whole_or_masked(code, start, as_integer(code, limit, count), len(vectors), whole, masked)

    return types.none, emit
