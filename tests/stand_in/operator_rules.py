"""Refuse a node that is beyond the published limits. Only the quoted errors are the SDK's."""

from . import operator_table as table
from .compiler_inputs import require
from .unshown import node_faults


def check_supported(nodes):
    unsupported = {
        "::".join(filter(None, [node.domain, node.op]))
        for node in nodes
        if not node.built_in
        and (node.op not in table.TYPES or node.domain != table.DOMAINS.get(node.op, ""))
    }
    require(not unsupported, f"Unsupported operators: {', '.join(sorted(unsupported))}")


def check_node(node, inputs):
    """`inputs` has what is known of each input in one specialisation, or None for an absent one."""
    if not node.built_in:
        for fault in _faults(node, inputs):
            require(False, f"{node.op}: {fault} (node {node.name or node.outputs[0]})")


def _faults(node, inputs):
    op, given = node.op, dict(enumerate(inputs))
    dtype = node.literal().dtype.name if op == "Constant" else None
    if data := given.get(1 if op == "Where" else 0):
        dtype = data.dtype
    if op == "Cast" and dtype == "uint8":
        yield "Unsupported cast from quantized type"  # The SDK's words.
    if dtype and dtype not in table.TYPES[op]:
        yield f"the element type {dtype} is not supported"
    for at in table.CONSTANT_INPUTS.get(op, ()):
        if given.get(at) and not given[at].fixed:
            yield f"input {at} must be constant"
    for name, allowed in table.ATTRIBUTES.get(op, {}).items():
        if (value := node.get(name, allowed[0])) not in allowed:
            yield f"{name}={value} is not supported"
    yield from node_faults(node, inputs)
    if op in _LIMITS:
        yield from _LIMITS[op](node, *inputs)


def _values(tensor):
    return [] if tensor is None or tensor.value is None else tensor.value.ravel().tolist()


def _cast(node, _):
    if (target := node.dtype_attribute("to")) not in table.TYPES["Cast"]:
        yield f"a cast to {target} is not supported"


def _cum_sum(node, data, axis):
    axis = _values(axis)[0] % data.rank
    if axis and data.rank > 3:
        yield f"axis {axis} of {data.rank} dimensions is not supported"
    if axis and (node.get("exclusive") or node.get("reverse")):
        yield "exclusive and reverse need axis 0"


def _last_axis(node, data, *_):
    if node.get("axis", -1) not in (-1, data.rank - 1):
        yield "the axis must be the last"


def _scatter_elements(node, data, indices, _):
    if data.rank != 2 or indices.dtype != "int64":
        yield "needs two dimensions and int64 indices"


def _scatter_nd(node, data, indices, _):
    most = 4 if node.function.startswith(table.CACHE_FUNCTION_PREFIX) else 3
    if not 2 <= indices.rank <= most:
        yield f"indices of {indices.rank} dimensions are not supported"


def _pad(node, data, pads, *_):
    if min(_values(pads), default=0) < 0:
        yield "negative pads are not supported"


def _slice(node, data, starts, ends, axes=None, steps=None):
    if len(steps := _values(steps)) > 1 and set(steps) != {1}:
        yield "on several axes, each step must be 1"


def _einsum(node, *operands):
    terms = node.get("equation").decode().replace(" ", "").split("->")[0].split(",")
    if len(terms) > 2:
        yield "more than two operands"
    if any("." in term for term in terms):
        yield "an ellipsis is not supported"
    if any(len(set(term)) < len(term) for term in terms):
        yield "a diagonal is not supported"


def _conv(node, data, *_):
    if data.rank > 5:
        yield "more than three spatial dimensions"
    if data.rank == 5 and set(node.get("dilations", [1])) != {1}:
        yield "no dilation in three dimensions"


def _pool(node, data):
    if data.rank > 4 or (data.dtype == "int8" and data.rank != 4 and "Global" not in node.op):
        yield f"{data.rank - 2} spatial dimensions are not supported"


def _recurrent(node, *inputs):
    if any(inputs[4:5]):
        yield "sequence_lens is not supported"


def _resize(node, *_):
    nearest = node.get("mode", b"nearest") == b"nearest"
    if nearest and node.get("nearest_mode") != b"floor":
        yield "nearest_mode must be floor"
    corners = (b"align_corners", b"pytorch_half_pixel")
    if nearest and node.get("coordinate_transformation_mode") in corners:
        yield "these coordinates need the linear mode"


def _one_hot(node, indices, depth, values):
    if _values(values) != [0, 1]:
        yield "the values must be 0 and 1"


def _quantize(node, data, scale, *_):
    if scale.shape not in ((), (1,)):
        yield "the scale must be a scalar"


def _dequantize(node, data, scale, zero=None):
    """Only the vendor's form is known for uint4: blocks along the last of three axes."""
    block = node.get("block_size")
    if data.dtype != "uint4":
        if block:
            yield "blocks need uint4"
    elif not block or data.rank != 3 or node.get("axis") != 2 or data.shape[2] % block:
        yield "uint4 needs whole blocks along the last of three axes"
    elif scale.shape != (*data.shape[:2], data.shape[2] // block):
        yield "each block needs one scale"
    elif zero is None or (zero.dtype, zero.shape) != ("uint4", scale.shape):
        yield "each block needs one uint4 zero point"


def _if(node, condition):
    # The SDK's words, both.
    if any(len(branch.outputs) > 1 for branch in node.branches.values()):
        yield "Only single output 'then' subgraph is supported."
    if condition.value is None:
        yield "Non-constant condition tensor not supported."


_LIMITS = {
    **dict.fromkeys(["TopK", "LogSoftmax"], _last_axis),
    **dict.fromkeys(["AveragePool", "MaxPool", "GlobalMaxPool"], _pool),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _recurrent),
    "Cast": _cast,
    "Conv": _conv,
    "CumSum": _cum_sum,
    "DequantizeLinear": _dequantize,
    "Einsum": _einsum,
    "If": _if,
    "OneHot": _one_hot,
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Resize": _resize,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
}
