"""Measure a model from its config alone. Nothing above `models/` needs the config after this."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

import torch
from transformers import PreTrainedConfig

from vllm_qaic.graph.passes.hidden_states import FINAL, HiddenStates
from vllm_qaic.graph.passes.prompt_embeds import PromptEmbeddings
from vllm_qaic.models import architectures, vision_types
from vllm_qaic.models.architectures import WHISPER, meta_model, native_config, text_config
from vllm_qaic.models.block_drafts import block_of
from vllm_qaic.models.census import TAKE_EMBEDDINGS
from vllm_qaic.models.draft_heads import head_inputs, head_of
from vllm_qaic.models.four_bit import four_bit_layouts
from vllm_qaic.models.info import (
    AttentionLayerInfo,
    BlockInfo,
    EncoderInfo,
    HeadInfo,
    ModelInfo,
    ModelSize,
    ModelWork,
    MRope,
    StoredWeights,
)
from vllm_qaic.models.quant_config import scheme_of
from vllm_qaic.models.record import ModelRecord
from vllm_qaic.models.recurrent import WITHOUT_ATTENTION, recurrent_layers
from vllm_qaic.models.size import (
    expert_banks,
    expert_modules,
    holds_experts,
    projections,
    rounded_linears,
    size_of,
    splits_by_head,
)

# How the model types begin that scale their embeddings. In the first, a vector that is given
# counts as scaled already. The second scale it too.
_SCALE_ONLY_TOKENS = ("biogpt", "falcon_h1", "gemma", "minicpm3", "vaultgemma", "xglm")
_SCALE_EVERY_VECTOR = ("afmoe", "granite", "hrm_text", "hyperclovax")
_REUSING_LAYERS = ("hrm_text", "zamba2")


def measure(config: PreTrainedConfig, task: str = "generate") -> ModelInfo:
    """Build the model with no weights, and note all that the planner needs of it."""
    model = meta_model(config, task)
    native = native_config(config)
    text = text_config(native)
    stored = _stored(config, model)
    size = size_of(model)
    layers = _attention_layers(text, size)
    is_listed = architectures.is_listed(config)
    is_plain = not (size.latent_size or size.experts or size.state_per_slot)
    is_causal = getattr(config, "is_causal", True)
    is_causal = is_causal and not getattr(config, "use_bidirectional_attention", False)
    libraries = {name: version(name) for name in ("transformers", "vllm")}
    return ModelInfo(
        config.model_type,
        size,
        _work(model, size, layers, task),
        layers,
        recurrent_layers(native),
        has_known_windows=bool(getattr(text, "layer_types", None)) or is_listed,
        reuses_layers=config.model_type in _REUSING_LAYERS,
        overflows=text.model_type in architectures.OVERFLOWING_TYPES or bool(block_of(config)),
        can_pool_in_chunks=is_plain and is_causal and is_listed,
        fits_lanes=bool(size.chosen_experts and not getattr(text, "zero_expert_num", 0)),
        splits_by_head=splits_by_head(model, size),
        position_limit=_learnt_positions(model) or architectures.position_limit(text),
        linears=rounded_linears(model),
        projections=projections(model) if task == "generate" else {},
        stored=stored,
        token_inputs=tuple((head_inputs(config) or vision_types.token_inputs(config)).items()),
        prompt_embeds=_prompt_embeds(config),
        encoder=_encoder(config),
        head=_head(config, size),
        record=ModelRecord.of(json.loads(native.to_json_string(use_diff=False)), libraries),
    )


def _attention_layers(text: PreTrainedConfig, size: ModelSize) -> tuple[AttentionLayerInfo, ...]:
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * size.layers
    # A token sees at most a chunk, so a chunk counts as a window.
    if "chunked_attention" in kinds:
        lengths = {"chunked_attention": text.attention_chunk_size}
    else:
        # config.json may hold a key that the model has no use for.
        has_window = "sliding_window" in text.__dataclass_fields__
        lengths = {"sliding_attention": (has_window and text.sliding_window) or 0}
    windows = [lengths.get(kind, 0) for kind in kinds if kind not in WITHOUT_ATTENTION]
    widths = size.kv_by_layer or [size.kv_per_token // max(1, size.layers)] * size.layers
    return tuple(map(AttentionLayerInfo, itertools.chain(windows, itertools.repeat(0)), widths))


def _work(
    model: torch.nn.Module, size: ModelSize, layers: Sequence[AttentionLayerInfo], task: str
) -> ModelWork:
    """The multiply-adds, allowing for windows, experts and cross-attention."""
    windows = tuple(Counter(layer.window for layer in layers).items())
    work = ModelWork.dense(size)._replace(windows=windows, experts=size.expert_weights)
    work = work._replace(expert_layers=len(expert_modules(model)))
    computed = work.computed
    if model.config.model_type == WHISPER:
        # The encoder projects the keys and values of cross-attention, once for a clip.
        computed -= 2 * size.layers * size.hidden_size**2
        computed += size.layers * model.config.max_source_positions * work.per_position
    if task != "generate":
        # What lies outside the layers, such as a classifier, runs once for a text at most.
        outside = (m for name, m in model.named_modules() if not re.search(r"\.\d+\.", name))
        linears = (m for m in outside if isinstance(m, torch.nn.Linear))
        computed = size.matmul_weights - sum(m.weight.numel() for m in linears)
        is_causal = any(getattr(m, "is_causal", False) for m in model.modules())
        work = work._replace(head=0, is_causal=is_causal)
    computed += _router_weights(model)
    # Each bank is [experts, in, out], and a token needs only the chosen experts.
    banks = expert_banks(model) if size.chosen_experts else []
    unused = sum(math.prod(w.shape[1:]) * (len(w) - size.chosen_experts) for w in banks)
    return work._replace(needed=computed - unused, computed=computed)


def _router_weights(model: torch.nn.Module) -> int:
    """The weights of the experts' routers that are no linear modules, which ModelSize omits."""
    blocks = (m for m in model.modules() if any(map(holds_experts, m.children())))
    parts = (part for block in blocks for part in block.children())
    routers = (part for part in parts if not isinstance(part, torch.nn.Linear))
    return sum(part.weight.numel() for part in routers if hasattr(part, "weight"))


def _stored(config: PreTrainedConfig, model: torch.nn.Module) -> StoredWeights:
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    is_quantised = bool(scheme_of(config))
    return StoredWeights(
        is_quantised,
        is_float32=config.dtype in (torch.float32, "float32") and not is_quantised,
        four_bit=tuple(four_bit_layouts(config).values()),
        distinct=sum(sizes.values()),
        largest=max(sizes.values()),
        largest_in_layers=max((n for name, n in sizes.items() if ".layers." in name), default=0),
        largest_stacked=max(w.numel() * max(1, w.ndim - 1) for w in model.parameters()),
    )


def _learnt_positions(model: torch.nn.Module) -> int | None:
    """How many tokens a table of positions covers. RoBERTa counts from past its padding's id."""
    embeddings = getattr(model.base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        return None
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)


def _prompt_embeds(config: PreTrainedConfig) -> PromptEmbeddings | None:
    text = config.get_text_config()
    is_known = vision_types.vision_type(config) or text.model_type in TAKE_EMBEDDINGS
    # With these, the layers read the token ids too, or the embeddings are of another width.
    per_layer = getattr(text, "hidden_size_per_layer_input", 0)
    is_projected = getattr(text, "word_embed_proj_dim", text.hidden_size) != text.hidden_size
    if not is_known or per_layer or is_projected:
        return None
    is_scaled = text.model_type.startswith(_SCALE_ONLY_TOKENS)
    is_certain = is_scaled or text.model_type.startswith(_SCALE_EVERY_VECTOR)
    return PromptEmbeddings(text.hidden_size, is_scaled if is_certain else None)


def _encoder(config: PreTrainedConfig) -> EncoderInfo | None:
    if config.model_type == WHISPER:
        tokens = config.max_source_positions
        return EncoderInfo(True, (config.num_mel_bins, 2 * tokens), tokens)
    if (row := vision_types.vision_type(config)) is None:
        return None
    vision = config.vision_config
    info = EncoderInfo(takes_embeddings=row.embeds)
    if row.tile_tokens:
        side = vision_types.tile_side(config)
        piece = (vision.num_channels, side, side)
        info = info._replace(piece=piece, tokens_per_piece=row.tile_tokens(config))
    else:
        info = info._replace(merge=vision_types.merge_size(config))
    if row.mrope:
        rate = getattr(vision, "tokens_per_second", 0)
        info = info._replace(
            mrope=MRope(info.merge, rate, architectures.table_positions(config, 1))
        )
    if row.lookahead or vision_types.looks_ahead_only_in_windows(config):
        info = info._replace(joined_tokens=info.tokens_per_piece or vision.default_output_length)
    return info


def _head(config: PreTrainedConfig, size: ModelSize) -> HeadInfo | None:
    if (head := head_of(config)) is None:
        return None
    reads = HiddenStates(tuple(head.given_layers), head.given_width)
    width = head.vocab_size or size.vocab_size
    if block := block_of(config):
        return HeadInfo(
            reads, None, width, BlockInfo(block.width, block.drafts, block.mask_token_id)
        )
    own_layer = FINAL if head.norm_output else config.num_hidden_layers
    return HeadInfo(reads, HiddenStates((own_layer,), config.hidden_size), width)
