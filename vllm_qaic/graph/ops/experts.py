"""Bodies of ExpertMatMul: one gathers the chosen experts, and one reads each expert once.

All take `rows` [tokens, choices, depth], `weights` [experts, depth, width] and `chosen`
[tokens, choices], and give [tokens, choices, width]. For a 4-bit bank, `weights` holds the codes
[experts, width, depth / 2], and `scales` and `zeros` follow `chosen`. Only the second takes those.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.ops.builder import Tensors, make_function, new_tape

if TYPE_CHECKING:
    from onnxscript import TapeBuilder


class Projection(NamedTuple):
    """What a body must know of one projection."""

    experts: int
    # Whether all of a token's experts get the same row, as in a layer's first projection.
    shares_rows: bool
    # How many 4-bit codes share a scale, or 0 if the weights are floats.
    block: int = 0


def expert_matmul(projection: Projection, gather_up_to: int | None) -> ir.Function:
    """The body that gathers in runs of at most `gather_up_to` tokens. With None, it always does."""
    op = new_tape()
    t = Tensors("rows", "weights", "chosen", *(("scales", "zeros") if projection.block else ()))
    if gather_up_to is None:
        t.products = _gathered(op, t)
    elif gather_up_to == 0:
        t.products = _dense(op, t, projection)
    else:
        small = new_tape()
        large = new_tape()
        t.gathered = _gathered(small, t)
        t.dense = _dense(large, t, projection)
        t.tokens = op.Shape(t.chosen, end=1)
        t.too_many = op.Constant(value_ints=[gather_up_to + 1])
        t.is_small = op.Less(t.tokens, t.too_many)
        t.products = op.If(
            t.is_small,
            then_branch=_branch("gathered", small, t.gathered),
            else_branch=_branch("dense", large, t.dense),
        )
    overload = f"{'shared' if projection.shares_rows else 'own'}_rows_{projection.experts}"
    if projection.block:
        overload += f"_block_{projection.block}"
    function = make_function(op, t, names.EXPERTS, [t.products], overload=overload)
    if projection.block:
        function.opset_imports[names.NORM_DOMAIN] = 1
    return function


def cast_to_uint4() -> ir.Function:
    """The function that splits each byte of a 3-D tensor into two numbers, the low half first."""
    op = new_tape()
    t = Tensors("pairs")
    t.last = op.Constant(value_ints=[3])
    t.base = op.Constant(value=ir.tensor(np.array(16, np.uint8)))
    t.column = op.Unsqueeze(t.pairs, t.last)
    t.low = op.Mod(t.column, t.base)
    t.high = op.Div(t.column, t.base)
    t.halves = op.Concat(t.low, t.high, axis=3)
    t.three_axes = op.Constant(value_ints=[0, 0, -1])
    t.in_order = op.Reshape(t.halves, t.three_axes)
    t.numbers = op.Cast(t.in_order, to=ir.DataType.UINT4)
    return make_function(op, t, names.CAST_TO_UINT4, [t.numbers], domain=names.NORM_DOMAIN)


def _unpacked(op: "TapeBuilder", t: Tensors, block: int) -> ir.Value:
    """The vendor's pattern for 4-bit experts. It too has uint4 and `block_size` in opset 17."""
    t.codes = op.CastToUInt4(t.weights, _domain=names.NORM_DOMAIN)
    t.points = op.CastToUInt4(t.zeros, _domain=names.NORM_DOMAIN)
    t.by_column = op.DequantizeLinear(t.codes, t.scales, t.points, axis=2, block_size=block)
    return op.Transpose(t.by_column, perm=[0, 2, 1])


def _branch(name: str, op: "TapeBuilder", output: ir.Value) -> ir.Graph:
    # An inliner does not see a branch's names, and could give one to another body's value.
    for node in op.nodes:
        node.name = f"{name}/{node.outputs[0].name}"
        node.outputs[0].name = node.name
    return ir.Graph([], [output], nodes=op.nodes, name=name)


def _gathered(op: "TapeBuilder", t: Tensors) -> ir.Value:
    """Read an expert once for each token that chose it.

    The Gather feeds the MatMul directly, as in the graphs whose banks have stayed MXFP6 on a card.
    """
    t.rest = op.Constant(value_ints=[-1])
    t.middle = op.Constant(value_ints=[1])
    t.indices = op.Reshape(t.chosen, t.rest)
    t.flat_rows = op.Flatten(t.rows, axis=2)
    t.single_rows = op.Unsqueeze(t.flat_rows, t.middle)
    t.matrices = op.Gather(t.weights, t.indices, axis=0)
    t.flat_results = op.MatMul(t.single_rows, t.matrices)
    t.grid = op.Shape(t.chosen)
    t.result_shape = op.Concat(t.grid, t.rest, axis=0)
    return op.Reshape(t.flat_results, t.result_shape)


def _dense(op: "TapeBuilder", t: Tensors, projection: Projection) -> ir.Value:
    """Read each expert once. It gets a row for every token, as no shape may follow the routing."""
    t.last = op.Constant(value_ints=[2])
    t.choices = op.Unsqueeze(t.chosen, t.last)
    if projection.shares_rows:
        # So the chips exchange one row a token, and not one for each expert too.
        t.zero = op.Constant(value_ints=[0])
        t.one = op.Constant(value_ints=[1])
        t.first = op.Slice(t.rows, t.zero, t.one, t.one)
        t.once = op.Transpose(t.first, perm=[1, 0, 2])
        t.copies = op.Constant(value_ints=[projection.experts, 1, 1])
        t.by_expert = op.Expand(t.once, t.copies)
    else:
        t.experts = op.Constant(value_ints=list(range(projection.experts)))
        t.matches = op.Equal(t.choices, t.experts)
        t.picks = op.Cast(t.matches, to=ir.DataType.FLOAT)
        t.places = op.Transpose(t.picks, perm=[0, 2, 1])
        t.spread = op.MatMul(t.places, t.rows)
        t.by_expert = op.Transpose(t.spread, perm=[1, 0, 2])
    if projection.block:
        t.bank = _unpacked(op, t, projection.block)
    t.results = op.MatMul(t.by_expert, t.bank if projection.block else t.weights)
    t.by_token = op.Transpose(t.results, perm=[1, 0, 2])
    # Not a product with zeros: an expert that was not chosen may have overflowed.
    return op.GatherND(t.by_token, t.choices, batch_dims=1)
