"""What a config says of the layers that keep a recurrent state."""

import math

import torch
from transformers import PreTrainedConfig

_RECURRENT_LAYERS = ("linear_attention", "mamba")
# The factors of one layer's recurrent state, for a gated delta net and for Mamba 2.
_STATE_FIELDS = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("mamba_n_heads", "mamba_d_state", "mamba_d_head"),
)


def recurrent_layers(config: PreTrainedConfig) -> int:
    """How many layers have a recurrent state in place of a KV cache."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return sum(kind in _RECURRENT_LAYERS for kind in kinds)


def state_per_slot(model: torch.nn.Module, config: PreTrainedConfig, layers: int) -> int:
    """The elements of convolution and recurrent state that one sequence keeps."""
    convolutions = (part for part in model.modules() if isinstance(part, torch.nn.Conv1d))
    windows = sum(part.in_channels * (part.kernel_size[0] - 1) for part in convolutions)
    states = (math.prod(getattr(config, name, 0) for name in fields) for fields in _STATE_FIELDS)
    return windows + layers * max(states)
