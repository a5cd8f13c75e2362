"""The bodies of the functions that keep a hybrid's state. Each does a whole chunk with no loop.

A row that starts at position 0 starts from zeros, so a slot needs no clearing. Padding leaves the
state as it is, and an idle row writes nothing.
"""

from vllm_qaic.graph import names

_DOUBLINGS = 8
# The longest row for which the gated delta rule is solved.
MAX_CHUNK = 2**_DOUBLINGS

_READ_STATE = f"""
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    invalid = Constant<value_int = {names.INVALID}>()
    nothing = Constant<value_float = 0.0>()
    at_0 = Constant<value_ints = [0]>()
    at_1 = Constant<value_ints = [1]>()
    at_2 = Constant<value_ints = [2]>()
    at_2_3 = Constant<value_ints = [2, 3]>()
    state_shape = Shape(state)
    depth = Gather(state_shape, two)
    lines = Range(zero, depth, one)
    run_shape = Shape(positions)
    length = Gather(run_shape, one)
    column = Range(zero, length, one)
    row = Unsqueeze(column, at_1)
    real = GreaterOrEqual(positions, zero)

    first = Slice(positions, at_0, at_1, at_1)
    idle = Less(first, zero)
    write_at = Where(idle, invalid, lines)
    fresh = Less(first, one)
    wanted = Where(fresh, invalid, lines)
    read_at = Unsqueeze(wanted, at_1)
    held = {names.CACHE_DOMAIN}.CtxGatherCB(state, batch_index, read_at, depth)
    unread = Unsqueeze(fresh, at_2_3)
    before = Where(unread, nothing, held)
"""
_WRITE_STATE = f"new_state = {names.CACHE_DOMAIN}.CtxScatterCB(state, batch_index, write_at, after)"

# x is [batch, tokens, channels], weight [taps, channels], and state [slots, 1, taps - 1, channels].
CONVOLUTION = f"""
{names.CONVOLUTION} (state, batch_index, positions, x, weight) => (y, new_state) {{
    {_READ_STATE}
    earlier = Squeeze(before, at_1)
    joined = Concat<axis = 1>(earlier, x)
    tap_count = Add(depth, one)
    taps = Range(zero, tap_count, one)
    windows = Add(row, taps)
    seen = Gather<axis = 1>(joined, windows)
    weighted = Mul(seen, weight)
    y = ReduceSum<keepdims = 0>(weighted, at_2)

    ordinals = Add(column, one)
    counted = Where(real, ordinals, zero)
    count = ReduceMax<axes = [1]>(counted)
    latest = Add(count, lines)
    latest_at = Unsqueeze(latest, at_2)
    kept = GatherND<batch_dims = 1>(joined, latest_at)
    after = Unsqueeze(kept, at_1)
    {_WRITE_STATE}
}}"""

# Each token writes what the state does not yet answer to its key. So the writes of a chunk solve a
# triangular system, whose inverse is built up from diagonal blocks that double in size.
_DELTA_RULE = (
    """
    beta_by_head = Transpose<perm = [0, 2, 1, 3]>(beta)
    strength = Where(real_by_head, beta_by_head, nothing)
    alike = MatMul(k, k_across)
    faded_alike = Mul(alike, fade)
    coupling = Mul(strength, faded_alike)
    diagonal = Equal(row, column)
    inverse_0 = Cast<to = 1>(diagonal)
    row_0 = Add(row, zero)
    column_0 = Add(column, zero)
    """
    + "".join(
        f"""
    row_{n + 1} = Div(row_{n}, two)
    column_{n + 1} = Div(column_{n}, two)
    together_{n} = Equal(row_{n + 1}, column_{n + 1})
    lower_{n} = Greater(row_{n}, column_{n})
    corner_{n} = And(together_{n}, lower_{n})
    part_{n} = Where(corner_{n}, coupling, nothing)
    half_{n} = MatMul(inverse_{n}, part_{n})
    change_{n} = MatMul(half_{n}, inverse_{n})
    inverse_{n + 1} = Sub(inverse_{n}, change_{n})
    """
        for n in range(_DOUBLINGS)
    )
    + f"""
    recalled = MatMul(k, before)
    known = Mul(since, recalled)
    unknown = Sub(v, known)
    wished = Mul(strength, unknown)
    written = MatMul(inverse_{_DOUBLINGS}, wished)
    """
)


def _sum_over_tokens(result: str, terms: str) -> str:
    """A running sum along axis 2 of four. A card's CumSum takes at most three dimensions."""
    return f"""
    {result}_shape = Shape({terms})
    {result}_matrix = Shape<start = 2>({terms})
    {result}_rest = Constant<value_ints = [-1]>()
    {result}_stack = Concat<axis = 0>({result}_rest, {result}_matrix)
    {result}_terms = Reshape({terms}, {result}_stack)
    {result}_sums = CumSum({result}_terms, one)
    {result} = Reshape({result}_sums, {result}_shape)
    """


def recurrence(delta: bool) -> str:
    """For each token: state = exp(decay) * state + key x value, and y = query . state.

    The inputs are [batch, tokens, heads, width], and state is [slots, heads, key, value].
    """
    written = "written" if delta else "v"
    return f"""
{names.RECURRENCE} (
    state, batch_index, positions, query, key, value, decay{", beta" if delta else ""}
) => (y, new_state) {{
    {_READ_STATE}
    at_1_3 = Constant<value_ints = [1, 3]>()
    real_by_head = Unsqueeze(real, at_1_3)
    q = Transpose<perm = [0, 2, 1, 3]>(query)
    key_by_head = Transpose<perm = [0, 2, 1, 3]>(key)
    value_by_head = Transpose<perm = [0, 2, 1, 3]>(value)
    decay_by_head = Transpose<perm = [0, 2, 1, 3]>(decay)
    k = Where(real_by_head, key_by_head, nothing)
    v = Where(real_by_head, value_by_head, nothing)
    g = Where(real_by_head, decay_by_head, nothing)
    k_across = Transpose<perm = [0, 1, 3, 2]>(k)

    below = Greater(row, column)
    above = Less(row, column)
    between = Where(below, g, nothing)
    {_sum_over_tokens("spans", "between")}
    any_fade = Exp(spans)
    fade = Where(above, nothing, any_fade)
    {_sum_over_tokens("total", "g")}
    since = Exp(total)
    {_DELTA_RULE if delta else ""}

    answered = MatMul(q, before)
    old = Mul(since, answered)
    scores = MatMul(q, k_across)
    faded_scores = Mul(scores, fade)
    new = MatMul(faded_scores, {written})
    by_head = Add(old, new)
    y = Transpose<perm = [0, 2, 1, 3]>(by_head)

    last_token = Sub(length, one)
    last = Unsqueeze(last_token, at_0)
    last_fade = Gather<axis = 2>(fade, last)
    last_since = Gather<axis = 2>(since, last)
    left = Mul(last_since, before)
    faded_keys = Mul(k_across, last_fade)
    added = MatMul(faded_keys, {written})
    after = Add(left, added)
    {_WRITE_STATE}
}}"""
