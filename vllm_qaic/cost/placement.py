"""Follow the axis that is dealt to the chips through a graph, and count what depends on it.

That axis starts as the leading one of a batched MatMul. The rules go by operator and shape alone.
docs/sizing.md lists them, with their source.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from vllm_qaic.cost.products import SCRATCH
from vllm_qaic.graph.editor import inputs_of, made_by
from vllm_qaic.graph.operators import ELEMENTWISE
from vllm_qaic.graph.static_shapes import Static

# In place of an axis: the tensor is a slice of that axis, and so lies on one chip.
ONE_CHIP = -1
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")

# What is known of an input, and its dealt axis if it has one.
Placed = tuple[Static, int | None]


def follow(
    node: ir.Node, inputs: Sequence[Placed], result: Static
) -> tuple[int | None, Counter[str]]:
    """The dealt axis of a standard operator's results, and its part of a LaneWork."""
    counts: Counter[str] = Counter()
    data, axis = inputs[0] if inputs else (result, None)
    op_type = node.op_type
    if op_type == "CumSum" and len(data.shape) == 2:
        counts["scanned"] = data.size
    elif op_type == "ConstantOfShape" and len(result.shape) == 3:
        counts["zeroed"] = result.size * result.dtype.is_floating_point()
    placed = [(static, at) for static, at in inputs if at is not None]
    if not (placed and result.dtype.is_floating_point()):
        return None, counts
    if op_type in ("Gather", "GatherND"):
        if axis == 0 and node.attributes.get_int("batch_dims"):
            return 0, counts
        return None, Counter({"sliced" if axis == ONE_CHIP else "crossing": data.size})
    if op_type == "Add" and all(at == ONE_CHIP for _, at in placed):
        return None, Counter(sent=sum(static.size for static, _ in placed))
    if op_type == "MatMul" and inputs[1][1] == len(inputs[1][0].shape) - 2:
        return None, Counter(crossing=inputs[1][0].size)
    if axis is None or axis == ONE_CHIP:
        static, at = placed[0]
        return at if at == ONE_CHIP else at + len(result.shape) - len(static.shape), counts
    if op_type in _RESHAPES:
        return _axis_after_reshape(data.shape, axis, result.shape), counts
    if op_type == "Transpose":
        return list(node.attributes["perm"].as_ints()).index(axis), counts
    if op_type == "Slice" and result.shape[axis] < data.shape[axis]:
        return ONE_CHIP, counts
    if op_type in ("ReduceSum", "Einsum"):
        return _sum(data, axis, _summed_axes(node, inputs))
    return axis + len(result.shape) - len(data.shape), counts


def _axis_after_reshape(old: Sequence[int], axis: int, new: Sequence[int]) -> int | None:
    ahead = math.prod(old[:axis])
    return next((at for at in range(len(new)) if math.prod(new[: at + 1]) > ahead), None)


def _summed_axes(node: ir.Node, inputs: Sequence[Placed]) -> list[int]:
    rank = len(inputs[0][0].shape)
    if node.op_type == "ReduceSum":
        return (
            [axis % rank for axis in inputs[1][0].elements or ()] if inputs[1:] else [*range(rank)]
        )
    operands, _, kept = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    return [at for at, label in enumerate(operands.split(",")[0]) if label not in kept]


def _sum(data: Static, axis: int, summed: Sequence[int]) -> tuple[int | None, Counter[str]]:
    """Cores divide a sum by the axes ahead of it. If only the chips are, one core has it all."""
    if axis in summed:
        return None, Counter(summed_across=data.size)
    if axis + 1 in summed:
        spills = math.prod(data.shape[axis + 1 :]) > SCRATCH
        return axis, Counter({"spilled" if spills else "summed": data.size})
    return axis, Counter()


def skipping_nodes(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """The arithmetic that ends in Where(row < n, y, 0). The card does it only for filled rows."""
    found: set[ir.Node] = set()
    for end in nodes:
        if end.op_type != "Where" or not made_by(end.inputs[0], "Less"):
            continue
        chain = [node for node in [inputs_of(end)[1].producer()] if node and _is_rowwise(node)]
        # The list grows as it is walked.
        for node in chain:
            chain += (n for n in node.predecessors() if _is_rowwise(n) and n not in chain)
        if any(node.op_type == "MatMul" for node in chain):
            found.update(chain)
    return found


def _is_rowwise(node: ir.Node) -> bool:
    if node.op_type == "MatMul":
        weights = inputs_of(node)[1]
        gather = made_by(weights, "Gather")
        return len((inputs_of(gather)[0] if gather else weights).shape or ()) == 3
    return node.op_type in ELEMENTWISE
