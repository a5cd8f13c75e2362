"""The expert markers of a graph, and how each is lowered."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import inputs_of, made_by, static_dim
from vllm_qaic.graph.ops.experts import Projection, cast_to_uint4, expert_matmul
from vllm_qaic.graph.ops.functions import add_function

_META = "experts"


@dataclass
class ExpertMarker:
    """One projection by a bank of experts. Passes set its choices."""

    node: ir.Node
    projection: Projection
    # With no choice made, it keeps the plain body in `ops/scripts.py`.
    is_chosen: bool = False
    # Runs of at most so many tokens gather their experts. None: every run does.
    gather_up_to: int | None = 0


def expert_markers(model: ir.Model) -> list[ExpertMarker]:
    """The graph's expert markers, in order. Every call gives the same objects."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type == names.EXPERTS]
    for node in nodes:
        if _META not in node.meta:
            rows, weights, _ = inputs_of(node)
            projection = Projection(static_dim(weights, 0), _repeats_one_row(rows))
            node.meta[_META] = ExpertMarker(node, projection)
    return [node.meta[_META] for node in nodes]


def lower_experts(model: ir.Model) -> None:
    """Give each marker the body for its bank, with a form for each size of run."""
    bodies: dict[Projection, ir.Function] = {}
    for marker in filter(lambda marker: marker.is_chosen, expert_markers(model)):
        if (projection := marker.projection) not in bodies:
            bodies[projection] = expert_matmul(projection, marker.gather_up_to)
            add_function(model, bodies[projection])
        marker.node.overload = bodies[projection].overload
    if any(projection.block for projection in bodies):
        add_function(model, cast_to_uint4())


def _repeats_one_row(rows: ir.Value) -> bool:
    expand = made_by(rows, "Expand")
    shape = inputs_of(expand)[0].shape if expand else None
    return shape is not None and len(shape) == 3 and shape[1] == 1
