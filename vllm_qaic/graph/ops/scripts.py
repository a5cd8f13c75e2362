"""The bodies that are always the same, as ONNX Script.

Constants are written out as nodes: for a Python number, onnxscript would add a CastLike, which
the card lacks.
"""

from collections.abc import Iterator

import onnx_ir as ir
from onnxscript import BOOL, FLOAT, INT64, script
from onnxscript import opset17 as op
from onnxscript.values import Opset

from vllm_qaic.graph import names

_OWN = Opset(names.OWN_DOMAIN, 1)
_CACHE = Opset(names.CACHE_DOMAIN, 1)
_NORM = Opset(names.NORM_DOMAIN, 1)


@script(_NORM)
def CustomRMSNorm(x: FLOAT, weight: FLOAT, epsilon: float) -> FLOAT:
    """RMS norm over the last axis. The card's compiler knows this function by its name."""
    epsilon = op.Constant(value_float=epsilon)
    square = op.Mul(x, x)
    mean = op.ReduceMean(square, axes=[-1])
    padded = op.Add(mean, epsilon)
    root = op.Sqrt(padded)
    unit = op.Div(x, root)
    y = op.Mul(weight, unit)
    return y


@script(_OWN)
def Rotary(x: FLOAT, cos: FLOAT, sin: FLOAT) -> FLOAT:
    """Apply RoPE to [batch, heads, tokens, size]. cos and sin are [batch, tokens, size]."""
    head_axis = op.Constant(value_ints=[1])
    cos_wide = op.Unsqueeze(cos, head_axis)
    sin_wide = op.Unsqueeze(sin, head_axis)
    low, high = op.Split(x, axis=3)
    minus_high = op.Neg(high)
    turned = op.Concat(minus_high, low, axis=3)
    along = op.Mul(x, cos_wide)
    across = op.Mul(turned, sin_wide)
    y = op.Add(along, across)
    return y


@script(_OWN)
def SelectTokens(states: FLOAT, offsets: INT64) -> FLOAT:
    """Gather the tokens at `offsets` [batch, num_logits], so that the LM head runs on no others."""
    last = op.Constant(value_ints=[2])
    indices = op.Unsqueeze(offsets, last)
    selected = op.GatherND(states, indices, batch_dims=1)
    return selected


@script(_OWN)
def CutLogits(logits: FLOAT, switch: INT64) -> FLOAT:
    """Give one logit for each token if `switch` has one element, and otherwise all of them."""
    zero = op.Constant(value_ints=[0])
    one = op.Constant(value_ints=[1])
    last = op.Constant(value_ints=[2])
    length = op.Shape(switch)
    width = op.Shape(logits, start=2)
    alone = op.Equal(length, one)
    end = op.Where(alone, one, width)
    cut = op.Slice(logits, zero, end, last)
    return cut


@script(_OWN)
def LowRank(
    states: FLOAT,
    base: FLOAT,
    down: FLOAT,
    up: FLOAT,
    lora_ids: INT64,
    gathered: INT64,
    read_at: INT64,
    is_spare: BOOL,
    is_own: BOOL,
) -> FLOAT:
    """Add each row's LoRA update to `base`, the output of a linear layer for `states`.

    `down` and `up` are [adapters, 1, rank, width]. The inputs after `lora_ids` follow from it: see
    `graph/passes/adapters.py`. The gathered adapters act as one of a higher rank, of which each
    row keeps its own part. Masks are a Where, since a skipped read may give NaN.
    Some models fold the batch into the tokens' axis.
    """
    two = op.Constant(value_int=2)
    down_shape = op.Shape(down)
    rank = op.Gather(down_shape, two)
    a = _CACHE.CtxGatherCB(down, gathered, read_at, rank)
    b = _CACHE.CtxGatherCB(up, gathered, read_at, rank)

    zero = op.Constant(value_float=0.0)
    rest = op.Constant(value_ints=[-1])
    rows = op.Shape(lora_ids, end=1)
    depth = op.Shape(down, start=3)
    by_row_shape = op.Concat(rows, rest, depth, axis=0)
    by_row = op.Reshape(states, by_row_shape)
    a_shape = op.Concat(rest, depth, axis=0)
    all_a = op.Reshape(a, a_shape)
    a_across = op.Transpose(all_a, perm=[1, 0])
    narrow = op.MatMul(by_row, a_across)
    own = op.Where(is_own, narrow, zero)

    width = op.Shape(up, start=3)
    b_shape = op.Concat(rest, width, axis=0)
    masked_b = op.Where(is_spare, zero, b)
    all_b = op.Reshape(masked_b, b_shape)
    wide = op.MatMul(own, all_b)
    base_shape = op.Shape(base)
    change = op.Reshape(wide, base_shape)
    adapted = op.Add(base, change)
    return adapted


@script(_OWN)
def ExpertMatMul(rows: FLOAT, weights: FLOAT, chosen: INT64) -> FLOAT:
    """Multiply `rows` [tokens, choices, depth] by the chosen of `weights` [experts, depth, width].

    Shapes may not follow the routing, so every expert gets a row for every token: zeros, where it
    was not chosen.
    """
    zero = op.Constant(value_int=0)
    one = op.Constant(value_int=1)
    last = op.Constant(value_ints=[2])
    weights_shape = op.Shape(weights)
    count = op.Gather(weights_shape, zero)
    experts = op.Range(zero, count, one)
    choices = op.Unsqueeze(chosen, last)
    matches = op.Equal(choices, experts)
    picks = op.Cast(matches, to=ir.DataType.FLOAT)
    places = op.Transpose(picks, perm=[0, 2, 1])
    spread = op.MatMul(places, rows)
    by_expert = op.Transpose(spread, perm=[1, 0, 2])
    results = op.MatMul(by_expert, weights)
    by_token = op.Transpose(results, perm=[1, 0, 2])
    products = op.MatMul(picks, by_token)
    return products


@script(_OWN)
def CrossAttention(
    query: FLOAT, all_keys: FLOAT, all_values: FLOAT, batch_index: INT64, scale: float
) -> FLOAT:
    """Attend over an encoder's keys and values, which are [slots, heads, length, size]."""
    zero = op.Constant(value_int=0)
    one = op.Constant(value_int=1)
    two = op.Constant(value_int=2)
    ones = op.Constant(value_ints=[1, 1])
    state_shape = op.Shape(all_keys)
    count = op.Gather(state_shape, two)
    places = op.Range(zero, count, one)
    rows = op.Shape(query, end=1)
    grid = op.Concat(rows, ones, axis=0)
    read_at = op.Expand(places, grid)
    keys = _CACHE.CtxGatherCB(all_keys, batch_index, read_at, count)
    values = _CACHE.CtxGatherCB(all_values, batch_index, read_at, count)
    scale = op.Constant(value_float=scale)
    scaled = op.Mul(query, scale)
    keys_across = op.Transpose(keys, perm=[0, 1, 3, 2])
    scores = op.MatMul(scaled, keys_across)
    weights = op.Softmax(scores, axis=-1)
    attended = op.MatMul(weights, values)
    return attended


def scripted_functions() -> Iterator[ir.Function]:
    """Yield a new copy of each function above, for one model to own."""
    scripts = (
        CustomRMSNorm,
        Rotary,
        SelectTokens,
        CutLogits,
        LowRank,
        ExpertMatMul,
        CrossAttention,
    )
    for scripted in scripts:
        proto = scripted.to_function_proto()
        proto.ClearField("doc_string")
        # The annotations are for readers. To ONNX they would declare scalars.
        proto.ClearField("value_info")
        yield ir.serde.deserialize_function(proto)
