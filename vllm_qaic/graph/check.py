"""Refuse a graph that the card's compiler is not known to take, before any time is spent on it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from vllm_qaic.errors import CompileError
from vllm_qaic.graph import names

# No list is published. These are the operators that the vendor's own models use.
OPERATORS = frozenset(
    """
    Add Sub Mul Div Neg Pow Sqrt Reciprocal Exp Log Erf Tanh Sigmoid Relu Softplus Sign Mod Clip
    Max MatMul Gemm Conv Softmax LayerNormalization ReduceMean ReduceSum ReduceMax ArgMax TopK
    CumSum Equal Less LessOrEqual Greater And Or Not Where Cast Constant ConstantOfShape Shape
    Range Reshape Transpose Squeeze Unsqueeze Expand Tile Concat Split Slice Pad Gather
    GatherElements GatherND ScatterND ScatterElements
    """.split()  # noqa: SIM905
)
# The inputs whose values, and not only whose shapes, decide the shape of an operator's result.
_SHAPING_INPUTS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "TopK", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax"), (1,)),
}
_PROBLEMS_SHOWN = 10


def check_graph(model: ir.Model, specialisations: Sequence[Mapping[str, int]]) -> None:
    """Raises a CompileError that lists what is wrong."""
    walk = _Walk(model)
    walk.visit(model.graph, set(model.graph.inputs))
    problems = [
        *_opset_problems(model),
        *walk.problems.values(),
        *_dimension_problems(model.graph, specialisations),
        *_retained_problems(model.graph),
    ]
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        raise CompileError(f"The graph breaks the card's rules in {len(problems)} way(s):{listed}")


class _Walk:
    """Follows which values depend on the data of a run, into the bodies of functions too."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._calls: dict[tuple[object, ...], list[bool]] = {}
        # One for each kind, since every layer repeats it.
        self.problems: dict[str, str] = {}

    def visit(self, nodes: Iterable[ir.Node], varying: set[ir.Value]) -> None:
        for node in nodes:
            inputs = [value in varying for value in node.inputs]
            if function := self._functions.get(node.op_identifier()):
                outputs = self._call(function, inputs)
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

    def _check(self, node: ir.Node, inputs: list[bool]) -> None:
        operator = f"{node.domain}::{node.op_type}".removeprefix("::")
        if operator not in OPERATORS:
            problem = "is not an operator that the card is known to have"
        elif any(inputs[at] for at in _SHAPING_INPUTS.get(operator, ()) if at < len(inputs)):
            problem = "takes its shape from the data"
        else:
            return
        self.problems.setdefault(operator, f"{operator} (node {node.name}) {problem}")


def _opset_problems(model: ir.Model) -> Iterator[str]:
    owners: tuple[ir.Model | ir.Function, ...] = (model, *model.functions.values())
    newest = max(owner.opset_imports.get("", 0) for owner in owners)
    if newest > names.OPSET:
        yield f"opset {newest} is newer than {names.OPSET}"


def _dimension_problems(
    graph: ir.Graph, specialisations: Sequence[Mapping[str, int]]
) -> Iterator[str]:
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is None:
            yield f"{value.name} has no shape"
            continue
        for size in value.shape:
            if not isinstance(size, int) and not all(size.value in s for s in specialisations):
                yield f"the specialisations do not fix the dimension {size} of {value.name}"


def _retained_problems(graph: ir.Graph) -> Iterator[str]:
    inputs = {str(value.name): value for value in graph.inputs}
    for output in graph.outputs:
        name = str(output.name).removesuffix(names.RETAINED_SUFFIX)
        if name == output.name:
            continue
        partner = inputs.pop(name, None)
        if partner is None:
            yield f"{output.name} has no input {name}"
        elif (partner.dtype, partner.shape) != (output.dtype, output.shape):
            yield f"{output.name} differs from {name} in type or shape"
    for name, value in inputs.items():
        if value.shape is not None and names.FULL_BATCH_SIZE in map(str, value.shape):
            yield f"{name} has a row for each slot, but no output {name}{names.RETAINED_SUFFIX}"
