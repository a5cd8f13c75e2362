"""Helpers for reading and rewriting an ONNX graph."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.inputs import Per, TensorSpec
from vllm_qaic.graph.signature import StateKind, retained_output, retained_states

Attribute = int | float | str | Sequence[int] | ir.Attr


class Editor:
    """Adds nodes, constants and inputs to a model, with names that begin with `scope`.

    Nodes may be added in any order: `finish` sorts them.
    """

    def __init__(self, model: ir.Model, scope: str) -> None:
        self.model = model
        self.graph = model.graph
        self._names = (f"{scope}/{number}" for number in itertools.count())
        self._target = model.graph
        self._lists: dict[tuple[int, ...], ir.Value] = {}

    @contextlib.contextmanager
    def within(self, branch: ir.Graph) -> Iterator[None]:
        """Add nodes to a branch of an If. Constants still go to the main graph."""
        outer = self._target
        self._target = branch
        try:
            yield
        finally:
            self._target = outer

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Attribute) -> ir.Value:
        """Add a node with one output. `op_type` may be `domain::name`."""
        return self.multi_op(op_type, inputs, 1, **attributes)[0]

    def multi_op(
        self, op_type: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Attribute
    ) -> Sequence[ir.Value]:
        """Add a node with `outputs` outputs."""
        domain, _, name = op_type.rpartition("::")
        node = ir.node(name, inputs, attributes, domain=domain, num_outputs=outputs)
        node.name = f"{next(self._names)}/{name}"
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}.{index}"
        self._target.append(node)
        self.graph.opset_imports.setdefault(domain, 1)
        return node.outputs

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """Add a node that does the same with other inputs."""
        op_type = f"{node.domain}::{node.op_type}"
        return self.multi_op(op_type, inputs, len(node.outputs), **node.attributes)

    def reduce(
        self, op_type: str, data: ir.Value, axes: Sequence[int], keepdims: int = 1
    ) -> ir.Value:
        """Add a Reduce node. Before opset 18, only ReduceSum takes its axes as an input."""
        if op_type == "ReduceSum" or self.graph.opset_imports[""] >= 18:
            return self.op(op_type, data, self.constant(axes), keepdims=keepdims)
        return self.op(op_type, data, axes=list(axes), keepdims=keepdims)

    def constant(self, value: ArrayLike, dtype: type = np.int64) -> ir.Value:
        """Add an initializer that holds a number or an array."""
        return self.initializer(ir.tensor(np.asarray(value, dtype), name=next(self._names)))

    def integers(self, *numbers: int) -> ir.Value:
        """A list of sizes or axes. Equal lists share their initializer."""
        if numbers not in self._lists:
            self._lists[numbers] = self.constant(numbers)
        return self._lists[numbers]

    def slice(
        self, data: ir.Value, start: int | ir.Value, stop: int | ir.Value, axis: int
    ) -> ir.Value:
        """Add a Slice of one axis. A bound that is a value has one element."""
        bounds = (self.integers(at) if isinstance(at, int) else at for at in (start, stop))
        return self.op("Slice", data, *bounds, self.integers(axis))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Add a named tensor as an initializer. To the graph, one that holds fp16 is float32."""
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        if tensor.dtype == ir.DataType.FLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
        self.graph.register_initializer(value)
        return value

    def add_input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        """Add a graph input. A string in `shape` is a symbolic dimension."""
        value = ir.val(name, dtype, list(shape))
        self.graph.inputs.append(value)
        return value

    def add_declared(self, spec: TensorSpec) -> ir.Value:
        """Add the input that a pass has declared."""
        dtype = ir.DataType.from_numpy(np.dtype(spec.dtype))
        tokens = [names.SEQ_LEN] if spec.per is Per.TOKEN else []
        return self.add_input(spec.name, dtype, [names.BATCH_SIZE, *tokens, spec.width])

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """Add the nodes that give the size of one axis of a value, as a scalar."""
        return self.op("Gather", self.op("Shape", value), self.constant(axis))

    def connect(
        self, node: ir.Node, inputs: Sequence[ir.Value], states: Sequence[ir.Value] = ()
    ) -> None:
        """Replace a node's inputs, and give it one more output to retain each of `states`."""
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        node.resize_outputs(1 + len(states))
        for state, retained in zip(states, node.outputs[1:], strict=True):
            self.retain(state, retained)

    def add_state(self, name: str, shape: Sequence[int | str]) -> ir.Value:
        """Add a retained state that the host writes and runs only read."""
        state = self.add_input(name, ir.DataType.FLOAT, shape)
        self.retain(state, self.op("Identity", state))
        return state

    def retain(self, state: ir.Value, new: ir.Value) -> None:
        """Make `new` the output that becomes the input `state` of the next run."""
        new.name = retained_output(str(state.name))
        new.type = state.type
        new.shape = state.shape
        self.graph.outputs.append(new)

    def input(self, name: str) -> ir.Value:
        """The graph input that has this name."""
        return next(value for value in self.graph.inputs if value.name == name)

    def has_input(self, name: str) -> bool:
        """Whether the graph has an input of this name."""
        return any(value.name == name for value in self.graph.inputs)

    def nodes(self, op_type: str) -> list[ir.Node]:
        """The main graph's nodes of one operator, in order."""
        return [node for node in self.graph if node.op_type == op_type]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Replace every use of `old` with `new`. A graph output keeps its name."""
        new.type = old.type
        new.shape = old.shape
        if old.is_graph_output():
            new.name = old.name
            old.name = next(self._names)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def finish(self) -> None:
        """Sort the nodes, and remove the unused nodes, functions and opsets."""
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        passes.RemoveUnusedFunctionsPass()(self.model)
        passes.RemoveUnusedOpsetsPass()(self.model)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, without the optional ones that it omits."""
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that produces `value`, if its operator is `op_type`."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def values_after(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Shape]]:
    """Each value that follows from a node and whose shape is known, with that shape."""
    # The list grows as it is walked.
    after = list(node.outputs)
    for value in after:
        if value.shape is not None:
            yield value, value.shape
        after += (output for reader in value.consumers() for output in reader.outputs)


def static_dim(value: ir.Value, axis: int) -> int:
    """The size of one axis of a value. Raises a ValueError unless it is fixed."""
    size = value.shape[axis] if value.shape is not None else None
    if not isinstance(size, int):
        raise ValueError(f"axis {axis} of {value.name} has no fixed size: {value.shape}")
    return size


def shape_at(value: ir.Value, symbols: Mapping[str, int]) -> tuple[int, ...]:
    """A value's shape in the specialisation that gives its symbols these sizes."""
    return tuple(n if isinstance(n, int) else symbols[str(n)] for n in value.shape or ())


def constant_matmuls(editor: Editor, ranks: Sequence[int] = (2,)) -> list[ir.Node]:
    """The matmuls whose weights the card compresses to MXFP6. Those of experts have rank 3."""
    weights = ((node, inputs_of(node)[1]) for node in editor.nodes("MatMul"))
    return [node for node, w in weights if w.is_initializer() and len(w.shape or ()) in ranks]


def states_of(graph: ir.Graph) -> dict[str, StateKind]:
    """The kind of each state that the graph retains, by the name of its input."""
    return retained_states([output.name for output in graph.outputs])


def output_of(graph: ir.Graph, state: str) -> ir.Value:
    """The output that retains a state."""
    return next(output for output in graph.outputs if output.name == retained_output(state))
