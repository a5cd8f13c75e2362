"""Tiles: a few rows and columns of vectors, which stay in registers.

A vector is always 16 lanes of float32 or int32. LLVM splits it to suit the processor, so no layout
in memory depends on the processor. Operators work lane by lane, and broadcast as NumPy's do.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from vllm_qaic.backends.sim.kernels.vectors.pointers import element_type
from vllm_qaic.backends.sim.kernels.vectors.primitive import (
    INT32,
    INT64,
    Code,
    Definition,
    primitive,
    register,
)

LANES = 16
_LANE_TYPES = {types.float32: ir.FloatType(), types.int32: INT32, types.boolean: ir.IntType(1)}


class Tile(types.Type):
    """The type of `rows` by `columns` vectors."""

    def __init__(self, dtype: types.Type, rows: int = 1, columns: int = 1) -> None:
        self.dtype = dtype
        self.rows = rows
        self.columns = columns
        self.vector = ir.VectorType(_LANE_TYPES[dtype], LANES)
        super().__init__(f"Tile({dtype}, {rows}, {columns})")

    def cells(self) -> list[tuple[int, int]]:
        """The row and the column of each vector."""
        return [(row, column) for row in range(self.rows) for column in range(self.columns)]

    def join(self, code: Code, vectors: Sequence[ir.Value]) -> ir.Value:
        """Make a value of this type from its vectors."""
        return cgutils.pack_array(code.builder, vectors)

    def pick(self, code: Code, value: ir.Value, row: int = 0, column: int = 0) -> ir.Value:
        """One vector of a value. An axis of length 1 is broadcast."""
        index = row % self.rows * self.columns + column % self.columns
        return code.builder.extract_value(value, index)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    """To LLVM, a tile is an array of vectors."""

    def __init__(self, manager: object, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows * tile.columns))


def shuffled(code: Code, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    """The lanes of two vectors, which are numbered as if joined, in the order given."""
    return code.builder.shuffle_vector(first, second, ir.VectorType(INT32, len(order))(list(order)))


def repeated(code: Code, number: ir.Value) -> ir.Value:
    """A vector with one number in each lane."""
    single = code.builder.insert_element(ir.VectorType(number.type, 1)(None), number, INT32(0))
    return shuffled(code, single, single, [0] * LANES)


def lane_by_lane(
    emit: Callable[..., ir.Value], operands: Sequence[types.Type], result: types.Type | None = None
) -> Definition:
    """Define an operation on tiles and numbers. `emit` takes a Code and a vector of each."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    dtype = tiles[-1].dtype
    whole = Tile(result or dtype, max(t.rows for t in tiles), max(t.columns for t in tiles))
    if any(t.rows not in (1, whole.rows) or t.columns not in (1, whole.columns) for t in tiles):
        raise TypeError(f"the shapes of {tiles} do not match")

    def emit_all(code: Code, *values: ir.Value) -> ir.Value:
        def vector(given: types.Type, value: ir.Value, cell: tuple[int, int]) -> ir.Value:
            if isinstance(given, Tile):
                return given.pick(code, value, *cell)
            return repeated(code, code.cast(value, given, dtype))

        pairs = list(zip(operands, values, strict=True))
        cells = whole.cells()
        return whole.join(code, [emit(code, *(vector(*p, at) for p in pairs)) for at in cells])

    return whole, emit_all


def _is_float(vector: ir.Value) -> bool:
    return vector.type.element != INT32


def _compare(symbol: str, code: Code, left: ir.Value, right: ir.Value) -> ir.Value:
    compare = code.builder.fcmp_ordered if _is_float(left) else code.builder.icmp_signed
    return compare(symbol, left, right)


def _calculate(name: str, code: Code, left: ir.Value, right: ir.Value) -> ir.Value:
    if _is_float(left):
        # With `contract`, a product and a sum become one instruction.
        return getattr(code.builder, f"f{name}")(left, right, flags=["contract"])
    return getattr(code.builder, name)(left, right)


def _define_operator(function: object, emit: Callable, result: types.Type | None = None) -> None:
    def define(*operands: types.Type) -> Definition | None:
        is_ours = any(isinstance(operand, Tile) for operand in operands)
        return lane_by_lane(emit, operands, result) if is_ours else None

    register(function, define, (Tile, Tile), (Tile, types.Number), (types.Number, Tile))


# `>>` brings in zeros.
_INSTRUCTIONS = dict(add="add", sub="sub", mul="mul", truediv="div", lshift="shl", rshift="lshr")
for _name, _instruction in (_INSTRUCTIONS | {"and": "and_", "or": "or_"}).items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _define_operator(getattr(operator, _form), functools.partial(_calculate, _instruction))
for _function, _symbol in ((operator.lt, "<"), (operator.ge, ">=")):
    _define_operator(_function, functools.partial(_compare, _symbol), types.boolean)


def _either(symbol: str, code: Code, left: ir.Value, right: ir.Value) -> ir.Value:
    return code.builder.select(_compare(symbol, code, left, right), left, right)


@primitive
def maximum(*operands: types.Type) -> Definition:
    """The larger of two, and the second if either is NaN."""
    return lane_by_lane(functools.partial(_either, ">"), operands)


@primitive
def minimum(*operands: types.Type) -> Definition:
    """The smaller of two, and the second if either is NaN."""
    return lane_by_lane(functools.partial(_either, "<"), operands)


@primitive
def where(*operands: types.Type) -> Definition:
    """`where(condition, yes, no)`, as in NumPy."""
    return lane_by_lane(lambda code, *vectors: code.builder.select(*vectors), operands)


@primitive
def to_floats(integers: Tile) -> Definition:
    """Convert int32 lanes."""
    floats = Tile(types.float32).vector
    return lane_by_lane(lambda code, x: code.builder.sitofp(x, floats), [integers], types.float32)


@primitive
def view(given: types.Type, element: types.Type) -> Definition:
    """`view(x, np.int32)`: the bits of a tile or of a 32-bit number, as another type."""
    dtype = element_type(element)
    if not isinstance(given, Tile):
        return dtype, lambda code, value, _: code.builder.bitcast(value, _LANE_TYPES[dtype])
    vector = Tile(dtype).vector
    result, emit = lane_by_lane(lambda code, x: code.builder.bitcast(x, vector), [given], dtype)
    return result, lambda code, value, _: emit(code, value)


@primitive
def zeros(element: types.Type, *shape: types.Type) -> Definition:
    """`zeros(np.float32)` is one vector. Then may come rows and columns, or a tile of the shape."""
    like = shape[0] if len(shape) == 1 else None
    sizes = (like.rows, like.columns) if like else (size.literal_value for size in shape)
    result = Tile(element_type(element), *sizes)
    return result, lambda code, *_: code.context.get_value_type(result)(None)


@primitive
def rows_of(tile: Tile) -> Definition:
    """How many rows a tile has."""
    return types.int64, lambda code, _: INT64(tile.rows)


def vector_of(array: np.ndarray) -> Any:  # noqa: ANN401
    """A primitive with no argument, which gives an array's 64 bytes as a vector of int32."""
    result = Tile(types.int32)
    constant = result.vector(array.view(np.int32).tolist())
    return primitive(lambda: (result, lambda code: result.join(code, [constant])))


lane_numbers = vector_of(np.arange(LANES, dtype=np.int32))


def _fold(tile: Tile, combine: Callable[..., ir.Value]) -> Definition:
    """Reduce each vector of a tile to a number. Several give a tuple."""
    count = len(tile.cells())

    def fold(code: Code, vector: ir.Value) -> ir.Value:
        while half := vector.type.count // 2:
            halves = (shuffled(code, vector, vector, range(at, at + half)) for at in (0, half))
            vector = combine(code, *halves)
        return code.builder.extract_element(vector, INT32(0))

    def emit(code: Code, value: ir.Value) -> ir.Value:
        numbers = [fold(code, tile.pick(code, value, *cell)) for cell in tile.cells()]
        return numbers[0] if count == 1 else cgutils.pack_array(code.builder, numbers)

    return tile.dtype if count == 1 else types.UniTuple(tile.dtype, count), emit


@primitive
def lane_sum(tile: Tile) -> Definition:
    """The sum of a vector's lanes, or a tuple of them for a larger tile."""
    return _fold(tile, functools.partial(_calculate, "add"))


@primitive
def lane_max(tile: Tile) -> Definition:
    """The largest of a vector's lanes."""
    return _fold(tile, functools.partial(_either, ">"))
