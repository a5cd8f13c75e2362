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

    A MatMul whose result is in `float32_outputs` stays float32, and casts its weight.
    """
    narrow = {value for value in model.graph.initializers.values() if _is_small(value)}
    _Narrowing(model, frozenset(float32_outputs)).rewrite(model.graph, narrow)


def _is_small(weight: ir.Value) -> bool:
    tensor = weight.const_value
    return isinstance(tensor, FourBitWeight) or (tensor is not None and tensor.dtype == _HALF)


class _Narrowing:
    """Follows fp16 values through a graph, its subgraphs and the functions that it calls."""

    def __init__(self, model: ir.Model, float32_outputs: frozenset[str]) -> None:
        self._model = model
        self._float32 = float32_outputs
        self._names = (f"fp16/{number}" for number in itertools.count())

    def rewrite(self, graph: ir.Graph, narrow: set[ir.Value]) -> None:
        """Change the readers of `narrow`, which are initializers or inputs of `graph`."""
        calls: dict[ir.Function, list[ir.Node]] = {}
        for value in narrow:
            value.type = ir.TensorType(_HALF)
        for node in list(graph.all_nodes()):
            if function := self._model.functions.get(node.op_identifier()):
                calls.setdefault(function, []).append(node)
            elif narrow.intersection(node.inputs):
                self._visit(node, narrow)
        for function, own in calls.items():
            self._pass_in(function, own, narrow)

    def _visit(self, node: ir.Node, narrow: set[ir.Value]) -> None:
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

    def _pass_in(self, function: ir.Function, calls: list[ir.Node], narrow: set[ir.Value]) -> None:
        """A parameter becomes fp16 if every call of the function, anywhere, gives it one."""
        given = [
            (call, at) for call in calls for at, value in enumerate(call.inputs) if value in narrow
        ]
        if not given:
            return
        owners = (self._model.graph, *self._model.functions.values())
        nodes = (node for owner in owners for node in owner.all_nodes())
        count = sum(node.op_identifier() == function.identifier() for node in nodes)
        places = [at for _, at in given]
        shared = {at for at in places if places.count(at) == count}
        for call, at in given:
            if at not in shared:
                self._cast_input(call, at, _FLOAT)
        self.rewrite(function.graph, {function.inputs[at] for at in shared})

    def _cast(self, value: ir.Value | None, dtype: ir.DataType) -> ir.Node:
        assert value is not None
        cast = ir.node("Cast", [value], {"to": dtype}, name=next(self._names))
        cast.outputs[0].name = f"{cast.name}.0"
        cast.outputs[0].type = ir.TensorType(dtype)
        cast.outputs[0].shape = value.shape
        return cast

    def _cast_input(self, node: ir.Node, at: int, dtype: ir.DataType) -> None:
        cast = self._cast(node.inputs[at], dtype)
        node.prepend(cast)
        node.replace_input_with(at, cast.outputs[0])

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
