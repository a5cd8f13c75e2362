"""Give each expert a core, and only the tokens that chose it."""

from dataclasses import dataclass

import onnx_ir as ir

from vllm_qaic.graph.editor import Editor
from vllm_qaic.graph.lanes.blocks import ExpertBlock, expert_blocks
from vllm_qaic.graph.lanes.rounds import LaneBuilder, LaneLayout
from vllm_qaic.graph.ops.builder import new_tape
from vllm_qaic.graph.ops.functions import add_function
from vllm_qaic.graph.ops.rows import gather_rows, scatter_rows
from vllm_qaic.graph.passes.base import Pass, Phase
from vllm_qaic.graph.precision import stand_for

MAX_TILES = 16


@dataclass(frozen=True)
class ExpertLanes(Pass):
    """The runs that do not gather their experts compute them in lanes."""

    # The chips that share a layer, and the cores of each.
    chips: int
    cores: int
    # The most tokens that a run has.
    longest: int
    # In how many tiles of tokens the chips are summed. Every run in lanes has so many tokens.
    tiles: int = 1

    phase = Phase.LANES
    shown = "Only with one shape, on four chips, with `-mdts-mos=1`: Lab `mdts_flag/README.md`"

    @property
    def is_shown(self) -> bool:
        """The vendor's lanes are another graph."""
        return False

    def layout(self, experts: int) -> LaneLayout:
        """Where so many experts lie."""
        return LaneLayout.of(experts, self.chips, self.cores)

    def apply(self, model: ir.Model) -> None:
        """Replace each block. If small runs gather, an If chooses between it and its lanes."""
        editor = Editor(model, "lanes")
        for block in expert_blocks(model):
            if (gather_up_to := block.markers[0].gather_up_to) is None:
                continue
            before = editor.graph[-1]
            if gather_up_to:
                self._add_choice(editor, block, gather_up_to)
            else:
                editor.replace(block.total.outputs[0], self.builder(editor, block).build())
            stand_for(_nodes_after(editor.graph, before), [*block.nodes, block.total])
        add_function(model, scatter_rows(new_tape()))
        add_function(model, gather_rows(new_tape()))
        editor.finish()

    def builder(self, editor: Editor, block: ExpertBlock) -> LaneBuilder:
        """What adds one block's lanes."""
        return LaneBuilder(editor, block, self.layout(block.experts), self.longest, self.tiles)

    def _add_choice(self, editor: Editor, block: ExpertBlock, gather_up_to: int) -> None:
        op = editor.op
        gathered, lanes = (ir.Graph([], [], nodes=[], name=name) for name in ("gathered", "lanes"))
        with editor.within(lanes):
            lanes.outputs.append(self.builder(editor, block).build())
        is_small = op("Less", op("Shape", block.chosen, end=1), editor.integers(gather_up_to + 1))
        branches = ir.AttrGraph("then_branch", gathered), ir.AttrGraph("else_branch", lanes)
        (total,) = block.total.outputs
        editor.replace(total, op("If", is_small, **{branch.name: branch for branch in branches}))
        editor.graph.remove([*block.nodes, block.total])
        gathered.extend([*block.nodes, block.total])
        gathered.outputs.append(total)
        for marker in block.markers:
            marker.gather_up_to = None


def _nodes_after(graph: ir.Graph, last: ir.Node) -> list[ir.Node]:
    nodes = []
    for node in reversed(graph):
        if node is last:
            break
        nodes.append(node)
    return nodes
