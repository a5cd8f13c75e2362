"""Give the card's compiler fp16 weights, each of which still feeds its MatMul directly.

The rest of the graph stays float32, and the compiler narrows it as its float32 list allows.
"""

import itertools
from collections.abc import Collection

import onnx_ir as ir

from vllm_qaic.graph.stored_weights import FourBitWeight

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT
# These pick or arrange the elements of their first input, so a bank of experts stays fp16.
_MOVERS = ("Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def use_fp16_weights(model: ir.Model, float32_outputs: Collection[str]) -> None:
    """Give the type fp16 to each weight that is stored small, and cast round its readers.

    A MatMul whose result is in `float32_outputs` stays float32, and casts its weight. So does a
    call of a function, so run this before layers become calls.
    """
    narrow = {value for value in model.graph.initializers.values() if _is_small(value)}
    for weight in narrow:
        weight.type = ir.TensorType(_HALF)
    narrowing = _Narrowing(frozenset(float32_outputs))
    for node in list(model.graph.all_nodes()):
        if narrow.intersection(node.inputs):
            narrowing.visit(node, narrow)


def _is_small(weight: ir.Value) -> bool:
    tensor = weight.const_value
    return isinstance(tensor, FourBitWeight) or (tensor is not None and tensor.dtype == _HALF)


class _Narrowing:
    """Adds the casts that the readers of fp16 values need."""

    def __init__(self, float32_outputs: frozenset[str]) -> None:
        self._float32 = float32_outputs
        self._names = (f"fp16/{number}" for number in itertools.count())
        self._casts: dict[object, ir.Node] = {}

    def visit(self, node: ir.Node, narrow: set[ir.Value]) -> None:
        """Change a node that reads one of `narrow`, and add to those its fp16 results."""
        is_float32 = node.outputs[0].name in self._float32
        leaves = any(output.is_graph_output() for output in node.outputs)
        if node.op_type in _MOVERS and not leaves:
            narrow.update(node.outputs)
            for output in node.outputs:
                output.type = ir.TensorType(_HALF)
        elif node.op_type == "MatMul" and node.inputs[1] in narrow and not is_float32:
            if node.inputs[0] not in narrow:
                self._cast_input(node, 0, _HALF)
            self._widen_result(node)
        else:
            for at, value in enumerate(node.inputs):
                if value in narrow:
                    self._cast_input(node, at, _FLOAT)

    def _cast(self, value: ir.Value | None, dtype: ir.DataType) -> ir.Node:
        assert value is not None
        cast = ir.node("Cast", [value], {"to": dtype}, name=next(self._names))
        cast.outputs[0].name = f"{cast.name}.0"
        cast.outputs[0].type = ir.TensorType(dtype)
        cast.outputs[0].shape = value.shape
        return cast

    def _cast_input(self, node: ir.Node, at: int, dtype: ir.DataType) -> None:
        # One cast for all readers. Else the first layer would differ from the rest by its casts.
        key = (node.graph, node.inputs[at])
        if key not in self._casts:
            self._casts[key] = self._cast(node.inputs[at], dtype)
            node.prepend(self._casts[key])
        node.replace_input_with(at, self._casts[key].outputs[0])

    def _widen_result(self, node: ir.Node) -> None:
        """The float32 result takes over the name, which an output or a float32 list may use."""
        half = node.outputs[0]
        cast = self._cast(half, _FLOAT)
        wide = cast.outputs[0]
        node.append(cast)
        half.replace_all_uses_with(wide, replace_graph_outputs=True)
        cast.replace_input_with(0, half)
        name = half.name
        half.name = wide.name
        wide.name = name
        half.type = ir.TensorType(_HALF)
