"""Refuse a config whose fields for remote code describe another model than transformers builds."""

from transformers import PreTrainedConfig

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.models.architectures import native_config

# Each with the one value that transformers' NomicBERT implements.
_NOMIC_FIXED = {
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1,
    "rotary_scaling_factor": None,
    "rotary_emb_scale_base": None,
    "rotary_emb_interleaved": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "causal": False,
    "moe_every_n_layers": 0,
}


def check_older_fields(given: PreTrainedConfig) -> None:
    """Raise an UnsupportedError for a field of NomicBERT's that transformers would ignore."""
    if given.model_type != "nomic_bert":
        return
    config = native_config(given)
    built = _NOMIC_FIXED | {
        "n_head": config.num_attention_heads,
        "n_layer": config.num_hidden_layers,
        "n_embd": config.hidden_size,
        "layer_norm_epsilon": config.layer_norm_eps,
        "rotary_emb_base": config.rope_parameters["rope_theta"],
    }
    for name, value in built.items():
        if (found := getattr(config, name, None)) not in (None, value):
            raise UnsupportedError(
                f"config.json has {name}={found!r}, and transformers builds NomicBERT with "
                f"{value!r}. If transformers has a field for it, set that in hf_overrides."
            )
