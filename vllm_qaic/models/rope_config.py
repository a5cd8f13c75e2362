"""The fields of a RoPE config that the plugin implements, with those that only vLLM reads."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.fields import Fields
from vllm_qaic.models.attention_kinds import check_attention

COMMON_FIELDS = """rope_type type rope_theta partial_rotary_factor original_max_position_embeddings
    max_position_embeddings mrope_section mrope_interleaved interleaved finetuned"""
FIELDS_BY_TYPE = {
    "default": "",
    "axial": "",
    "linear": "factor",
    "dynamic": "factor",
    "proportional": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": """factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate
        attn_factor apply_yarn_scaling extrapolation_factor""",
    "longrope": "factor attention_factor short_factor long_factor short_mscale long_mscale",
}
# What another type's field may be, since it then changes nothing.
_NEUTRAL: dict[str, list[object]] = {
    **{name: [1] for name in ("factor", "attention_factor", "attn_factor", "extrapolation_factor")},
    **{name: [1] for name in ("beta_slow", "mscale", "mscale_all_dim")},
    "beta_fast": [32],
    "truncate": [True],
    "apply_yarn_scaling": [True],
}
# Fields that a model's own code reads, and that its config class does not declare.
_OWN_FIELDS = {"hunyuan_v1_dense": ["alpha"], "hunyuan_v1_moe": ["alpha"]}


def rope_sets(config: PreTrainedConfig | None) -> dict[str | None, dict[str, Any]]:
    """A config's RoPE parameters by type of layer, or under None if all layers share them."""
    given = getattr(config, "rope_parameters", None) or {}
    by_layer = {kind: rope for kind, rope in given.items() if isinstance(rope, dict)}
    return by_layer or ({None: given} if any(given.values()) else {})


def check_rope(model: torch.nn.Module, context: int) -> None:
    """Raise an UnsupportedError for a field of RoPE or attention that would be ignored.

    `model` may be on the meta device.
    """
    check_attention(model, context)
    config = model.config.get_text_config()
    own = [*(getattr(config, "ignore_keys_at_rope_validation", None) or ())]
    own += _OWN_FIELDS.get(config.model_type, [])
    rotaries = [module for _, module in rotary_modules(model.get_decoder())]
    for kind, rope in rope_sets(config).items():
        rope_type = rope.get("rope_type")
        if rope_type not in FIELDS_BY_TYPE or (rope_type != "default" and not rotaries):
            raise _unsupported(config, f"rope_type={rope_type!r}")
        fields = Fields(" ".join([COMMON_FIELDS, FIELDS_BY_TYPE[rope_type], *own]), _NEUTRAL)
        fields.check(rope, f"The config of {rope_type} RoPE")
        if rotaries and rope.get("partial_rotary_factor", 1) not in (1, None):
            _require_partial_rotation(rotaries[0], kind)
    if getattr(config, "llama_4_scaling", None):
        raise _unsupported(config, "llama_4_scaling")
    if dual := getattr(config, "dual_chunk_attention_config", None):
        # Within one chunk it is ordinary attention.
        chunk = dual["chunk_size"] - dual["local_size"]
        if context > chunk:
            raise _unsupported(config, f"dual_chunk_attention_config past max_model_len={chunk}")


def follow_vllm(rotary: torch.nn.Module, positions: int) -> None:
    """Change a rotary module by the fields that vLLM reads and transformers does not."""
    for kind, rope in rope_sets(getattr(rotary, "config", None)).items():
        prefix = f"{kind}_" if kind else ""
        scale = f"{prefix}attention_scaling"
        frequencies = f"{prefix}inv_freq"
        if not hasattr(rotary, scale):
            continue
        if rope["rope_type"] == "longrope":
            is_long = positions > rope["original_max_position_embeddings"]
            if given := rope.get("long_mscale" if is_long else "short_mscale"):
                setattr(rotary, scale, given)
        if rope["rope_type"] != "yarn":
            continue
        given = {"attn_factor": 1, "extrapolation_factor": 1, "apply_yarn_scaling": True}
        given |= {name: value for name, value in rope.items() if value is not None}
        usual = getattr(rotary, scale) if given["apply_yarn_scaling"] else 1
        setattr(rotary, scale, usual * given["attn_factor"])
        if given["extrapolation_factor"] != 1:
            yarn = getattr(rotary, frequencies)
            slowed = rope["rope_theta"] ** -(torch.arange(len(yarn)) / len(yarn)) / rope["factor"]
            setattr(rotary, frequencies, slowed.lerp(yarn, given["extrapolation_factor"]))


def rotary_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the name and module of each rotary embedding in a model."""
    for name, module in list(model.named_modules()):
        # That of Llama 4's image encoder is a table already.
        if type(module).__name__.endswith("RotaryEmbedding") and not hasattr(module, "freqs_ci"):
            yield name, module


def _require_partial_rotation(rotary: torch.nn.Module, kind: str | None) -> None:
    """Raise unless the module honours partial_rotary_factor, as vLLM does for any model."""
    name = f"{kind}_inv_freq" if kind else "inv_freq"
    whole = copy.deepcopy(rotary.config)
    rope_sets(whole)[kind].update(partial_rotary_factor=1.0, rope_type="default")
    plain = copy.deepcopy(rotary.config)
    rope_sets(plain)[kind].update(rope_type="default")
    sizes = {len(getattr(type(rotary)(config), name)) for config in (whole, plain)}
    if len(sizes) == 1 and rope_sets(rotary.config)[kind]["rope_type"] != "proportional":
        raise _unsupported(rotary.config, "partial_rotary_factor")


def _unsupported(config: PreTrainedConfig, what: str) -> UnsupportedError:
    return UnsupportedError(f"For {config.model_type}, vllm-qaic does not support {what}.")
