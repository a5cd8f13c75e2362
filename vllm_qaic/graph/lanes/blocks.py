"""Find each layer's experts in a traced graph: from their first projections to their sum."""

from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import inputs_of, made_by
from vllm_qaic.graph.experts import ExpertMarker, expert_markers
from vllm_qaic.graph.operators import ELEMENTWISE


class ExpertBlock(NamedTuple):
    """The experts of one layer. All of its values but the sum are [tokens, choices, width]."""

    markers: list[ExpertMarker]
    # The markers and the arithmetic among them, in order.
    nodes: list[ir.Node]
    # The ReduceSum over a token's choices.
    total: ir.Node

    @property
    def chosen(self) -> ir.Value:
        """Each token's experts, [tokens, choices]."""
        return inputs_of(self.markers[0].node)[2]

    @property
    def experts(self) -> int:
        """How many experts it has."""
        return self.markers[0].projection.experts

    @property
    def states(self) -> ir.Value:
        """Its input, [tokens, 1, width]."""
        expand = made_by(self.markers[0].node.inputs[0], "Expand")
        assert expand is not None
        return inputs_of(expand)[0]


def expert_blocks(model: ir.Model) -> list[ExpertBlock]:
    """The graph's blocks, in order. Raises an UnsupportedError for one of another structure."""
    by_choice: dict[ir.Value, list[ExpertMarker]] = defaultdict(list)
    for marker in expert_markers(model):
        by_choice[inputs_of(marker.node)[2]].append(marker)
    order = {node: at for at, node in enumerate(model.graph)}
    return [_block(markers, order) for markers in by_choice.values()]


def _block(markers: list[ExpertMarker], order: dict[ir.Node, int]) -> ExpertBlock:
    nodes = [marker.node for marker in markers]
    ends = set()
    # The list grows as it is walked.
    for node in nodes:
        for reader in node.successors():
            if reader.op_type not in (*ELEMENTWISE, names.EXPERTS):
                ends.add(reader)
            elif reader not in nodes:
                nodes.append(reader)
    if [end.op_type for end in ends] != ["ReduceSum"] or not markers[0].projection.shares_rows:
        raise no_lanes()
    return ExpertBlock(markers, sorted(nodes, key=order.__getitem__), *ends)


def no_lanes() -> UnsupportedError:
    """The error for experts that do more than lanes can."""
    return UnsupportedError(
        "This model's experts cannot be put into lanes. Set skip_passes to ExpertLanes."
    )
