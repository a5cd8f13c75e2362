"""Typed addresses. Kernels use them in place of arrays, which would count references."""

import operator
from typing import TYPE_CHECKING

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from vllm_qaic.backends.sim.kernels.vectors.primitive import (
    INT8,
    INT32,
    INT64,
    Code,
    Definition,
    primitive,
    register,
)

CACHE_LINE = 64


class Pointer(types.CPointer):
    """The address of an element. `p[i]` and `p + i` count in elements."""

    if TYPE_CHECKING:

        def __add__(self, count: int) -> "Pointer": ...


register_model(Pointer)(models.PointerModel)


def element_type(given: types.Type) -> types.Type:
    """The element that an argument stands for: np.float32, a pointer to one, or an example."""
    if isinstance(given, types.NumberClass):
        return given.instance_type
    return given.dtype if isinstance(given, Pointer) else types.unliteral(given)


def as_integer(code: Code, value: ir.Value, given: types.Type) -> ir.Value:
    """An address or a number as 64 bits."""
    if isinstance(value.type, ir.PointerType):
        return code.builder.ptrtoint(value, INT64)
    return code.cast(value, given, types.int64)


def _advance(start: types.Type, count: types.Type) -> Definition | None:
    if not (isinstance(start, Pointer) and isinstance(count, types.Integer)):
        return None
    return start, lambda code, at, by: code.builder.gep(at, [as_integer(code, by, count)])


for _operator in (operator.add, operator.iadd):
    register(_operator, _advance, (Pointer, types.Integer))


@primitive
def pointer(address: types.Type, element: types.Type) -> Definition:
    """`pointer(address, np.float32)`: an integer or another pointer, as one to such elements."""
    result = Pointer(element_type(element))

    def emit(code: Code, value: ir.Value, _: ir.Value) -> ir.Value:
        convert = code.builder.bitcast if isinstance(address, Pointer) else code.builder.inttoptr
        return convert(value, code.context.get_value_type(result))

    return result, emit


@primitive
def address_of(target: Pointer) -> Definition:
    """A pointer as an integer."""
    return types.int64, lambda code, value: as_integer(code, value, target)


@primitive
def size_of(element: types.Type) -> Definition:
    """The bytes of an element."""

    def emit(code: Code, _: ir.Value) -> ir.Value:
        return INT64(code.context.get_abi_sizeof(code.context.get_data_type(element_type(element))))

    return types.int64, emit


@primitive
def local(element: types.Type, count: types.IntegerLiteral) -> Definition:
    """`local(np.float32, 32)`: room on the stack, until the function returns."""

    def emit(code: Code, *_: ir.Value) -> ir.Value:
        stored = code.context.get_data_type(element_type(element))
        return cgutils.alloca_once(code.builder, stored, size=count.literal_value)

    return Pointer(element_type(element)), emit


@primitive
def copy(target: Pointer, source: Pointer, count: types.Integer) -> Definition:
    """Copy `count` elements to `target`."""

    def emit(code: Code, to: ir.Value, start: ir.Value, length: ir.Value) -> None:
        size = code.context.get_abi_sizeof(code.context.get_data_type(target.dtype))
        cgutils.raw_memcpy(code.builder, to, start, as_integer(code, length, count), size)

    return types.none, emit


@primitive
def prefetch(target: Pointer) -> Definition:
    """Ask for the cache line at an address, which need not be valid."""

    def emit(code: Code, at: ir.Value) -> None:
        line = code.builder.bitcast(at, INT8.as_pointer())
        for_reading = INT32(0)
        to_second_level = INT32(2)
        as_data = INT32(1)
        code.call("llvm.prefetch.p0", ir.VoidType(), line, for_reading, to_second_level, as_data)

    return types.none, emit


@primitive
def take_next(counter: Pointer) -> Definition:
    """Add 1 to an int64 that threads share, and give what it was."""
    return types.int64, lambda code, at: code.builder.atomic_rmw("add", at, INT64(1), "monotonic")
