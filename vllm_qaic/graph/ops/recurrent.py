"""The bodies of a hybrid model's recurrent layers. Each does a whole chunk with no loop.

A row that starts at position 0 starts from zeros, so a slot needs no clearing. Padding leaves the
state as it is, and an idle row writes nothing.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.ops.builder import Tensors, make_function
from vllm_qaic.graph.ops.cache import gather, scatter

if TYPE_CHECKING:
    from onnxscript import TapeBuilder

_DOUBLINGS = 8
# The longest row for which the delta rule is solved, and Mamba's scan is whole.
MAX_CHUNK = 2**_DOUBLINGS
# A decay that leaves nothing of the state. MAX_CHUNK of them add up within fp16.
_STEEPEST_DECAY = -30.0


class _Level(NamedTuple):
    """One doubling of the blocks of tokens. Both masks are [tokens, tokens]."""

    # Whether two tokens share one of the doubled blocks.
    together: ir.Value
    # Whether the first is also in its later half, and the second in its earlier half.
    corner: ir.Value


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
    _split_by_head(op, t)
    t.k_across = op.Transpose(t.k, perm=[0, 1, 3, 2])

    t.below = op.Greater(t.row, t.column)
    t.above = op.Less(t.row, t.column)
    t.between = op.Where(t.below, t.g, t.nothing)
    t.spans = _sum_over_tokens(op, t, t.between, "spans")
    t.any_fade = op.Exp(t.spans)
    t.fade = op.Where(t.above, t.nothing, t.any_fade)
    t.total = _sum_over_tokens(op, t, t.g, "total")
    t.since = op.Exp(t.total)
    written = t.v
    if delta:
        t.alike = op.MatMul(t.k, t.k_across)
        t.faded_alike = op.Mul(t.alike, t.fade)
        t.recalled = op.MatMul(t.k, t.before)
        t.known = op.Mul(t.since, t.recalled)
        written = _delta_rule(op, t, list(_levels(op, t)))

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


def delta_by_key(op: "TapeBuilder") -> ir.Function:
    """Build the Recurrence with the delta rule whose decay differs for each element of a key.

    Such a decay lies inside the product of a query and a key. It is split between the two at the
    middle of the smallest block that holds both tokens, so that neither factor exceeds 1.
    """
    t = Tensors("state", "batch_index", "positions", "query", "key", "value", "decay", "beta")
    _read_state(op, t)
    _split_by_head(op, t)
    t.steepest = op.Constant(value_float=_STEEPEST_DECAY)
    t.finite = op.Max(t.g, t.steepest)
    t.up_to = op.GreaterOrEqual(t.row, t.column)
    t.later = op.Less(t.row, t.column)

    def fade(block: ir.Value, side: ir.Value) -> ir.Value:
        terms = op.Cast(op.And(block, side), to=ir.DataType.FLOAT)
        return op.Exp(op.MatMul(terms, t.finite))

    # `since` is the decay from the start of a token's block, and `keys` are faded to its end.
    since = op.Exp(t.finite)
    keys = op.Transpose(t.k, perm=[0, 1, 3, 2])
    scores = op.Where(op.Equal(t.row, t.column), op.MatMul(t.q, keys), t.nothing)
    alike = t.nothing
    levels = list(_levels(op, t))
    for together, corner in levels:
        scores = op.Where(corner, op.MatMul(op.Mul(t.q, since), keys), scores)
        alike = op.Where(corner, op.MatMul(op.Mul(t.k, since), keys), alike)
        since = fade(together, t.up_to)
        keys = op.Transpose(op.Mul(t.k, fade(together, t.later)), perm=[0, 1, 3, 2])
    t.faded_alike = alike
    t.known = op.MatMul(op.Mul(t.k, since), t.before)
    written = _delta_rule(op, t, levels)

    t.old = op.MatMul(op.Mul(t.q, since), t.before)
    t.new = op.MatMul(scores, written)
    t.y = op.Transpose(op.Add(t.old, t.new), perm=[0, 2, 1, 3])

    t.last_since = op.Gather(since, op.Sub(t.length, t.one), axis=2)
    t.at_3 = op.Constant(value_ints=[3])
    t.left = op.Mul(op.Unsqueeze(t.last_since, t.at_3), t.before)
    t.after = op.Add(t.left, op.MatMul(keys, written))
    t.new_state = scatter(op, t.state, t.batch_index, t.write_at, t.after)
    outputs = [t.y, t.new_state]
    return make_function(op, t, names.RECURRENCE, outputs, overload=names.DELTA_BY_KEY)


def selective_scan(op: "TapeBuilder") -> ir.Function:
    """Build SelectiveScan, Mamba's recurrence, in which each element of state has its own decay.

    For each token: state = exp(rates * step) * state + key x value, and y = query . state.
    query and key are [batch, tokens, depth], value and step [batch, tokens, channels], rates
    [depth, channels], and state [slots, 1, depth, channels].
    """
    t = Tensors("state", "batch_index", "positions", "query", "key", "value", "step", "rates")
    _read_state(op, t)
    t.at_3 = op.Constant(value_ints=[3])
    t.real_token = op.Unsqueeze(t.real, t.at_2)
    t.k = op.Unsqueeze(op.Where(t.real_token, t.key, t.nothing), t.at_3)
    t.v = op.Unsqueeze(op.Where(t.real_token, t.value, t.nothing), t.at_2)
    t.dt = op.Unsqueeze(op.Where(t.real_token, t.step, t.nothing), t.at_2)
    t.fade = op.Exp(op.Mul(t.dt, t.rates))

    # The first token takes in the old state, and then lets nothing through from before it.
    t.is_first = op.Unsqueeze(op.Less(t.row, t.one), t.at_2)
    t.carried = op.Where(t.is_first, op.Mul(t.fade, t.before), t.nothing)
    states = op.Add(op.Mul(t.k, t.v), t.carried)
    fade = op.Where(t.is_first, t.nothing, t.fade)
    # Each round doubles how far back a token's state reaches.
    for n in range(_DOUBLINGS):
        earlier = op.Max(op.Sub(t.column, op.Constant(value_int=2**n)), t.zero)
        states = op.Add(states, op.Mul(fade, op.Gather(states, earlier, axis=1)))
        if n + 1 < _DOUBLINGS:
            fade = op.Mul(fade, op.Gather(fade, earlier, axis=1))

    t.y = op.Squeeze(op.MatMul(op.Unsqueeze(t.query, t.at_2), states), t.at_2)
    t.last = op.Unsqueeze(op.Sub(t.length, t.one), t.at_0)
    t.after = op.Gather(states, t.last, axis=1)
    t.new_state = scatter(op, t.state, t.batch_index, t.write_at, t.after)
    return make_function(op, t, names.SELECTIVE_SCAN, [t.y, t.new_state])


def _split_by_head(op: "TapeBuilder", t: Tensors) -> None:
    """Set `t.q`, `t.k`, `t.v` and `t.g`, [batch, heads, tokens, width]. Padding writes nothing."""
    t.at_1_3 = op.Constant(value_ints=[1, 3])
    t.real_by_head = op.Unsqueeze(t.real, t.at_1_3)
    t.q = op.Transpose(t.query, perm=[0, 2, 1, 3])
    t.key_by_head = op.Transpose(t.key, perm=[0, 2, 1, 3])
    t.value_by_head = op.Transpose(t.value, perm=[0, 2, 1, 3])
    t.decay_by_head = op.Transpose(t.decay, perm=[0, 2, 1, 3])
    t.k = op.Where(t.real_by_head, t.key_by_head, t.nothing)
    t.v = op.Where(t.real_by_head, t.value_by_head, t.nothing)
    t.g = op.Where(t.real_by_head, t.decay_by_head, t.nothing)


def _read_state(op: "TapeBuilder", t: Tensors) -> None:
    """Set `t.before` to each row's state, and add the indices that every body uses."""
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


def _levels(op: "TapeBuilder", t: Tensors) -> Iterator[_Level]:
    """The masks of blocks of 2 tokens, of 4, and so on up to MAX_CHUNK."""
    row = op.Add(t.row, t.zero, _outputs=["row_0"])
    column = op.Add(t.column, t.zero, _outputs=["column_0"])
    for n in range(_DOUBLINGS):
        block_row = op.Div(row, t.two, _outputs=[f"row_{n + 1}"])
        block_column = op.Div(column, t.two, _outputs=[f"column_{n + 1}"])
        together = op.Equal(block_row, block_column, _outputs=[f"together_{n}"])
        lower = op.Greater(row, column, _outputs=[f"lower_{n}"])
        yield _Level(together, op.And(together, lower, _outputs=[f"corner_{n}"]))
        row = block_row
        column = block_column


def _delta_rule(op: "TapeBuilder", t: Tensors, levels: list[_Level]) -> ir.Value:
    """The values that a chunk writes: for each token, what the state lacks for its key.

    They solve a triangular system, whose inverse is built from diagonal blocks that double in size.
    `t.faded_alike` holds the products of the keys, and `t.known` what the old state gives for each.
    """
    t.beta_by_head = op.Transpose(t.beta, perm=[0, 2, 1, 3])
    t.strength = op.Where(t.real_by_head, t.beta_by_head, t.nothing)
    t.coupling = op.Mul(t.strength, t.faded_alike)
    t.diagonal = op.Equal(t.row, t.column)
    inverse = op.Cast(t.diagonal, to=ir.DataType.FLOAT, _outputs=["inverse_0"])
    for n, level in enumerate(levels):
        part = op.Where(level.corner, t.coupling, t.nothing, _outputs=[f"part_{n}"])
        half = op.MatMul(inverse, part, _outputs=[f"half_{n}"])
        change = op.MatMul(half, inverse, _outputs=[f"change_{n}"])
        inverse = op.Sub(inverse, change, _outputs=[f"inverse_{n + 1}"])
    t.unknown = op.Sub(t.v, t.known)
    t.wished = op.Mul(t.strength, t.unknown)
    t.written = op.MatMul(inverse, t.wished)
    return t.written
