"""The bodies of a hybrid model's recurrent layers. Each does a whole chunk with no loop.

A row that starts at position 0 starts from zeros, so a slot needs no clearing. Padding leaves the
state as it is, and an idle row writes nothing.
"""

from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.ops.builder import Tensors, make_function
from vllm_qaic.graph.ops.cache import gather, scatter

if TYPE_CHECKING:
    from onnxscript import TapeBuilder

_DOUBLINGS = 8
# The longest row for which the gated delta rule is solved.
MAX_CHUNK = 2**_DOUBLINGS


def convolution(op: "TapeBuilder") -> ir.Function:
    """Build CausalConv, a depthwise convolution whose state is its latest inputs.

    x is [batch, tokens, channels], weight [taps, channels], state [slots, 1, taps - 1, channels].
    """
    t = Tensors("state", "batch_index", "positions", "x", "weight")
    _read_state(op, t)
    t.earlier = op.Squeeze(t.before, t.at_1)
    t.joined = op.Concat(t.earlier, t.x, axis=1)
    t.tap_count = op.Add(t.depth, t.one)
    t.taps = op.Range(t.zero, t.tap_count, t.one)
    t.windows = op.Add(t.row, t.taps)
    t.seen = op.Gather(t.joined, t.windows, axis=1)
    t.weighted = op.Mul(t.seen, t.weight)
    t.y = op.ReduceSum(t.weighted, t.at_2, keepdims=0)

    t.ordinals = op.Add(t.column, t.one)
    t.counted = op.Where(t.real, t.ordinals, t.zero)
    t.count = op.ReduceMax(t.counted, axes=[1])
    t.latest = op.Add(t.count, t.lines)
    t.latest_at = op.Unsqueeze(t.latest, t.at_2)
    t.kept = op.GatherND(t.joined, t.latest_at, batch_dims=1)
    t.after = op.Unsqueeze(t.kept, t.at_1)
    t.new_state = scatter(op, t.state, t.batch_index, t.write_at, t.after)
    return make_function(op, t, names.CONVOLUTION, [t.y, t.new_state])


def recurrence(op: "TapeBuilder", delta: bool) -> ir.Function:
    """Build Recurrence, which is linear attention with decay, and with the delta rule if asked.

    For each token: state = exp(decay) * state + key x value, and y = query . state.
    The inputs are [batch, tokens, heads, width], and state is [slots, heads, key, value].
    """
    t = Tensors(
        *("state", "batch_index", "positions", "query", "key", "value", "decay"),
        *(["beta"] if delta else []),
    )
    _read_state(op, t)
    t.at_1_3 = op.Constant(value_ints=[1, 3])
    t.real_by_head = op.Unsqueeze(t.real, t.at_1_3)
    t.q = op.Transpose(t.query, perm=[0, 2, 1, 3])
    t.key_by_head = op.Transpose(t.key, perm=[0, 2, 1, 3])
    t.value_by_head = op.Transpose(t.value, perm=[0, 2, 1, 3])
    t.decay_by_head = op.Transpose(t.decay, perm=[0, 2, 1, 3])
    t.k = op.Where(t.real_by_head, t.key_by_head, t.nothing)
    t.v = op.Where(t.real_by_head, t.value_by_head, t.nothing)
    t.g = op.Where(t.real_by_head, t.decay_by_head, t.nothing)
    t.k_across = op.Transpose(t.k, perm=[0, 1, 3, 2])

    t.below = op.Greater(t.row, t.column)
    t.above = op.Less(t.row, t.column)
    t.between = op.Where(t.below, t.g, t.nothing)
    t.spans = _sum_over_tokens(op, t, t.between, "spans")
    t.any_fade = op.Exp(t.spans)
    t.fade = op.Where(t.above, t.nothing, t.any_fade)
    t.total = _sum_over_tokens(op, t, t.g, "total")
    t.since = op.Exp(t.total)
    written = _delta_rule(op, t) if delta else t.v

    t.answered = op.MatMul(t.q, t.before)
    t.old = op.Mul(t.since, t.answered)
    t.scores = op.MatMul(t.q, t.k_across)
    t.faded_scores = op.Mul(t.scores, t.fade)
    t.new = op.MatMul(t.faded_scores, written)
    t.by_head = op.Add(t.old, t.new)
    t.y = op.Transpose(t.by_head, perm=[0, 2, 1, 3])

    t.last_token = op.Sub(t.length, t.one)
    t.last = op.Unsqueeze(t.last_token, t.at_0)
    t.last_fade = op.Gather(t.fade, t.last, axis=2)
    t.last_since = op.Gather(t.since, t.last, axis=2)
    t.left = op.Mul(t.last_since, t.before)
    t.faded_keys = op.Mul(t.k_across, t.last_fade)
    t.added = op.MatMul(t.faded_keys, written)
    t.after = op.Add(t.left, t.added)
    t.new_state = scatter(op, t.state, t.batch_index, t.write_at, t.after)
    variant = names.DELTA if delta else ""
    return make_function(op, t, names.RECURRENCE, [t.y, t.new_state], overload=variant)


def _read_state(op: "TapeBuilder", t: Tensors) -> None:
    """Set `t.before` to each row's state, and add the indices that both bodies use."""
    t.zero = op.Constant(value_int=0)
    t.one = op.Constant(value_int=1)
    t.two = op.Constant(value_int=2)
    t.invalid = op.Constant(value_int=names.INVALID)
    t.nothing = op.Constant(value_float=0.0)
    t.at_0 = op.Constant(value_ints=[0])
    t.at_1 = op.Constant(value_ints=[1])
    t.at_2 = op.Constant(value_ints=[2])
    t.at_2_3 = op.Constant(value_ints=[2, 3])
    t.state_shape = op.Shape(t.state)
    t.depth = op.Gather(t.state_shape, t.two)
    t.lines = op.Range(t.zero, t.depth, t.one)
    t.run_shape = op.Shape(t.positions)
    t.length = op.Gather(t.run_shape, t.one)
    t.column = op.Range(t.zero, t.length, t.one)
    t.row = op.Unsqueeze(t.column, t.at_1)
    t.real = op.GreaterOrEqual(t.positions, t.zero)

    t.first = op.Slice(t.positions, t.at_0, t.at_1, t.at_1)
    t.idle = op.Less(t.first, t.zero)
    t.write_at = op.Where(t.idle, t.invalid, t.lines)
    t.fresh = op.Less(t.first, t.one)
    t.wanted = op.Where(t.fresh, t.invalid, t.lines)
    t.read_at = op.Unsqueeze(t.wanted, t.at_1)
    t.held = gather(op, t.state, t.batch_index, t.read_at, t.depth)
    t.unread = op.Unsqueeze(t.fresh, t.at_2_3)
    t.before = op.Where(t.unread, t.nothing, t.held)


def _sum_over_tokens(op: "TapeBuilder", t: Tensors, terms: ir.Value, prefix: str) -> ir.Value:
    """A running sum along axis 2 of four. A card's CumSum takes at most three dimensions."""
    shape = op.Shape(terms, _outputs=[f"{prefix}_shape"])
    matrix = op.Shape(terms, start=2, _outputs=[f"{prefix}_matrix"])
    rest = op.Constant(value_ints=[-1], _outputs=[f"{prefix}_rest"])
    stack = op.Concat(rest, matrix, axis=0, _outputs=[f"{prefix}_stack"])
    stacked = op.Reshape(terms, stack, _outputs=[f"{prefix}_terms"])
    sums = op.CumSum(stacked, t.one, _outputs=[f"{prefix}_sums"])
    return op.Reshape(sums, shape)


def _delta_rule(op: "TapeBuilder", t: Tensors) -> ir.Value:
    """The values that a chunk writes: for each token, what the state lacks for its key.

    They solve a triangular system, whose inverse is built from diagonal blocks that double in size.
    """
    t.beta_by_head = op.Transpose(t.beta, perm=[0, 2, 1, 3])
    t.strength = op.Where(t.real_by_head, t.beta_by_head, t.nothing)
    t.alike = op.MatMul(t.k, t.k_across)
    t.faded_alike = op.Mul(t.alike, t.fade)
    t.coupling = op.Mul(t.strength, t.faded_alike)
    t.diagonal = op.Equal(t.row, t.column)
    inverse = op.Cast(t.diagonal, to=ir.DataType.FLOAT, _outputs=["inverse_0"])
    row = op.Add(t.row, t.zero, _outputs=["row_0"])
    column = op.Add(t.column, t.zero, _outputs=["column_0"])
    for n in range(_DOUBLINGS):
        block_row = op.Div(row, t.two, _outputs=[f"row_{n + 1}"])
        block_column = op.Div(column, t.two, _outputs=[f"column_{n + 1}"])
        together = op.Equal(block_row, block_column, _outputs=[f"together_{n}"])
        lower = op.Greater(row, column, _outputs=[f"lower_{n}"])
        corner = op.And(together, lower, _outputs=[f"corner_{n}"])
        part = op.Where(corner, t.coupling, t.nothing, _outputs=[f"part_{n}"])
        half = op.MatMul(inverse, part, _outputs=[f"half_{n}"])
        change = op.MatMul(half, inverse, _outputs=[f"change_{n}"])
        inverse = op.Sub(inverse, change, _outputs=[f"inverse_{n + 1}"])
        row = block_row
        column = block_column
    t.recalled = op.MatMul(t.k, t.before)
    t.known = op.Mul(t.since, t.recalled)
    t.unknown = op.Sub(t.v, t.known)
    t.wished = op.Mul(t.strength, t.unknown)
    t.written = op.MatMul(inverse, t.wished)
    return t.written
