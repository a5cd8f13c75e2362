"""The limits of some kinds of attention, which are checked before anything is exported."""

import torch

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.errors import UnsupportedError

# Fields of MPT's `attn_config` that transformers ignores, each with the value that it implements.
_FIXED_ALIBI_FIELDS = {
    "alibi": True,
    "alibi_bias_max": 8,
    "attn_type": "multihead_attention",
    "prefix_lm": False,
    "qk_ln": False,
}


def indexed_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The latent attention modules that see only the `index_topk` tokens which an indexer picks."""
    latent = (part for part in model.modules() if hasattr(part, "expand_kv"))
    indexed = (part for part in latent if hasattr(part, "indexer"))
    return [part for part in indexed if getattr(part.config, "index_group_size", 0) == 1]


def check_attention(model: torch.nn.Module, context: int) -> None:
    """Raise an UnsupportedError unless attention is as the config says, up to `context` tokens."""
    config = model.config.get_text_config()
    if indexed_modules(model) and context > config.index_topk:
        error = UnsupportedError(
            f"{config.model_type} attends sparsely past index_topk={config.index_topk} tokens, "
            f"which is not implemented. Set max_model_len={config.index_topk} or less."
        )
        raise with_correction(error, max_model_len=config.index_topk)
    if config.model_type != "mpt":
        return
    fields = [(config.attn_config, *pair) for pair in _FIXED_ALIBI_FIELDS.items()]
    for owner, name, value in (*fields, (config, "logit_scale", None)):
        if (given := getattr(owner, name)) != value:
            raise UnsupportedError(
                f"config.json has {name}={given!r}, and transformers implements only {value!r} "
                "for mpt."
            )
