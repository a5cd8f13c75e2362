"""Round every activation to fp16, with no subnormals, and report those that do not fit."""

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.precision import MOVERS, SMALLEST_NORMAL_FP16

# An extra output of the graph: this, then the name of the value that it watches.
OVERFLOW_PREFIX = "overflow:"
_MOVERS = {*MOVERS, "Constant", "Neg"}


def makes_floats(value: ir.Value) -> bool:
    """Whether a value holds floats that its node has computed, and not only moved."""
    node = value.producer()
    is_moved = node is None or node.op_type in _MOVERS or node.domain == names.CACHE_DOMAIN
    return value.dtype == ir.DataType.FLOAT and not is_moved


def round_to_fp16(editor: Editor, float32_nodes: frozenset[str]) -> None:
    """Round each float result but `float32_nodes` to fp16, and add an output for its overflow.

    A node overflows if its result does, or a value that it reads. An element that overflows keeps
    its value, so that one run finds every such node.
    """
    op = editor.op
    nodes = list(editor.graph)
    zero = editor.constant(0, np.float32)
    smallest = editor.constant(SMALLEST_NORMAL_FP16, np.float32)
    # For each value: the flags of the computed values whose elements it holds.
    flags: dict[ir.Value | None, list[ir.Value]] = {}
    for node in nodes:
        given = [flag for value in node.inputs for flag in flags.get(value, ())]
        for exact in node.outputs:
            if not makes_floats(exact):
                is_moved = exact.dtype == ir.DataType.FLOAT and node.op_type in _MOVERS
                flags[exact] = given if is_moved else []
                continue
            uses = list(exact.uses())
            narrow = op("Cast", op("Cast", exact, to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT)
            overflowed = op("And", op("IsInf", narrow), op("Not", op("IsInf", exact)))
            own = op("ReduceMax", op("Cast", overflowed, to=ir.DataType.INT32), keepdims=0)
            flags[exact] = [own]
            if exact.name in float32_nodes:
                continue
            flushed = op("Where", op("Less", op("Abs", narrow), smallest), zero, narrow)
            rounded = op("Where", overflowed, exact, flushed)
            flags[rounded] = [own]
            for user, index in uses:
                user.replace_input_with(index, rounded)

            flag = op("Max", own, *given)
            flag.name = f"{OVERFLOW_PREFIX}{exact.name}"
            flag.dtype = ir.DataType.INT32
            flag.shape = ir.Shape([])
            editor.graph.outputs.append(flag)
