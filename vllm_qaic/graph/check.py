"""Refuse a graph that the card's compiler is not known to take, before any time is spent on it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from vllm_qaic.errors import CompileError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import output_of, states_of
from vllm_qaic.graph.operators import CONSTANT_INPUTS, DATA_TYPES, broken_limit
from vllm_qaic.graph.signature import retained_output

_PROBLEMS_SHOWN = 10

Specialisations = Sequence[Mapping[str, int]]


def check_graph(model: ir.Model, specialisations: Specialisations) -> None:
    """Raise a CompileError that lists each rule of the card's that the graph breaks.

    The plugin's own functions need not be inlined yet.
    """
    _raise(_graph_problems(model, specialisations))


def check_for_compiler(model: ir.Model, specialisations: Specialisations) -> None:
    """Check a finalised graph as `check_graph` does, and against the compiler's further rules."""
    problems = _graph_problems(model, specialisations)
    if model.ir_version > names.IR_VERSION:
        problems.append(f"IR version {model.ir_version} is newer than {names.IR_VERSION}")
    if not has_identifying_input(model.graph, specialisations):
        problems.append("no input has another shape in each specialisation")
    _raise(problems)


def has_identifying_input(graph: ir.Graph, specialisations: Specialisations) -> bool:
    """Whether one input's shape tells all the specialisations apart, as the compiler demands."""
    for value in graph.inputs:
        symbols = [str(size) for size in value.shape or () if not isinstance(size, int)]
        shapes = {tuple(map(sizes.get, symbols)) for sizes in specialisations}
        if value.uses() and len(shapes) == len(specialisations):
            return True
    return False


def _graph_problems(model: ir.Model, specialisations: Specialisations) -> list[str]:
    walk = _Walk(model)
    walk.visit(model.graph, set(model.graph.inputs))
    return [
        *_opset_problems(model),
        *walk.problems.values(),
        *_dimension_problems(model.graph, specialisations),
        *_retained_problems(model.graph),
    ]


def _raise(problems: Sequence[str]) -> None:
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        raise CompileError(f"The graph breaks the card's rules in {len(problems)} way(s):{listed}")


class _Walk:
    """Checks each node, in function bodies too, and tracks which values depend on a run's data."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._calls: dict[tuple[object, ...], list[bool]] = {}
        # One for each operator, since every layer repeats it.
        self.problems: dict[str, str] = {}

    def visit(self, nodes: Iterable[ir.Node], varying: set[ir.Value]) -> None:
        """Check `nodes`, and add to `varying` their outputs that depend on a value in it."""
        for node in nodes:
            inputs = [value in varying for value in node.inputs]
            if node.op_type == names.CAST_TO_UINT4:
                # The compiler does not read its body.
                outputs = inputs
            elif function := self._functions.get(node.op_identifier()):
                outputs = self._call(function, inputs)
            elif node.op_type == "If":
                outputs = self._branch(node, varying)
            else:
                self._check(node, inputs)
                outputs = [any(inputs) and node.op_type != "Shape"] * len(node.outputs)
            varying.update(v for v, varies in zip(node.outputs, outputs, strict=False) if varies)

    def _call(self, function: ir.Function, inputs: list[bool]) -> list[bool]:
        key = (function.identifier(), *inputs)
        if key not in self._calls:
            varying = {v for v, varies in zip(function.inputs, inputs, strict=False) if varies}
            self.visit(function, varying)
            self._calls[key] = [value in varying for value in function.outputs]
        return self._calls[key]

    def _branch(self, node: ir.Node, varying: set[ir.Value]) -> list[bool]:
        """Check an If and both its branches, which read the values around them."""
        problem = None
        if node.inputs[0] in varying:
            problem = "takes its condition from the data, and the compiler needs a constant"
        elif len(node.outputs) > 1:
            problem = "has several outputs, and the compiler takes one"
        if problem:
            self.problems.setdefault("If", f"If (node {node.name}) {problem}")
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        for branch in branches:
            self.visit(branch, varying)
        pairs = zip(*(branch.outputs for branch in branches), strict=True)
        return [not varying.isdisjoint(pair) for pair in pairs]

    def _check(self, node: ir.Node, inputs: list[bool]) -> None:
        operator = f"{node.domain}::{node.op_type}".removeprefix("::")
        problem: str | None
        if operator not in DATA_TYPES:
            problem = "is not an operator that the card is known to have"
        elif any(inputs[at] for at in CONSTANT_INPUTS.get(operator, ()) if at < len(inputs)):
            problem = "takes a parameter from the data, and the compiler needs a constant"
        else:
            problem = broken_limit(node)
        if problem:
            self.problems.setdefault(operator, f"{operator} (node {node.name}) {problem}")


def _opset_problems(model: ir.Model) -> Iterator[str]:
    owners: tuple[ir.Model | ir.Function, ...] = (model, *model.functions.values())
    newest = max(owner.opset_imports.get("", 0) for owner in owners)
    if newest > names.OPSET:
        yield f"opset {newest} is newer than {names.OPSET}"


def _dimension_problems(graph: ir.Graph, specialisations: Specialisations) -> Iterator[str]:
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is None:
            yield f"{value.name} has no shape"
            continue
        for size in value.shape:
            if not isinstance(size, int) and not all(size.value in s for s in specialisations):
                yield f"the specialisations do not fix the dimension {size} of {value.name}"


def _retained_problems(graph: ir.Graph) -> Iterator[str]:
    inputs = {str(value.name): value for value in graph.inputs}
    for name in states_of(graph):
        output = output_of(graph, name)
        partner = inputs.pop(name, None)
        if partner is None:
            yield f"{output.name} has no input {name}"
        elif (partner.dtype, partner.shape) != (output.dtype, output.shape):
            yield f"{output.name} differs from {name} in type or shape"
    for name, value in inputs.items():
        if value.shape is not None and names.FULL_BATCH_SIZE in map(str, value.shape):
            yield f"{name} has a row for each slot, but no output {retained_output(name)}"
