"""The bodies of self-attention. Queries, keys and values are [batch, heads, tokens, head size]."""

import math
from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.attention.kind import BODY_ATTRIBUTES, AttentionKind
from vllm_qaic.graph.ops.builder import Tensors, float_attribute, make_function
from vllm_qaic.graph.ops.cache import gather, scatter

if TYPE_CHECKING:
    from onnxscript import TapeBuilder


def write_cache(op: "TapeBuilder", kind: AttentionKind, groups: int = 1) -> Tensors:
    """Begin a body of CachedAttention: its inputs, and the caches `new_key` and `new_value`.

    With `groups`, the functions below put those first, in place of the run's one row.
    """
    t = Tensors(
        *("query", "key", "value", "past_key", "past_value"),
        *("batch_index", "write_at", "read_at", "read_count", "unread", "hidden"),
        *(["sinks"] if kind.sinks else []),
        *(["slopes"] if kind.alibi else []),
    )
    if not kind.shared:
        t.new_key = scatter(op, t.past_key, t.batch_index, t.write_at, t.key)
        t.new_value = scatter(op, t.past_value, t.batch_index, t.write_at, t.value)
    if groups > 1:
        t.group_shape = op.Constant(value_ints=[groups, -1, 0, 0])
        t.query_groups = op.Reshape(t.query, t.group_shape)
        t.key_groups = op.Reshape(t.key, t.group_shape)
    return t


def query_and_key(t: Tensors) -> tuple[ir.Value, ir.Value]:
    """The run's queries and keys, in any groups."""
    return (t.query_groups, t.key_groups) if hasattr(t, "group_shape") else (t.query, t.key)


def head_sinks(op: "TapeBuilder", t: Tensors) -> ir.Value:
    """The sinks, in a shape that broadcasts to the scores."""
    if hasattr(t, "group_shape"):
        t.sink_axes = op.Constant(value_ints=[0, 2, 3])
        t.row_sinks = op.Unsqueeze(t.sinks, t.sink_axes)
        return op.Reshape(t.row_sinks, t.group_shape)
    t.sink_axes = op.Constant(value_ints=[1, 2])
    return op.Unsqueeze(t.sinks, t.sink_axes)


def make_body(op: "TapeBuilder", t: Tensors, attended: ir.Value, overload: str) -> ir.Function:
    """End a body. Its result has the run's rows first again."""
    if hasattr(t, "group_shape"):
        t.one_row = op.Constant(value_ints=[1, -1, 0, 0])
        attended = t.attended_row = op.Reshape(attended, t.one_row)
        overload += "_grouped"
    return make_function(
        op,
        t,
        names.ATTENTION,
        [attended, *written(t)],
        overload=overload.removeprefix("_"),
        attributes=BODY_ATTRIBUTES,
    )


def written(t: Tensors) -> list[ir.Value]:
    """The caches that a body has written, which are outputs. A shared one has none."""
    return [t.new_key, t.new_value] if hasattr(t, "new_key") else []


def read_cache(
    op: "TapeBuilder", t: Tensors, into: Tensors, read_at: ir.Value, count: ir.Value
) -> None:
    """Set the `keys` and `raw_values` of `into`."""
    keys, values = written(t) or (t.past_key, t.past_value)
    for name, cache in (("keys", keys), ("raw_values", values)):
        read = gather(op, cache, t.batch_index, read_at, count)
        if hasattr(t, "group_shape"):
            setattr(into, f"row_{name}", read)
            read = op.Reshape(read, t.group_shape)
        setattr(into, name, read)


def add_alibi(op: "TapeBuilder", t: Tensors, slopes: ir.Value, distances: ir.Value) -> ir.Value:
    """Set `t.sloped`, which is `t.scores` with ALiBi. Gives the mask of the later keys."""
    t.slope_axes = op.Constant(value_ints=[1, 2])
    t.head_slopes = op.Unsqueeze(slopes, t.slope_axes)
    t.distances = op.Cast(distances, to=ir.DataType.FLOAT)
    t.penalties = op.Mul(t.distances, t.head_slopes)
    t.sloped = op.Sub(t.scores, t.penalties)
    t.no_distance = op.Constant(value_float=0.0)
    t.later = op.Less(t.distances, t.no_distance)
    return t.later


def cached(op: "TapeBuilder", kind: AttentionKind, groups: int = 1) -> ir.Function:
    """Build CachedAttention, which writes the KV cache and then attends over it.

    The query heads that share a KV head are stacked as extra rows, so the cache is never repeated.
    The input `hidden` is the mask, of which `window` is already a part. With ALiBi it holds each
    key's distance in int32, which is negative for a later key.
    """
    t = write_cache(op, kind, groups)
    query, key = query_and_key(t)
    read_cache(op, t, t, t.read_at, t.read_count)
    t.zero = op.Constant(value_float=0.0)
    t.values = op.Where(t.unread, t.zero, t.raw_values)
    if kind.latent:
        t.joined = op.Concat(t.values, t.keys, axis=3)

    t.by_kv_head = op.Shape(key, end=2)
    t.by_token = op.Shape(query, end=3)
    t.head_size = op.Shape(query, start=3, end=4)
    t.length = op.Shape(t.keys, start=2, end=3)
    t.rest = op.Constant(value_ints=[-1])
    t.stacked_shape = op.Concat(t.by_kv_head, t.rest, t.head_size, axis=0)
    t.scores_shape = op.Concat(t.by_token, t.length, axis=0)
    t.weights_shape = op.Concat(t.by_kv_head, t.rest, t.length, axis=0)
    if kind.latent or kind.uneven:
        t.result_shape = op.Concat(t.by_token, t.rest, axis=0)
    else:
        t.query_shape = op.Shape(query)

    t.scale = float_attribute(op, "scale")
    t.scaled = op.Mul(query, t.scale)
    t.stacked = op.Reshape(t.scaled, t.stacked_shape)
    t.keys_across = op.Transpose(t.joined if kind.latent else t.keys, perm=[0, 1, 3, 2])
    t.stacked_scores = op.MatMul(t.stacked, t.keys_across)
    t.scores = op.Reshape(t.stacked_scores, t.scores_shape)
    t.minus_infinity = op.Constant(value_float=-math.inf)
    if kind.cap:
        t.cap = float_attribute(op, "cap")
        t.share = op.Div(t.scores, t.cap)
        t.squashed = op.Tanh(t.share)
        t.capped = op.Mul(t.squashed, t.cap)
    if kind.alibi:
        later = add_alibi(op, t, t.slopes, t.hidden)
        t.visible_scores = op.Where(later, t.minus_infinity, t.sloped)
    else:
        t.visible_scores = op.Where(t.hidden, t.minus_infinity, t.capped if kind.cap else t.scores)
    if kind.sinks:
        _softmax_with_sinks(op, t)
    else:
        t.weights = op.Softmax(t.visible_scores, axis=-1)
    t.stacked_weights = op.Reshape(t.weights, t.weights_shape)
    t.mixed = op.MatMul(t.stacked_weights, t.values)
    t.attended = op.Reshape(
        t.mixed, t.result_shape if kind.latent or kind.uneven else t.query_shape
    )
    return make_body(op, t, t.attended, kind.body_name)


def _softmax_with_sinks(op: "TapeBuilder", t: Tensors) -> None:
    """Set `t.weights`. A sink is one more score for each head, with no value to add."""
    t.start = op.Constant(value_ints=[0])
    t.one = op.Constant(value_ints=[1])
    t.sink_shape = op.Concat(t.by_token, t.one, axis=0)
    t.head_sinks = head_sinks(op, t)
    t.sink_scores = op.Expand(t.head_sinks, t.sink_shape)
    t.all_scores = op.Concat(t.visible_scores, t.sink_scores, axis=3)
    t.all_weights = op.Softmax(t.all_scores, axis=-1)
    t.weights = op.Slice(t.all_weights, t.start, t.length, t.rest)


def whole(op: "TapeBuilder", biased: bool) -> ir.Function:
    """Build WholeAttention, an encoder's attention: it has no cache, and sees every token."""
    t = Tensors("query", "key", "value", *(["bias"] if biased else []))
    t.scale = float_attribute(op, "scale")
    t.scaled = op.Mul(t.query, t.scale)
    t.keys_across = op.Transpose(t.key, perm=[0, 1, 3, 2])
    t.scores = op.MatMul(t.scaled, t.keys_across)
    if biased:
        t.biased = op.Add(t.scores, t.bias)
    t.weights = op.Softmax(t.biased if biased else t.scores, axis=-1)
    t.attended = op.MatMul(t.weights, t.value)
    variant = names.BIASED if biased else ""
    return make_function(
        op, t, names.WHOLE_ATTENTION, [t.attended], overload=variant, attributes=["scale"]
    )
