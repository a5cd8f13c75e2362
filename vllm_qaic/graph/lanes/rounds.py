"""Compute a block of experts in lanes. Each has one expert, and the tokens that chose it.

A lane has a row for every token of the run, so none is ever dropped. The card skips the rows that
stay empty. docs/graphs/experts.md has the steps, and the evidence for each.
"""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of, made_by, static_dim
from vllm_qaic.graph.lanes.blocks import ExpertBlock, no_lanes
from vllm_qaic.graph.lanes.chip_sums import add_chips, token_tiles
from vllm_qaic.graph.lanes.weights import part_of_bank

SCATTER_ROWS = f"{names.CACHE_DOMAIN}::{names.SCATTER_ROWS}"
GATHER_ROWS = f"{names.CACHE_DOMAIN}::{names.GATHER_ROWS}"


class LaneLayout(NamedTuple):
    """Where the experts lie. In each round they fill one chip's lanes, and then the next's."""

    rounds: int
    chips: int
    lanes_a_chip: int

    @classmethod
    def of(cls, experts: int, chips: int, cores: int) -> "LaneLayout":
        """The fewest rounds in which no chip has more lanes than cores."""
        rounds = -(-experts // (chips * cores))
        return cls(rounds, chips, -(-experts // (rounds * chips)))

    @property
    def lanes(self) -> int:
        """How many experts one round has."""
        return self.chips * self.lanes_a_chip


class Round(NamedTuple):
    """What one round has computed. All are [lanes, tokens], and the results have a width too."""

    # For each token: its row in the lane, or INVALID. For each row: its token, or INVALID.
    rows: ir.Value
    tokens: ir.Value
    results: ir.Value


class LaneBuilder:
    """Adds the nodes for one block, in runs of up to `longest` tokens."""

    def __init__(
        self, editor: Editor, block: ExpertBlock, layout: LaneLayout, longest: int, tiles: int
    ) -> None:
        self.editor = editor
        self.block = block
        self.layout = layout
        self.tiles = tiles
        self._longest = longest
        op = editor.op
        self.zero = editor.constant(0, np.float32)
        self._invalid = editor.constant(names.INVALID, np.int32)
        self._choices = op("Shape", block.chosen)
        self.tokens = editor.slice(self._choices, 0, 1, axis=0)
        self._count = op("Squeeze", self.tokens, editor.integers(0))
        numbers = op("Range", editor.constant(0), self._count, editor.constant(1))
        self._numbers = op("Unsqueeze", self._int32(numbers), editor.integers(0, 2))
        self._grid = self.sizes(layout.lanes, self.tokens, 1)
        self._by_expert = functools.cache(self._spread)
        self._ones = op("Expand", editor.constant(1, np.float32), self._choices)
        states = op("Transpose", block.states, perm=(1, 0, 2))
        self._states = op("Expand", states, editor.integers(layout.lanes, 1, 1))

    def build(self) -> ir.Value:
        """The block's result, [tokens, width]."""
        rounds = [self.round(number) for number in range(self.layout.rounds)]
        return self.editor.op("Squeeze", self.combine(rounds), self.editor.integers(0))

    def round(self, number: int) -> Round:
        """Pack each lane's tokens into its first rows, and multiply."""
        editor = self.editor
        op = editor.op
        first = number * self.layout.lanes
        is_chosen = op("Greater", self._of_round(self._ones, first), self.zero)
        counts = self.running_sums(self._int32(is_chosen))
        one = editor.constant(1, np.int32)
        rows = op("Where", is_chosen, op("Sub", counts, one), self._invalid)
        empty, numbers = (op("Expand", x, self._grid) for x in (self._invalid, self._numbers))
        tokens = op("Squeeze", op(SCATTER_ROWS, empty, rows, numbers), editor.integers(2))
        results = self._multiply(first, tokens)
        filled = op("Unsqueeze", editor.slice(counts, -1, self.tokens, axis=1), editor.integers(2))
        # By this pattern the card knows which rows to skip.
        kept = op("Where", op("Less", self._numbers, filled), results, self.zero)
        return Round(rows, tokens, kept)

    def running_sums(self, counts: ir.Value) -> ir.Value:
        """Along the tokens, by shifted Adds. A CumSum would run on one core."""
        editor = self.editor
        zero = editor.constant(0, np.int32)
        for power in range((self._longest - 1).bit_length()):
            zeros = editor.op("Expand", zero, editor.integers(self.layout.lanes, 2**power))
            shifted = editor.slice(editor.op("Concat", zeros, counts, axis=1), 0, self.tokens, 1)
            counts = editor.op("Add", counts, shifted)
        return counts

    def combine(self, rounds: list[Round]) -> ir.Value:
        """Sum each token's results on each chip, and then the chips: [1, tokens, width]."""
        editor = self.editor
        op = editor.op
        chips = self.layout.chips
        owners, rows = self.places(rounds)
        total = None
        for number, own in enumerate(rounds):
            here = editor.constant(number * chips + np.arange(chips)[:, None], np.int32)
            is_here = op("Equal", owners, here)
            picked = self.pick(own, op("Where", is_here, rows, editor.constant(0, np.int32)))
            # Not a product with zeros: the row may be another token's, which has overflowed.
            picked = op("Where", op("Unsqueeze", is_here, editor.integers(2)), picked, self.zero)
            total = picked if total is None else op("Add", total, picked)
        by_choice = op("Reshape", total, self.sizes(chips, self._choices, -1))
        return self.sum_chips(editor.reduce("ReduceSum", by_choice, [2], keepdims=0))

    def places(self, rounds: list[Round]) -> tuple[ir.Value, ir.Value]:
        """For each choice: its chip, counted on through the rounds, and its row on that chip.

        Both are [1, tokens x choices].
        """
        editor = self.editor
        op = editor.op
        by_token = op("Transpose", op("Concat", *(own.rows for own in rounds), axis=0), perm=(1, 0))
        in_lane = op("GatherElements", by_token, self.block.chosen, axis=1)
        experts = self._int32(self.block.chosen)
        each = editor.constant(self.layout.lanes_a_chip, np.int32)
        owners = op("Div", experts, each)
        lanes = op("Sub", experts, op("Mul", owners, each))
        rows = op("Add", op("Mul", lanes, self._int32(self._count)), in_lane)
        flat = editor.integers(1, -1)
        return op("Reshape", owners, flat), op("Reshape", rows, flat)

    def pick(self, own: Round, rows: ir.Value) -> ir.Value:
        """Read the `rows` [chips, choices] of a round. With chips first, each stays on its chip."""
        sizes = self.editor.integers(self.layout.chips, -1, 0)
        return self.editor.op(GATHER_ROWS, self.editor.op("Reshape", own.results, sizes), rows)

    def sum_chips(self, parts: ir.Value) -> ir.Value:
        """Turn [chips, tokens, width] into [1, tokens, width]."""
        editor = self.editor
        chips = self.layout.chips
        if chips == 1:
            return parts
        tiles = token_tiles(editor, parts, 1, self.tokens, self.tiles)
        return editor.op("Concat", *(add_chips(editor, tile, chips) for tile in tiles), axis=1)

    def bank(self, weights: ir.Value, first: int) -> ir.Value:
        """The matrices of a round's experts."""
        shape = (self.layout.lanes, static_dim(weights, 1), static_dim(weights, 2))
        return part_of_bank(self.editor, weights, first, shape)

    def sizes(self, *parts: int | ir.Value) -> ir.Value:
        """A shape, from numbers and from lists of sizes."""
        lists = (self.editor.integers(part) if isinstance(part, int) else part for part in parts)
        return self.editor.op("Concat", *lists, axis=0)

    def _multiply(self, first: int, tokens: ir.Value) -> ir.Value:
        """Repeat the block's nodes on [lanes, tokens, width]."""
        editor = self.editor
        rows = inputs_of(self.block.markers[0].node)[0]
        copies = {rows: editor.op(GATHER_ROWS, self._states, tokens)}

        def read(value: ir.Value) -> ir.Value:
            if value not in copies:
                copies[value] = self._in_lanes(value, first, tokens)
            return copies[value]

        for node in self.block.nodes:
            if node.op_type == names.EXPERTS:
                given, weights, _ = inputs_of(node)
                result = editor.op("MatMul", read(given), self.bank(weights, first))
            else:
                (result,) = editor.copy(node, [value and read(value) for value in node.inputs])
            copies[node.outputs[0]] = result
        return copies[inputs_of(self.block.total)[0]]

    def _in_lanes(self, value: ir.Value, first: int, tokens: ir.Value) -> ir.Value:
        """A value that the block reads: a constant, the experts' biases, or their shares."""
        editor = self.editor
        if len(value.shape or ()) < 2:
            return value
        if (lookup := made_by(value, "Gather")) and lookup.inputs[1] is self.block.chosen:
            shape = (self.layout.lanes, 1, static_dim(value, 2))
            return part_of_bank(editor, inputs_of(lookup)[0], first, shape)
        if value.shape is None or value.shape[2:] != (1,):
            raise no_lanes()
        shares = editor.op("Unsqueeze", self._of_round(value, first), editor.integers(2))
        return editor.op(GATHER_ROWS, shares, tokens)

    def _of_round(self, by_choice: ir.Value, first: int) -> ir.Value:
        return self.editor.slice(self._by_expert(by_choice), first, first + self.layout.lanes, 0)

    def _spread(self, by_choice: ir.Value) -> ir.Value:
        """Turn a number for each choice into [experts, tokens], with zeros for the others."""
        op = self.editor.op
        grid = self.sizes(self.tokens, self.layout.rounds * self.layout.lanes)
        numbers = op("Reshape", by_choice, self._choices)
        zeros = op("Expand", self.zero, grid)
        table = op("ScatterElements", zeros, self.block.chosen, numbers, axis=1)
        return op("Transpose", table, perm=(1, 0))

    def _int32(self, value: ir.Value) -> ir.Value:
        return self.editor.op("Cast", value, to=ir.DataType.INT32)
