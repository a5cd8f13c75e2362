"""A small copy of a model, with random weights. It keeps each kind of layer, and a head's size."""

import copy
import re
from typing import TYPE_CHECKING

import torch
from transformers import AutoModelForImageTextToText, PreTrainedConfig

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.models.architectures import is_listed, meta_model, native_config, serves_text_only
from vllm_qaic.models.attention_kinds import indexed_modules
from vllm_qaic.models.census import TINY_CONFIGS
from vllm_qaic.models.rope_config import follow_vllm, rope_sets, rotary_modules
from vllm_qaic.models.size import size_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

VOCABULARY = 256
MAX_BYTES = 200 * 10**6
# Each length at which the config says that something changes is lowered to this.
LENGTH = 12
POSITIONS = 32
_LENGTHS = re.compile(
    r"(\w+_)?(window|window_size|chunk_size|chunk_length)|floor_scale"
    r"|original_max_position_embeddings"
)
MLP_WIDTHS = re.compile(r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner)\w*")
_WIDTH = 64
_ENCODER_SIZES = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"), _WIDTH),
}
_AT_MOST = {
    **dict.fromkeys(("pad_token_id", "bos_token_id"), 0),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    # Learnt positions may start a few rows into their table.
    "max_position_embeddings": 2 * POSITIONS,
}


def tiny_configs(config: PreTrainedConfig, task: str) -> list[PreTrainedConfig]:
    """Small configs of the same architecture: a listed decoder's from the census, or else a copy.

    Raises an UnsupportedError if no copy would be under MAX_BYTES.
    """
    text = native_config(config).get_text_config()
    if task == "generate" and is_listed(config) and text.model_type in TINY_CONFIGS:
        return [type(text)(**fields) for fields in copy.deepcopy(TINY_CONFIGS[text.model_type])]
    return [_shrunk(meta_model(config, task).config, task)]


def random_model(small: PreTrainedConfig, task: str) -> "PreTrainedModel":
    """Build a model with seeded random weights."""
    empty = meta_model(small, task)
    generator = torch.Generator().manual_seed(0)
    empty.config._attn_implementation = "eager"
    with torch.random.fork_rng([]):
        model = type(empty)._from_config(empty.config, dtype=torch.float32)
    # Large enough that a mistake shows, and small enough that rounding does not.
    for name, weight in model.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
        weight.data.normal_(float("norm" in name.lower()), spread, generator=generator)
    for _, rotary in rotary_modules(model):
        follow_vllm(rotary, POSITIONS)
    return model.eval()


def as_published(
    model: "PreTrainedModel", config: PreTrainedConfig, task: str
) -> "PreTrainedModel":
    """Put a tiny text model in its multimodal wrapper, if any, which may compute otherwise."""
    if not serves_text_only(config) or task != "generate" or is_listed(config):
        return model
    config = native_config(config)
    config.text_config = model.config
    with torch.device("meta"):
        wrapper = AutoModelForImageTextToText.from_config(config, trust_remote_code=False)
    owner = wrapper.model if hasattr(wrapper, "model") else wrapper
    if not hasattr(owner, "language_model"):
        raise UnsupportedError(f"{type(wrapper).__name__} has no language_model.")
    if hasattr(owner.language_model, "lm_head"):
        owner.language_model = model
    else:
        owner.language_model = model.base_model
        wrapper.lm_head = model.lm_head
    return wrapper.eval()


def _shrunk(config: PreTrainedConfig, task: str) -> PreTrainedConfig:
    # An encoder is only built, and never run.
    if vision := getattr(config, "vision_config", None):
        for name in _ENCODER_SIZES.keys() & vars(vision).keys():
            setattr(vision, name, _ENCODER_SIZES[name])
    size = size_of(meta_model(config, task))
    text = config.get_text_config()
    limits = dict(_AT_MOST)
    # An indexer of a known kind limits the context instead.
    if not indexed_modules(meta_model(config, task)):
        limits["index_topk"] = LENGTH
    for name in vars(text):
        if MLP_WIDTHS.fullmatch(name):
            limits[name] = _WIDTH
        elif _LENGTHS.fullmatch(name):
            limits[name] = LENGTH
        elif "vocab_size" in name:
            limits[name] = VOCABULARY
    kv_heads = min(size.kv_heads, 2)
    heads = kv_heads * min(size.heads // size.kv_heads, 2)
    if size.latent_size:
        # In transformers, each head expands the latent for itself.
        kv_heads = heads
    limits |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    limits["hidden_size"] = min(heads * size.head_size, size.hidden_size)
    limits["pooler_hidden_size"] = limits["hidden_size"]
    if hasattr(text, "mamba_d_head"):
        # A Mamba layer's heads must go on filling a multiple of the hidden size.
        inner = int(text.mamba_expand * limits["hidden_size"])
        limits["mamba_d_ssm"] = inner
        limits |= {"mamba_n_heads": inner // text.mamba_d_head, "mamba_n_groups": 2}
    for name, most in limits.items():
        if type(value := getattr(text, name, None)) is int and value > most:
            setattr(text, name, most)
    for rope in rope_sets(text).values():
        rope.update({n: min(rope[n], LENGTH) for n in rope if _LENGTHS.fullmatch(n) and rope[n]})

    while _bytes(config, task) >= MAX_BYTES:
        _drop_layers(text)
    return config


def _bytes(config: PreTrainedConfig, task: str) -> int:
    size = size_of(meta_model(config, task))
    return 4 * (size.matmul_weights + size.other_weights)


def _drop_layers(config: PreTrainedConfig) -> None:
    """Drop about the last quarter of the layers, but keep the first of each kind."""
    count = config.num_hidden_layers
    lists = {n: v for n, v in vars(config).items() if isinstance(v, list) and len(v) == count}
    lists.pop("architectures", None)
    kinds = [repr([values[layer] for values in lists.values()]) for layer in range(count)]
    repeats = [layer for layer in range(count) if kinds[layer] in kinds[:layer]]
    # Other fields single out the first few layers, such as the dense ones before the experts.
    dropped = [layer for layer in repeats if layer > 3][-max(1, count // 4) :]
    if not dropped:
        raise UnsupportedError(f"no copy of it would be under {MAX_BYTES // 10**6} MB.")
    config.num_hidden_layers = count - len(dropped)
    for name, values in lists.items():
        setattr(config, name, [v for layer, v in enumerate(values) if layer not in dropped])
