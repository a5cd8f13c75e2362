"""The config of a model with one layer of each kind, at the real model's widths."""

import contextlib
import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.models.architectures import meta_model, native_config
from vllm_qaic.models.size import size_of
from vllm_qaic.models.tiny_model import MLP_WIDTHS

VOCABULARY = 8192
# Above this, its MLPs are narrowed: the reference holds each weight in float32.
MOST_WEIGHTS = 10**9
# A narrowed MLP still holds whole groups of 4-bit weights.
_WIDTH_STEP = 128
# Fields that list layers by their indices, and that count the first or the last layers.
_INDICES = ("mlp_only_layers", "moe_layers", "attn_layer_indices", "full_attn_idxs")
_FIRST = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")
_LAST = ("num_kv_shared_layers",)
# Fields whose lists may be as long as the layers by chance.
_NOT_BY_LAYER = re.compile("|".join((r"architectures|\w+_ids?|time_step_limit", *_INDICES)))


def small_copy(config: PreTrainedConfig, task: str, least_layers: int = 1) -> PreTrainedConfig:
    """It has at least so many layers that keep state, if the model has.

    Raises an UnsupportedError if no copy has the same kinds of layer.
    """
    config = native_config(config)
    kinds = _kinds(config, task)
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    # A family may work a layer's kind out from its index, so that only a prefix, or all, will do.
    for kept in (firsts, [*range(firsts[-1] + 1)], [*range(len(kinds))]):
        with contextlib.suppress(Exception):  # A model's own code can raise anything.
            small = _with_layers(config, kept)
            while len(kept) < len(kinds) and not _is_deep_enough(small, task, least_layers):
                kept = sorted([*kept, min({*range(len(kinds))} - {*kept})])
                small = _with_layers(config, kept)
            if {*_kinds(small, task)} == {*kinds}:
                return _narrowed(small, task)
    raise UnsupportedError(f"No copy of {config.model_type} has each of its kinds of layer.")


def _by_layer(text: PreTrainedConfig) -> dict[str, list[Any]]:
    """The fields that have an entry for each layer."""
    fields = ((name, v) for name, v in vars(text).items() if not _NOT_BY_LAYER.fullmatch(name))
    return {n: v for n, v in fields if isinstance(v, list) and len(v) == text.num_hidden_layers}


def _kinds(config: PreTrainedConfig, task: str) -> list[str]:
    """Each layer's kind: the shapes of its weights, and its entries in the config."""
    text = config.get_text_config()
    count = text.num_hidden_layers
    model = meta_model(config, task)
    modules = (model.get_decoder() if task == "generate" else model).modules()
    stacks = [m for m in modules if isinstance(m, torch.nn.ModuleList) and len(m) == count][:1]
    return [
        repr(
            [(name, w.shape) for stack in stacks for name, w in stack[layer].named_parameters()]
            + [values[layer] for values in _by_layer(text).values()]
        )
        for layer in range(count)
    ]


def _with_layers(config: PreTrainedConfig, kept: Sequence[int]) -> PreTrainedConfig:
    small = copy.deepcopy(config)
    text = small.get_text_config()
    count = text.num_hidden_layers
    for name, values in _by_layer(text).items():
        vars(text)[name] = [values[layer] for layer in kept]
    for name, value in [*vars(text).items()]:
        if value and name in _INDICES:
            setattr(text, name, [at for at, layer in enumerate(kept) if layer in value])
        elif value and name in _FIRST:
            setattr(text, name, sum(layer < value for layer in kept))
        elif value and name in _LAST:
            setattr(text, name, sum(layer >= count - value for layer in kept))
    if text.num_hidden_layers != len(kept):
        text.num_hidden_layers = len(kept)
    return small


def _is_deep_enough(small: PreTrainedConfig, task: str, least_layers: int) -> bool:
    count = small.get_text_config().num_hidden_layers
    # Each of an image's further sets of vectors is added after a layer of its own.
    deepstack = getattr(getattr(small, "vision_config", None), "deepstack_visual_indexes", ())
    if count < max(least_layers, len(deepstack or ())):
        return False
    return (size_of(meta_model(small, task)).layers or count) >= least_layers


def _narrowed(small: PreTrainedConfig, task: str) -> PreTrainedConfig:
    text = small.get_text_config()
    for name, value in [*vars(text).items()]:
        if "vocab_size" in name and type(value) is int:
            setattr(text, name, min(value, VOCABULARY))
    if (getattr(text, "pad_token_id", None) or 0) >= VOCABULARY:
        text.pad_token_id = 0
    while size_of(meta_model(small, task)).matmul_weights > MOST_WEIGHTS:
        fields = ((n, v) for n, v in vars(text).items() if MLP_WIDTHS.fullmatch(n))
        wide = {n: v for n, v in fields if type(v) is int and v >= 2 * _WIDTH_STEP}
        if not wide:
            break
        for name, width in wide.items():
            setattr(text, name, width // 2 // _WIDTH_STEP * _WIDTH_STEP)
    return small
