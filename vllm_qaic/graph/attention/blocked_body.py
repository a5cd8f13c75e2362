"""The body of CachedAttention that reads the context block by block.

It keeps a running maximum of the scores, and a running mean of the blocks' results. So no sum grows
with the context, as it would beyond fp16.
"""

from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from vllm_qaic.graph.attention.bodies import (
    add_alibi,
    head_sinks,
    make_body,
    query_and_key,
    read_cache,
    write_cache,
)
from vllm_qaic.graph.attention.kind import AttentionKind
from vllm_qaic.graph.ops.builder import Tensors, float_attribute
from vllm_qaic.graph.precision import SMALLEST_NORMAL_FP16

if TYPE_CHECKING:
    from onnxscript import TapeBuilder

# The largest weight of a longer block could be too small for fp16.
LONGEST_BLOCK = int(1 / SMALLEST_NORMAL_FP16)
# Minus infinity would make NaN of a block that is all hidden.
_HIDDEN_SCORE = -(2.0**15)


class _Partial(NamedTuple):
    """Attention over some of the keys. Each field is [batch, heads, tokens, 1 or width]."""

    # The largest score.
    peak: ir.Value
    # The sum of exp(score - peak), over the number of blocks.
    mass: ir.Value
    # None for a sink, which has no value.
    result: ir.Value | None


def blocked(op: "TapeBuilder", kind: AttentionKind, blocks: int, groups: int = 1) -> ir.Function:
    """Build CachedAttention with its keys in blocks of equal length.

    That length follows `read_count`, which must be at least `blocks`.
    """
    t = write_cache(op, kind, groups)
    _prepare(op, t, blocks)
    if kind.cap:
        t.cap = float_attribute(op, "cap")
    so_far = None
    if kind.sinks:
        t.head_sinks = head_sinks(op, t)
        so_far = _Partial(t.head_sinks, t.unit_mass, None)
    start = t.start
    for index in range(blocks):
        b = Tensors()
        b.number = op.Constant(value_ints=[index + 1])
        b.multiple = op.Mul(t.read_count, b.number)
        b.stop = op.Div(b.multiple, t.blocks)
        _read(op, t, b, start)
        own = _attend(op, t, b, kind)
        so_far = _merge(op, b, so_far, own) if so_far else own
        start = b.stop
        for name, value in vars(b).items():
            value.name = f"block{index}_{name}"
    assert so_far and so_far.result
    return make_body(op, t, so_far.result, f"{kind.body_name}_blocked{blocks}")


def _prepare(op: "TapeBuilder", t: Tensors, blocks: int) -> None:
    """Add what all blocks share. The query heads of a KV head are stacked as extra rows."""
    t.start = op.Constant(value_ints=[0])
    t.blocks = op.Constant(value_ints=[blocks])
    t.key_axis = op.Constant(value_ints=[2])
    t.score_axis = op.Constant(value_ints=[3])
    t.rest = op.Constant(value_ints=[-1])
    t.zero = op.Constant(value_float=0.0)
    t.unit_mass = op.Constant(value_float=1 / blocks)
    t.hidden_score = op.Constant(value_float=_HIDDEN_SCORE)
    # The card slices no booleans.
    t.unread_numbers = op.Cast(t.unread, to=ir.DataType.INT32)
    t.hidden_numbers = op.Cast(t.hidden, to=ir.DataType.INT32)
    t.false = op.Cast(t.start, to=ir.DataType.INT32)

    query, key = query_and_key(t)
    t.by_kv_head = op.Shape(key, end=2)
    t.head_size = op.Shape(query, start=3)
    t.stacked_shape = op.Concat(t.by_kv_head, t.rest, t.head_size, axis=0)
    t.scale = float_attribute(op, "scale")
    t.scaled = op.Mul(query, t.scale)
    t.stacked = op.Reshape(t.scaled, t.stacked_shape)
    t.by_token = op.Shape(query, end=3)
    t.by_row = op.Shape(t.stacked, end=3)
    t.token_shape = op.Concat(t.by_token, t.rest, axis=0)
    t.row_shape = op.Concat(t.by_row, t.rest, axis=0)


def _read(op: "TapeBuilder", t: Tensors, b: Tensors, start: ir.Value) -> None:
    """Set the `keys`, `values` and `hidden` of the block `b`, from `start` up to `b.stop`."""
    b.length = op.Sub(b.stop, start)
    b.read_count = op.Squeeze(b.length, t.start)
    b.read_at = op.Slice(t.read_at, start, b.stop, t.key_axis)
    b.unread_numbers = op.Slice(t.unread_numbers, start, b.stop, t.key_axis)
    b.unread = op.Greater(b.unread_numbers, t.false)
    b.hidden_numbers = op.Slice(t.hidden_numbers, start, b.stop, t.score_axis)
    if not hasattr(t, "slopes"):
        b.hidden = op.Greater(b.hidden_numbers, t.false)
    read_cache(op, t, b, b.read_at, b.read_count)
    b.values = op.Where(b.unread, t.zero, b.raw_values)


def _attend(op: "TapeBuilder", t: Tensors, b: Tensors, kind: AttentionKind) -> _Partial:
    """Attend over the block `b` alone."""
    if kind.latent:
        b.joined = op.Concat(b.values, b.keys, axis=3)
    b.keys_across = op.Transpose(b.joined if kind.latent else b.keys, perm=[0, 1, 3, 2])
    b.stacked_scores = op.MatMul(t.stacked, b.keys_across)
    b.scores = op.Reshape(b.stacked_scores, t.token_shape)
    if kind.cap:
        b.share = op.Div(b.scores, t.cap)
        b.squashed = op.Tanh(b.share)
        b.capped = op.Mul(b.squashed, t.cap)
    if kind.alibi:
        later = add_alibi(op, b, t.slopes, b.hidden_numbers)
        b.visible_scores = op.Where(later, t.hidden_score, b.sloped)
    else:
        b.visible_scores = op.Where(b.hidden, t.hidden_score, b.capped if kind.cap else b.scores)
    # Not a Softmax: one whose result had two readers has aborted the compiler.
    b.peak = op.ReduceMax(b.visible_scores, axes=[3], keepdims=1)
    b.gaps = op.Sub(b.visible_scores, b.peak)
    b.powers = op.Exp(b.gaps)
    b.divisor = op.ReduceSum(b.powers, t.score_axis, keepdims=1)
    b.weights = op.Div(b.powers, b.divisor)
    b.stacked_weights = op.Reshape(b.weights, t.row_shape)
    b.mixed = op.MatMul(b.stacked_weights, b.values)
    b.result = op.Reshape(b.mixed, t.token_shape)
    b.mass = op.Mul(t.unit_mass, b.divisor)
    return _Partial(b.peak, b.mass, b.result)


def _merge(op: "TapeBuilder", b: Tensors, old: _Partial, new: _Partial) -> _Partial:
    """Attention over the keys of both. A block that is all hidden gets a share of zero."""
    b.total_peak = op.Max(old.peak, new.peak)
    b.old_gap = op.Sub(old.peak, b.total_peak)
    b.new_gap = op.Sub(new.peak, b.total_peak)
    b.old_factor = op.Exp(b.old_gap)
    b.new_factor = op.Exp(b.new_gap)
    b.old_mass = op.Mul(old.mass, b.old_factor)
    b.new_mass = op.Mul(new.mass, b.new_factor)
    b.total_mass = op.Add(b.old_mass, b.new_mass)
    b.new_share = op.Div(b.new_mass, b.total_mass)
    b.new_part = op.Mul(new.result, b.new_share)
    if old.result is None:
        return _Partial(b.total_peak, b.total_mass, b.new_part)
    b.old_share = op.Div(b.old_mass, b.total_mass)
    b.old_part = op.Mul(old.result, b.old_share)
    b.total = op.Add(b.old_part, b.new_part)
    return _Partial(b.total_peak, b.total_mass, b.total)
