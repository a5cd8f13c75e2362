"""The multiply-adds that a model needs for one token, from its config."""

import dataclasses
import math
import re
from collections import Counter

import torch
from transformers import PreTrainedConfig

from vllm_qaic.models.architectures import WHISPER, meta_model, native_config, text_config
from vllm_qaic.models.size import ModelSize, expert_banks, holds_experts


@dataclasses.dataclass(frozen=True)
class ModelWork:
    """A model's multiply-adds for one token. Only matmuls and attention count."""

    # For each token. A large run applies every expert, and so computes more than is needed.
    needed: int
    computed: int
    # For each token that gets logits.
    head: int
    # For each position that a token attends to in one layer.
    per_position: int
    # How many layers have each sliding window. 0 is for those with none.
    windows: tuple[tuple[int, int], ...]
    is_causal: bool = True
    # The part of `computed` that is the experts'.
    experts: int = 0

    @classmethod
    def dense(cls, size: ModelSize) -> "ModelWork":
        """Count them for a decoder with no experts and no sliding windows."""
        head = size.vocab_size * size.hidden_size
        body = size.matmul_weights - head
        return cls(body, body, head, 2 * size.heads * size.head_size, ((0, size.layers),))

    @classmethod
    def of(cls, size: ModelSize, config: PreTrainedConfig, task: str = "generate") -> "ModelWork":
        """Count them for any model, allowing for windows, experts and cross-attention."""
        text = text_config(native_config(config))
        work = dataclasses.replace(cls.dense(size), windows=_windows(text, size.layers))
        computed = work.computed
        if config.model_type == WHISPER:
            # The encoder projects the keys and values of cross-attention, once for a clip.
            computed -= 2 * size.layers * size.hidden_size**2
            computed += size.layers * config.max_source_positions * work.per_position
        chosen = size.chosen_experts
        if task == "generate" and not chosen:
            return dataclasses.replace(work, needed=computed, computed=computed)

        model = meta_model(config, task)
        # Each is [experts, in, out], and a token needs only the chosen experts.
        stacked = expert_banks(model) if chosen else []
        unused = sum(math.prod(w.shape[1:]) * (len(w) - chosen) for w in stacked)
        if task != "generate":
            # What lies outside the layers, such as a classifier, runs once for a text at most.
            outside = (m for name, m in model.named_modules() if not re.search(r"\.\d+\.", name))
            linears = (m for m in outside if isinstance(m, torch.nn.Linear))
            computed = size.matmul_weights - sum(m.weight.numel() for m in linears)
            is_causal = any(getattr(m, "is_causal", False) for m in model.modules())
            work = dataclasses.replace(work, head=0, is_causal=is_causal)
        computed += _router_weights(model)
        work = dataclasses.replace(work, experts=size.expert_weights)
        return dataclasses.replace(work, needed=computed - unused, computed=computed)


def _router_weights(model: torch.nn.Module) -> int:
    """The weights of the experts' routers that are no linear modules, which ModelSize omits."""
    blocks = (m for m in model.modules() if any(map(holds_experts, m.children())))
    parts = (part for block in blocks for part in block.children())
    routers = (part for part in parts if not isinstance(part, torch.nn.Linear))
    return sum(part.weight.numel() for part in routers if hasattr(part, "weight"))


def _windows(text: PreTrainedConfig, layers: int) -> tuple[tuple[int, int], ...]:
    kinds = getattr(text, "layer_types", None)
    # A token sees at most a chunk, so a chunk counts as a window.
    if chunked := (kinds or []).count("chunked_attention"):
        return tuple(
            Counter([text.attention_chunk_size] * chunked + [0] * (layers - chunked)).items()
        )
    # config.json may hold a key that the model has no use for.
    has_window = "sliding_window" in text.__dataclass_fields__
    window = (has_window and text.sliding_window) or 0
    sliding = kinds.count("sliding_attention") if kinds else layers
    return tuple(Counter([window] * sliding + [0] * (layers - sliding)).items())
