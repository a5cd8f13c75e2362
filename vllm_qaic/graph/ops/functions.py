"""The graph's model-local functions, each with a body in standard ONNX."""

import itertools

import onnx.parser
import onnx_ir as ir
from onnx_ir.passes import common as passes

from vllm_qaic.graph import names
from vllm_qaic.graph.ops import attention, recurrent

# Joins slot, head number and position into the [batch, heads, tokens, 3] indices of a cache.
_CACHE_INDICES = """
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    axes = Constant<value_ints = [1, 2]>()
    last = Constant<value_ints = [3]>()
    head_axes = Constant<value_ints = [0, 2, 3]>()
    data_shape = Shape(data)
    head_count = Gather(data_shape, one)
    head_range = Range(zero, head_count, one)
    head = Unsqueeze(head_range, head_axes)
    slot_wide = Cast<to = 7>(batch_index)
    slot = Unsqueeze(slot_wide, axes)
    place_wide = Cast<to = 7>(places)
    place = Unsqueeze(place_wide, last)
    rows = Shape<end = 1>(place)
    heads = Shape<start = 1, end = 2>(data)
    tokens = Shape<start = 2>(place)
    grid = Concat<axis = 0>(rows, heads, tokens)
    slot_grid = Expand(slot, grid)
    head_grid = Expand(head, grid)
    place_grid = Expand(place, grid)
    indices = Concat<axis = 3>(slot_grid, head_grid, place_grid)
"""

_SCATTER = f"""
CtxScatterCB (data, batch_index, position_ids, updates) => (written) {{
    head_axis = Constant<value_ints = [1]>()
    places = Unsqueeze(position_ids, head_axis)
    {_CACHE_INDICES}
    written = ScatterND(data, indices, updates)
}}"""

_GATHER = f"""
CtxGatherCB (data, batch_index, places, comp_ctx_len) => (read) {{
    {_CACHE_INDICES}
    read = GatherND(data, indices)
}}"""

_RMS_NORM = """
CustomRMSNorm <epsilon> (x, weight) => (y) {
    epsilon = Constant<value_float: float = @epsilon>()
    square = Mul(x, x)
    mean = ReduceMean<axes = [-1]>(square)
    padded = Add(mean, epsilon)
    root = Sqrt(padded)
    unit = Div(x, root)
    y = Mul(weight, unit)
}"""

# x is [batch, heads, tokens, head size]; cos and sin are [batch, tokens, head size].
_ROTARY = """
Rotary (x, cos, sin) => (y) {
    head_axis = Constant<value_ints = [1]>()
    cos_wide = Unsqueeze(cos, head_axis)
    sin_wide = Unsqueeze(sin, head_axis)
    low, high = Split<axis = 3>(x)
    minus_high = Neg(high)
    turned = Concat<axis = 3>(minus_high, low)
    along = Mul(x, cos_wide)
    across = Mul(turned, sin_wide)
    y = Add(along, across)
}"""

# rows is [tokens, choices, depth], and weights [experts, depth, width]. Shapes may not follow the
# routing, so every expert gets a row for every token: zeros, where it was not chosen.
_EXPERTS = """
ExpertMatMul (rows, weights, chosen) => (products) {
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    last = Constant<value_ints = [2]>()
    weights_shape = Shape(weights)
    count = Gather(weights_shape, zero)
    experts = Range(zero, count, one)
    choices = Unsqueeze(chosen, last)
    matches = Equal(choices, experts)
    picks = Cast<to = 1>(matches)
    places = Transpose<perm = [0, 2, 1]>(picks)
    spread = MatMul(places, rows)
    by_expert = Transpose<perm = [1, 0, 2]>(spread)
    results = MatMul(by_expert, weights)
    by_token = Transpose<perm = [1, 0, 2]>(results)
    products = MatMul(picks, by_token)
}"""

# Picks the tokens at `offsets` [batch, kept] of each row, so that the head runs on them alone.
_SELECT_TOKENS = """
SelectTokens (states, offsets) => (selected) {
    last = Constant<value_ints = [2]>()
    indices = Unsqueeze(offsets, last)
    selected = GatherND<batch_dims = 1>(states, indices)
}"""

# One logit of each row, or all of them, as `switch` has one element or two.
_CUT_LOGITS = """
CutLogits (logits, switch) => (cut) {
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    last = Constant<value_ints = [2]>()
    length = Shape(switch)
    width = Shape<start = 2>(logits)
    alone = Equal(length, one)
    end = Where(alone, one, width)
    cut = Slice(logits, zero, end, last)
}"""

# `down` and `up` are [places, 1, rank, width]. Some models fold the batch into the tokens' axis.
_LOW_RANK = f"""
LowRank (states, base, down, up, places) => (adapted) {{
    zero = Constant<value_int = 0>()
    one = Constant<value_int = 1>()
    two = Constant<value_int = 2>()
    ones = Constant<value_ints = [1, 1]>()
    rest = Constant<value_ints = [1, -1]>()
    down_shape = Shape(down)
    rank = Gather(down_shape, two)
    ranks = Range(zero, rank, one)
    rows = Shape<end = 1>(places)
    grid = Concat<axis = 0>(rows, ones)
    every_rank = Expand(ranks, grid)
    a = {names.CACHE_DOMAIN}.CtxGatherCB(down, places, every_rank, rank)
    b = {names.CACHE_DOMAIN}.CtxGatherCB(up, places, every_rank, rank)

    width = Shape<start = 3>(down)
    by_row_shape = Concat<axis = 0>(rows, rest, width)
    by_row = Reshape(states, by_row_shape)
    a_across = Transpose<perm = [0, 1, 3, 2]>(a)
    narrow = MatMul(by_row, a_across)
    wide = MatMul(narrow, b)
    base_shape = Shape(base)
    change = Reshape(wide, base_shape)
    adapted = Add(base, change)
}}"""

# Each function's domain, overload and source.
_SOURCES = (
    (names.CACHE_DOMAIN, "", _SCATTER),
    (names.CACHE_DOMAIN, "", _GATHER),
    (names.NORM_DOMAIN, "", _RMS_NORM),
    *(
        (names.OWN_DOMAIN, "", s)
        for s in (_ROTARY, _SELECT_TOKENS, _CUT_LOGITS, _LOW_RANK, _EXPERTS)
    ),
    (names.OWN_DOMAIN, "", attention.CROSS),
    (names.OWN_DOMAIN, "", attention.whole(biased=False)),
    (names.OWN_DOMAIN, names.BIASED, attention.whole(biased=True)),
    (names.OWN_DOMAIN, "", recurrent.CONVOLUTION),
    (names.OWN_DOMAIN, "", recurrent.recurrence(delta=False)),
    (names.OWN_DOMAIN, names.DELTA, recurrent.recurrence(delta=True)),
    *(
        (names.OWN_DOMAIN, attention.overload(*flags), attention.cached(*flags))
        for flags in itertools.product((False, True), repeat=2)
    ),
)


def add_functions(model: ir.Model) -> None:
    """Store every function in the model, and import their domains."""
    for domain, overload, source in _SOURCES:
        model.opset_imports[domain] = 1
        calls = f', "{names.CACHE_DOMAIN}": 1' if names.CACHE_DOMAIN in source else ""
        header = f'<domain: "{domain}", opset_import: ["": {names.OPSET}{calls}]>'
        function = ir.serde.deserialize_function(onnx.parser.parse_function(header + source))
        function.overload = overload
        # A partition names the nodes of a body too.
        for index, node in enumerate(function):
            node.name = f"n{index}"
        model.functions[function.identifier()] = function


def inline_own_functions(model: ir.Model) -> None:
    """Give the graph that the card's compiler gets: only the vendor's functions remain."""
    passes.InlinePass(criteria=lambda function: function.domain == names.OWN_DOMAIN)(model)
    passes.RemoveUnusedFunctionsPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
