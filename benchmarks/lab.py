"""One lab's graphs for a prefill chunk of Qwen3-30B-A3B, and what each took on its Ultra.

The figures are from chihaoy/AI_100_server at 7427fa6 and dc9ce50: MXFP6, one row, and a context
of twice the chunk. The graphs are built here, from its descriptions, to be counted.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph.editor import Editor, inputs_of, static_dim
from vllm_qaic.graph.lanes.chip_sums import token_tiles
from vllm_qaic.graph.lanes.rounds import GATHER_ROWS, SCATTER_ROWS, LaneBuilder
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention

CHUNKS = (128, 256, 512)
CHIPS, LANES, TILES = 4, 16, 16


class Accumulating(LaneBuilder):
    """Each round reads, adds to and scatters into zeros. Einsums sum the lanes, then the chips."""

    reads_zeros, lane_tiles = True, 1

    def combine(self, rounds):
        editor, op = self.editor, self.editor.op
        width = static_dim(self.block.states, 2)
        total = op("ConstantOfShape", self.sizes(self.layout.lanes, self.tokens, width))
        for number, own in enumerate(rounds):
            results = own.results
            if number or self.reads_zeros:
                results = op("Add", op(GATHER_ROWS, total, own.tokens), results)
            total = op(SCATTER_ROWS, total, own.tokens, results)
        by_chip = op("Reshape", total, editor.integers(CHIPS, self.layout.lanes_a_chip, -1, width))
        tiles = [by_chip]
        if self.lane_tiles > 1:
            tiles = token_tiles(editor, by_chip, 2, self.tokens, self.lane_tiles)
        sums = [op("Einsum", tile, equation="cltw->ctw") for tile in tiles]
        parts = op("Concat", *sums, axis=1) if sums[1:] else sums[0]
        return op("Unsqueeze", op("Einsum", parts, equation="ctw->tw"), editor.integers(0))


class Scanning(Accumulating):
    def running_sums(self, counts):
        return self.editor.op("CumSum", counts, self.editor.constant(1))


class TiledSums(Accumulating):
    reads_zeros, lane_tiles = False, TILES


class GatheredBanks(LaneBuilder):
    """A round's weights are gathered from the whole bank, by an index that cannot fold."""

    def bank(self, weights, first):
        editor, op = self.editor, self.editor.op
        zero = op(
            "Mul", editor.reduce("ReduceMax", self.block.chosen, [0, 1], 0), editor.constant(0)
        )
        return op(
            "Gather", weights, op("Add", zero, editor.constant(first + np.arange(CHIPS * LANES)))
        )


class TilesGather(LaneBuilder):
    """Each tile of tokens gathers from all lanes, masks, and sums each chip's lanes."""

    def combine(self, rounds):
        editor, op = self.editor, self.editor.op
        zero, limit = editor.constant(0, np.int32), editor.constant(max(CHUNKS), np.int32)
        by_chip = editor.integers(CHIPS, LANES, -1, static_dim(self.block.states, 2))
        sums = []
        for tile in zip(
            *(token_tiles(editor, own.rows, 1, self.tokens, TILES) for own in rounds), strict=True
        ):
            terms = []
            for own, rows in zip(rounds, tile, strict=True):
                is_used = op("Less", rows, limit)
                picked = op(GATHER_ROWS, own.results, op("Where", is_used, rows, zero))
                mask = op(
                    "Cast", op("Unsqueeze", is_used, editor.integers(2)), to=ir.DataType.FLOAT
                )
                terms.append(op("Mul", picked, mask))
            total = functools.reduce(functools.partial(op, "Add"), terms)
            sums.append(editor.reduce("ReduceSum", op("Reshape", total, by_chip), [1], 0))
        return self.sum_chips(op("Concat", *sums, axis=1))


class FlatGather(LaneBuilder):
    """Each round gathers the choices' rows from all its lanes, flattened into one axis."""

    def combine(self, rounds):
        editor, op = self.editor, self.editor.op
        width = static_dim(self.block.states, 2)
        rows = self.places(rounds)[1]
        flat = (op("Reshape", own.results, editor.integers(-1, width)) for own in rounds)
        total = op("Add", *(op("Gather", results, rows) for results in flat))
        by_choice = op("Reshape", total, self.sizes(1, self.tokens, -1, width))
        return editor.reduce("ReduceSum", by_choice, [2], 0)


class SlicedGather(LaneBuilder):
    """Each chip's lanes are sliced out for a gather of their own."""

    def pick(self, own, rows):
        editor, op = self.editor, self.editor.op
        picked = []
        for chip in range(CHIPS):
            lanes = editor.slice(own.results, chip * LANES, (chip + 1) * LANES, 0)
            flat = op("Reshape", lanes, editor.integers(1, -1, 0))
            picked.append(op(GATHER_ROWS, flat, editor.slice(rows, chip, chip + 1, 0)))
        return op("Concat", *picked, axis=0)


def lanes_of(kind):
    @dataclass(frozen=True)
    class Lanes(ExpertLanes):
        def builder(self, editor, block):
            return kind(editor, block, self.layout(block.experts), self.longest, self.tiles)

    return Lanes(CHIPS, LANES, max(CHUNKS), TILES)


@dataclass(frozen=True)
class SummedGroups(GroupedAttention):
    """A ReduceSum joins the groups, in place of Adds."""

    def apply(self, model):
        super().apply(model)
        editor = Editor(model, "summed")
        for node in editor.nodes("MatMul"):
            if str(inputs_of(node)[1].name).endswith("o_proj.weight.T.grouped"):
                total = node.outputs[0]
                while total.consumers()[0].op_type in ("Slice", "Add"):
                    total = total.consumers()[0].outputs[0]
                editor.replace(total, editor.reduce("ReduceSum", node.outputs[0], [0]))
        editor.finish()


class Variant(NamedTuple):
    title: str
    builder: type
    # For each of CHUNKS.
    milliseconds: tuple
    # With None, it has no -mdts-mos=1 either.
    attention: type | None = GroupedAttention
    granularity: tuple = (None, None, None)

    @property
    def passes(self):
        return [lanes_of(self.builder), self.attention and self.attention(CHIPS)]


VARIANTS = {
    1: Variant("The vendor's lanes, with no flag", Scanning, (499.6, 516.5, 1053.5), None),
    2: Variant(
        "With the flag, and groups of heads", Scanning, (266.9, 569.3, 1157.6), SummedGroups
    ),
    3: Variant("Adds over the groups", Scanning, (250.0, 502.4, 1027.4)),
    4: Variant("Shifted Adds for CumSum", Accumulating, (212.4, 431.0, 877.8)),
    5: Variant("Lanes summed in tiles", TiledSums, (141.9, 289.9, 570.9)),
    6: Variant("Each token picks its rows", LaneBuilder, (113.2, 184.8, 349.2)),
    7: Variant("Smaller tiles", LaneBuilder, (113.8, 168.7, 288.0), granularity=(None, 512, 512)),
    8: Variant(
        "Gathered banks", GatheredBanks, (109.1, 160.0, 302.3), granularity=(1024, 512, 1024)
    ),
    9: Variant("Tiles gather from all lanes", TilesGather, (127, 205, 402)),
    10: Variant("A gather from flattened lanes", FlatGather, (458, 869, 1718)),
    11: Variant("A gather from sliced lanes", SlicedGather, (389, 747, 1446)),
}
