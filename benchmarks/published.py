"""Speeds that owners of cards have published, with the shapes of their models.

They were measured with the vendor's graphs, which for dense models do the same work as ours.
"""

from typing import NamedTuple

from transformers import BertConfig, GPTJConfig, LlamaConfig, OPTConfig, Qwen3Config, Qwen3MoeConfig


def _llama(layers, hidden, inner, vocabulary, kv_heads, head_size):
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        vocab_size=vocabulary,
        num_attention_heads=32,
        num_key_value_heads=kv_heads,
        head_dim=head_size,
    )


def _opt(layers, hidden, heads):
    return OPTConfig(
        num_hidden_layers=layers, hidden_size=hidden, ffn_dim=4 * hidden, num_attention_heads=heads
    )


MODELS = {
    "GPT-J 6B": GPTJConfig(),
    "OPT 2.7B": _opt(32, 2560, 32),
    "OPT 6.7B": _opt(32, 4096, 32),
    "OPT 13B": _opt(40, 5120, 40),
    "Llama 2 7B": _llama(32, 4096, 11008, 32000, 32, 128),
    "XGen 7B": _llama(32, 4096, 11008, 51200, 32, 128),
    # Llama stands in for K2 Horizon's own code. The inner widths, and the smallest model's heads
    # and vocabulary, are inferred from the published counts of parameters.
    "K2 Horizon 7B": _llama(36, 4096, 12288, 250624, 8, 128),
    "K2 Horizon 3.7B": _llama(36, 2560, 10240, 250624, 8, 128),
    "K2 Horizon 0.9B": _llama(28, 1536, 5120, 64256, 8, 64),
    "Qwen3 8B": Qwen3Config(num_hidden_layers=36, intermediate_size=12288, num_key_value_heads=8),
}


class Figure(NamedTuple):
    """The time of one run, of `rows` by `tokens`. One token a row is a decode step."""

    model: str
    card: str
    chips: int
    mxfp6: bool
    mxint8_kv: bool
    context: int
    # The tokens that each row held, on average.
    held: int
    seconds: float
    rows: int = 1
    tokens: int = 1
    stages: int = 1


# quic/cloud-ai-sdk-pages, docs/blogs/Microscaling: tokens/s in fp16 and MXFP6, with SDK 1.12.
_MICROSCALING = [
    ("GPT-J 6B", "standard", 8.08, 13.9),
    ("OPT 2.7B", "standard", 15.44, 27.72),
    ("OPT 13B", "standard", None, 6.98),
    ("OPT 6.7B", "ultra", 19.49, 41.29),
    ("Llama 2 7B", "ultra", 26.49, 43.78),
    ("XGen 7B", "ultra", 26.5, 43.46),
    ("GPT-J 6B", "ultra", 31.14, 50.99),
    ("OPT 2.7B", "ultra", 64.17, 104.25),
]
# Nouman945/qaic-llm-benchmark: tokens/s on one chip, on four, and on four with 16 rows; and the
# seconds to the first token on four, which it gives to one digit.
_K2_HORIZON = [
    ("K2 Horizon 7B", True, 14.1, 48.6, 452, 0.06),
    ("K2 Horizon 3.7B", True, 23.4, 65.9, 385, 0.04),
    ("K2 Horizon 0.9B", False, 45.8, 134.9, 1070, 0.03),
]

FIGURES = [
    *(
        Figure(model, card, 4 if card == "ultra" else 1, mxfp6, False, 2048, 1536, 1 / speed)
        for model, card, *speeds in _MICROSCALING
        for mxfp6, speed in zip((False, True), speeds, strict=True)
        if speed
    ),
    *(
        figure
        for model, mxfp6, one, four, batch, first in _K2_HORIZON
        for figure in (
            Figure(model, "ultra", 1, mxfp6, True, 4096, 256, 1 / one),
            Figure(model, "ultra", 4, mxfp6, True, 4096, 256, 1 / four),
            Figure(model, "ultra", 4, mxfp6, True, 4096, 256, 16 / batch, rows=16),
            Figure(model, "ultra", 4, mxfp6, True, 4096, 128, first, tokens=128),
        )
    ),
    # quic/efficient-transformers, issue 78: "about 6 tokens/s" for a 7B model of Llama's type.
    # It gives no lengths, so a short chat is assumed.
    Figure("Llama 2 7B", "pro", 1, False, False, 4096, 256, 1 / 6),
    # chihaoy/AI_100_server, perop4/CUTTING.md.
    Figure("Qwen3 8B", "ultra", 4, True, False, 256, 128, 0.0529, tokens=128),
    Figure("Qwen3 8B", "ultra", 4, True, False, 256, 128, 0.160, tokens=128, stages=4),
]

QWEN3_30B_A3B = Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True)
# chihaoy/AI_100_server, perop_moe/README.md. It stays out of the fit.
EXPERT_DECODE = Figure("Qwen3 30B-A3B", "ultra", 4, True, False, 256, 128, 0.0143)

# qualcomm/efficient-transformers at be05897, examples/performance/dflash/dflash-dspark/README.md:
# Qwen3 8B and its DSpark draft, each on 4 chips of 8 cores, with MXFP6, MXINT8 and a context of
# 4096. The seconds to verify 7 drafts and to make them stay out of the fit.
DSPARK_ROUND = (1 / 39.7573, 7 / 470.8052)
DSPARK_TOKENS = 5.7449
DSPARK_CONFIG = MODELS["Qwen3 8B"].to_dict() | dict(
    architectures=["Qwen3DSparkModel"],
    num_hidden_layers=5,
    layer_types=["full_attention"] * 5,
    target_layer_ids=[1, 9, 17, 25, 33],
    block_size=7,
    markov_rank=256,
    mask_token_id=151669,
)


def _bge(layers, width):
    sizes = dict(hidden_size=width, intermediate_size=4 * width, num_attention_heads=width // 64)
    return BertConfig(architectures=["BertModel"], num_hidden_layers=layers, **sizes)


# quic/cloud-ai-sdk-pages, blogs/Text_Embeddings.md: texts of 512 tokens a second on a Standard, as
# seven programs of two cores. They stay out of the fit.
EMBEDDERS = {"bge-base": (_bge(12, 768), 457), "bge-large": (_bge(24, 1024), 111)}
