"""Round every activation to fp16, and report those that do not fit."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.errors import ConfigError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor

# An extra output of the graph: this, then the name of the value that it watches.
OVERFLOW_PREFIX = "overflow:"
# These move numbers about and make no new ones.
_MOVERS = {"Constant", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Expand", "Split", "Slice"}
_MOVERS |= {"Concat", "Where", "Neg"}


def round_to_fp16(editor: Editor, float32_nodes: frozenset[str]) -> None:
    """An element that overflows keeps its value, so that one run finds every such node."""
    passes.ShapeInferencePass(strict_mode=False, data_prop=False)(editor.model)
    values = {str(value.name): value for node in editor.graph for value in node.outputs}
    if unknown := sorted(float32_nodes - set(values)):
        raise ConfigError(f"node_precision_info names {unknown[0]!r}, which the graph lacks.")

    op, nodes = editor.op, list(editor.graph)
    for node in nodes:
        if node.op_type in _MOVERS or node.domain == names.CACHE_DOMAIN:
            continue
        for exact in node.outputs:
            if exact.dtype != ir.DataType.FLOAT or exact.name in float32_nodes:
                continue
            uses = list(exact.uses())
            narrow = op("Cast", op("Cast", exact, to=ir.DataType.FLOAT16), to=ir.DataType.FLOAT)
            overflowed = op("And", op("IsInf", narrow), op("Not", op("IsInf", exact)))
            rounded = op("Where", overflowed, exact, narrow)
            for user, index in uses:
                user.replace_input_with(index, rounded)

            flag = op("ReduceMax", op("Cast", overflowed, to=ir.DataType.INT32), keepdims=0)
            flag.name = f"{OVERFLOW_PREFIX}{exact.name}"
            flag.dtype, flag.shape = ir.DataType.INT32, ir.Shape([])
            editor.graph.outputs.append(flag)
