"""Names in the graph. Inputs, outputs and dimensions are the vendor's, so its programs load too."""

# What the vendor's own graphs have.
OPSET = 17
IR_VERSION = 8

INPUT_IDS = "input_ids"
POSITION_IDS = "position_ids"
BATCH_INDEX = "batch_index"
LORA_IDS = "lora_ids"
BLOCK_TABLE = "block_table"
# Each is both a dimension and an input, of which only the length counts.
NUM_LOGITS = "num_logits_to_keep"
CONTEXT = "comp_ctx_lengths"
# The same. Its length is 1 if the logits stay on the device, and 2 if they come back.
HOST_LOGITS = "host_logits"
# The same. Its length is the number of the specialisation, which no other input may tell.
TAG = "specialization_tag"
ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"
# In a batch, and in no graph: the tokens whose outputs are read, attended to or not.
TEXT_MASK = "text_mask"
OUTPUT = "output"
# For each token of a vision-language decoder. All are zeros for text with no image before it.
IMAGE_EMBEDS = "image_embeds"
IS_IMAGE = "is_image"
# M-RoPE's three positions, less the token's position in its slot.
ROPE_OFFSETS = "rope_offsets"
# How many later tokens it sees, within an image of Gemma 3 or a block of drafts.
LOOKAHEAD = "lookahead"
# For each token of a hybrid that verifies drafts, or of a draft head: whether it is a draft.
IS_DRAFT = "is_draft"
# For each token of a draft head: the target's hidden states, or for a draft the head's own.
GIVEN_STATES = "given_states"
# For each token of a block draft: whether its keys and values come from those states.
IS_CONTEXT = "is_context"
TOKEN_INPUTS = frozenset(
    {IMAGE_EMBEDS, IS_IMAGE, ROPE_OFFSETS, LOOKAHEAD, IS_DRAFT, GIVEN_STATES, IS_CONTEXT}
)
# A key in the model's metadata: the values that enter each layer, and that leave the last.
LAYER_INPUTS = "layer_inputs"
# The same: the linear modules that an adapter may change.
PROJECTIONS = "projections"
# A key in a node's metadata: the index of the layer that it was traced in.
LAYER = "layer"
PIXEL_VALUES = "pixel_values"
INPUT_FEATURES = "input_features"
# For a vision encoder that takes any number of patches.
PATCH_POSITIONS = "patch_positions"
SEGMENTS = "segments"
GRID_INDICES = "grid_indices"
GRID_WEIGHTS = "grid_weights"
LOGITS = "logits"
NEXT_TOKENS = "next_tokens"
HIDDEN_STATES = "hidden_states"
RESULTS = frozenset({OUTPUT, LOGITS, NEXT_TOKENS, HIDDEN_STATES})
TEMPERATURES = "temperatures"
MIN_PS = "min_ps"
TOP_KS = "top_ks"
TOP_PS = "top_ps"
RANDOM_NUMBERS = "random_numbers"
RANDOM_INTEGERS = "random_integers"
TOKEN_BITMASKS = "token_bitmasks"

BATCH_SIZE = "batch_size"
SEQ_LEN = "seq_len"
LOGITS_WIDTH = "logits_width"
LOGITS_ROWS = "logits_rows"
CTX_LEN = "ctx_len"
FULL_BATCH_SIZE = "full_batch_size"

# The position of a padded token.
PADDING = -1
# The index at which the card drops a write and skips a read.
INVALID = 2**31 - 1

# The plugin's own functions. A back end may swap a call of one for a kernel.
OWN_DOMAIN = "vllm_qaic"
ATTENTION = "CachedAttention"
WHOLE_ATTENTION = "WholeAttention"
BIASED = "biased"
CROSS_ATTENTION = "CrossAttention"
CONVOLUTION = "CausalConv"
RECURRENCE = "Recurrence"
DELTA = "delta"
DELTA_BY_KEY = "delta_by_key"
SELECTIVE_SCAN = "SelectiveScan"
EXPERTS = "ExpertMatMul"
ROTARY = "Rotary"
SELECT_TOKENS = "SelectTokens"
LOW_RANK = "LowRank"
CUT_LOGITS = "CutLogits"
MARKOV = "MarkovBias"

CACHE_DOMAIN = "com.qualcomm.cloud"
SCATTER = "CtxScatterCB"
GATHER = "CtxGatherCB"
# These two move rows within each entry of a tensor's first axis, and touch no state.
SCATTER_ROWS = "CtxScatter3DInt"
GATHER_ROWS = "CtxGather3D"
NORM_DOMAIN = "com.qti.aisw.onnx"
# The compiler knows this function by name, as it does the norm, whose domain it has.
CAST_TO_UINT4 = "CastToUInt4"
RMS_NORM = "CustomRMSNorm"

GRAPH_FILE = "model.onnx"
PROGRAM_BINARY = "programqpc.bin"
# The key of the list in a node_precision_info file.
FLOAT32_NODES = "FP32NodeInstanceNames"


# Ends the name of a weight that `mxfp6_refine` has given more rows.
REFINED = ".refined"


def module_of(weight: str) -> str:
    """The name of the transformers module that owns one of the graph's weights."""
    return weight.removesuffix(REFINED).removesuffix(".T").removesuffix(".weight")
