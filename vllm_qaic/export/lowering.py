"""Rewrite what the tracer emits in the opset, operators and element types that a card has."""

import math

import numpy as np
import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.operators import constant_numbers
from vllm_qaic.graph.precision import LARGEST_FP16

# The oldest opset that torch's exporter writes.
TRACED_OPSET = 18

_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
# A constant this large stands for infinity, as the lowest float32 does in a mask.
_STANDS_FOR_INFINITY = 1e9
# It hides a score as well as -65504 does, and its sum with a score stays within fp16.
_MASK_VALUE = -(2.0**15)


def lower_operators(editor: Editor) -> None:
    """Lower a graph of `TRACED_OPSET` to `names.OPSET`."""
    editor.graph.opset_imports[""] = names.OPSET
    for node in list(editor.graph):
        _replace_huge_constants(editor, node)
        if node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            _axes_to_attribute(node)
        elif node.op_type == "Split":
            _list_split_sizes(editor, node)
        elif (new := _equivalent(editor, node)) is not None:
            editor.replace(node.outputs[0], new)


def _replace_huge_constants(editor: Editor, node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        if tensor is None or tensor.dtype != ir.DataType.FLOAT:
            continue
        numbers = tensor.numpy()
        huge = np.isfinite(numbers) & (np.abs(numbers) >= _STANDS_FOR_INFINITY)
        if huge.any():
            lowest = -LARGEST_FP16 if node.op_type in ("Clip", "Max") else _MASK_VALUE
            limited = np.where(huge, np.where(numbers < 0, lowest, LARGEST_FP16), numbers)
            node.replace_input_with(index, editor.constant(limited, np.float32))


def _axes_to_attribute(node: ir.Node) -> None:
    _, *given = inputs_of(node)
    axes = constant_numbers(given[0]) if given else []
    keeps_all = node.attributes.pop("noop_with_empty_axes", None)
    is_computed = given and ir.convenience.get_const_tensor(given[0]) is None
    if is_computed or (not axes and keeps_all and keeps_all.as_int()):
        raise UnsupportedError(f"{node.op_type} (node {node.name}) has no fixed list of axes.")
    node.resize_inputs(1)
    if axes:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes)


def _list_split_sizes(editor: Editor, node: ir.Node) -> None:
    if node.attributes.pop("num_outputs", None) is None:
        return
    length = static_dim(inputs_of(node)[0], node.attributes.get_int("axis", 0))
    size = math.ceil(length / len(node.outputs))
    sizes = [min(size, length - index * size) for index in range(len(node.outputs))]
    node.resize_inputs(2)
    node.replace_input_with(1, editor.constant(sizes))


def _equivalent(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Other nodes that compute the same, if the card lacks this one."""
    inputs = inputs_of(node)
    if node.op_type == "Gemm":
        return _split_gemm(editor, node)
    if node.op_type == "Reciprocal":
        return editor.op("Div", editor.constant(1, np.float32), inputs[0])
    if inputs and inputs[0].dtype in _INTEGERS:
        return _for_integers(editor, node)
    if inputs and inputs[0].dtype == ir.DataType.BOOL:
        return _for_booleans(editor, node)
    return None


def _for_integers(editor: Editor, node: ir.Node) -> ir.Value | None:
    op = editor.op
    data, *others = inputs_of(node)
    assert data.dtype is not None
    dtype = data.dtype.numpy().type
    match node.op_type:
        case "LessOrEqual":
            return op("GreaterOrEqual", others[0], data)
        case "Neg":
            return op("Sub", editor.constant(0, dtype), data)
        case "Abs":
            return op("Max", data, op("Sub", editor.constant(0, dtype), data))
        case "Sign":
            return op("Min", op("Max", data, editor.constant(-1, dtype)), editor.constant(1, dtype))
        case "Clip":
            for bound, limit in zip(("Max", "Min"), node.inputs[1:], strict=False):
                data = data if limit is None else op(bound, data, limit)
            return op("Identity", data)
        case "ReduceSum" if others and data.shape and len(constant_numbers(others[0])) == 1:
            return _sum_by_cumsum(editor, node, len(data.shape))
    return None


def _sum_by_cumsum(editor: Editor, node: ir.Node, rank: int) -> ir.Value:
    """Sum integers with CumSum, which has no limits on axis 0. fp16 would fail above 2048."""
    data, axes = inputs_of(node)
    axis = constant_numbers(axes)[0] % rank
    axis_first = editor.op("Transpose", data, perm=[axis, *(a for a in range(rank) if a != axis)])
    totals = editor.op("CumSum", axis_first, editor.constant(0), reverse=1)
    total = editor.op("Gather", totals, editor.constant(0))
    return editor.op("Unsqueeze", total, axes) if node.attributes.get_int("keepdims", 1) else total


def _for_booleans(editor: Editor, node: ir.Node) -> ir.Value | None:
    op = editor.op
    data, *others = node.inputs
    if node.op_type == "Equal":
        return op("Not", op("Xor", data, *others))
    if node.op_type in ("Gather", "Slice"):
        numbers = op("Cast", data, to=ir.DataType.INT32)
        picked = op(node.op_type, numbers, *others, **node.attributes)
        return op("Greater", picked, editor.constant(0, np.int32))
    return None


def _split_gemm(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Rewrite Gemm as MatMul and Add, since MXFP6 and LoRA apply only to a MatMul."""
    attribute = node.attributes
    if attribute.get_float("alpha", 1) != 1 or attribute.get_float("beta", 1) != 1:
        return None
    first, second, *bias = inputs_of(node)
    factors = [
        editor.op("Transpose", value, perm=(1, 0)) if attribute.get_int(flag, 0) else value
        for value, flag in ((first, "transA"), (second, "transB"))
    ]
    product = editor.op("MatMul", *factors)
    return editor.op("Add", product, *bias) if bias else product
