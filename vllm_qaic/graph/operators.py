"""The operators that a graph for the card may use, with their element types and limits.

The source is the vendor's table for SDK 1.21: qualcomm/cloud-ai-sdk,
skills/cloud-ai-qaic-compile/references/cloud_ai_onnx_operator_support.md. Sin and Cos are in it
and are left out here, since fp16 cannot hold the angle of a late position.
"""

import onnx_ir as ir

_FLOAT = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16})
_NUMBER = _FLOAT | {ir.DataType.INT32, ir.DataType.INT64}
_BOOL = frozenset({ir.DataType.BOOL})
_ANY = _NUMBER | _BOOL

_GROUPS = (
    (
        _FLOAT,
        """Abs Ceil Clip Conv Einsum Elu Erf Exp Floor Gemm HardSigmoid LayerNormalization LeakyRelu
        LessOrEqual Log LogSoftmax MatMul Neg Pow ReduceL2 ReduceMean ReduceSum Relu Round
        ScatterElements Sigmoid Sign Softmax Softplus Sqrt Tanh TopK""",
    ),
    (
        _NUMBER,
        """Add ArgMax CumSum Div Equal Gather Greater GreaterOrEqual Less Max Min Mod Range
        ReduceMax ReduceMin Slice""",
    ),
    (_FLOAT, "com.microsoft::MatMulNBits"),
    (_BOOL, "And If Not Or Xor"),
    (
        _ANY,
        """Concat Constant ConstantOfShape Expand Flatten GatherElements GatherND Identity Pad
        Reshape Shape Split Squeeze Tile Transpose Trilu Unsqueeze""",
    ),
    (_ANY - {ir.DataType.INT64}, "ScatterND"),
    # The table lists no integers for these, but QEfficient's graphs run on cards with them.
    (_NUMBER, "Mul Sub"),
    (_ANY, "Cast Where"),
    # Nor does it list these 4-bit codes, which QEfficient's graphs have for experts.
    (frozenset({ir.DataType.UINT4}), "DequantizeLinear"),
)
# By operator: the types that its data may have.
DATA_TYPES = {name: types for types, group in _GROUPS for name in group.split()}

# Each element of their result follows from the same element of their inputs.
ELEMENTWISE = frozenset(
    """Abs Add Cast Clip Div Elu Erf Exp Greater Identity LeakyRelu Less Log Max Min Mul Neg Pow
    Relu Sigmoid Softplus Sqrt Sub Tanh Where""".split()  # noqa: SIM905
)

# The inputs that must fold to constants once a specialisation has fixed the symbols.
CONSTANT_INPUTS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "If": (0,),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 2),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("TopK", "CumSum", "ReduceSum"), (1,)),
}


def data_of(node: ir.Node) -> ir.Value | None:
    """The input of a node whose element type `DATA_TYPES` limits."""
    inputs = node.inputs[1:] if node.op_type == "Where" else node.inputs
    return inputs[0] if inputs else None


def broken_limit(node: ir.Node) -> str | None:
    """Describe the card's limit that a node of a listed operator breaks, if there is one.

    An unknown type or rank breaks none.
    """
    data = data_of(node)
    if data is None:
        return None
    operator = f"{node.domain}::{node.op_type}".removeprefix("::")
    if data.dtype is not None and data.dtype not in DATA_TYPES[operator]:
        return f"takes no {data.dtype.name.lower()}"
    if data.shape is None:
        return None
    rank = len(data.shape)
    attributes = node.attributes
    match node.op_type:
        case "CumSum":
            return _cumsum_limit(node, rank)
        case "TopK" | "LogSoftmax" if attributes.get_int("axis", -1) not in (-1, rank - 1):
            return "works on the last axis only"
        case "ScatterElements" if rank != 2 or _input(node, 1).dtype == ir.DataType.INT32:
            return "takes two dimensions only, with int64 indices"
        case "ScatterND" if (indices := _input(node, 1).shape) and len(indices) not in (2, 3):
            return "takes indices of two or three dimensions only"
        case "Pad" if attributes.get_string("mode", "constant") != "constant":
            return "has the constant mode only"
        case "Pad" if min(constant_numbers(node.inputs[1]), default=0) < 0:
            return "takes no negative pads"
        case "Conv" if rank == 5 and max(attributes.get_ints("dilations", (1,))) > 1:
            return "has no dilation in three dimensions"
        case "Einsum":
            return _einsum_limit(attributes.get_string("equation", ""))
    return None


def constant_numbers(value: ir.Value | None) -> list[int]:
    """The elements of a constant of integers, or none if `value` is no constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return [] if tensor is None else tensor.numpy().ravel().tolist()


def _input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def _cumsum_limit(node: ir.Node, rank: int) -> str | None:
    if all(axis % rank == 0 for axis in constant_numbers(node.inputs[1])):
        return None
    if rank > 3:
        return "takes at most three dimensions, unless its axis is 0"
    if node.attributes.get_int("exclusive", 0) or node.attributes.get_int("reverse", 0):
        return "is neither exclusive nor reverse, unless its axis is 0"
    return None


def _einsum_limit(equation: str) -> str | None:
    operands = equation.replace(" ", "").partition("->")[0].split(",")
    has_diagonal = any(len(set(labels)) < len(labels) for labels in operands)
    if len(operands) > 2 or "..." in equation or has_diagonal:
        return "takes two operands, with no ellipsis and no diagonal"
    return None
