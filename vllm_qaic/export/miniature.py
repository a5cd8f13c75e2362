"""A narrow copy of a model, with random weights. It keeps every layer, and the size of a head."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from vllm_qaic.export.architectures import measure, native_config, skeleton

VOCABULARY = 256
_WINDOW = 12
_AT_MOST = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("pad_token_id", "bos_token_id"), 0),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size"), _WINDOW),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
}
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
_WIDTH = 64


def miniature(config: PreTrainedConfig, task: str) -> Any:
    size, config = measure(config, task), native_config(config)
    text = config.get_text_config()
    limits = _AT_MOST | {name: _WIDTH for name in vars(text) if any(w in name for w in _WIDTHS)}
    # A recurrent layer has widths of its own, which must go on fitting the hidden size.
    if not size.state_per_slot:
        kv_heads = min(size.kv_heads, 2)
        heads = kv_heads * min(size.heads // size.kv_heads, 2)
        limits |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
        limits["hidden_size"] = heads * size.head_size
    for name, most in limits.items():
        if isinstance(value := getattr(text, name, None), int) and value > most:
            setattr(text, name, most)

    empty, generator = skeleton(config, task), torch.Generator().manual_seed(0)
    empty.config._attn_implementation = "eager"
    with torch.random.fork_rng([]):
        model = type(empty)._from_config(empty.config, dtype=torch.float32)
    # Large enough that a mistake shows, and small enough that rounding does not.
    for name, weight in model.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        weight.data.normal_(float("norm" in name.lower()), spread, generator=generator)
    return model.eval()
