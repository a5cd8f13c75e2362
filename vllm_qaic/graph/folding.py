"""Subfunctions: make each decoder layer a call, with one function for each kind of layer."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, states_of
from vllm_qaic.graph.layers import branches_of, layer_nodes, reads_of
from vllm_qaic.graph.operators import CONSTANT_INPUTS

# The compiler inlines a function that has fewer nodes.
INLINED_BELOW = 100

_LAYER = "DecoderLayer"
# By gather function: its input that may hold INVALID. The others take no `batch_index`.
_POSITIONS_AT = {names.GATHER: 2, "CtxGatherBlockedKVCB": 2}
# A longer tensor is a weight or a table, and no list of sizes or axes.
_LONGEST_LITERAL = 16


def avoid_invalid_reads(model: ir.Model) -> None:
    """Read position 0 in place of INVALID, as the vendor's graphs with subfunctions do.

    What such a read gives is masked either way. Writes keep INVALID, as the vendor's do.
    """
    editor = Editor(model, "reads")
    invalid = editor.constant(names.INVALID)
    zero = editor.constant(0)
    replaced: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        if node.domain != names.CACHE_DOMAIN or not node.op_type.startswith("CtxGather"):
            continue
        at = _POSITIONS_AT.get(node.op_type, 1)
        positions = node.inputs[at]
        assert positions is not None and isinstance(node.graph, ir.Graph)
        if (node.graph, positions) not in replaced:
            wide = ir.node("Cast", [positions], {"to": ir.DataType.INT64})
            unwanted = ir.node("Equal", [wide.outputs[0], invalid])
            chosen = ir.node("Where", [unwanted.outputs[0], zero, wide.outputs[0]])
            node.graph.insert_before(node, [wide, unwanted, chosen])
            replaced[node.graph, positions] = chosen.outputs[0]
        node.replace_input_with(at, replaced[node.graph, positions])
    editor.finish()


def fold_layers(model: ir.Model, float32: Collection[str] = ()) -> list[str]:
    """Replace each layer of a finalised decoder with a call. Equal layers share their function.

    `float32` names the values to compute in float32. Returns the names that they have afterwards:
    as in the vendor's lists, those in each function's body, and the outputs of the calls.
    """
    graph = model.graph
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    fixed: set[ir.Value] = set()
    _find_fixed(model, graph, fixed)
    # The compiler takes no parameter as a constant, so each body works these out for itself.
    copied = {node for node in graph if fixed.intersection(node.outputs)}
    layers = layer_nodes(graph, copied)
    used_outside = _used_outside(graph, layers, copied)
    listed = set(float32)
    bodies = [_Body(graph, nodes, copied, fixed, used_outside, listed) for nodes in layers]

    functions: dict[object, ir.Function] = {}
    calls = []
    for number, body in enumerate(bodies):
        key = body.key()
        if key not in functions:
            functions[key] = body.function(f"{_LAYER}{len(functions)}")
            model.functions[functions[key].identifier()] = functions[key]
            model.opset_imports[names.OWN_DOMAIN] = 1
            listed.update(str(value.name) for value in body.float32)
        call = ir.node(
            functions[key].name,
            body.arguments,
            domain=names.OWN_DOMAIN,
            num_outputs=len(body.results),
            name=f"layers.{number}",
        )
        calls.append(call)
    for call, body, nodes in zip(calls, bodies, layers, strict=True):
        graph.insert_after(nodes[-1], call)
        for old, new in zip(body.results, call.outputs, strict=True):
            new.name = old.name
            new.type = old.type
            new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    _remove_unused(graph)
    graph.sort()
    left = itertools.chain(graph.all_nodes(), *(f.all_nodes() for f in functions.values()))
    return sorted(listed.intersection(value.name for node in left for value in node.outputs))


def is_layer_call(node: ir.Node) -> bool:
    """Whether `fold_layers` made this node."""
    return node.domain == names.OWN_DOMAIN and node.op_type.startswith(_LAYER)


def _find_fixed(model: ir.Model, nodes: ir.Graph | ir.Function, fixed: set[ir.Value]) -> None:
    """Add the values that the compiler must fold to constants, and those that they follow from."""
    for node in reversed(nodes):
        is_fixed = bool(fixed.intersection(node.outputs))
        indices: Iterable[int] = (0,) if node.op_type == "If" else ()
        if is_fixed and node.op_type != "Shape":
            indices = range(len(node.inputs))
        elif function := model.functions.get(node.op_identifier()):
            inner: set[ir.Value] = set()
            _find_fixed(model, function, inner)
            indices = [at for at, value in enumerate(function.inputs) if value in inner]
        else:
            indices = CONSTANT_INPUTS.get(node.op_type, indices)
        fixed.update(v for at, v in enumerate(node.inputs) if at in indices and v is not None)
        for branch in branches_of(node):
            fixed.update(branch.outputs if is_fixed else ())
            _find_fixed(model, branch, fixed)


def _used_outside(
    graph: ir.Graph, layers: Sequence[Sequence[ir.Node]], copied: Collection[ir.Node]
) -> set[ir.Value]:
    """The values that are read anywhere but in the layer that makes them."""
    homes = {node: number for number, nodes in enumerate(layers) for node in nodes}
    readers: dict[ir.Value, set[int | None]] = {value: {None} for value in graph.outputs}
    used: set[ir.Value] = set()
    for node in reversed(graph):
        places = {homes.get(node)}
        if node in copied:
            places = {place for value in node.outputs for place in readers.get(value, ())}
        else:
            used.update(value for value in node.outputs if readers.get(value, places) != places)
        for value in reads_of(node):
            readers.setdefault(value, set()).update(places)
    return used


def _remove_unused(graph: ir.Graph) -> None:
    """Remove what no output depends on. The nodes need not be in order."""
    needed = set(graph.outputs)
    pending = list(needed)
    while pending:
        node = pending.pop().producer()
        new = set(reads_of(node)) - needed if node else set()
        needed |= new
        pending += new
    for node in list(graph):
        if needed.isdisjoint(node.outputs):
            inner = (inner for branch in branches_of(node) for inner in branch.all_nodes())
            for reader in (node, *inner):
                for at in range(len(reader.inputs)):
                    reader.replace_input_with(at, None)
            graph.remove(node)
    for name, value in list(graph.initializers.items()):
        if value not in needed:
            del graph.initializers[name]


class _Body:
    """A copy of one layer's nodes, in an order and with names that follow from their structure."""

    def __init__(
        self,
        graph: ir.Graph,
        nodes: Sequence[ir.Node],
        copied: set[ir.Node],
        fixed: Collection[ir.Value],
        used_outside: Collection[ir.Value],
        float32: Collection[str],
    ) -> None:
        self._fixed = fixed
        self._listed = float32
        self._copies: dict[ir.Value, ir.Value] = {}
        states = states_of(graph)
        self._states = {value for value in graph.inputs if value.name in states}
        self._own_states = [v for node in nodes for v in reads_of(node) if v in self._states]
        # The main graph's values that the call takes and gives.
        self.arguments: list[ir.Value] = []
        self.results = [v for node in nodes for v in node.outputs if v in used_outside]
        self.results.sort(key=lambda value: value.is_graph_output())
        self.float32: list[ir.Value] = []
        body = self._copy_nodes(self._in_order(copied.union(nodes)))
        self._graph = ir.Graph(
            [self._copies[value] for value in self.arguments],
            [self._copies[value] for value in self.results],
            nodes=body,
            opset_imports=dict(graph.opset_imports),
        )

    def key(self) -> object:
        """Equal for two layers that one function can serve."""
        self._name_values("")
        given = (v for v in self.arguments if v.producer() is None)
        return (
            ir.serde.serialize_graph(self._graph).SerializeToString(),
            tuple((value.dtype, str(value.shape)) for value in given),
            tuple(value.name for value in self.float32),
        )

    def function(self, name: str) -> ir.Function:
        """The function, whose values have names that no other part of the model has."""
        # Inlined, a small layer would be compiled anew at each call. Nothing reads these nodes.
        zero = ir.tensor(np.array(0))
        for _ in range(INLINED_BELOW - len(self._graph)):
            self._graph.insert_before(self._graph[0], ir.node("Constant", [], {"value": zero}))
        self._name_values(f"{name}/")
        return ir.Function(names.OWN_DOMAIN, name, graph=self._graph, attributes=[])

    def _name_values(self, prefix: str) -> None:
        for number, value in enumerate(self._graph.inputs):
            value.name = f"{prefix}input.{number}"
        for number, node in enumerate(self._graph.all_nodes()):
            node.name = f"n{number}"
            for index, value in enumerate(node.outputs):
                value.name = f"{prefix}{node.op_type}_{number}.{index}"

    def _in_order(self, own: Collection[ir.Node]) -> Iterator[ir.Node]:
        """Depth first from the results, with a stack since a layer may be thousands deep."""
        seen = set()
        stack: list[tuple[ir.Node | None, Iterator[ir.Value]]] = [(None, iter(self.results))]
        while stack:
            node, reads = stack[-1]
            value = next(reads, None)
            if value is None:
                stack.pop()
                yield from [node] if node else []
                continue
            source = value.producer()
            if source and source in own and source not in seen and self._literal(value) is None:
                seen.add(source)
                stack.append((source, iter(reads_of(source))))

    def _literal(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The tensor of a constant that the body holds itself. Any other is a parameter."""
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or value in self._fixed:
            return tensor
        is_index = tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)
        is_short = tensor.size <= (_LONGEST_LITERAL if is_index else 1)
        return tensor if is_short and not isinstance(tensor, ir.ExternalTensor) else None

    def _copy_nodes(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        body: list[ir.Node] = []
        for node in nodes:
            reads = [self._own_state(v) if node.op_type == "Shape" else v for v in node.inputs]
            inputs = [None if value is None else self._read(value, body) for value in reads]
            copy = ir.Node(
                node.domain,
                node.op_type,
                inputs,
                [self._copy_attribute(attribute) for attribute in node.attributes.values()],
                overload=node.overload,
                num_outputs=len(node.outputs),
            )
            body.append(copy)
            pairs = dict(zip(node.outputs, copy.outputs, strict=True))
            self._copies.update(pairs)
            self.float32 += (new for old, new in pairs.items() if old.name in self._listed)
        return body

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr:
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        branch = attribute.as_graph()
        nodes = self._copy_nodes(branch)
        outputs = [self._copies[value] for value in branch.outputs]
        return ir.AttrGraph(attribute.name, ir.Graph([], outputs, nodes=nodes, name=attribute.name))

    def _own_state(self, value: ir.Value | None) -> ir.Value | None:
        """For a state's shape, one of this layer's states, so that it takes no other layer's."""
        if value is None or value not in self._states:
            return value
        return next((own for own in self._own_states if own.shape == value.shape), value)

    def _read(self, value: ir.Value, body: list[ir.Node]) -> ir.Value:
        if value in self._copies:
            return self._copies[value]
        if (tensor := self._literal(value)) is not None:
            # One for each use: which constants happen to be equal is no part of the structure.
            body.append(ir.node("Constant", [], {"value": ir.tensor(tensor.numpy())}))
            return body[-1].outputs[0]
        self.arguments.append(value)
        self._copies[value] = ir.Value()
        return self._copies[value]
