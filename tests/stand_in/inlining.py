"""Read a model as the compiler does: each call of a function gives way to its body.

The rules are those of QEfficient/compile/mdp_generator.py in quic/efficient-transformers.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .compiler_inputs import require
from .operator_table import CACHE_FUNCTION_PREFIX

BUILT_IN = ("CustomRMSNorm", "CastToUInt4")
INLINED_BELOW = 100
# By operator: the input that a subfunction may not take from a parameter, and the error. Those of
# Range and Expand are quoted in pull request 1126 and customop/ctx_scatter_gather_cb.py.
_NO_PARAMETER = {
    "Range": (1, "Range: 'limit' input must be a constant tensor"),
    "Expand": (1, "Expand: non-constant repeats"),
    "Reshape": (1, "Reshape: the shape must be a constant tensor"),
    "If": (0, "Non-constant condition tensor not supported."),
}


@dataclass
class Node:
    """One operator, whose inputs and outputs have names that are unique in the whole model."""

    # As a partition lists it. The nodes of a call that is not inlined share the call's name.
    name: str
    domain: str
    op: str
    inputs: list
    outputs: list
    attributes: dict
    # As a float32 list names it: by the outputs of a node of the model or of a subfunction.
    origin: tuple
    function: str = ""
    # Part of a function that the compiler knows by name, and whose body it does not read.
    built_in: bool = False
    branches: dict = field(default_factory=dict)

    def get(self, name, default=None):
        attribute = self.attributes.get(name)
        return default if attribute is None else onnx.helper.get_attribute_value(attribute)

    def dtype_attribute(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype(self.get(name)).name

    def literal(self):
        """The numbers that a Constant or a ConstantOfShape holds."""
        for name in self.attributes:
            if name == "value":
                return onnx.numpy_helper.to_array(self.get(name))
            return np.array(self.get(name), np.int64 if "int" in name else np.float32)
        return np.zeros(1, np.float32)

    @property
    def reads(self):
        inner = [name for branch in self.branches.values() for name in branch.reads]
        return [name for name in self.inputs if name] + inner


@dataclass
class Graph:
    """The nodes that some output depends on, in order."""

    nodes: list
    outputs: list

    @property
    def reads(self):
        return {name for node in self.nodes for name in node.reads} | set(self.outputs)

    def walk(self):
        for node in self.nodes:
            yield node
            for branch in node.branches.values():
                yield from branch.walk()


@dataclass
class _Scope:
    """Inside one call: what the body's names and attributes stand for."""

    call: Node | None = None
    prefix: str = ""
    names: dict = field(default_factory=dict)
    inlined: bool = True

    def value(self, name):
        return self.names.get(name, name and self.prefix + name)


class Inliner:
    """Gives `graph`, and in `weights` each initializer of it or of its branches."""

    def __init__(self, model, folder, sub_functions):
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._versions = {entry.domain: entry.version for entry in model.opset_import}
        self._folder, self._sub_functions = folder, sub_functions
        self._calls = itertools.count()
        self.weights = {}
        self.graph = self._graph(model.graph, _Scope())

    def _graph(self, proto, scope):
        for tensor in proto.initializer:
            self.weights[scope.value(tensor.name)] = ir.serde.deserialize_tensor(
                tensor, self._folder
            )
        outputs = [scope.value(output.name) for output in proto.output]
        needed, live = set(outputs), []
        for node in reversed(list(self._nodes(proto.node, scope))):
            if needed.intersection(node.outputs):
                needed.update(node.reads)
                live.append(node)
        return Graph(live[::-1], outputs)

    def _nodes(self, protos, scope):
        for proto in protos:
            node = self._node(proto, scope)
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                body = list(self._nodes(function.node, self._enter(node, function, scope)))
                if self._sub_functions and _is_subfunction(node.op):
                    _check_parameters(node, body)
                yield from body
            else:
                yield node

    def _node(self, proto, scope):
        inputs, outputs = ([*map(scope.value, names)] for names in (proto.input, proto.output))
        node = Node(proto.name, proto.domain, proto.op_type, inputs, outputs, {}, tuple(outputs))
        if call := scope.call:
            inner = call.name and proto.name and f"{call.name}/{proto.name}"
            node.name = inner if scope.inlined else call.name
            node.origin, node.function, node.built_in = call.origin, call.op, call.built_in
            if self._sub_functions and _is_subfunction(call.op):
                node.origin = tuple(proto.output)
        for attribute in proto.attribute:
            if attribute.type == attribute.GRAPH:
                node.branches[attribute.name] = self._graph(attribute.g, scope)
            elif not attribute.ref_attr_name:
                node.attributes[attribute.name] = attribute
            elif passed := call.attributes.get(attribute.ref_attr_name):
                node.attributes[attribute.name] = renamed = onnx.AttributeProto()
                renamed.CopyFrom(passed)
                renamed.name = attribute.name
        return node

    def _enter(self, call, function, outer):
        require(
            self._versions.get(call.domain) == 1, f"{call.domain} must be imported at version 1"
        )
        call.built_in |= call.op in BUILT_IN
        small = len(function.node) < INLINED_BELOW
        require(
            small or call.built_in or self._sub_functions,
            f"{call.op} has {len(function.node)} nodes, is not inlined, and needs -sub-functions",
        )
        call.attributes = {a.name: a for a in function.attribute_proto} | call.attributes
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, call.inputs, strict=False))
        names.update(zip(function.output, call.outputs, strict=False))
        inlined = outer.inlined and small and not call.built_in
        return _Scope(call, f"call {next(self._calls)}/", names, inlined)


def _is_subfunction(name):
    return name not in BUILT_IN and not name.startswith(CACHE_FUNCTION_PREFIX)


def _check_parameters(call, body):
    """A subfunction knows the shapes of its parameters, and never their values."""
    unknown = set(call.inputs)

    def visit(nodes):
        for node in nodes:
            if node.op in _NO_PARAMETER:
                at, error = _NO_PARAMETER[node.op]
                require(node.inputs[at] not in unknown, f"{error} (in {call.op})")
            for branch in node.branches.values():
                visit(branch.nodes)
            if node.op != "Shape" and unknown.intersection(node.reads):
                unknown.update(node.outputs)

    visit(body)


def subfunction_outputs(model):
    """The values in subfunctions, which a float32 list may name as the vendor's own lists do."""
    bodies = (f.all_nodes() for f in model.functions.values() if _is_subfunction(f.name))
    return {value.name for body in bodies for node in body for value in node.outputs}


def inline_subfunctions(model, float32):
    """Bring each weight and state to the nodes that read it. Gives the new names of `float32`."""
    for owner in (model.graph, *model.functions.values()):
        for node in owner.all_nodes():
            # The inliner would hand a call's mark on to its whole body.
            is_inlined = node.op_identifier() in model.functions and _is_subfunction(node.op_type)
            if not is_inlined and any(value.name in float32 for value in node.outputs):
                node.metadata_props["float32"] = "listed"
    passes.InlinePass(criteria=lambda function: _is_subfunction(function.name))(model)
    passes.NameFixPass()(model)
    listed = (node for node in model.graph.all_nodes() if node.metadata_props.pop("float32", None))
    return {value.name for node in listed for value in node.outputs}
