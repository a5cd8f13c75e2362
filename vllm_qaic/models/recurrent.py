"""What a config says of the layers that keep a recurrent state.

The config must be of transformers' own class, since some of vLLM's have no `layer_types`.
"""

import math

import torch
from transformers import PreTrainedConfig

# transformers' names in `layer_types`. A hybrid layer has attention as well.
_ONLY_RECURRENT = ("linear_attention", "mamba", "conv")
_ALSO_RECURRENT = ("hybrid", "hybrid_sliding")
WITHOUT_ATTENTION = (*_ONLY_RECURRENT, "mlp", "moe")
# A module's attributes whose product is its state: gated delta net, Kimi's delta rule, Mamba.
_STATE_FACTORS = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("qkv_dim", "head_dim"),
    ("intermediate_size", "ssm_state_size"),
)


def recurrent_layers(config: PreTrainedConfig) -> int:
    """How many layers have a convolution or a recurrence, with or without attention."""
    return _count(config, *_ONLY_RECURRENT, *_ALSO_RECURRENT)


def layers_without_attention(config: PreTrainedConfig) -> int:
    """How many layers have no KV cache: the recurrent ones, and those that are only an MLP."""
    return _count(config, *WITHOUT_ATTENTION)


def state_per_slot(model: torch.nn.Module) -> int:
    """The elements of convolution and recurrent state that one sequence keeps."""
    windows = (part.in_channels * (part.kernel_size[0] - 1) for part in convolutions(model))
    return sum(windows) + sum(recurrences(model))


def convolutions(model: torch.nn.Module) -> list[torch.nn.Conv1d]:
    """A decoder's convolutions over tokens."""
    return [part for part in model.modules() if isinstance(part, torch.nn.Conv1d)]


def recurrences(model: torch.nn.Module) -> list[int]:
    """The elements of state of each of a decoder's recurrences. Each follows a convolution."""
    return [
        math.prod(getattr(mixer, name) for name in factors)
        for mixer in model.modules()
        for factors in _STATE_FACTORS
        if hasattr(mixer, "conv1d") and all(hasattr(mixer, name) for name in factors)
    ]


def _count(config: PreTrainedConfig, *wanted: str) -> int:
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return sum(kind in wanted for kind in kinds)
