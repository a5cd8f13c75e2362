"""The operators that the compiler takes, and the element types of their data.

PUBLISHED is the table for SDK 1.21 in qualcomm/cloud-ai-sdk, at
skills/cloud-ai-qaic-compile/references/cloud_ai_onnx_operator_support.md.
"""

_FLOATS = "float32 float16"
_WHOLE = "int64 int32"
_MOST = f"{_FLOATS} {_WHOLE} int8 bool"

_BY_TYPES = {
    _FLOATS: """Abs Acos Asin Atan BatchNormalization Cast Ceil Clip Conv ConvTranspose Cos Erf Exp
        Floor GRU GroupNormalization InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu
        Log LogSoftmax LpNormalization LRN LSTM MatMulNBits Mean Neg NonMaxSuppression Pow RNN
        ReduceL2 ReduceProd RoiAlign Round Sigmoid Sin Softmax Softplus Sqrt Tanh""",
    f"{_FLOATS} int8": """ArgMin AveragePool Einsum Elu Gemm GlobalAveragePool GlobalMaxPool
        HardSigmoid LessOrEqual MatMul MaxPool Mul ReduceMean ReduceSum Relu ScatterElements Sign
        Sub TopK""",
    f"{_FLOATS} {_WHOLE}": "CumSum OneHot Range ReduceMax ReduceMin Slice",
    f"{_FLOATS} {_WHOLE} int8": """Add ArgMax Div Equal Gather Greater GreaterOrEqual Less Max Min
        Mod Resize SequenceAt SequenceConstruct SpaceToDepth Sum""",
    # For Shape, the table gives only the type of the result.
    _MOST: """Concat Constant DepthToSpace Dropout Expand Flatten GatherElements GatherND Identity
        NonZero Pad Reshape Shape Split Squeeze Tile Transpose Trilu Unsqueeze Upsample""",
    f"{_FLOATS} int32 int8 bool": "ScatterND",
    f"{_FLOATS} int8 uint8": "PRelu",
    f"{_FLOATS} int8 uint8 bool": "Where",
    "float32 int32": "QuantizeLinear",
    "int8": "DequantizeLinear MatMulInteger",
    "int8 uint8": "QLinearMatMul",
    "int64": "ConstantOfShape Loop",
    # The table calls the condition of If int8, which is how a card stores a bool.
    "bool": "And If Not Or Xor",
}
PUBLISHED = {op: set(types.split()) for types, ops in _BY_TYPES.items() for op in ops.split()}

# What the table leaves out, and the file under QEfficient/ in quic/efficient-transformers whose
# graph has it.
SEEN_ON_CARDS = [
    ("Cast", _WHOLE, "transformers/cache_utils.py: the last position becomes int32"),
    ("Cast", "bool", "transformers/sampler/sampler.py: the penalty buffers"),
    ("Sub", _WHOLE, "transformers/modeling_attn_mask_utils.py: where a window starts"),
    ("Mul", _WHOLE, "transformers/modeling_attn_mask_utils.py: where a rolling cache starts"),
    ("Where", _WHOLE, "transformers/cache_utils.py: INVALID for the places not yet written"),
    ("DequantizeLinear", "uint4", "customop/quantization_ops.py: 4-bit experts"),
]
TYPES = {
    op: types.union(*(more.split() for name, more, _ in SEEN_ON_CARDS if name == op))
    for op, types in PUBLISHED.items()
}
# The indices of ScatterND have an axis more in these: customop/ctx_scatter_gather*.py.
CACHE_FUNCTION_PREFIX = "Ctx"

DOMAINS = {"MatMulNBits": "com.microsoft"}
# It compiles, but `-operators-supported` does not name it.
UNLISTED = {"LayerNormalization"}

# By operator: the positions of the inputs that must fold to constants.
CONSTANT_INPUTS = {
    "ConstantOfShape": (0,),
    "CumSum": (1,),
    "Loop": (0, 1),
    "NonMaxSuppression": (3, 4),
    "NonZero": (0,),
    "OneHot": (1,),
    "Pad": (1, 2),
    "Reshape": (1,),
    "Resize": (2,),
    "Slice": (1, 2, 3, 4),
    "Tile": (1,),
    "TopK": (1,),
}
# By operator: the values that an attribute may have, its default first. None stands for absent.
_POOL = {"ceil_mode": (0,)}
_RECURRENT = {"clip": (None,)}
ATTRIBUTES = {
    "AveragePool": _POOL,
    "MaxPool": _POOL,
    "GRU": _RECURRENT,
    "LSTM": _RECURRENT,
    "RNN": _RECURRENT,
    "OneHot": {"axis": (-1,)},
    "Pad": {"mode": (b"constant",)},
    "Resize": {
        "mode": (b"nearest", b"linear"),
        "exclude_outside": (0,),
        "extrapolation_value": (0,),
    },
}
