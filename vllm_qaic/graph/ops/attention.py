"""The bodies of the functions that attend."""

from vllm_qaic.graph import names

_CAP = """
    cap = Constant<value_float: float = @cap>()
    share = Div(scores, cap)
    squashed = Tanh(share)
    capped = Mul(squashed, cap)
"""

# A sink is one more score for each head, which takes weight and adds no value.
_WEIGH_WITH_SINKS = """
    start = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    sink_axes = Constant<value_ints = [1, 2]>()
    sink_shape = Concat<axis = 0>(by_token, one)
    head_sinks = Unsqueeze(sinks, sink_axes)
    sink_scores = Expand(head_sinks, sink_shape)
    all_scores = Concat<axis = 3>(visible_scores, sink_scores)
    all_weights = Softmax<axis = -1>(all_scores)
    weights = Slice(all_weights, start, length, rest)
"""


def cached(capped: bool, sinks: bool) -> str:
    """query, key and value are [batch, heads, tokens, head size].

    The query heads that share a KV head are stacked as extra rows, so the cache is never repeated.
    `window` is already part of `hidden`: it is for the back ends that swap this for a kernel.
    """
    return f"""
CachedAttention <scale, window, cap> (
    query, key, value, past_key, past_value,
    batch_index, write_at, read_at, read_count, unread, hidden{", sinks" if sinks else ""}
) => (attended, new_key, new_value) {{
    new_key = {names.CACHE_DOMAIN}.CtxScatterCB(past_key, batch_index, write_at, key)
    new_value = {names.CACHE_DOMAIN}.CtxScatterCB(past_value, batch_index, write_at, value)
    keys = {names.CACHE_DOMAIN}.CtxGatherCB(new_key, batch_index, read_at, read_count)
    raw_values = {names.CACHE_DOMAIN}.CtxGatherCB(new_value, batch_index, read_at, read_count)
    zero = Constant<value_float = 0.0>()
    values = Where(unread, zero, raw_values)

    by_kv_head = Shape<end = 2>(key)
    by_token = Shape<end = 3>(query)
    head_size = Shape<start = 3>(query)
    length = Shape<start = 2, end = 3>(keys)
    rest = Constant<value_ints = [-1]>()
    stacked_shape = Concat<axis = 0>(by_kv_head, rest, head_size)
    scores_shape = Concat<axis = 0>(by_token, length)
    weights_shape = Concat<axis = 0>(by_kv_head, rest, length)
    query_shape = Shape(query)

    scale = Constant<value_float: float = @scale>()
    scaled = Mul(query, scale)
    stacked = Reshape(scaled, stacked_shape)
    keys_across = Transpose<perm = [0, 1, 3, 2]>(keys)
    stacked_scores = MatMul(stacked, keys_across)
    scores = Reshape(stacked_scores, scores_shape)
    minus_infinity = Constant<value_float = -inf>()
    {_CAP if capped else ""}
    visible_scores = Where(hidden, minus_infinity, {"capped" if capped else "scores"})
    {_WEIGH_WITH_SINKS if sinks else "weights = Softmax<axis = -1>(visible_scores)"}
    stacked_weights = Reshape(weights, weights_shape)
    mixed = MatMul(stacked_weights, values)
    attended = Reshape(mixed, query_shape)
}}"""


def whole(biased: bool) -> str:
    return f"""
WholeAttention <scale> (query, key, value{", bias" if biased else ""}) => (attended) {{
    scale = Constant<value_float: float = @scale>()
    scaled = Mul(query, scale)
    keys_across = Transpose<perm = [0, 1, 3, 2]>(key)
    scores = MatMul(scaled, keys_across)
    {"biased = Add(scores, bias)" if biased else ""}
    weights = Softmax<axis = -1>({"biased" if biased else "scores"})
    attended = MatMul(weights, value)
}}"""


# The host writes each slot's keys and values, from the encoder's output.
CROSS = f"""
CrossAttention <scale> (query, all_keys, all_values, batch_index) => (attended) {{
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    ones = Constant<value_ints = [1, 1]>()
    state_shape = Shape(all_keys)
    count = Gather(state_shape, two)
    places = Range(zero, count, one)
    rows = Shape<end = 1>(query)
    grid = Concat<axis = 0>(rows, ones)
    read_at = Expand(places, grid)
    keys = {names.CACHE_DOMAIN}.CtxGatherCB(all_keys, batch_index, read_at, count)
    values = {names.CACHE_DOMAIN}.CtxGatherCB(all_values, batch_index, read_at, count)
    scale = Constant<value_float: float = @scale>()
    scaled = Mul(query, scale)
    keys_across = Transpose<perm = [0, 1, 3, 2]>(keys)
    scores = MatMul(scaled, keys_across)
    weights = Softmax<axis = -1>(scores)
    attended = MatMul(weights, values)
}}"""


def overload(capped: bool, sinks: bool) -> str:
    return "_".join([names.CAPPED] * capped + [names.SINKS] * sinks)
