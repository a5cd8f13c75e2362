"""Give the card's compiler an all-fp16 graph, unless the export's weights are stored in float32.

Cards have run graphs that are all float32, and graphs that are all fp16. As in the vendor's, the
retained state is then fp16 too, and the other inputs and outputs are float32. The nodes of the
float32 list stay float32, between Casts.
"""

import itertools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import output_of, states_of
from vllm_qaic.graph.layers import branches_of
from vllm_qaic.graph.stored_weights import FourBitWeight

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT
# These take floats of either type, and the first two give none.
_ANY_INPUT = ("Shape", "ArgMax", "Cast")


def narrow_to_fp16(model: ir.Model, float32: Collection[str]) -> list[str]:
    """Change a finalised graph. Gives the names of all the values that then stay float32."""
    if not any(map(_is_small, model.graph.initializers.values())):
        return sorted(float32)
    return _Narrowing(model.graph, float32).run()


def _is_small(weight: ir.Value) -> bool:
    tensor = weight.const_value
    return isinstance(tensor, FourBitWeight) or (tensor is not None and tensor.dtype == _HALF)


def _is_constant(value: ir.Value) -> bool:
    node = value.producer()
    return value.is_initializer() or (node is not None and node.op_type == "Constant")


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float16), name=tensor.name)


class _Narrowing:
    """Chooses each node's type, and then casts each value that a node reads in the other type."""

    def __init__(self, graph: ir.Graph, listed: Collection[str]) -> None:
        self._graph = graph
        self._listed = frozenset(listed)
        self._names = (f"fp16/{number}" for number in itertools.count())
        # The nodes that stay float32.
        self._wide: set[ir.Node] = set()
        self._casts: dict[object, ir.Value] = {}

    def run(self) -> list[str]:
        graph = self._graph
        states = states_of(graph)
        retained = {output_of(graph, name) for name in states}
        self._choose(graph)
        nodes = list(graph.all_nodes())
        for value in graph.inputs:
            if value.name in states and value.dtype == _FLOAT:
                value.type = ir.TensorType(_HALF)
        for node in nodes:
            self._retype(node)
        for value in {value for node in nodes for value in node.inputs if value is not None}:
            if _is_constant(value) and value.dtype == _FLOAT:
                self._retype_constant(value)
        for node in nodes:
            self._cast_inputs(node)
        for at, value in enumerate(graph.outputs):
            self._cast_output(graph, at, _HALF if value in retained else _FLOAT)
        return sorted(str(value.name) for node in self._wide for value in node.outputs)

    def _choose(self, graph: ir.Graph) -> None:
        for node in graph:
            for branch in branches_of(node):
                self._choose(branch)
            reads = [*node.inputs, *(v for branch in branches_of(node) for v in branch.outputs)]
            floats = [value for value in reads if value is not None and value.dtype == _FLOAT]
            for output in node.outputs:
                # Inference gives no type after the vendor's operators for 4-bit weights.
                if output.dtype is None and floats and node.op_type not in _ANY_INPUT:
                    output.type = ir.TensorType(_FLOAT)
            is_listed = any(value.name in self._listed for value in node.outputs)
            # ONNX has no Range in fp16, and a state is written in its own type.
            stays = is_listed or (node.op_type == "Range" and floats)
            if stays and node.op_type not in (names.SCATTER, names.GATHER):
                self._wide.add(node)

    def _retype(self, node: ir.Node) -> None:
        floats = [value for value in node.outputs if value.dtype == _FLOAT]
        if node in self._wide or node.op_type == "Constant" or not floats:
            return
        for value in floats:
            value.type = ir.TensorType(_HALF)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", _HALF)
        elif node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value") or ir.tensor(np.zeros(1))
            node.attributes["value"] = ir.AttrTensor("value", _narrowed(fill))

    def _retype_constant(self, value: ir.Value) -> None:
        """It stays float32 only if it is stored so, and a float32 node reads it."""
        node = value.producer()
        if not _is_small(value) and self._wide.intersection([node, *value.consumers()]):
            return
        value.type = ir.TensorType(_HALF)
        tensor = ir.convenience.get_const_tensor(value)
        assert tensor is not None
        if node:
            node.attributes["value"] = ir.AttrTensor("value", _narrowed(tensor))
        # A tensor in a file is converted as the compiler's graph is saved.
        elif not isinstance(tensor, ir.ExternalTensor):
            value.const_value = _narrowed(tensor)

    def _cast_inputs(self, node: ir.Node) -> None:
        dtype = _FLOAT if node in self._wide else _HALF
        for branch in branches_of(node):
            for at in range(len(branch.outputs)):
                self._cast_output(branch, at, dtype)
        for at, value in enumerate(node.inputs):
            is_other = value is not None and {value.dtype, dtype} == {_HALF, _FLOAT}
            if value is not None and is_other and node.op_type not in _ANY_INPUT:
                # One Cast for all readers. Else the first layer would differ from the rest.
                if (key := (node.graph, value)) not in self._casts:
                    node.prepend(cast := self._cast(value, dtype))
                    self._casts[key] = cast.outputs[0]
                    self._wide.update([cast] if dtype == _FLOAT else [])
                node.replace_input_with(at, self._casts[key])

    def _cast_output(self, graph: ir.Graph, at: int, dtype: ir.DataType) -> None:
        value = graph.outputs[at]
        if {value.dtype, dtype} != {_HALF, _FLOAT}:
            return
        graph.append(cast := self._cast(value, dtype))
        (result,) = cast.outputs
        # The caller knows the output by its name.
        name = value.name
        value.name = result.name
        result.name = name
        graph.outputs[at] = result
        if dtype == _FLOAT and graph is not self._graph:
            self._wide.add(cast)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Node:
        cast = ir.node("Cast", [value], {"to": dtype}, name=next(self._names))
        cast.outputs[0].name = f"{cast.name}.0"
        cast.outputs[0].type = ir.TensorType(dtype)
        cast.outputs[0].shape = value.shape
        return cast
