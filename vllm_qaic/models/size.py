"""A model's size, and its linear modules."""

import math
from dataclasses import replace

import torch
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from vllm_qaic.models.architectures import (
    AUTO_CLASSES_BY_TYPE,
    WHISPER,
    text_config,
)
from vllm_qaic.models.attention_kinds import indexed_modules
from vllm_qaic.models.info import ModelSize
from vllm_qaic.models.recurrent import layers_without_attention, recurrent_layers, state_per_slot

# The linear module of latent attention that makes keys and values of the latent.
UP_PROJECTION = "kv_b_proj"


def size_of(model: torch.nn.Module) -> ModelSize:
    """The size of a model on the meta device. This removes the modules that its graph lacks."""
    config = model.config
    _drop_indexers(model)
    text = text_config(model.config)
    matmul_weights = sum(map(math.prod, _decoder_linears(model).values()))
    banks = expert_banks(model)
    expert_weights = sum(bank.numel() for bank in banks)
    matmul_weights += expert_weights
    everything = sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False))
    # transformers refuses to give one value for a field that differs by layer.
    first = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    heads = getattr(text, "num_attention_heads", 1)
    state = state_per_slot(model.get_decoder()) if recurrent_layers(text) else 0
    if config.model_type == WHISPER:
        state = 2 * text.num_hidden_layers * config.max_source_positions * text.hidden_size
    size = ModelSize(
        layers=text.num_hidden_layers - layers_without_attention(text),
        hidden_size=text.hidden_size,
        heads=heads,
        kv_heads=_kv_heads(first) or heads,
        head_size=getattr(first, "head_dim", None) or text.hidden_size // heads,
        vocab_size=text.vocab_size,
        matmul_weights=matmul_weights,
        other_weights=everything - matmul_weights,
        state_per_slot=state,
        expert_weights=expert_weights,
        experts=max(map(len, banks), default=0),
        chosen_experts=(chosen or 0) if banks else 0,
    )
    return _with_unlike_layers(_with_cached_widths(size, model, text), model.get_decoder())


def _with_unlike_layers(size: ModelSize, decoder: torch.nn.Module) -> ModelSize:
    """Correct a size for layers whose caches differ, by the widths of their projections."""
    parts = ("q_proj", "head_dim", "layer_type")
    layers = [m for m in decoder.modules() if all(hasattr(m, part) for part in parts)]
    writers = [layer for layer in layers if hasattr(layer, "k_proj")]
    # With no v_proj, the values are made of the same product as the keys.
    widths = {m: m.k_proj.out_features + (m.v_proj or m.k_proj).out_features for m in writers}
    by_layer = tuple(widths.get(layer, 0) for layer in layers)
    if len(layers) != size.layers or len(set(by_layer)) < 2:
        return size
    kv_heads = max(layer.k_proj.out_features // layer.head_dim for layer in writers)
    head_size = max(layer.head_dim for layer in writers)
    return replace(size, kv_heads=kv_heads, head_size=head_size, kv_by_layer=by_layer)


def _with_cached_widths(
    size: ModelSize, model: torch.nn.Module, config: PreTrainedConfig
) -> ModelSize:
    """Correct a size for attention whose keys and values are not both `head_dim` wide."""
    if attention := next(filter(has_latent, model.modules()), None):
        latent = attention.kv_b_proj.in_features
        width = latent + attention.qk_rope_head_dim
        return replace(size, kv_heads=1, head_size=width, latent_size=latent)
    # config.json may hold a key that the model has no use for.
    if "v_head_dim" not in config.__dataclass_fields__:
        return size
    keys = getattr(config, "qk_head_dim", None) or size.head_size
    values = config.v_head_dim or keys
    return replace(size, head_size=keys, value_size=0 if values == keys else values)


def has_latent(module: torch.nn.Module) -> bool:
    """Whether a module is latent attention, which expands a latent into each head's KV."""
    parts = ("expand_kv", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    up = getattr(module, UP_PROJECTION, None)
    is_plain = isinstance(up, torch.nn.Linear) and up.bias is None
    return is_plain and all(hasattr(module, part) for part in parts)


def holds_experts(module: torch.nn.Module) -> bool:
    """Whether a module keeps experts in 3-D weights, by the attributes that transformers sets."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def scales_expert_inputs(block: torch.nn.Module) -> bool:
    """Whether a block has Llama 4's experts, whose inputs its router scales."""
    return type(getattr(block, "experts", None)).__name__ == "Llama4TextExperts"


def expert_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The module that holds each layer's experts."""
    scaled = (block.experts for block in filter(scales_expert_inputs, model.modules()))
    return [*filter(holds_experts, model.modules()), *scaled]


def expert_banks(model: torch.nn.Module) -> list[torch.Tensor]:
    """The 3-D weights of all the model's experts."""
    weights = (weight for module in expert_modules(model) for weight in module.parameters())
    return [weight for weight in weights if weight.ndim == 3]


def splits_by_head(model: torch.nn.Module, size: ModelSize) -> bool:
    """Whether attention is four plain projections, with no norm or gate across its heads."""
    layers = [module for module in model.get_decoder().modules() if hasattr(module, "o_proj")]

    def is_plain(attention: torch.nn.Module) -> bool:
        parts = dict(attention.named_children())
        norms = (parts.pop(name, torch.nn.Identity()) for name in ("q_norm", "k_norm"))
        return (
            all(w.shape == (size.head_size,) for norm in list(norms) for w in norm.parameters())
            and parts.keys() == {"q_proj", "k_proj", "v_proj", "o_proj"}
            and attention.q_proj.out_features == size.heads * size.head_size
        )

    is_uniform = len(layers) == size.layers and not (size.state_per_slot or size.kv_by_layer)
    return is_uniform and all(map(is_plain, layers))


def _drop_indexers(model: torch.nn.Module) -> None:
    """Remove the indexers of sparse attention, which the graph lacks."""
    for attention in indexed_modules(model):
        attention.indexer = None


def projections(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """The input and output width of each linear module that the decoder's graph has."""
    decoder = next(name for name, part in model.named_modules() if part is model.get_decoder())
    # Llama 4 gives itself, head and all, as its decoder.
    prefix = f"{decoder or 'model'}."
    return {name: pair for name, pair in rounded_linears(model).items() if name.startswith(prefix)}


def rounded_linears(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """The same for each linear module that is one matmul by MXFP6 weights, the head included."""
    gone = {getattr(attention, UP_PROJECTION) for attention in filter(has_latent, model.modules())}
    for attention in indexed_modules(model):
        gone.update(attention.indexer.modules() if attention.indexer else ())
    linears = _decoder_linears(model)
    return {name: pair for name, pair in linears.items() if model.get_submodule(name) not in gone}


def _decoder_linears(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """Leaves out an encoder beside the decoder, which is never rounded to MXFP6."""
    if model.config.model_type not in AUTO_CLASSES_BY_TYPE:
        return _linears(model)
    own = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {
        name: pair for name, pair in _linears(model).items() if model.get_submodule(name) in own
    }


def _linears(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    widths = {}
    for name, part in model.named_modules():
        if isinstance(part, Conv1D):
            widths[name] = (part.nx, part.nf)
        elif isinstance(part, torch.nn.Linear):
            widths[name] = (part.in_features, part.out_features)
    return widths


def _kv_heads(config: PreTrainedConfig) -> int | None:
    if getattr(config, "new_decoder_architecture", False):
        return config.num_kv_heads
    if getattr(config, "multi_query", False):
        return 1
    # config.json may hold a key that the model has no use for.
    declared = "num_key_value_heads" in (*config.__dataclass_fields__, *config.attribute_map)
    return config.num_key_value_heads if declared else None
