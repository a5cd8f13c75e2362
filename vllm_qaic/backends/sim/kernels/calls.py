"""What a kernel sees of onnxruntime: its node's tensors and attributes, memory, and errors."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.np.numpy_support import as_dtype
from onnx.helper import np_dtype_to_tensor_dtype

from vllm_qaic.backends.sim.kernels.compiling import kernel
from vllm_qaic.backends.sim.kernels.vectors import CACHE_LINE, Pointer, local, pointer, size_of
from vllm_qaic.backends.sim.kernels.vectors.pointers import as_integer, element_type
from vllm_qaic.backends.sim.kernels.vectors.primitive import INT64, Code, Definition, primitive
from vllm_qaic.backends.sim.ort.api import Api
from vllm_qaic.errors import DeviceError

# It is only mapped, so a run takes just what it touches.
SCRATCH_BYTES = 2**31
_MAX_RANK = 8
_ORT_FAIL = 1

# A node's record. The session fills in the first four fields, and each run the others.
CALL = np.dtype(
    [
        (name, np.int64)
        for name in ("api", "threads", "scratch", "attributes", "context", "used", "status")
    ]
)
Call: TypeAlias = Any
# What the template below calls. `entry_point` gives each copy its own.
run: Any = None
ELEMENT: Any = None


class Tensor(NamedTuple):
    """An input. `width` is its last dimension, and `rows` the product of the others."""

    data: Pointer
    dims: Pointer
    rank: int
    width: int
    rows: int


@primitive
def invoke(table: types.Integer, name: types.Type, *arguments: types.Type) -> Definition:
    """Call a function of onnxruntime's API, whose arguments are addresses or integers."""

    def emit(code: Code, api: ir.Value, position: ir.Value, *values: ir.Value) -> ir.Value:
        builder = code.builder
        kind = ir.FunctionType(INT64, [INT64] * len(values)).as_pointer()
        function = builder.load(builder.gep(builder.inttoptr(api, kind.as_pointer()), [position]))
        given = zip(values, arguments, strict=True)
        return builder.call(function, [as_integer(code, *argument) for argument in given])

    return types.int64, emit


@primitive
def text(words: types.StringLiteral) -> Definition:
    """The address of a constant C string."""

    def emit(code: Code, _: ir.Value) -> ir.Value:
        string = code.context.insert_const_string(code.builder.module, words.literal_value)
        return code.builder.ptrtoint(string, INT64)

    return types.int64, emit


@primitive
def attributes_of(call: types.Record, names: types.NamedTupleClass) -> Definition:
    """The node's attributes, as the NamedTuple with which its operator was declared."""
    fields = names.instance_class
    result = types.NamedUniTuple(types.float32, len(fields._fields), fields)

    def emit(code: Code, record: ir.Value, _: ir.Value) -> ir.Value:
        address = code.context.get_getattr(call, "attributes")
        start = address(code.context, code.builder, call, record, "attributes")
        stored = code.context.get_value_type(result).as_pointer()
        return code.builder.load(code.builder.inttoptr(start, stored))

    return result, emit


@primitive
def _as_call(address: types.Integer) -> Definition:
    record = from_dtype(CALL)
    return record, lambda code, at: code.builder.inttoptr(at, code.context.get_value_type(record))


@primitive
def _onnx_type(element: types.Type) -> Definition:
    dtype = as_dtype(element_type(element))
    return types.int64, lambda code, _: INT64(np_dtype_to_tensor_dtype(dtype))


def compute(node: int, context: int) -> int:
    """The template of an operator's KernelComputeV2. It returns the status of `run`."""
    call = _as_call(node)
    call.context = context
    call.used = call.status = 0
    try:
        run(call, ELEMENT)
    except Exception:
        return call.status or invoke(call.api, Api.CreateStatus, _ORT_FAIL, text("a kernel raised"))
    return 0


@kernel
def check(call: Call, status: int) -> None:
    """End the kernel if the status is a failure. The session then raises it."""
    if status:
        call.status = status
        raise DeviceError


@kernel
def require(call: Call, holds: bool, message: int) -> None:
    """End the kernel with a `text` unless a condition holds. A task may not call this."""
    if not holds:
        check(call, invoke(call.api, Api.CreateStatus, _ORT_FAIL, message))


@kernel
def _reserve(call: Call, size: int) -> int:
    start = call.used
    call.used += -(-size // CACHE_LINE) * CACHE_LINE
    message = text("its working memory would exceed 2 GiB. Send fewer or smaller inputs at once")
    require(call, call.used <= SCRATCH_BYTES, message)
    return call.scratch + start


@kernel
def allocate(call: Call, element: object, count: int) -> Pointer:
    """Room for `count` elements, until the node ends. `element` is a type or an example."""
    return pointer(_reserve(call, count * size_of(element)), element)


@kernel
def input_count(call: Call) -> int:
    """How many inputs the node has."""
    count = local(np.int64, 1)
    check(call, invoke(call.api, Api.KernelContext_GetInputCount, call.context, count))
    return count[0]


@kernel
def _read_input(call: Call, index: int, wanted: int) -> tuple[int, Pointer, int, int, int]:
    out = local(np.int64, 5)
    value = out
    data = out + 1
    kind = out + 2
    shape = out + 3
    rank = out + 4
    require(call, 0 <= index < input_count(call), text("an input is missing"))
    check(call, invoke(call.api, Api.KernelContext_GetInput, call.context, index, value))
    # State is an input that kernels update in place.
    check(call, invoke(call.api, Api.GetTensorMutableData, value[0], data))
    name = Api.GetTensorElementTypeAndShapeDataReference
    check(call, invoke(call.api, name, value[0], kind, shape, rank))
    is_right = np.int32(kind[0]) == wanted and 0 < rank[0] <= _MAX_RANK
    require(call, is_right, text("an input has the wrong type or rank"))
    dims = pointer(shape[0], np.int64)
    rows = 1
    for axis in range(rank[0] - 1):
        rows *= dims[axis]
    return data[0], dims, rank[0], dims[rank[0] - 1], rows


@kernel
def input_of(call: Call, index: int, element: type) -> Tensor:
    """An input whose elements must be of this type."""
    data, dims, rank, width, rows = _read_input(call, index, _onnx_type(element))
    return Tensor(pointer(data, element), dims, rank, width, rows)


@kernel
def output_of(call: Call, index: int, like: Tensor, width: int) -> Pointer:
    """A float32 output with the shape of `like`, but for its last dimension."""
    dims = local(np.int64, _MAX_RANK)
    for axis in range(like.rank):
        dims[axis] = like.dims[axis]
    dims[like.rank - 1] = width
    value = local(np.int64, 1)
    data = local(np.int64, 1)
    name = Api.KernelContext_GetOutput
    check(call, invoke(call.api, name, call.context, index, dims, like.rank, value))
    require(call, value[0] != 0, text("an output is missing"))
    check(call, invoke(call.api, Api.GetTensorMutableData, value[0], data))
    return pointer(data[0], np.float32)


@kernel
def require_within(call: Call, indices: Tensor, least: int, stop: int, message: int) -> None:
    """End the kernel unless every index is in [least, stop)."""
    holds = True
    for at in range(indices.rows * indices.width):
        holds &= least <= indices.data[at] < stop
    require(call, holds, message)
